"""A suite survives and refuses whatever one sweep does."""

import dataclasses
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import toy

import jaxdrop as jd
from jaxdrop.store.folder import locked

pytestmark = pytest.mark.usefixtures("reused_programs")

STUDY = ["--model=softmax", "--epochs=2", "--batch_size=full", "--num_seeds=2", "--nofigures"]
STUDY += ["--arm=plain"]
SUITE = ["run", "--suite=s.suite", "--workdir=w", *STUDY]
MINE, SLOW = "--arm=mine:trick=mine.py:scaled", "--arm=slow:learning_rate=0.01"
TRICK = """import dataclasses
FACTOR = 2
def scaled(recipe):
    return dataclasses.replace(recipe, transform=lambda key, batch: (FACTOR * batch[0], batch[1]))
"""
EDITED = TRICK.replace("= 2", "= 3")
DATA = {name: toy.data(seed) for seed, name in enumerate("abc")}
ARMS = [{"arm": "plain", "keep": 1.0}, {"arm": "noisy", "keep": 0.5}]


@pytest.fixture(autouse=True)
def files(command):
    for i in range(4):
        x = np.random.default_rng(i).normal(size=(60, 3))
        table = pd.DataFrame({"a": x[:, 0], "c#": x[:, 1], "c": x[:, 2], "label": x.sum(1) > 0})
        table.to_csv(f"t{i}.csv", index=False)
    Path("mine.py").write_text(TRICK)
    write_suite(0, 1, 2)


def write_suite(*numbers, more=""):
    Path("s.suite").write_text("".join(f"t{i} --dataset=t{i}.csv\n" for i in numbers) + more)


def sweep(workdir, data=DATA, **options):
    return jd.sweep(toy.build, ARMS, data, workdir=workdir, **{"seeds": 2, "epochs": 2} | options)


def tables(folder):
    return {path.parent.name: path.read_text() for path in Path(folder).glob("*/results.csv")}


def test_python_runs_a_suite_with_the_rows_of_its_data_sets_alone():
    rows = []
    results = sweep("w", DATA | {"c": {"data": DATA["c"], "epochs": 3}}, callback=rows.extend)
    table = jd.load_results("w").to_dataframe()
    assert table.groupby("dataset")["epoch"].max().to_dict() == {"a": 2, "b": 2, "c": 3}
    assert [row["dataset"] for row in rows] == table["dataset"].tolist()
    own = table.query("dataset == 'b'").drop(columns="dataset").reset_index(drop=True)
    pd.testing.assert_frame_equal(own, sweep(None, DATA["b"], metric="brier").to_dataframe())
    assert results.run(dataset="b", arm="noisy", seed=2).folder.name == "b"
    with pytest.raises(jd.InputError, match="Pick one by epochs, dataset"):
        results.run(arm="noisy", seed=2)
    report = jd.report(results, figures=False)
    pooled = jd.pool([jd.load_results(f"w/{name}") for name in DATA], figures=False)
    assert report.comparisons == pooled.comparisons
    assert report.comparisons[0].difference.n == 3
    with pytest.raises(jd.InputError, match=r"holds a suite.*w/a"):
        jd.load_ensemble(results, toy.build)


def test_a_suite_skips_what_has_no_meaning_and_goes_on_past_a_failure(command):
    Path("s.suite").write_text(
        "# It's four and a half.\nown --dataset=t0.csv --epochs=9 --momentum=0.5  # Ours.\n"
        "lost --dataset=absent.csv\niris --dataset=iris --metric=loss\nwine --dataset=wine\n"
        "sugar --dataset=diabetes --task=regression --metric=rmse\n"
    )
    status, output = command(*SUITE, "--arm=smooth:label_smoothing=0.2", "--metric=error")
    assert status == 2
    for expected in ("'smooth' is skipped on sugar", "over 3 data sets", "It lacks lost, which"):
        assert expected in output
    assert pd.read_csv("w/own/results.csv")[["epochs", "momentum"]].iloc[0].tolist() == [2, 0.5]
    assert command("report", "w/iris", "--nofigures")[0] == 0
    assert pd.read_csv("w/iris/comparisons.csv")["metric"].tolist() == ["loss"]
    page = Path("w/report.html").read_text()
    assert command("report", "w", "--nofigures")[0] == 0
    assert Path("w/report.html").read_text() == page
    assert command("run", "--flagfile=w/sugar/flags.txt", "--workdir=alone", "--nofigures")[0] == 0
    assert Path("alone/results.csv").read_text() == tables("w")["sugar"]


