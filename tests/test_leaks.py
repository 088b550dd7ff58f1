"""No model can look its answers up: by a copy, an id, a date, a column or a later token."""

import dataclasses
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import toy

import jaxdrop as jd

pytestmark = pytest.mark.filterwarnings("ignore:Column .* so it is left out")


def table(rng, rows=300):
    x = rng.normal(size=(rows, 3))
    return pd.DataFrame(x, columns=[*"abc"]).assign(label=(x[:, 0] + rng.normal(size=rows) > 0) * 1)


def shared(data, keys):
    """The keys that are on two sides of a split, in any fold."""
    found = set()
    for seed in range(1, (data.folds or 1) + 1):
        sides = [set(np.asarray(keys)[r]) for r in data.examples.rows(data.folds, seed).values()]
        found |= (sides[0] & sides[1]) | (sides[0] & sides[2]) | (sides[1] & sides[2])
    return found


def saved_npz(frame, **options):
    np.savez("t.npz", x_train=frame[[*"abc"]].to_numpy()[:, :, None], y_train=frame["label"])
    return jd.load_dataset("t.npz", **options)


def saved_csv(frame, **options):
    frame.to_csv("t.csv", index=False)
    return jd.load_dataset("t.csv", **options)


def as_arrays(frame, **options):
    x = frame.drop(columns="label").to_numpy()
    return jd.Dataset.from_arrays(x, frame["label"], **options)


@pytest.mark.parametrize("load", [jd.load_dataset, saved_csv, saved_npz, as_arrays])
@pytest.mark.parametrize("folds", [None, 3])
def test_copies_stay_on_one_side(rng, command, load, folds):
    origins = rng.permutation(np.r_[np.arange(300), np.arange(100), np.arange(30)])
    frame = table(rng).iloc[origins]
    data = load(frame, folds=folds)
    assert not shared(data, origins)
    assert sum(len(split.x) for split in data.splits.values()) == 430
    assert shared(load(frame, folds=folds, group_copies=False), origins)


def test_rows_of_a_few_coarse_features_are_no_copies(rng):
    frame = pd.DataFrame(rng.integers(3, size=(600, 4)), columns=[*"abc", "label"])
    kinds = frame["a"] * 9 + frame["b"] * 3 + frame["c"]
    assert shared(jd.load_dataset(frame), kinds)
    assert not shared(jd.load_dataset(frame, group_copies=True), kinds)


def test_training_rows_that_are_in_a_given_test_split_are_left_out(rng):
    x, y = table(rng)[[*"abc"]].to_numpy(), np.arange(300) % 2
    with pytest.warns(jd.JaxdropWarning, match="20 of the 220 train rows are copies"):
        data = jd.Dataset.from_arrays(x[:220], y[:220], x[200:], y[200:], validation=False)
    assert (len(data.train.x), len(data.test.x)) == (200, 100)
    with pytest.raises(jd.InputError, match="--nogroup_copies"):
        jd.Dataset.from_arrays(x, y, x, y)


DAYS = pd.date_range("2024-01-01", periods=60)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", [f"P{i}" for i in range(60)]),
        ("customerID", 1000 + 3 * np.arange(60)),
        ("USUBJID", [f"01-701-{1000 + i}" for i in range(60)]),
        ("patient_nbr", 1000 + 2 * np.arange(60)),
    ],
)
@pytest.mark.parametrize("load", [jd.load_dataset, saved_csv])
def test_rows_that_share_an_id_stay_on_one_side(rng, command, name, values, load):
    who = rng.permutation(np.arange(300) % 60)
    frame = table(rng).assign(**{name: np.asarray(values)[who]})
    for options in ({}, {"folds": 3}, {"ignore_columns": [name]}):
        data = load(frame, **options)
        assert (data.columns, shared(data, who)) == (("a", "b", "c"), set())
    for options in ({"feature_columns": ["a", name]}, {"text_columns": [name]}):
        assert load(frame, **options).columns[-1].startswith(name)


@pytest.mark.parametrize("index", [pd.Index(range(60), name="patient_id"), DAYS])
def test_an_id_or_a_date_in_the_index_groups_its_rows(rng, index):
    who = np.arange(300) % 60
    data = jd.load_dataset(table(rng).set_axis(index[who]))
    assert (data.columns, shared(data, who)) == (("a", "b", "c"), set())
    assert jd.load_dataset(table(rng).set_axis(who)).examples.groups is None


