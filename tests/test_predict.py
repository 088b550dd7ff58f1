"""Regression, and predictions for new rows."""

import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxdrop as jd
from jaxdrop.cli.main import main

pytestmark = pytest.mark.usefixtures("no_figures")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"a": RNG.normal(5, 3, 100), "b": RNG.normal(size=100), "kind": ["x", "y"] * 50}
)
PRICE = (
    1000 + 30 * TABLE["a"] - 50 * TABLE["b"] + 80 * (TABLE["kind"] == "x") + RNG.normal(0, 9, 100)
)


def studied(folder, table, *flags):
    table.to_csv(folder / "t.csv", index=False)
    common = [
        "--model=linear",
        "--batch_size=full",
        "--epochs=200",
        "--eval_every=200",
        "--num_seeds=3",
    ]
    arms = ["--arm=plain", "--arm=noisy:keep=0.8", "--learning_rate=0,0.1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxdrop.analysis.figures.all_figures", lambda *_: ())
        assert not main(
            ["run", f"--dataset={folder}/t.csv", f"--workdir={folder}/out", *common, *arms, *flags]
        )
    return folder / "out"


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    return studied(
        tmp_path_factory.mktemp("regression"), TABLE.assign(label=PRICE), "--task=regression"
    )


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    labels = np.where(PRICE > 1190, "=dear", "cheap, really")
    return studied(tmp_path_factory.mktemp("classes"), TABLE.assign(label=labels))


def split_rows(workdir, **options):
    return jd.load_dataset(workdir.parent / "t.csv", **options).examples.rows(None, 1)


def test_the_linear_model_reaches_least_squares_in_the_targets_own_units(regression):
    rows = split_rows(regression, task="regression")
    x = np.column_stack([TABLE["a"], TABLE["b"], TABLE["kind"] == "x", np.ones(100)])
    best = x[rows["test"]] @ np.linalg.lstsq(x[rows["train"]], PRICE[rows["train"]])[0]
    results = jd.load_results(regression)
    run = results.run(arm="plain", learning_rate=0.1, seed=1)
    assert_allclose(run.predictions, best, atol=0.02)
    assert_allclose(run.targets, PRICE[rows["test"]], rtol=1e-6)
    assert_allclose(
        run.history["test_rmse"], np.sqrt(np.mean((best - run.targets) ** 2)), rtol=1e-3
    )
    assert "test_error" not in run.history
    assert [(c.verdict, c.covers) for c in jd.report(results).comparisons] == [
        ("worse", "examples")
    ]


def test_the_mlp_is_near_the_published_rmse_on_the_yacht_data(command, optimised):
    path = (
        Path(__file__).parents[1]
        / os.environ.get("JAXDROP_TEST_UCI", "../shared/data/uci")
        / "yacht.csv"
    )
    if not path.exists():
        pytest.skip("The UCI sets are absent: set JAXDROP_TEST_UCI to a folder with yacht.csv")
    flags = [
        "--hidden=50",
        "--keep=1",
        "--optimizer=adamw",
        "--learning_rate=0.02",
        "--schedule=cosine",  # At a constant rate, the last step's score depends on rounding.
        "--batch_size=full",
    ]
    target = f"--label_column={pd.read_csv(path).columns[-1]}"
    status, output = command(
        "run",
        f"--dataset={path}",
        target,
        "--task=regression",
        *flags,
        "--epochs=1500",
        "--workdir=out",
    )
    assert status == 0, output
    assert jd.load_results("out").run().history["test_rmse"][-1] < 1.2  # Least squares has 9.


def test_monte_carlo_gives_a_mean_a_spread_and_the_mixtures_log_likelihood(regression):
    model = jd.load_classifier(
        jd.load_results(regression).run(arm="noisy", learning_rate=0.1, seed=1)
    )
    answer = model.predict(TABLE, key=jax.random.key(0), samples=300)
    terms = model.preprocessing(TABLE) * model.state.params["layer_0"]["kernel"][:, 0]
    spread = np.sqrt(0.8 * 0.2 * (terms**2).sum(axis=1)) * model.preprocessing.target_divisor
    assert_allclose(answer.spread, spread, rtol=0.25)
    assert (np.abs(answer.labels - model.predict(TABLE).labels) < 0.25 * spread).all()
    density = stats.norm(answer.passes, 20).pdf(PRICE).mean(axis=0)
    assert_allclose(answer.log_likelihood(PRICE, 1 / 400), np.log(density), rtol=1e-5)


