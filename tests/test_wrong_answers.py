"""Ways to get a confident wrong answer from a model, a metric or a folder. None may stay silent."""

import dataclasses
import json
from pathlib import Path

import frozen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import jaxdrop as jd

pytestmark = pytest.mark.usefixtures("no_figures", "reused_programs")
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 3))
NUMBERS = jd.Dataset.from_arrays(X, 10 * X[:, 0], task="regression")
TABLE = pd.DataFrame(
    {"a": X[:, 0], "b": np.where(X[:, 1] > 1, np.nan, X[:, 1]), "label": X[:, 0] > 0}
)


def linear(data, **parts):
    model = jd.softmax(data.features, data.num_classes)
    return jd.Recipe(
        **{"model": model, "optimizer": jd.momentum(0.05), "batch_size": "full"} | parts
    )


@pytest.mark.parametrize("positive", [0, 1, 2])
def test_a_one_logit_models_metrics_follow_its_positive_class(positive):
    data, metrics = toy.data(), {"auc": jd.auc, "calibration": jd.calibration}
    recipe = linear(
        data,
        model=jd.logistic(4, positive_class=positive, init=jax.nn.initializers.normal(1)),
        metrics=metrics,
    )
    state = jax.jit(jd.init_state)(KEY, recipe)
    found = jax.jit(jd.evaluate)(state, recipe, data.test)
    p, is_positive = (
        np.asarray(jax.jit(jd.predict)(state, recipe, data.test.x)),
        data.test.labels == positive,
    )
    assert_allclose(found["auc"], roc_auc_score(is_positive, p), atol=1e-6)
    confidence = np.maximum(p, 1 - p)
    gaps = np.bincount(
        np.ceil(15 * confidence).astype(int), ((p > 0.5) == is_positive) - confidence
    )
    assert_allclose(found["calibration"], np.abs(gaps).sum() / len(p), atol=1e-5)


def recall(logits, labels):
    return jnp.mean(logits.argmax(axis=1) == 1, where=labels == 1)


@pytest.mark.parametrize("metric", ["auc", "recall"])
def test_a_metric_that_is_undefined_on_a_split_is_refused_before_training(metric):
    labels = np.arange(90) % 2
    data = jd.Dataset.from_arrays(
        X, labels, -X, labels, x_validation=2 * X[:9], y_validation=np.zeros(9, int)
    )
    with pytest.raises(
        jd.InputError, match=f"{metric} is undefined on the validation split.*one class"
    ):
        toy.plan(
            None, build=lambda d: linear(d, metrics={"recall": recall}), dataset=data, metric=metric
        )


def test_an_unknown_metric_lists_those_that_can_be_had():
    with pytest.raises(jd.InputError, match="loss, error, calibration, auc"):
        toy.plan(None, metric="f1")


def test_a_regression_with_its_own_error_keeps_its_rmse():
    model = dataclasses.replace(jd.softmax(3, 1), error=lambda y, t: jnp.abs(y[:, 0] - t) > 0.5)
    results = jd.sweep(
        lambda d: linear(d, model=model), jd.grid(arm=["a", "b"]), NUMBERS, seeds=2, epochs=2
    )
    run = results.runs[0]
    assert_allclose(
        run.history["test_rmse"][-1],
        np.sqrt(np.mean((run.predictions - run.targets) ** 2)),
        rtol=1e-5,
    )
    assert "identical in test RMSE" in jd.report(results).text
    assert "identical in test error" in jd.report(results, metric="error").text


def with_loss(loss):
    return {"model": dataclasses.replace(jd.softmax(3, 1), loss=loss)}


@pytest.mark.parametrize(
    "parts",
    [
        with_loss(lambda y, t: jnp.abs(y - t)),
        with_loss(lambda y, t: jnp.mean((t - y) ** 2, axis=-1)),
        with_loss(jax.jit(lambda y, t: jnp.maximum(y * t, 0).mean())),
        {"model": dataclasses.replace(jd.softmax(3, 1), error=lambda y, t: jnp.abs(y - t) > 1)},
        {"metrics": {"mae": lambda y, t: jnp.mean(jnp.abs(y - t))}},
        {
            "objective": lambda forward, _, batch: (
                jnp.mean((forward(batch[0])[0] - batch[1]) ** 2),
                {},
            )
        },
    ],
)
def test_outputs_that_broadcast_against_targets_are_refused(parts):
    with pytest.raises(jd.InputError, match=r"broadcasts to.*outputs\[:, 0\]"):
        toy.plan(None, build=lambda data: linear(data, **parts), dataset=NUMBERS)


def test_a_metric_over_pairs_of_examples_is_no_slip():
    def concordance(y, t):
        return jnp.mean((y > y[:, 0]) == (t[:, None] > t))

    assert jd.Metric(function=concordance)(X[:, :1], X[:, 0]) == 1


def test_multi_steps_passes_the_loss_on():
    recipe = linear(toy.data(), optimizer=optax.MultiSteps(optax.polyak_sgd(0.5), 1))
    alone = dataclasses.replace(recipe, optimizer=optax.polyak_sgd(0.5))
    ends = [
        jax.jit(jd.train_step)(jd.init_state(KEY, r), r, toy.data().train)[0].params
        for r in (recipe, alone)
    ]
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), *ends)


