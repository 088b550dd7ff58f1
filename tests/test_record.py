"""The standard methods' recorded runs: when they are used, and whether they still hold."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxdrop as jd
from experiments import references
from jaxdrop import record
from jaxdrop.cli import flags, suite
from jaxdrop.data.splits import splits_of
from jaxdrop.settings import bundled
from jaxdrop.settings.methods import METHODS
from jaxdrop.store.ranges import drawn

pytestmark = pytest.mark.usefixtures("no_figures")

THREE = ("haberman", "pima", "yacht")
RECORDED = {*METHODS, "longer", "linear", "trees"}
SHORT = "--arm=short:min_steps=none"  # An arm's own settings leave the record alone.
TRICK = """import dataclasses
def halved(recipe):
    return dataclasses.replace(recipe, transform=lambda key, batch: (batch[0] / 2, batch[1]))
"""


def suite_of(*names):
    lines = bundled.suite_file("tables").read_text().splitlines()
    kept = [line for line in lines if line.startswith("--") or line.split()[0] in names]
    Path("few.suite").write_text("\n".join(kept))
    return "--suite=few.suite"


def planned(*arguments):
    """The arms that would train on one table, and those that would be recorded."""
    own = suite.suite_arguments(flags.parse("run", [suite_of("haberman"), *arguments]))["data"]
    methods = own["haberman"].get("recorded", {"methods": []})["methods"]
    return {p["arm"] for p in own["haberman"]["points"]}, {m["point"]["arm"] for m in methods}


def chosen_tests(name, arm, trials=16):
    validation, test = record.scores(name)[arm][:, :trials].transpose(2, 0, 1)
    return test[np.arange(len(test)), np.nanargmin(validation, axis=1)]


@pytest.mark.parametrize(
    "flag",
    [
        *("--norecorded", "--hidden=32", "--learning_rate=0.1", "--input_keep=0.9", "--mixup=0.1"),
        *("--trials=20", "--metric=loss", "--precision=bfloat16"),
        *("--select=best", "--scale=unit", "--nogroup_copies"),
        *("--arm=plain:hidden=32", "--optimizer=adamw"),
    ],
)
def test_the_record_is_not_used_under_any_other_setting(command, flag):
    assert planned("--arm=sam", flag) == ({"plain", "sam"}, set())


@pytest.mark.parametrize(
    ("arguments", "trained"),
    [
        (["--arm=sam", "--activation=relu", "--margin=1", "--nosave_weights"], set()),
        (["--arm=sam", "--trials=8", "--track=grad_norm"], set()),
        (["--baseline=adamw", "--arm=sam+mixup"], {"sam+mixup"}),
        (["--arm=sam:radius=0.1", "--arm=wide:hidden=128"], {"sam", "wide"}),
    ],
)
def test_only_the_arms_that_the_record_lacks_train(command, arguments, trained):
    assert planned(*arguments) == (trained, RECORDED - trained)


def test_a_table_that_is_not_the_recorded_one_is_refused_by_name(command, monkeypatch):
    monkeypatch.setitem(record.index()["pima"], "checksum", "another")
    status, output = command("run", suite_of("pima"))
    assert status == 2, output
    assert "The data of pima has changed" in output


@pytest.mark.parametrize("trials", [16, 4])
def test_the_record_alone_gives_a_leaderboard_without_training(command, steps, trials):
    flags = [f"--trials={trials}", "--workdir=w", "--nofigures"]
    status, output = command("run", suite_of(*THREE), *flags)
    assert status == 0, output
    assert not steps
    assert len(re.findall(r"(?m)^\w+ .* recorded$", output)) == 16
    assert len(re.findall(r"(?m)^\w+ .* reference$", output)) == 3
    scores = pd.read_csv("w/by_dataset.csv").set_index(["dataset", "arm"])
    for name in THREE:
        floor = 0.05 * scores.loc[(name, "plain"), "trivial"]
        means = {arm: chosen_tests(name, arm, trials).mean() for arm in record.scores(name)}
        plain = means.pop("plain")
        for arm, mean in means.items():
            effect = np.log((mean + floor) / (plain + floor))
            assert scores.loc[(name, arm), "effect"] == pytest.approx(effect, abs=1e-6)
    assert "only recorded runs" in command("report", "w/yacht")[1]


def test_more_seeds_train_the_baseline_on_those_alone_and_keep_the_recorded_rows(command):
    arguments = ["run", suite_of("haberman"), "--trials=2", "--workdir=w", "--nofigures", SHORT]
    found = []
    for seeds in (5, 10):
        status, output = command(*arguments, f"--num_seeds={seeds}")
        assert status == 0, output
        found.append(pd.read_csv("w/profile.csv").set_index("arm"))
    runs = jd.load_results("w").runs
    assert {run.seed for run in runs if run.settings["arm"] == "plain"} == {6, 7, 8, 9, 10}
    before, after = (table["high"] - table["low"] for table in found)
    assert after["short"] < before["short"]
    pd.testing.assert_frame_equal(*(table.drop("short") for table in found))


@pytest.mark.filterwarnings("ignore:2 trials are few")
def test_judge_gives_the_commands_numbers(command):
    Path("mine.py").write_text(TRICK)
    arguments = [suite_of("haberman"), "--trials=2", "--workdir=w", "--nofigures"]
    status, output = command("run", *arguments, "--arm=mine:trick=mine.py:halved")
    assert status == 0, output
    cell = {}
    exec(TRICK, cell)  # Like a notebook's cell, it has no file.
    report = jd.judge({"mine": cell["halved"]}, suite="few.suite", trials=2, figures=False)
    typed = pd.read_csv("w/comparisons.csv").set_index("arm")
    assert report.to_dataframe().set_index("arm")["mean"].to_dict() == pytest.approx(
        typed["mean"].to_dict()
    )
    assert typed.loc["mine", "mean"] != 0
    assert "mine" in report._repr_html_()


def test_the_references_are_chosen_from_as_many_trials_on_the_rows_of_the_nets():
    data = jd.load_dataset("table:yacht", folds=5, validation_share=0.25)
    recorded = record.scores("yacht")
    assert recorded["linear"].shape == recorded["trees"].shape == recorded["plain"].shape
    for seed, trial in ((1, 1), (4, 9)):
        fold = splits_of(data).for_seed(seed)
        penalty = drawn(references.point("linear") | {"trial": trial}, seed)["penalty"]
        x, y = (part.astype(float) for part in fold.train)
        centred = x - x.mean(0)
        w = np.linalg.solve(centred.T @ centred + penalty * np.eye(x.shape[1]), centred.T @ y)
        errors = [(s.x - x.mean(0)) @ w + y.mean() - s.labels for s in (fold.validation, fold.test)]
        expected = [np.sqrt(np.mean(e**2)) * fold.preprocessing.target_divisor for e in errors]
        assert recorded["linear"][seed - 1, trial - 1] == pytest.approx(expected, rel=1e-3)
    again = references.scores("trees", data, [2], 2)
    assert again == pytest.approx(recorded["trees"][1:2, :2], rel=0.05)


def test_a_trained_arm_joins_the_recorded_ones_and_is_adjusted_apart(command, monkeypatch):
    status, output = command("run", suite_of(*THREE), SHORT, "--workdir=w", "--nofigures")
    assert status == 0, output
    assert re.search(r"(?m)^short .* trained$", output)
    results = jd.load_results("w")
    assert {run.settings["arm"] for run in results.runs} == {"short"}

    budget = pd.read_csv("w/budget.csv").set_index("arm").loc["short"]
    assert budget["trials"].tolist() == [1, 2, 4, 8, 16]
    assert {"short", "sam"} < set(pd.read_csv("w/settings.csv")["arm"])
    (alone,) = jd.report(jd.load_results("w/pima"), figures=False).comparisons
    assert (alone.label, alone.baseline) == ("short", "plain")

    # The folder has its own copy, so a later release's record cannot change it.
    monkeypatch.setattr(record, "scores", None)
    found = {c.label: c for c in jd.report(results, figures=False).comparisons}
    own = found.pop("short")
    assert own.p_value == pytest.approx(stats.ttest_1samp([*own.differences.values()], 0).pvalue)
    least = min((c for c in found.values() if c.difference), key=lambda c: c.difference.p_value)
    assert least.p_value == pytest.approx(min(17 * least.difference.p_value, 1))
    assert jd.report(results, baseline="adamw", figures=False).comparisons[0].baseline == "adamw"
    assert "have only their last" in command("report", "w", "--metric=loss")[1]


def test_another_width_trains_the_baseline_and_shows_no_recorded_row(command):
    narrow = [suite_of("haberman"), "--hidden=4", "--min_steps=none", "--nofigures"]
    status, output = command("run", *narrow, "--arm=short:epochs=2", "--workdir=w")
    assert status == 0, output
    assert "recorded" not in output
    assert "record is for other settings" in output
    assert {run.settings["arm"] for run in jd.load_results("w").runs} == {"plain", "short"}
    status, output = command("run", suite_of("haberman"), "--workdir=w")
    assert status == 2, output
    assert "hidden of arm 'plain'" in output


def test_a_quick_try_grows_into_the_whole_command_in_one_folder(command):
    for more in (["--trials=8"], []):
        status, output = command("run", suite_of(*THREE), "--nofigures", *more)
        assert status == 0, output
    assert "with 16 trials each" in output
    assert len(list(Path("runs").iterdir())) == 1


def test_tables_without_a_trained_arm_still_count_and_a_changed_method_is_not_pooled(command):
    assert command("run", suite_of(*THREE), "--workdir=w", "--nofigures")[0] == 0
    status, output = command("run", suite_of("haberman"), SHORT, "--workdir=w", "--nofigures")
    assert status == 0, output
    assert "short is not compared on pima, yacht" in output
    assert pd.read_csv("w/comparisons.csv").set_index("arm")["pairs"]["sam"] == 3
    assert set(jd.load_results("w").to_dataframe()["dataset"]) == {"haberman"}
    status, output = command("run", suite_of("haberman"), "--arm=sam:radius=1", "--workdir=w")
    assert status == 2, output
    assert "would not be one method" in output


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(("table", "arm"), [("pima", "dropout"), ("yacht", "sam")])
def test_a_sample_of_the_record_still_holds_when_it_is_trained_again(command, table, arm):
    """Another processor rounds differently, so the scores are close rather than equal."""
    arguments = [f"--arm={arm}", "--seeds=2", "--trials=8", "--norecorded", "--nofigures"]
    assert command("run", suite_of(table), *arguments, "--workdir=w")[0] == 0
    last = jd.load_results("w").to_dataframe().query("epoch == epochs and status == 'ok'")
    for name, again in last.groupby("arm"):
        recorded = record.scores(table)[name][1, again["trial"] - 1, 1]
        scores = again[f"test_{record.index()[table]['metric']}"].to_numpy()
        assert np.median(abs(scores / recorded - 1)) < 0.01
        assert np.median(abs(scores / np.roll(recorded, 1) - 1)) > 0.01
