import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import jaxdrop as jd
from jaxdrop.store.files import DamagedFile, each_array, save_rows

pytestmark = pytest.mark.usefixtures("no_figures", "reused_programs")

VERSION_1 = Path(__file__).parent / "fixtures/format_1"


def test_a_folder_of_format_version_1_opens_whole(tmp_path, digits):
    """Never regenerate this fixture: every later release must read it as it is."""
    results = jd.load_results(VERSION_1)
    table, saved = results.to_dataframe(), pd.read_csv(VERSION_1 / "results.csv")
    assert list(table.columns) == [*saved.columns, "chosen"]
    assert_allclose(table["test_error"], saved["test_error"], rtol=1e-6)
    assert [run.status for run in results.runs] == ["ok", "ok", "diverged", "diverged"]
    run = results.run(arm="tiny", seed=2)
    classifier = jd.load_classifier(run)
    assert_allclose(
        jd.predict(classifier.state, classifier.recipe, digits.test.x), run.predictions, atol=1e-5
    )
    assert run.step == 26
    assert jd.report(results, output=tmp_path).path.exists()


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 6}))
    with pytest.raises(jd.InputError, match=r"format version 6.*Upgrade"):
        jd.load_results(tmp_path)


def test_a_table_and_its_manifest_are_enough_to_read(tmp_path):
    for name in ("results.csv", "manifest.json"):
        shutil.copy(VERSION_1 / name, tmp_path)
    results = jd.load_results(tmp_path)
    pd.testing.assert_frame_equal(results.to_dataframe(), jd.load_results(VERSION_1).to_dataframe())
    with pytest.raises(jd.InputError, match="does not keep"):
        _ = results.runs[0].params


def test_one_row_is_read_and_checked_without_the_others(tmp_path):
    path, transposed = tmp_path / "rows", np.arange(6.0).reshape(2, 3).T
    save_rows(path, {"w": transposed})
    assert_array_equal(dict(each_array(path))["w"], transposed)
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert_array_equal(dict(each_array(path, rows=[1]))["w"], transposed[1:2])
    with pytest.raises(DamagedFile):
        dict(each_array(path, rows=[2]))


def test_shards_merge_and_gaps_mismatches_and_duplicates_are_named(tmp_path):
    for share in (1, 3):
        toy.sweep(tmp_path / "a", shard=(share, 3))
    with pytest.warns(UserWarning, match="Missing shards: 2/3"):
        assert {run.seed for run in jd.load_results(tmp_path / "a").runs} == {1, 3}
    with pytest.raises(jd.InputError, match="in 3 shards"):
        toy.sweep(tmp_path / "a", shard=(1, 2))
    toy.sweep(tmp_path / "b", seeds=[3])
    with pytest.raises(jd.InputError, match=r"seed 3.*duplicate"):
        jd.load_results(tmp_path / "a", tmp_path / "b")
    toy.sweep(tmp_path / "a", shard=(2, 3), build_version="2")
    with pytest.raises(jd.InputError, match="build_version"):
        jd.load_results(tmp_path / "a")


def test_a_run_must_be_picked_unambiguously():
    with pytest.raises(jd.InputError, match=r"2 runs match.*by seed"):
        jd.load_results(VERSION_1).run(arm="tiny")
    with pytest.raises(jd.InputError, match=r"No run has arm='huge'.*'tiny'"):
        jd.load_results(VERSION_1).run(arm="huge")


def test_a_classifier_takes_raw_examples_and_gives_names_and_uncertainty(command):
    frame = load_digits(as_frame=True).frame.query("target < 3")
    frame["label"] = frame.pop("target").map({0: "zero", 1: "one", 2: "two"})
    frame.to_csv("own.csv", index=False)
    flags = [
        "--model=logistic",
        "--positive_class=two",
        "--keep=0.8",
        "--scale=unit",
        "--epochs=15",
    ]
    assert command("run", "--dataset=own.csv", "--workdir=out", "--batch_size=77", *flags)[0] == 0
    classifier = jd.load_classifier(jd.load_results("out").run())
    answer = classifier.predict(frame[frame.columns[::-1]])
    assert np.mean(answer.labels == np.where(frame["label"] == "two", "two", "not two")) > 0.97
    assert not answer.spread.any()
    sampled = classifier.predict(frame, key=jax.random.key(0), samples=30)
    assert_allclose(sampled.probabilities.sum(axis=1), 1, atol=1e-6)
    unsure = sampled.entropy > np.median(sampled.entropy)
    assert sampled.spread[unsure].mean() > 2 * sampled.spread[~unsure].mean() > 0


def test_a_classifier_of_ones_own_needs_its_build():
    run = toy.sweep(None).run(learning_rate=0.1, seed=1)
    with pytest.raises(jd.InputError, match="your own build"):
        jd.load_classifier(run)
    raw = toy.data().test.x + toy.data().preprocessing.offset
    answer = jd.load_classifier(run, toy.build).predict(raw)
    assert_allclose(answer.probabilities, run.predictions, atol=1e-5)
