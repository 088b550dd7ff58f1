"""The standard methods' recorded runs: when they are used, and whether they still hold."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxdrop as jd
from jaxdrop import record
from jaxdrop.cli import flags, suite
from jaxdrop.cli.workdir import derived_workdir
from jaxdrop.settings import bundled
from jaxdrop.settings.methods import METHODS

pytestmark = pytest.mark.usefixtures("no_figures")

RUNS = pd.read_csv(record.RUNS)
CONTROLS = Path(__file__).parents[1] / "experiments/results/controls"
THREE = ("haberman", "new_thyroid", "yacht")
SHORT = "--arm=short:min_steps=none"  # An arm's own settings leave the record alone.


def suite_of(*names):
    lines = bundled.suite_file("tables").read_text().splitlines()
    kept = [line for line in lines if line.startswith("--") or line.split()[0] in names]
    Path("few.suite").write_text("\n".join(kept))
    return "--suite=few.suite"


def planned(*arguments):
    """The arms that would train on one table, and those that would be recorded."""
    own = suite.suite_arguments(flags.parse("run", [suite_of("haberman"), *arguments]))["data"]
    recorded = own["haberman"].get("recorded", {"points": []})["points"]
    return tuple({p["arm"] for p in points} for points in (own["haberman"]["points"], recorded))


@pytest.mark.parametrize(
    "flag",
    [
        *("--norecorded", "--hidden=32", "--learning_rate=0.1", "--input_keep=0.9", "--mixup=0"),
        *("--trials=20", "--num_seeds=10", "--metric=loss", "--precision=bfloat16"),
        *("--select=best", "--scale=unit", "--nogroup_copies", "--track=grad_norm"),
        *("--arm=plain:hidden=32", "--optimizer=adamw"),
    ],
)
def test_the_record_is_not_used_under_any_other_setting(command, flag):
    assert planned("--arm=sam", flag) == ({"plain", "sam"}, set())


@pytest.mark.parametrize(
    ("arguments", "trained"),
    [
        (["--arm=sam", "--activation=relu", "--margin=1", "--nosave_weights"], set()),
        (["--baseline=adamw", "--arm=sam+mixup"], {"sam+mixup"}),
        (["--arm=sam:radius=0.1", "--arm=wide:hidden=128"], {"sam", "wide"}),
    ],
)
def test_only_the_arms_that_the_record_lacks_train(command, arguments, trained):
    assert planned(*arguments) == (trained, METHODS.keys() - trained)


def test_a_table_that_is_not_the_recorded_one_is_refused_by_name(command, monkeypatch):
    monkeypatch.setitem(record.about()["tables"]["diabetes"], "checksum", "another")
    status, output = command("run", suite_of("diabetes"))
    assert status == 2, output
    assert "The table diabetes has been changed" in output


def test_the_record_alone_gives_a_leaderboard_without_training(command, steps):
    status, output = command("run", suite_of(*THREE), "--workdir=w", "--nofigures")
    assert (status, steps, len(re.findall(r"(?m)^\w+ .* recorded$", output))) == (0, [], 16)
    assert f"jaxdrop {record.about()['versions']['jaxdrop']} made" in output
    scores = pd.read_csv("w/by_dataset.csv").set_index(["dataset", "arm"])
    means = RUNS.groupby(["dataset", "arm"])["test"].mean()
    for name in THREE:
        floor = 0.05 * scores.loc[(name, "plain"), "trivial"]
        effect = np.log(
            (means[f"table:{name}"] + floor) / (means[f"table:{name}", "plain"] + floor)
        )
        np.testing.assert_allclose(scores.loc[name, "effect"].sort_index(), effect, atol=1e-7)
    assert "only recorded runs" in command("report", "w/yacht")[1]


def test_a_trained_arm_joins_the_recorded_ones_and_is_adjusted_apart(command, monkeypatch):
    status, output = command("run", suite_of(*THREE), SHORT, "--workdir=w", "--nofigures")
    assert status == 0, output
    assert re.search(r"(?m)^short .* trained$", output)
    results = jd.load_results("w")
    assert {run.settings["arm"] for run in results.runs} == {"short"}

    # The folder has its own copy, so a later release's record cannot change it.
    monkeypatch.setattr(record, "of_table", None)
    found = {c.label: c for c in jd.report(results, figures=False).comparisons}
    own = found.pop("short")
    assert own.p_value == pytest.approx(stats.ttest_1samp([*own.differences.values()], 0).pvalue)
    least = min((c for c in found.values() if c.difference), key=lambda c: c.difference.p_value)
    assert least.p_value == pytest.approx(min(14 * least.difference.p_value, 1))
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
    assert "an arm 'plain' of its own" in output


def test_a_quick_try_and_the_whole_command_get_folders_of_their_own(command):
    arguments = (flags.parse("run", [suite_of("haberman"), *more]) for more in ([], ["--trials=8"]))
    assert len({derived_workdir(one, suite.suite_arguments(one)) for one in arguments}) == 2


def test_tables_without_a_trained_arm_still_count_and_a_changed_method_is_not_pooled(command):
    assert command("run", suite_of(*THREE), "--workdir=w", "--nofigures")[0] == 0
    status, output = command("run", suite_of("haberman"), SHORT, "--workdir=w", "--nofigures")
    assert status == 0, output
    assert "short is not compared on new_thyroid, yacht" in output
    assert pd.read_csv("w/comparisons.csv").set_index("arm")["pairs"]["sam"] == 3
    assert set(jd.load_results("w").to_dataframe()["dataset"]) == {"haberman"}
    status, output = command("run", suite_of("haberman"), "--arm=sam:radius=1", "--workdir=w")
    assert status == 2, output
    assert "would not be one method" in output


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(("table", "arm"), [("pima", "dropout"), ("auto_mpg", "sam")])
def test_a_sample_of_the_record_still_holds_when_it_is_trained_again(command, table, arm):
    """Another processor rounds differently, so the scores are close rather than equal."""
    arguments = [f"--arm={arm}", "--seeds=2,4", "--workdir=w", "--nofigures", "--nosave_weights"]
    assert command("run", suite_of(table), *arguments)[0] == 0
    metric = record.about()["tables"][f"table:{table}"]["metric"]
    again = jd.load_results("w").to_dataframe().query("epoch == epochs")
    both = RUNS[RUNS["dataset"] == f"table:{table}"].merge(again, on=["arm", "seed"])
    is_same, change = both["trial_x"] == both["trial_y"], both[f"test_{metric}"] / both["test"] - 1
    assert is_same.sum() == 4
    assert change[is_same].abs().median() < 0.01 < change[~is_same].abs().median()


def test_the_committed_controls_find_what_is_true():
    found = pd.read_csv(CONTROLS / "comparisons.csv").set_index("arm")
    twins, halves = found.filter(like="twin", axis=0), (found["high"] - found["low"]) / 2
    assert abs(found.loc["nothing", "mean"]) < 0.002
    assert (len(twins), set(twins["verdict"])) == (5, {"undecided"})
    assert found.loc["fewer_rows", "verdict"] == "worse"
    assert halves[list(METHODS)[1:]].median() <= np.log(1.025)