def test_a_test_files_id_is_found_whatever_its_capitals(rng):
    train = table(rng).assign(patient_id=np.arange(300) % 60)
    with pytest.warns(jd.JaxdropWarning, match="50 of the 300 train rows"):
        jd.load_dataset(train, test_file=table(rng, 20).assign(Patient_ID=np.arange(20) % 10))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("device", ["ios", "android", "mac", "win", "linux", "tv"]),
        ("subject", ["maths", "art", "law", "music", "physics", "history"]),
        ("household", range(1, 8)),
        ("illness", [f"E{i}" for i in range(10, 50)]),
        ("postcode", [f"SW{i}" for i in range(1, 40)]),
    ],
)
def test_a_feature_that_only_resembles_an_id_is_kept(rng, name, values):
    data = jd.load_dataset(table(rng).assign(**{name: rng.choice(values, 300)}))
    assert (data.columns[-1].partition("=")[0], data.examples.groups) == (name, None)


def test_arrays_with_an_id_among_their_named_columns_are_refused(rng):
    x = table(rng).assign(patient_id=np.arange(300) % 60)
    with pytest.raises(jd.InputError, match="'patient_id' is named as an id"):
        jd.Dataset.from_arrays(x.drop(columns="label"), x["label"])


def test_a_saved_index_is_left_out_in_any_order(rng):
    frame = table(rng, 150).assign(**{"Unnamed: 0": np.arange(1, 151)})
    for rows in (frame, frame.sample(frac=1, random_state=0)):
        assert jd.load_dataset(rows).columns == ("a", "b", "c")


@pytest.mark.parametrize(
    ("task", "code"),
    [
        ("classification", lambda y: np.where(y > 0, "Y", "N")),
        ("classification", lambda y: 5 - 2 * (y > 0)),
        ("regression", lambda y: 1.8 * y + 32),
        ("regression", np.exp),
        ("regression", lambda y: y.round(1)),
        ("classification", lambda y: np.where(np.arange(300) < 5, np.nan, y > 0)),
    ],
)
def test_a_column_that_gives_the_target_is_refused_until_a_flag_names_it(rng, task, code):
    y = rng.normal(size=300)
    frame = table(rng).assign(code=code(y), label=y if task == "regression" else y > 0)
    with pytest.raises(jd.InputError, match=r"(?s)'code' alone gives.*--ignore_columns=code"):
        jd.load_dataset(frame, task=task)
    assert jd.load_dataset(frame, task=task, ignore_columns=["code"]).features == 3
    assert jd.load_dataset(frame, task=task, feature_columns=["a", "code"]).features > 1


def test_the_target_in_one_hot_columns_is_refused(rng):
    frame = table(rng).assign(label=np.arange(300) % 3)
    with pytest.raises(jd.InputError, match="--ignore_columns=is_0,is_1,is_2"):
        jd.load_dataset(frame.join(pd.get_dummies(frame["label"], prefix="is")))


@pytest.mark.parametrize("shift", [lambda ids: (ids, ids), lambda ids: (ids[:, 1:], ids[:, :-1])])
def test_token_targets_that_the_inputs_show_are_refused_with_the_right_shift(rng, shift):
    with pytest.raises(jd.InputError, match=r"ids\[:, :-1\] as the inputs and ids\[:, 1:\]"):
        jd.Dataset.from_arrays(*shift(rng.integers(12, size=(100, 8))), task="tokens")


class Reader(nn.Module):
    mix: object

    @nn.compact
    def __call__(self, ids):
        h = nn.Embed(8, 4)(ids)
        return nn.Dense(8)(h + self.mix(h))


def in_patches(h):
    return jnp.repeat(h.reshape(len(h), -1, 4, 4).mean(axis=2), 4, axis=1)


@pytest.mark.parametrize(
    ("mix", "is_causal"),
    [
        (lambda h: jnp.roll(h, -1, axis=1), False),
        (in_patches, False),
        (lambda h: h.at[:, -2].set(h[:, -1]), False),
        (lambda h: h.cumsum(axis=1), True),
    ],
)
def test_a_model_from_a_build_that_reads_ahead_is_refused(rng, mix, is_causal):
    ids = rng.integers(8, size=(50, 17))
    data = jd.Dataset.from_arrays(ids[:, :-1], ids[:, 1:], task="tokens")
    model = jd.from_flax(Reader(mix), ids[:1, :-1].astype(np.int32))

    def build(data):
        return dataclasses.replace(toy.build(data), model=model, noise=None)

    if is_causal:
        assert toy.plan(None, build=build, dataset=data).jobs
    else:
        with pytest.raises(jd.InputError, match="depends on later characters"):
            toy.plan(None, build=build, dataset=data)


def test_the_command_says_what_it_did(rng, command):
    frame = table(rng, 100).assign(patient_id=np.arange(100) % 25).iloc[np.arange(120) % 100]
    Path("t.csv").write_text(frame.to_csv(index=False))
    output = command("run", "--dataset=t.csv", "--epochs=1", "--hidden=4", "--nofigures")[1]
    assert "20 rows repeat others" in output
    assert "rows with the same patient_id stay on one side" in output
