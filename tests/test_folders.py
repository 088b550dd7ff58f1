"""Run folders outlive new settings, deleted chunks, spreadsheets and changed code."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy

import jaxdrop as jd
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse
from jaxdrop.settings import values
from jaxdrop.settings.crossing import DEFAULT_RANGES
from jaxdrop.settings.declarations import SETTINGS, Setting

pytestmark = pytest.mark.usefixtures("no_figures", "reused_programs")
SMALL = ["--model=softmax", "--epochs=2", "--batch_size=full"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return toy.sweep(tmp_path_factory.mktemp("finished")).workdir


@pytest.fixture
def bare(finished, tmp_path):
    """A finished folder without its chunks."""
    return shutil.copytree(finished, tmp_path / "bare", ignore=lambda *_: ["chunks"])


def test_a_later_change_of_a_default_cannot_change_a_replay(command, monkeypatch):
    arms = ["--arm=a", "--arm=b:optimizer=adamw", "--arm=c:weight_decay=0,0.1"]
    assert command("run", *SMALL, *arms, "--trials=8", "--num_seeds=1", "--workdir=w")[0] == 0
    assert {"--momentum=0.9", "--scale=unit"} < set(Path("w/flags.txt").read_text().split())
    monkeypatch.setitem(SETTINGS, "momentum", Setting("0.5", values.momentum, ""))
    for name in DEFAULT_RANGES:
        monkeypatch.setitem(DEFAULT_RANGES, name, jd.between(0.5, 0.6))
    assert command("run", "--flagfile=w/flags.txt", "--workdir=again")[0] == 0
    for name in ("results.csv", "flags.txt"):
        assert Path("again", name).read_text() == Path("w", name).read_text()

    # The command line still overrides them, and an arm that it defines has today's.
    typed = ["--flagfile=w/flags.txt", "--learning_rate=0.25", "--arm=c:weight_decay=0"]
    found = sweep_arguments(parse("run", typed))["points"]
    assert [(p["learning_rate"], p["momentum"]) for p in found] == [(0.25, 0.9)] * 2 + [(0.25, 0.5)]


def test_growing_with_only_a_baseline_keeps_the_metric_also_in_a_replay(command):
    study = ["run", *SMALL, "--arm=a", "--arm=b:momentum=0.5"]
    command(*study, "--workdir=w", "--num_seeds=2", "--metric=loss")
    command(*study, "--workdir=w", "--num_seeds=3", "--baseline=b")
    command("run", "--flagfile=w/flags.txt", "--workdir=again")
    for folder in ("w", "again"):
        assert pd.read_csv(f"{folder}/comparisons.csv")[["metric", "baseline"]].values.tolist() == [
            ["loss", "b"]
        ]


def test_rows_stay_when_the_chunks_are_deleted_and_seeds_are_added(bare, steps):
    before = (bare / "results.csv").read_text().splitlines()
    results = toy.sweep(bare, seeds=6)
    assert sum(steps) == 24
    assert set(before) < set((bare / "results.csv").read_text().splitlines())
    assert [run.status for run in results.runs] == ["ok"] * 12


def by_excel(text):
    table = pd.read_csv(text, dtype=str)
    content = table.to_csv(index=False, sep=";", lineterminator="\r\n").replace("0.", "0,")
    return f"\N{BYTE ORDER MARK}{content}"


@pytest.mark.parametrize(
    "resave",
    [by_excel, lambda path: pd.read_csv(path).sort_values("test_loss").to_csv(index=False)],
)
def test_a_table_that_was_sorted_or_saved_by_a_spreadsheet_is_read(bare, finished, resave):
    (bare / "results.csv").write_bytes(resave(bare / "results.csv").encode())
    pd.testing.assert_frame_equal(*(jd.load_results(f).to_dataframe() for f in (bare, finished)))


@pytest.mark.parametrize("cut", [lambda t: t[:-30], lambda t: "".join(t.splitlines(True)[:-4])])
def test_a_table_that_was_cut_is_refused(bare, cut):
    (bare / "results.csv").write_text(cut((bare / "results.csv").read_text()))
    with pytest.raises(jd.InputError, match=r"results\.csv does not match.*Restore"):
        jd.load_results(bare)


def test_report_rebuilds_a_lost_table(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "a", ignore=lambda *_: ["results.csv"])
    jd.report(jd.load_results(folder))
    assert (folder / "results.csv").read_bytes() == (finished / "results.csv").read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        {"model": jd.mlp((4, 5, 3))},
        {"optimizer": jd.momentum(0.1, 0.5)},
        {"noise": jd.gaussian(0.8)},
        {"batch_size": 20},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_build_is_refused(finished, change):
    def build(data, learning_rate):
        return dataclasses.replace(toy.build(data, learning_rate), **change)

    before, points = toy.contents(finished), jd.grid(learning_rate=[0.05, 0.1])
    with pytest.raises(jd.InputError, match="build_version"):
        jd.sweep(build, points, toy.data(), seeds=4, epochs=4, workdir=finished)
    assert toy.contents(finished) == before


def test_values_that_are_one_float32_are_one_point(tmp_path, steps):
    rates = np.arange(0.7, 0.85, 0.1)
    assert rates[1] != 0.8
    assert toy.sweep(tmp_path, rates).run(learning_rate=0.8, seed=1).status == "ok"
    steps.clear()
    assert len(toy.sweep(tmp_path, [0.7, 0.8]).points) == 2
    assert not steps


def test_a_comment_that_ends_in_a_quote_is_a_comment(tmp_path):
    (tmp_path / "f").write_text("""--arm="plain"  # the "control"\n--arm='b #2' # it's 'new'\n""")
    assert parse("run", [f"--flagfile={tmp_path / 'f'}"]).arm == ["plain", "b #2"]


def test_a_run_outlives_the_reader_of_its_output(tmp_path):
    arguments = [sys.executable, "-m", "jaxdrop", "run", *SMALL, f"--workdir={tmp_path}"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0
    assert (tmp_path / "report.html").exists()


def test_without_predictions_a_folder_is_small_and_still_gives_a_verdict(tmp_path, rng):
    x, y = rng.normal(size=(10_000, 2)), np.arange(10_000) % 1000
    data = jd.Dataset.from_arrays(x[:2000], y[:2000], -x, y, validation=False)

    def build(data, rate):
        return jd.Recipe(model=jd.softmax(2, 1000), optimizer=jd.momentum(rate), batch_size="full")

    points = [{"arm": "a", "rate": 0.1}, {"arm": "b", "rate": 9.0}]
    options = {"seeds": 2, "epochs": 1, "save_predictions": False}
    results = jd.sweep(build, points, data, workdir=tmp_path, **options)
    assert sum(map(len, toy.contents(tmp_path).values())) < 1e6
    assert jd.report(results).comparisons[0].covers == "examples"
    with pytest.raises(jd.InputError, match="save_predictions"):
        _ = results.runs[0].predictions


def test_a_sweep_that_will_not_fit_on_the_disk_is_refused_with_flags_that_fit(command, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1_500_000))
    status, output = command("run", *SMALL, "--num_seeds=80")
    assert status == 2
    assert "With --nosave_predictions it needs" in output
    assert not list(Path().iterdir())
    assert command("run", *SMALL, "--num_seeds=80", "--nosave_predictions")[0] == 0
    assert sum(map(len, toy.contents(Path()).values())) < 1_500_000