def test_too_many_samples_meet_a_stated_limit():
    recipe = toy.build(toy.data())
    with pytest.raises(jd.InputError, match="limit of 100,000"):
        jd.predict(jd.init_state(KEY, recipe), recipe, X, key=KEY, samples=10**10)
    run = jd.load_results(frozen.FOLDER / "table").run(arm="masked", seed=1)
    with pytest.raises(jd.InputError, match="limit of 100,000"):
        jd.load_classifier(run).predict(
            pd.read_csv(frozen.FOLDER / "table.csv"), key=KEY, samples=10**10
        )


def two_floats(data, a, b, **parts):
    return linear(data, **{"noise": jd.bernoulli(a), "optimizer": jd.momentum(b)} | parts)


@pytest.mark.parametrize(
    "changed",
    [
        lambda data, a, b: two_floats(data, b, a),
        lambda data, a, b: two_floats(
            data,
            a,
            b,
            model=dataclasses.replace(jd.softmax(4, 3), error=lambda y, t: y.argmin(1) != t),
        ),
        lambda data, a, b: two_floats(
            data, a, b, noise=dataclasses.replace(jd.bernoulli(a), mean=lambda _: (1.0,))
        ),
        lambda data, a, b: two_floats(
            data, a, b, scored_params=lambda s: optax.tree.scale(2, s.params)
        ),
    ],
    ids=["swapped", "error", "mean mask", "scored weights"],
)
def test_a_build_whose_meaning_changed_is_refused(tmp_path, changed):
    points = [{"a": 0.9, "b": 0.2}]
    jd.sweep(two_floats, points, toy.data(), seeds=1, epochs=1, workdir=tmp_path)
    assert toy.plan(tmp_path, points, build=lambda data, a, b: two_floats(data, a, b), seeds=2).jobs
    with pytest.raises(jd.InputError, match="cannot be compared"):
        toy.plan(tmp_path, points, build=changed, seeds=2)


def test_a_damaged_shorter_run_stays_until_its_own_sweep_redoes_it(tmp_path):
    before = toy.sweep(tmp_path, epochs=3).runs[0].params
    (short,) = tmp_path.glob("chunks/*")
    short.write_bytes(short.read_bytes()[:-9] + b"\xff" * 9)
    with pytest.warns(jd.JaxdropWarning):
        toy.sweep(tmp_path, epochs=6)
    assert short.exists()
    with pytest.warns(jd.JaxdropWarning, match=short.name):
        after = toy.sweep(tmp_path, epochs=3).runs[0].params
    jax.tree.map(assert_array_equal, before, after)


@pytest.mark.parametrize("name", ["folds/2.json", "folds/2.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:9], lambda b: b.replace(b"0", b"1"), None],
    ids=["cut", "altered", "missing"],
)
def test_damaged_preprocessing_is_named_and_rebuilt_by_a_rerun(tmp_path, name, damage):
    def sweep():
        return jd.sweep(
            lambda data: linear(data),
            [{}],
            jd.load_dataset(TABLE),
            folds=2,
            epochs=1,
            workdir=tmp_path,
        )

    run, before, path = sweep().run(seed=2), toy.contents(tmp_path), tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(jd.InputError, match=rf"{path.name} is (damaged|missing).*again"):
        jd.load_classifier(run, lambda data: linear(data))
    sweep()
    assert toy.contents(tmp_path) == before


def test_replaying_a_grown_study_rebuilds_all_of_it_from_another_directory(command, monkeypatch):
    TABLE.to_csv("t.csv", index=False)
    common = [
        "run",
        "--dataset=t.csv",
        "--model=softmax",
        "--epochs=1",
        "--batch_size=full",
        "--workdir=w",
    ]
    assert command(*common, "--arm=a", "--num_seeds=2")[0] == 0
    assert command(*common, "--arm=b:momentum=0.5", "--seeds=2,3")[0] == 0
    assert Path("w/report.html").read_text().count("--workdir=runs/replay") == 2
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert command("run", "--flagfile=../w/flags.txt", "--workdir=again")[0] == 0
    assert Path("again/results.csv").read_text() == Path("../w/results.csv").read_text()


def test_an_old_folder_with_the_wrong_auc_opens_with_a_warning(command):
    TABLE.to_csv("t.csv", index=False)
    flags = [
        "run",
        "--dataset=t.csv",
        "--model=logistic",
        "--metric=auc",
        "--epochs=1",
        "--batch_size=full",
    ]
    for positive in ("True", "False"):
        assert command(*flags, f"--positive_class={positive}", f"--workdir={positive}")[0] == 0
        path = Path(positive, "manifest.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
        assert ("took label 1" in command("report", positive)[1]) == (positive == "False")


def test_an_old_folders_signatures_count_only_under_the_version_that_traced_them(tmp_path):
    path = toy.sweep(tmp_path / "new").workdir / "manifest.json"
    fields = json.loads(path.read_text())
    (signature,) = fields["signatures"].values()
    signature["model or training"] = "another"
    path.write_text(json.dumps(fields))
    with pytest.raises(jd.InputError, match="another model or training"):
        toy.sweep(path.parent)
    signature["libraries"] = "older"
    path.write_text(json.dumps(fields))
    assert len(toy.sweep(path.parent).runs) == 6


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--model=softmax", "--arm=a:noise=gaussian"], "drops nothing unless it has a keep"),
        (["--model=softmax", "--update=masked"], "drops nothing unless it has a keep"),
        (["--model=net.py:make", "--arm=a:hidden=8"], "would not get its value"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(command, flags, said):
    Path("net.py").write_text("def make(data, hidden=64): ...")
    status, output = command("run", "--dataset=iris", "--dry_run", *flags)
    assert status == 2
    assert said in output
