"""Data is used as it is written, or one refusal asks, with flags that lead to a run."""

import itertools
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop.cli import flags
from jaxdrop.cli.arguments import sweep_arguments

pytestmark = pytest.mark.filterwarnings("ignore::jaxdrop.errors.JaxdropWarning")
ROWS = 600
RNG = np.random.default_rng(0)
PERSON = np.arange(ROWS) // 6
AMOUNT = RNG.normal(50, 8, ROWS).round(1)
DAY = RNG.integers(20_000, size=ROWS)
DATE = pd.Timestamp("1970-01-01") + pd.to_timedelta(DAY, "D")
RARELY = np.arange(ROWS) % 40 == 7


def table(**columns):
    x = np.random.default_rng(1).normal(size=(ROWS, 3)).round(3)
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": x[:, 0] + x[:, 2]} | columns)


def visits(name, values, flipped=0.0):
    """Six of each of 100 people, whose labels are coin tosses."""
    rng = np.random.default_rng(2)
    traits = rng.normal(size=(100, 2))[PERSON] + rng.normal(0, 0.1, (ROWS, 2))
    ill = (rng.random(100) < 0.5)[PERSON] ^ (rng.random(ROWS) < flipped)
    return table(a=traits[:, 0], b=traits[:, 1], label=1.0 * ill, **{name: values})


def loaded(frame, *more):
    frame.to_csv("t.csv", index=False)
    options = flags.parse("run", ["--dataset=t.csv", "--task=regression", *more])
    return sweep_arguments(options)["data"]


def answers(frame, *more):
    """For each doubt, the flags of each of its answers."""
    with pytest.raises(jd.InputError, match="more than one way") as refusal:
        loaded(frame, *more)
    doubts = re.split(r"\n  (?! )", str(refusal.value))[1:]
    return [list(map(shlex.split, re.findall(r"(?m)^    If .*: (--.*)$", d))) for d in doubts]


def values_of(data, name):
    return data.examples.xs["train"][name].to_numpy()


IN_DOUBT = {
    "a code for a gap": table(c=np.where(RARELY, -9999, AMOUNT)),
    "a code in most cells": table(c=np.where(np.arange(ROWS) % 4, 999, AMOUNT)),
    "two codes of a survey": table(c=np.where(RARELY, 98 + PERSON % 2, PERSON % 5)),
    "minus one among scores": table(c=np.where(RARELY, -1, 550 + DAY % 300)),
    "a word on a short scale": table(c=np.where(RARELY, "n.d.", (1 + DAY % 7).astype(str))),
    "none among counts": table(c=np.where(RARELY, "None", (DAY % 3).astype(str))),
    "a dash": table(c=np.where(RARELY, "-", AMOUNT)),
    "none": table(c=np.where(RARELY, "none", AMOUNT)),
    "a word": table(c=np.where(RARELY, "not measured", AMOUNT)),
    "a bare zero among shares": table(c=np.where(RARELY, "0", [f"{v}%" for v in AMOUNT])),
    "a unit": table(c=[f"{v} kg" for v in AMOUNT]),
    "a unit and a dash": table(c=np.where(RARELY, "-", [f"{v} kg" for v in AMOUNT])),
    "two units": table(c=[f"{v}{'kg' if v > 50 else 'g'}" for v in AMOUNT]),
    "dates": table(**{"date of birth": DATE.strftime("%d/%m/%Y")}),
    "dates and a word": table(c=np.where(RARELY, "unknown", DATE.strftime("%Y-%m-%d"))),
    "dates as numbers": table(c=DATE.strftime("%Y%m%d")),
    "dates that recur": table(c=DATE[PERSON].strftime("%Y-%m-%d")),
    "times": table(c=[f"{day % 24}:{day % 60:02}" for day in DAY]),
    "a pressure": table(c=[f"{100 + day % 61}/{60 + day % 37}" for day in DAY]),
    "a run": table(kelvin=np.arange(200, 800)),
    "capitals": table(c=np.array(["AA", "Aa", "aa"])[PERSON % 3]),
    "capitals of two genes": table(c=np.array(["AABB", "AaBb", "aabb"])[PERSON % 3]),
    "a record's number": visits("mrn", 4_000_000 + 7919 * PERSON),
    "that, with noisy labels": visits("mrn", 1 + PERSON, flipped=0.1),
    "a name": visits("who", [f"Ann {person * 37 % 101:x}z" for person in PERSON]),
    "a subject and a take": visits("file", [f"S{p:02}_{i % 6}.wav" for i, p in enumerate(PERSON)]),
    "the same as an id": visits("id", [f"S{p:02}-{i % 6}" for i, p in enumerate(PERSON)]),
    "a store's id": table(store_id=PERSON % 30),
    "the target again": table(c=1.8 * table()["label"] + 32),
    "copies": table().iloc[PERSON],
    "copies behind a counter": table().iloc[PERSON].assign(n=range(ROWS)),
    "many at once": visits("mrn", 7919 * PERSON).assign(
        heat=np.where(RARELY, -9999, AMOUNT),
        n=range(ROWS),
        **{"born, about": DATE, "$debt's": np.where(RARELY, "-", AMOUNT)},
    ),
}