@pytest.mark.parametrize(
    ("line", "flags", "said"),
    [
        ("iris", "", "line 4 of s.suite: It names no data"),
        ("x --dataset=t3.csv --hiden=3", "", "line 4 of s.suite: Unknown flag"),
        ("x --dataset=t3.csv --momentum=7", "", "line 4 of s.suite: momentum=7"),
        ("x --dataset=t3.csv --workdir=y", "", "sets --workdir"),
        ("x --dataset='t3.csv", "", "No closing quotation"),
        ("T0 --dataset=t3.csv", "", "cannot name a data set"),
        ("source --dataset=t3.csv", "", "cannot name a data set"),
        ("x --dataset=./t0.csv --folds=2", "", "t0 and x hold the same data"),
        ("", "--margin=-1", "above 0"),
        ("", "--baseline=absent", "baseline arm"),
        ("", "--metric=absent", "Unknown metric"),
        ("", "--metric=mine.py:hits", "better when higher"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(command, compilations, line, flags, said):
    write_suite(0, 1, 2, more=line)
    Path("mine.py").write_text(
        "import jaxdrop as jd\n"
        "hits = jd.Metric(function=lambda y, t: y.argmax(1) == t, higher_is_better=True)"
    )
    status, output = command(*SUITE, SLOW, *flags.split())
    assert status == 2, output
    assert said in output
    assert not Path("w").exists()
    assert not [name for name in compilations if "advance" in name]


def test_a_hash_or_a_backslash_is_part_of_its_word(command):
    shutil.copy("t1.csv", "a\\b#2.csv")
    Path("s.suite").write_text("x --dataset=t0.csv --ignore_columns=c#\ny --dataset=a\\b#2.csv")
    status, output = command(*SUITE, "--dry_run")
    assert status == 0, output
    assert "features: a, c\n" in output
    assert "a\\b#2.csv:" in output
    assert not Path("w").exists()


def test_only_a_suites_own_folder_is_written_to(command):
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("Mine.")
    command("run", *STUDY, "--workdir=one")
    command(*SUITE)
    before = toy.contents(Path())
    for flags, said in (
        ([*SUITE, "--workdir=paper"], "not a run folder"),
        ([*SUITE, "--workdir=one"], "holds the study of one data set"),
        (["run", *STUDY, "--workdir=w"], "holds a suite"),
        (["run", *STUDY, "--workdir=w", "--shard=1/2"], "holds a suite"),
        (["report", "w", "--output=one"], "is a run folder"),
        ([*SUITE, "--precision=bfloat16"], "could not be compared"),
    ):
        status, output = command(*flags)
        assert status == 2, output
        assert said in output
    assert toy.contents(Path()) == before


@pytest.mark.parametrize("busy", ["w", "w/b"])
def test_a_second_writer_is_refused(busy):
    sweep("w")
    before = toy.contents(Path("w"))
    with locked(Path(busy)), pytest.raises(jd.InputError, match=f"{busy} is busy"):
        sweep("w", seeds=3)
    assert toy.contents(Path("w")) == before


def test_a_trick_that_is_edited_meanwhile_runs_in_one_version(command, monkeypatch):
    command(*SUITE, MINE, "--workdir=unbroken")
    load = jd.load_dataset

    def editing(*arguments, **options):
        Path("mine.py").write_text(EDITED)
        return load(*arguments, **options)

    monkeypatch.setattr("jaxdrop.cli.arguments.load_dataset", editing)
    assert command(*SUITE, MINE)[0] == 0
    assert tables("w") == tables("unbroken")
    assert [path.read_text() for path in Path("w").rglob("*.py")] == [TRICK]

    for numbers in ((0, 1, 2, 3), (3,)):  # Nor can a new data set bring the other version in.
        write_suite(*numbers)
        status, output = command(*SUITE, MINE)
        assert status == 2, output
        assert "'mine'" in output
        assert not (Path("w/t3").exists())


@pytest.mark.parametrize(("text", "status"), [(EDITED, 2), (f"{TRICK}# Since.\nother = 1\n", 0)])
def test_two_versions_of_a_trick_are_not_pooled(command, text, status):
    for i in range(3):
        Path("mine.py").write_text(text if i == 2 else TRICK)
        command("run", *STUDY, MINE, f"--dataset=t{i}.csv", f"--workdir=r{i}")
    found, output = command("report", "r0", "r1", "r2", "--pool", "--output=p", "--nofigures")
    assert (found, "one version of mine.py:scaled" in output) == (status, bool(status))


def test_a_grown_suite_replays_from_elsewhere_without_its_files(command, monkeypatch):
    command(*SUITE, MINE)
    write_suite(0, 1, 2, more="sugar --dataset=diabetes --task=regression")
    command(*SUITE, SLOW, "--num_seeds=3", "--margin=9")
    Path("s.suite").unlink()
    Path("mine.py").write_text(EDITED)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    status, output = command("run", "--flagfile=../w/flags.txt", "--workdir=again", "--nofigures")
    assert status == 0, output
    assert (len(tables("again")), tables("again")) == (4, tables("../w"))
    assert Path("again/comparisons.csv").read_text() == Path("../w/comparisons.csv").read_text()


@pytest.mark.parametrize("study", [SUITE, ["run", *STUDY, "--dataset=t0.csv", "--workdir=w"]])
def test_a_replay_whose_copy_is_missing_never_runs_another_version(command, study):
    command(*study, MINE)
    Path("w/source/mine.py").unlink()
    replay = ["run", "--flagfile=w/flags.txt", "--nofigures"]
    assert command(*replay, "--workdir=same")[0] == 0
    Path("mine.py").write_text(EDITED)
    status, output = command(*replay, "--workdir=edited")
    assert status == 2, output
    assert "w/source lacks the version of mine.py" in output


def test_each_command_of_a_flag_file_runs_on_the_suite(command):
    Path("f.flags").write_text(f"{SLOW}\n--then\n--arm=fast:learning_rate=0.5\n")
    assert command(*SUITE, "--flagfile=f.flags", "--baseline=plain")[0] == 0
    table = jd.load_results("w").to_dataframe()
    assert table.groupby("dataset")["arm"].nunique().to_dict() == {"t0": 3, "t1": 3, "t2": 3}


def test_a_failed_rerun_hides_no_finished_data_set(command):
    command(*SUITE, SLOW)
    Path("t1.csv").rename("moved.csv")
    assert command(*SUITE, SLOW)[0] == 2
    output = command("report", "w", "--nofigures")[1]
    assert "over 3 data sets" in output
    assert "t1 failed" in output
    Path("moved.csv").rename("t1.csv")
    assert (command(*SUITE, SLOW)[0], jd.load_results("w").failed) == (0, {})


def test_growing_without_figures_removes_the_outdated_ones_alone(command):
    command(*SUITE, SLOW, "--figures")
    assert Path("w/figures/forest.pdf").exists()
    Path("w/figures/mine.png").write_bytes(b"Mine.")
    command(*SUITE, SLOW, "--num_seeds=3")
    assert os.listdir("w/figures") == ["mine.png"]  # noqa: PTH208


KILLED = """
import os, signal, sys, jaxdrop as jd, toy
def kill(rows):
    if rows[0]["dataset"] == "d":
        os.kill(os.getpid(), signal.SIGKILL)
data = {name: toy.data(seed) for seed, name in enumerate("abcd")}
arms = [{"arm": "plain", "keep": 1.0}, {"arm": "noisy", "keep": 0.5}]
jd.sweep(toy.build, arms, data, seeds=2, epochs=2, workdir="w", callback=kill)
"""


def test_a_killed_suite_reports_what_is_finished_and_ends_as_an_unbroken_one(python):
    assert python(KILLED, check=False).returncode == -signal.SIGKILL
    text = jd.report(jd.load_results("w"), figures=False).text
    assert "over 3 data sets" in text
    assert "unfinished runs of d" in text
    for folder in ("w", "unbroken"):
        sweep(folder, DATA | {"d": toy.data(3)})
    assert tables("w") == tables("unbroken")


def test_a_full_disk_stops_a_suite_which_then_goes_on(monkeypatch):
    usage, replace = shutil.disk_usage("."), Path.replace

    def until_full(path, target):
        if Path(target).parts[-3:-1] == ("b", "chunks"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=9000))
        sweep(None, DATA["a"])
        with pytest.raises(jd.InputError, match="on the disk"):
            sweep("w")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", until_full)
        sweep("w")
    pd.testing.assert_frame_equal(sweep("w").to_dataframe(), sweep(None).to_dataframe())


def test_damage_is_named_and_redone():
    sweep("w")
    before = toy.contents(Path("w"))
    (chunk,) = Path("w/b/chunks").iterdir()
    chunk.write_bytes(chunk.read_bytes()[:-9] + b"\xff" * 9)
    with pytest.warns(jd.JaxdropWarning, match=chunk.name):
        sweep("w")
    assert toy.contents(Path("w")) == before
    Path("w/c/manifest.json").write_text("{")
    with pytest.warns(jd.JaxdropWarning, match="c is left out.*damaged"):
        assert list(jd.load_results("w").failed) == ["c"]
    Path("w/manifest.json").write_text(json.dumps({"datasets": []}))
    with pytest.raises(jd.InputError, match="damaged"):
        sweep("w")


def test_an_error_in_a_users_code_while_it_trains_fails_only_its_own_data_set():
    def build(data):
        def check(x):
            if data.features == 4:
                raise ValueError("my check failed")
            return x

        def transform(key, batch):
            x, y = batch
            return jax.pure_callback(check, jax.typeof(x), x, vmap_method="expand_dims"), y

        return dataclasses.replace(toy.build(data), transform=transform)

    data = {"a": toy.data(), "b": jd.load_dataset("wine")}
    with pytest.warns(jd.JaxdropWarning, match="a failed, and the others go on"):
        results = jd.sweep(build, [{}], data, seeds=1, epochs=1, workdir="w")
    assert results.failed == {"a": "ValueError: my check failed"}
    assert set(results.to_dataframe()["dataset"]) == {"b"}


def test_shards_and_growing_give_the_whole(steps):
    whole = sweep(None, seeds=4).to_dataframe()
    sweep("shards", seeds=4, shard=(1, 2))
    with pytest.warns(jd.JaxdropWarning, match="Missing shards: 2/2"):
        jd.load_results("shards")
    with pytest.raises(jd.InputError, match="in 2 shards"):
        sweep("shards", seeds=4)
    sweep("shards", seeds=4, shard=(2, 2))
    sweep("grown", {"a": DATA["a"]}, seeds=4)
    steps.clear()
    sweep("grown", seeds=4)
    assert sum(steps) == 2 * 12
    for folder in ("shards", "grown"):
        pd.testing.assert_frame_equal(jd.load_results(folder).to_dataframe(), whole, atol=1e-5)


def test_a_suites_default_folder_follows_its_lines(command):
    command("run", "--suite=s.suite", *STUDY)
    Path("s.suite").write_text("t0 --dataset=t3.csv\n")
    assert command("run", "--suite=s.suite", *STUDY)[0] == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_a_replay_keeps_the_metric_that_growing_did_not_repeat(command):
    command(*SUITE, SLOW, "--metric=auc")
    command(*SUITE, SLOW, "--num_seeds=3")
    assert command("run", "--flagfile=w/flags.txt", "--workdir=again", "--nofigures")[0] == 0
    assert tables("again") == tables("w")


def test_a_shard_may_have_no_seeds(command):
    for shard in (1, 2, 3):
        assert command(*SUITE, SLOW, f"--shard={shard}/3")[0] == 0
    assert "over 3 data sets" in command("report", "w", "--nofigures")[1]


def test_a_file_that_a_line_names_is_found_beside_the_suite(command):
    Path("away").mkdir()
    for name in ("t0.csv", "mine.py"):
        Path(name).rename(f"away/{name}")
    Path("away/s.suite").write_text(f"t0 --dataset=t0.csv {MINE}\n")
    status, output = command(*SUITE, "--suite=away/s.suite")
    assert status == 0, output
    assert set(jd.load_results("w").to_dataframe()["arm"]) == {"plain", "mine"}


def test_a_line_without_a_name_holds_for_the_later_ones(command):
    Path("s.suite").write_text("a --dataset=t0.csv\n--momentum=0.5\nb --dataset=t1.csv\n")
    command(*SUITE)
    table = jd.load_results("w").to_dataframe()
    assert table.groupby("dataset")["momentum"].first().to_dict() == {"a": 0.9, "b": 0.5}


def test_a_data_flag_that_a_line_overrules_is_named(command):
    write_suite(0, 1, more="own --dataset=t2.csv --folds=3\n")
    _, output = command(*SUITE, "--folds=2", "--dry_run")
    assert "--folds is not used on own, whose" in output


def test_a_comment_may_name_a_flag(command):
    write_suite(0, 1, 2, more="--scale=none  # Each --dataset is standardised already.\n")
    status, output = command(*SUITE, "--dry_run")
    assert status == 0, output


def test_an_arm_may_have_its_own_batch_size_and_length(command):
    Path("t1.csv").write_text("".join(Path("t1.csv").read_text().splitlines(True)[:45]))
    lengths = ["--epochs=1", "--min_steps=4", "--batch_size=8"]
    own = ["--arm=small:batch_size=4", "--arm=long:min_steps=9"]
    status, output = command(*SUITE, *lengths, *own, "--dry_run")
    assert status == 0, output


def test_an_error_while_a_trick_runs_fails_only_its_own_data_set():
    def check(x):
        if x.shape[-1] == 3:
            raise ValueError("three features")
        return x

    def build(data):
        def transform(key, batch):
            like = jax.ShapeDtypeStruct(batch[0].shape, batch[0].dtype)
            return jax.pure_callback(check, like, batch[0], vmap_method="expand_dims"), batch[1]

        return dataclasses.replace(toy.build(data), transform=transform)

    data = {"odd": jd.load_dataset("t0.csv"), "b": DATA["b"]}
    with pytest.warns(jd.JaxdropWarning, match="odd"):
        results = jd.sweep(build, [{}], data, seeds=1, epochs=1)
    assert "three features" in results.failed["odd"]
    assert {run.dataset for run in results.runs if run.status == "ok"} == {"b"}
