"""A suite that is not averaged, and the parts that the profile is made of."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxdrop as jd
from jaxdrop.analysis import profile
from jaxdrop.cli import flags, suite
from jaxdrop.data import catalogue

SMALL = ["--model=softmax", "--epochs=2", "--batch_size=full", "--num_seeds=4", "--workdir=w"]
SMALL += ["--arm=plain", "--arm=slow:learning_rate=0.001"]


def test_each_cell_is_a_t_interval_of_the_seeds_log_ratios_with_one_holm(command, monkeypatch):
    family_sizes, cells_of = [], profile.cells

    def counted(studies, margin=None, more=0):
        found = cells_of(studies, margin, more)
        family_sizes.append(len(found) + more)
        return found

    monkeypatch.setattr(profile, "cells", counted)
    lines = "iris --dataset=iris\nsugar --dataset=diabetes --task=regression\nwine --dataset=wine"
    Path("s.suite").write_text(lines)
    status, output = command("run", "--suite=s.suite", "--nopool", *SMALL, "--arm=label_smoothing")
    assert status == 0, output
    assert "Against plain, slow harms on iris" in output
    assert output.index("iris: ") < output.index("Against plain")  # As that data set ended.
    assert min(family_sizes) == 5  # So no early verdict was easier to reach than the last.
    assert {"profile.png", "profile.pdf"} <= {path.name for path in Path("w/figures").iterdir()}

    cells = pd.read_csv("w/profile.csv").set_index(["dataset", "arm"])
    assert ("sugar", "label_smoothing") not in cells.index
    guesses = pd.read_csv("w/by_dataset.csv").groupby("dataset")["trivial"].first()
    last, p_values = jd.load_results("w").to_dataframe().query("epoch == epochs"), []
    for (name, arm), cell in cells.iterrows():
        scores = last[last["dataset"] == name].set_index(["arm", "seed"])
        floored = scores["test_rmse" if name == "sugar" else "test_brier"] + 0.05 * guesses[name]
        test = stats.ttest_1samp(np.log(floored[arm] / floored["plain"]), 0)
        assert_allclose([cell["low"], cell["high"]], test.confidence_interval(), rtol=1e-3)
        p_values.append(test.pvalue)
    least = min(c.p_value for c in jd.report(jd.load_results("w"), figures=False).comparisons)
    assert least == pytest.approx(5 * min(p_values), rel=1e-2)


def test_without_a_network_the_data_at_hand_runs_and_the_rest_is_named(command):
    Path("s.suite").write_text("iris --dataset=iris\nclothes --dataset=fashion_mnist --shrink=2")
    status, output = command("run", "--suite=s.suite", *SMALL, "--nofigures")
    assert status == 2, output
    assert "slow harms on iris" in output
    assert "clothes failed" in output
    assert "train-images-idx3-ubyte.gz" in output


def test_shrink_averages_blocks_of_pixels_also_in_new_images(rng):
    images, labels = rng.uniform(size=(40, 4, 6)), np.arange(40) % 2
    options = {"shrink": 2, "scale": "none", "center": False, "validation": False}
    data = jd.Dataset.from_arrays(images[:30], labels[:30], images[30:], labels[30:], **options)
    corners = [images[:, i::2, j::2] for i in range(2) for j in range(2)]
    expected = np.mean(corners, axis=0).reshape(40, 6)
    assert data.example_shape == (2, 3)
    assert_allclose(data.train.x, expected[:30], rtol=1e-5)
    assert_allclose(data.preprocessing(images[30:]), expected[30:], rtol=1e-5)
    with pytest.raises(jd.InputError, match="shrink"):
        jd.Dataset.from_arrays(images, labels, shrink=4)


def test_shakespeare_is_checked_and_can_be_cut_short(tmp_path, monkeypatch, rng):
    (tmp_path / "shakespeare").mkdir()
    text = "".join(rng.choice([*"abc \n"], 5000)).encode()
    (tmp_path / "shakespeare/input.txt").write_bytes(text)
    with pytest.raises(jd.InputError, match="is not the text of shakespeare"):
        jd.load_dataset("shakespeare", data_dir=tmp_path)
    monkeypatch.setattr(catalogue, "_TEXT_SHA256", hashlib.sha256(text).hexdigest())
    data = jd.load_dataset("shakespeare", data_dir=tmp_path, context=10, characters=1001)
    assert data.task == "tokens"
    assert 95 <= sum(len(split.x) for split in data.splits.values()) <= 100
    assert "".join(data.classes[int(i)] for i in data.train.x[0]) == text[:10].decode()


def test_the_record_holds_for_the_profile(mnist_dir, tmp_path):
    """On those of its data sets whose files are at hand."""
    (tmp_path / "mnist").symlink_to(mnist_dir.resolve())
    options = flags.parse("run", ["--suite=profile", f"--data_dir={tmp_path}"])
    by_name = suite.suite_arguments(options)["data"]
    for name in ("regression", "overfit", "deep"):
        assert not by_name[name]["points"]
        assert len(by_name[name]["recorded"]["methods"]) == 17 - (name == "regression")
    first, second = (by_name["overfit"]["data"].for_seed(seed) for seed in (1, 2))
    assert len(first.validation.x) >= 2000
    assert len(first.test.x) >= 5000
    assert not np.array_equal(first.train.labels[:1000], second.train.labels[:1000])