@pytest.mark.parametrize("name", IN_DOUBT)
def test_every_choice_of_a_refusals_flags_loads_and_loses_no_other_column(command, name):
    frame = IN_DOUBT[name].assign(spare=AMOUNT[0])
    offered = answers(frame, "--ignore_columns=spare")
    assert all(offered)
    for choice in itertools.islice(
        itertools.product(*offered), 0, None, 1 + 6 * (offered[3:] > [])
    ):
        data = loaded(frame, "--ignore_columns=spare", *itertools.chain(*choice))
        kept = {name.partition("=")[0] for name in data.columns}
        unused = " ".join(
            f for f in itertools.chain(*choice) if re.match("--(ignore|group)_col", f)
        )
        assert {"a", "b"} <= kept and "spare" not in kept
        assert all(name in unused for name in set(frame) - kept - {"label", "spare", "id"})


@pytest.mark.parametrize("filled", [np.array(["pay", "move", "other"])[DAY % 3], AMOUNT])
def test_a_column_that_only_one_class_has_filled_is_asked_about(command, filled):
    left = PERSON % 4 == 0
    frame = table(
        label=np.where(left, "left", "stayed"), why=np.where(left, filled.astype(str), "")
    )
    assert answers(frame, "--task=classification")[0][0] == ["--ignore_columns=why"]


def test_one_refusal_has_every_doubt(command):
    assert len(answers(IN_DOUBT["many at once"])) == 5


AS_WRITTEN = {
    "troponin": np.where(RARELY, 100 * AMOUNT, AMOUNT / 5),
    "NO": RNG.gamma(2, 15, ROWS).round(),
    "user": AMOUNT.round(),
    "specimen": PERSON % 7,
    "ID": AMOUNT,
    "glucose": np.append(99, 2 * AMOUNT[1:].round()),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_numbers_that_are_the_signal_are_kept_whatever_their_name_or_size(command, name):
    values = AS_WRITTEN[name]
    data = loaded(
        table(**{name: values, "label": values + RNG.normal(0, 0.2 * values.std(), ROWS)})
    )
    assert_allclose(values_of(data, name), values)
    assert data.examples.groups is None


def test_a_few_categories_are_kept_however_long_their_names(command):
    kind = PERSON % 24
    names = [f"Manufacture of the goods of kind {k} and of related products" for k in kind]
    data = loaded(table(industry=names, label=kind * 7 % 24 + RNG.normal(0, 2.5, ROWS)))
    assert data.features == 2 + 24


@pytest.mark.parametrize(
    ("spellings", "more", "count"),
    [
        (["Yes", "yes", "YES", "No", "no"], [], 2),
        (["Male", "MALE", "New York", "new york"], [], 2),
        (["CO", "Co", "Na", ""], ["--text_columns=c"], 4),
        (["Yes", "yes"], ["--text_columns=c"], 2),
    ],
)
def test_words_ignore_capitals_and_text_columns_do_not(command, spellings, more, count):
    data = loaded(table(c=np.array(spellings)[PERSON % len(spellings)]), *more)
    assert data.features == 2 + count


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (DATE.strftime("%d/%m/%Y"), DAY),
        (DATE.strftime("%m/%d/%Y"), DAY),
        (DATE.strftime("%B %d, %Y"), DAY),
        (DATE.strftime("%Y%m%d"), DAY),
        (DATE.strftime("%Y-%m-%d 12:00"), DAY + 0.5),
        (np.where(RARELY, "-", AMOUNT), np.where(RARELY, 0, AMOUNT)),
        (np.where(RARELY, "0", [f"{v} kg" for v in AMOUNT]), np.where(RARELY, 0, AMOUNT)),
        (np.where(RARELY, " $-  ", [f"${v}" for v in AMOUNT]), np.where(RARELY, 0, AMOUNT)),
        (
            [f"{1 + d % 9},{d % 100:02},442" for d in DAY],
            (1 + DAY % 9) * 1e5 + DAY % 100 * 1e3 + 442,
        ),
        ([f"-${v}" for v in AMOUNT], -AMOUNT),
        (np.where(RARELY, 999, AMOUNT), np.where(RARELY, 999, AMOUNT)),
    ],
)
def test_a_column_of_numbers_holds_what_was_meant_and_new_rows_are_read_alike(
    command, written, meant
):
    data = loaded(table(c=written), "--number_columns=c")
    assert_allclose(values_of(data, "c"), meant)
    table(c=written)[5:9].to_csv("new.csv", index=False)
    assert_allclose(data.preprocessing.read("new.csv")["c"], meant[5:9])


