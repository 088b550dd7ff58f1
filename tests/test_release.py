"""Holds the code to what the releases computed and wrote. Their fixtures never change."""

import json
import shutil
from pathlib import Path

import frozen
import numpy as np
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose

import jaxdrop as jd

pytestmark = pytest.mark.usefixtures("no_figures")

GOLDEN = json.loads((frozen.FOLDER / "golden.json").read_text())
OLDER_FOLDERS = [
    *("format_1", "release_1/table", "release_1/command_stopped", "release_1/flax_stopped"),
    *("release_2/stopped", "release_2/folds_longer", "release_3/search", "release_3/suite"),
    "release_4/table",
]
FOLDERS = [*OLDER_FOLDERS, "release_5/search"]


def assert_same_study(folder, expected):
    theirs = pd.read_csv(f"{expected}/results.csv")
    ours = pd.read_csv(f"{folder}/results.csv")[theirs.columns]
    pd.testing.assert_frame_equal(ours, theirs, atol=2e-5)
    for a, b in zip(jd.load_results(folder).runs, jd.load_results(expected).runs, strict=True):
        assert_allclose(a.predictions, b.predictions, atol=2e-5)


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


@pytest.fixture
def fixtures(tmp_path, monkeypatch):
    shutil.copytree(frozen.FOLDER.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_of_any_release_opens_whole_and_reading_it_changes_nothing(
    fixtures, folder, tmp_path_factory
):
    before, results = toy.contents(Path()), jd.load_results(folder)
    for stored in results.datasets.values():
        saved = pd.read_csv(stored.workdir / "results.csv").filter(regex="^(seed|epoch|test_.*)$")
        found = jd.load_results(stored.workdir).to_dataframe()[saved.columns]
        pd.testing.assert_frame_equal(found, saved, atol=1e-6, check_dtype=False)
    for run in (run for run in results.runs if run.status == "ok"):
        assert np.isfinite(run.predictions).all()
    assert jd.report(results, output=tmp_path_factory.mktemp("report")).path.exists()
    assert toy.contents(Path()) == before


@pytest.mark.parametrize("folder", OLDER_FOLDERS)
def test_running_on_in_an_older_folder_is_refused_and_changes_no_byte(fixtures, command, folder):
    before = toy.contents(Path()), sorted(Path().rglob("*"))
    for flags in ([], ["--shard=1/2"], ["--suite=small"]):
        status, output = command("run", "--model=softmax", f"--workdir={folder}", *flags)
        assert status == 2, output
        assert "use a new --workdir" in output
    with pytest.raises(jd.InputError, match="earlier jaxdrop"):
        toy.sweep(folder)
    assert (toy.contents(Path()), sorted(Path().rglob("*"))) == before


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        ("release_2", ["folds", "--arm=dropout"]),
        ("release_3", ["search"]),
        ("release_5", ["search"]),
    ],
)
def test_an_older_folder_predicts_what_its_release_did(
    fixtures, command, monkeypatch, release, flags
):
    monkeypatch.chdir(release)
    assert command("predict", *flags, "--input=table.csv", "--output=y.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("y.csv"), pd.read_csv("predicted.csv"), atol=1e-4)


def test_a_folder_of_format_1_predicts_and_older_folders_pool(fixtures):
    classifier = jd.load_classifier(jd.load_results("release_1/table").run(arm="masked", seed=1))
    assert set(classifier.predict(pd.read_csv("release_1/table.csv")).labels) == set("abc")
    folders = [f"release_3/suite/{name}" for name in ("iris", "wine", "sugar")]
    (found,) = jd.pool(map(jd.load_results, folders), figures=False).comparisons
    assert found == jd.report(jd.load_results("release_3/suite"), figures=False).comparisons[0]


def test_a_suite_of_format_3_is_pooled_from_the_means_that_its_release_had(fixtures, command):
    saved = pd.read_csv("release_3/suite/comparisons.csv")
    status, output = command("report", "release_3/suite", "--nofigures", "--output=again")
    assert status == 0, output
    assert "It lacks lost, which failed" in output
    means = pd.read_csv("again/by_dataset.csv").pivot(index="dataset", columns="arm", values="mean")
    a, b = means[saved["arm"].item()], means[saved["baseline"].item()]
    assert_allclose((2 * (a - b) / (a + b)).mean(), saved["mean"].item(), rtol=1e-5)  # Its effect.


def test_a_suite_of_format_5_reports_the_cells_and_budgets_that_its_release_did(fixtures, command):
    status, output = command("report", "release_5/recorded", "--nofigures", "--output=again")
    assert status == 0, output
    for name in ("profile.csv", "budget.csv", "settings.csv"):
        saved = pd.read_csv(f"release_5/recorded/{name}")
        pd.testing.assert_frame_equal(pd.read_csv(f"again/{name}")[saved.columns], saved)


@pytest.mark.parametrize("folder", ["release_1/command_unbroken", "release_3/suite/wine"])
def test_an_older_folders_flags_replay_its_study_in_a_new_one(
    fixtures, command, monkeypatch, folder
):
    release, _, folder = folder.partition("/")
    monkeypatch.chdir(release)
    status, output = command("run", f"--flagfile={folder}/flags.txt", "--workdir=new")
    assert status == 0, output
    assert_same_study("new", folder)


def test_an_older_study_with_mixup_replays_with_other_draws(fixtures, command, monkeypatch):
    monkeypatch.chdir("release_2")
    # It has a tiny last batch under BatchNorm, which is now filled up.
    monkeypatch.setattr("jaxdrop.training.loop._FEW_EXAMPLES", 0)
    status, output = command("run", "--flagfile=unbroken/flags.txt", "--workdir=new")
    assert status == 0, output
    theirs = pd.read_csv("unbroken/results.csv")
    ours = pd.read_csv("new/results.csv")[theirs.columns]
    pd.testing.assert_frame_equal(ours.loc[:, :"status"], theirs.loc[:, :"status"])
    assert_allclose(ours["train_loss"], theirs["train_loss"], rtol=0.1)


def test_an_older_replay_is_refused_if_its_arms_or_its_data_would_change(fixtures, command):
    path = Path("release_3/suite/wine/flags.txt")
    path.write_text(path.read_text().replace("softmax", "mlp"))
    manifest = json.loads((path := path.with_name("manifest.json")).read_text())
    for point in manifest["settings"]:
        point |= {"model": "mlp", "hidden": [1000, 1000], "activation": "relu", "input_keep": 0.8}
    manifest["data"]["checksum"] = "another"
    path.write_text(json.dumps(manifest))
    replay = ["run", f"--flagfile={path.parent}/flags.txt", "--dry_run"]
    status, output = command(*replay)
    assert status == 2, output
    assert "input_keep in arm 'mine'" in output
    assert "splits" in output
    assert command(*replay, "--input_keep=0.8", "--scale=none")[0] == 0


def test_a_flax_sweep_gives_what_its_release_did(fixtures):
    frozen.flax_sweep("new")
    assert_same_study("new", "release_1/flax_unbroken")
