"""Holds the code to what the releases computed and wrote. Their fixtures never change."""

import json
import shutil
from pathlib import Path

import frozen
import jax
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose

import jaxdrop as jd

pytestmark = [
    pytest.mark.usefixtures("no_figures"),
    pytest.mark.filterwarnings("ignore:.*was started with:jaxdrop.errors.JaxdropWarning"),
]

GOLDEN = json.loads((frozen.FOLDER / "golden.json").read_text())


@pytest.fixture
def release(tmp_path, monkeypatch):
    shutil.copytree(frozen.FOLDER, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_same_study(folder, expected):
    theirs = pd.read_csv(f"{expected}/results.csv")
    ours = pd.read_csv(f"{folder}/results.csv")[theirs.columns]
    pd.testing.assert_frame_equal(ours, theirs, atol=2e-5)
    for a, b in zip(jd.load_results(folder).runs, jd.load_results(expected).runs, strict=True):
        ends = [(run.params, run.predictions, run.step) for run in (a, b)]
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), *ends)


@pytest.mark.parametrize("name", frozen.RUNS)
def test_a_short_run_gives_its_golden_result(name):
    found = frozen.short_run(name)
    assert found.keys() == GOLDEN["runs"][name].keys()
    for series, golden in GOLDEN["runs"][name].items():
        # Where a product is rounded to bfloat16 depends on the compiler.
        assert_allclose(found[series], golden, atol=0.04 if "bfloat16" in name else 2e-5)


@pytest.mark.parametrize("noise", GOLDEN["masks"])
def test_the_masks_are_the_releases(noise):
    assert_allclose(frozen.masks(noise), GOLDEN["masks"][noise], atol=1e-5 * (noise == "gaussian"))


@pytest.mark.parametrize("seed", GOLDEN["batch_order"])
def test_the_batch_order_is_the_releases(seed):
    assert frozen.batch_order(int(seed)) == GOLDEN["batch_order"][seed]


def test_a_tables_folder_is_found_by_its_derived_name_and_grows(release, command):
    folder = Path("runs", GOLDEN["derived_name"])
    shutil.copytree("table", folder)
    status, output = command("run", *frozen.TABLE, *frozen.ARMS, "--num_seeds=3")
    assert status == 0, output
    assert "6, with 2 left to train" in output
    assert_same_study(folder, "table_grown")


def test_a_commands_stopped_folder_ends_as_an_unbroken_one(release, command):
    assert {run.status for run in jd.load_results("command_stopped").runs} == {"unfinished"}
    status, output = command(
        "run", "--flagfile=command_stopped/flags.txt", "--workdir=command_stopped"
    )
    assert status == 0, output
    assert_same_study("command_stopped", "command_unbroken")


def test_a_stopped_flax_sweep_continues_to_the_unbroken_result(release, steps):
    frozen.flax_sweep("flax_stopped")
    assert sum(steps) == 12 - 5
    assert_same_study("flax_stopped", "flax_unbroken")


def test_reading_a_folder_never_changes_it(release, tmp_path_factory):
    before = toy.contents(Path())
    for folder in ("table", "command_stopped", "flax_stopped"):
        jd.report(jd.load_results(folder), output=tmp_path_factory.mktemp("report"))
    classifier = jd.load_classifier(jd.load_results("table").run(arm="masked", seed=1))
    assert set(classifier.predict(pd.read_csv("table.csv")).labels) <= set("abc")
    assert toy.contents(Path()) == before


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    shutil.copytree(frozen.FOLDER.with_name("release_2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_a_stopped_folder_of_format_2_keeps_its_statistics_and_best_epoch(format_2, command, steps):
    status, output = command("run", "--flagfile=stopped/flags.txt", "--workdir=stopped")
    assert (status, sum(steps)) == (0, 12 - 6), output
    assert_same_study("stopped", "unbroken")


def test_a_finished_folder_of_format_2_predicts_and_goes_on_for_longer(format_2, command):
    assert (
        command("predict", "folds", "--input=table.csv", "--output=y.csv", "--arm=dropout")[0] == 0
    )
    pd.testing.assert_frame_equal(pd.read_csv("y.csv"), pd.read_csv("predicted.csv"), atol=1e-4)
    status, output = command("run", "--flagfile=folds_longer/flags.txt", "--workdir=folds")
    assert (status, output.count("covering seeds and examples")) == (0, 1), output
    assert "Left out, since they were made longer: plain epochs=2, dropout epochs=2." in output
    assert_same_study("folds", "folds_longer")


def test_a_search_of_format_3_predicts_and_takes_more_trials(tmp_path, command):
    shutil.copytree(frozen.FOLDER.with_name("release_3"), tmp_path, dirs_exist_ok=True)
    assert command("predict", "search", "--input=table.csv", "--output=y.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("y.csv"), pd.read_csv("predicted.csv"), atol=1e-4)
    status, output = command("run", "--flagfile=search/flags.txt", "--trials=6", "--workdir=search")
    assert (status, "24, with 8 left to train" in output) == (0, True), output
    grown = pd.read_csv("grown.csv")
    pd.testing.assert_frame_equal(
        pd.read_csv("search/results.csv")[grown.columns], grown, atol=2e-5
    )