@pytest.mark.parametrize(
    "written",
    [
        [f"{1 + day % 12}/{1 + day % 11}/2024" for day in DAY],
        [f"{v}{'kg' if v > 50 else 'g'}" for v in AMOUNT],
    ],
)
def test_what_has_two_readings_as_numbers_is_never_read_so(command, written):
    assert "--number_columns=c" not in str(answers(table(c=written)))
    with pytest.raises(jd.InputError, match="column 'c' holds"):
        loaded(table(c=written), "--number_columns=c")


def test_a_declared_gap_is_an_empty_cell_in_training_and_in_prediction(command):
    coded, empty = (table(c=np.where(RARELY, cell, AMOUNT)) for cell in (-9999, np.nan))
    assert_array_equal(loaded(empty).train.x, loaded(coded, "--missing_values=-9999").train.x)
    study = ["--dataset=t.csv", "--task=regression", "--model=linear", "--epochs=1", "--nofigures"]
    assert command("run", *study, "--missing_values=-9999", "--workdir=w")[0] == 0
    predict = ["predict", "w", "--input=new.csv", "--output=y.csv"]
    Path("new.csv").write_text("a,b,c\n0,0,-9999.0\n0,0,\n0,0,60\n0,0,-999\n")
    status, output = command(*predict)
    assert status == 2
    assert "'c' holds -999 (first at row 3" in output
    assert command(*predict, "--missing_values=-999")[0] == 0
    code, gap, number, other_code = pd.read_csv("y.csv")["prediction"]
    assert code == gap == other_code != number


def test_a_gap_that_is_also_a_class_or_another_columns_value_is_said_so(command):
    frame = table(c=np.where(RARELY, "none", AMOUNT), label=np.where(DAY % 2, "none", "mild"))
    ((flags_for_a_gap, _),) = answers(frame, "--task=classification")
    assert loaded(frame, "--task=classification", *flags_for_a_gap).classes == ("mild", "none")
    with pytest.raises(jd.InputError, match="marks a gap, also in 'price'"):
        loaded(table(c=np.where(RARELY, 999, AMOUNT), price=np.append(999, DAY[1:] % 2000)))


def test_a_test_files_cell_changes_no_training_value():
    train, test = table(c=np.append(5000, AMOUNT[1:]))[:500], table(c=AMOUNT)[500:]
    plain, spiked = (
        jd.load_dataset(train, test_file=rows, task="regression", validation=False)
        for rows in (test, test.assign(c=np.append(4000, AMOUNT[501:])))
    )
    assert_array_equal(plain.train.x, spiked.train.x)
    assert values_of(plain, "c")[0] == 5000
    with pytest.raises(jd.InputError, match="--missing_values=-9999"):
        jd.load_dataset(train, test_file=test.assign(c=-9999), task="regression")


@pytest.mark.parametrize("name", ["a record's number", "a subject and a take"])
def test_the_offered_group_keeps_people_on_one_side(command, name):
    (group, *_), *_ = answers(IN_DOUBT[name])
    sides = loaded(IN_DOUBT[name], *group).examples.rows(None, 1).values()
    assert sum(len(set(PERSON[rows])) for rows in sides) == 100


@pytest.mark.parametrize("columns", [56, 64])
def test_marks_are_no_pixels(columns):
    frame = pd.DataFrame(RNG.integers(101, size=(ROWS, columns - 1))).assign(tutored=DAY % 2)
    data = jd.load_dataset(frame.assign(label=AMOUNT), task="regression")
    assert_allclose(data.train.x.std(axis=0), 1, rtol=1e-4)


def test_a_column_that_gives_any_of_many_targets_is_found():
    targets = pd.DataFrame(RNG.normal(size=(ROWS, 40))).add_prefix("y")
    frame = table(c=-targets["y37"]).join(targets)
    with pytest.raises(jd.InputError, match="'c' alone gives"):
        jd.load_dataset(frame, task="regression", label_columns=list(targets))


def test_a_last_row_whose_category_is_called_average_stays(command):
    data = loaded(table(rating=[*["good", "poor"] * 299, "good", "Average"]))
    assert len(data.examples.targets) == ROWS


def test_arrays_are_asked_and_never_changed():
    x = np.column_stack([AMOUNT, np.where(RARELY, -9999, DAY % 50)])
    with pytest.raises(jd.InputError, match=r"(?s)'1' holds -9999.*--number_columns=1"):
        jd.Dataset.from_arrays(x, DAY % 2)
    assert_array_equal(
        jd.Dataset.from_arrays(x, DAY % 2, number_columns=[1]).examples.xs["train"], x
    )


def test_a_folder_of_format_4_reads_as_it_was_trained_and_names_what_it_blanked(command):
    shutil.copytree(Path(__file__).parent / "fixtures/release_4", ".", dirs_exist_ok=True)
    predict = ["predict", "table", "--input=table.csv", "--output=y.csv"]
    status, output = command(*predict)
    assert status == 2
    assert "'heat' holds -9999" in output and "'load' holds 4321" in output
    assert command(*predict, "--missing_values=-9999", "--missing_values=4321")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("y.csv"), pd.read_csv("predicted.csv"), atol=1e-4)