@pytest.mark.parametrize("task", ["classes", "regression"])
def test_on_the_test_rows_predictions_equal_the_stored_ones(task, request, command):
    workdir = request.getfixturevalue(task)
    rows = split_rows(workdir, task=task.replace("classes", "classification"))["test"]
    TABLE.iloc[rows, ::-1].assign(extra="?").to_csv("new.csv", index=False)
    stored = [
        jd.load_results(workdir).run(arm="noisy", learning_rate=0.1, seed=s).predictions
        for s in (1, 2, 3)
    ]
    for flags, expected in ((["--seed=2"], stored[1]), ([], np.mean(stored, axis=0))):
        assert (
            command("predict", workdir, "--input=new.csv", "--output=y.csv", "--arm=noisy", *flags)[
                0
            ]
            == 0
        )
        found = pd.read_csv("y.csv")
        assert (found.columns[0], found.columns[-1]) == ("prediction", "spread")
        assert (found["spread"] > 0).any() == (not flags)
        if task == "regression":
            assert_allclose(found["prediction"], expected, rtol=1e-5)
        else:
            assert_allclose(found.iloc[:, 1:3], expected, atol=1e-5)
            assert list(found["prediction"]) == [
                ("'=dear", "cheap, really")[i] for i in expected.argmax(1)
            ]


def test_gaps_and_unseen_values_are_warned_of_and_a_missing_column_is_named(classes, command):
    Path("new.csv").write_text("kind,b,a\nz,0,9\nx,,1\n")
    status, output = command("predict", classes, "--input=new.csv", "--output=y.csv")
    assert (status, len(pd.read_csv("y.csv"))) == (0, 2)
    assert "'b' has 1 empty cell," in output
    assert "'kind' has 1 unseen value ('z')" in output
    Path("new.csv").write_text("kind,a\nx,1\n")
    status, output = command("predict", classes, "--input=new.csv", "--output=z.csv")
    assert status == 2
    assert not (Path("z.csv").exists())
    assert "no column named 'b'" in output


def test_an_ensemble_takes_a_dataframe_and_samples_add_uncertainty(classes):
    ensemble = jd.load_ensemble(classes, arm="noisy")
    assert ensemble.label == "noisy learning_rate=0.1"
    still, sampled = (ensemble.predict(TABLE, samples=samples) for samples in (None, 20))
    assert np.mean((still.labels == "=dear") == (PRICE > 1190)) > 0.9
    assert sampled.spread.mean() > 3 * still.spread.mean() > 0


def test_new_rows_are_read_as_the_training_file_was_and_a_large_offset_loses_nothing(command):
    thousands = np.arange(40) * 7 % 9 + 1
    rows = (f"{1_700_000_000 + 10 * n}\t{n}.000\t{i % 7},5\n" for i, n in enumerate(thousands))
    Path("t.tsv").write_text("".join(rows))
    flags = [
        "--noheader",
        "--label_column=1",
        "--task=regression",
        "--model=linear",
        "--workdir=out",
    ]
    flags.append("--feature_columns=2,3")  # The first is the target in other units.
    assert command("run", "--dataset=t.tsv", *flags, "--epochs=150", "--learning_rate=0.1")[0] == 0
    assert 0 < jd.load_results("out").run().history["test_rmse"][-1] < 0.1
    for text in ("5.000\t3\n8.000\t3\n", "0\t5000\t0.5\n0\t8000\t0.5\n"):
        Path("new.tsv").write_text(text)
        assert command("predict", "out", "--input=new.tsv", "--output=y.csv")[0] == 0
        assert_allclose(pd.read_csv("y.csv")["prediction"] - 1_700_000_000, [50, 80], atol=0.1)
    Path("new.tsv").write_text("1\t2\t3\t4\n")
    assert (
        "4 columns and no header"
        in command("predict", "out", "--input=new.tsv", "--output=y.csv")[1]
    )
