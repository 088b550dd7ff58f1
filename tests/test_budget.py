"""The effect against the tuning budget, and the strength that the searches chose."""

import itertools
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import made_up
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.analysis.selection import subset_weights

TRIALS, SEEDS = 8, (1, 2, 3)
MODEL = """import flax.linen as nn, jaxdrop as jd
def make(data, width=3, gain=jd.between(0.5, 2, scale="log")):
    return nn.Sequential([nn.Dense(width), lambda x: gain * x, nn.Dense(data.num_classes)])
"""


@pytest.mark.parametrize(("trials", "budget"), [(1, 1), (5, 1), (6, 2), (8, 4), (7, 7), (16, 8)])
def test_a_trials_weight_is_its_share_of_the_subsets_that_it_wins(trials, budget):
    winners = [min(subset) for subset in itertools.combinations(range(trials), budget)]
    expected = np.bincount(winners, minlength=trials) / len(winners)
    assert_allclose(subset_weights(trials, budget), expected)


def test_the_curve_is_the_mean_over_subsets_and_ends_in_the_verdict(tmp_path, rng):
    validation, test = rng.uniform(0.1, 0.4, (2, 2, len(SEEDS), TRIALS))
    rows = [
        (
            {"arm": arm, "learning_rate": jd.between(0.01, 1), "trial": trial + 1},
            lambda _, seed, a=a, trial=trial: validation[a, seed - 1, trial],
            dict(zip(SEEDS, test[a, :, trial], strict=True)),
        )
        for a, arm in enumerate(("plain", "mine"))
        for trial in range(TRIALS)
    ]
    (verdict,) = jd.report(made_up(tmp_path, *rows, searched=True), figures=False).comparisons
    curve = pd.read_csv(tmp_path / "budget.csv").set_index("trials")
    assert curve.index.tolist() == [1, 2, 4, 8]
    for budget, row in curve.iterrows():
        subsets = np.array([*itertools.combinations(range(TRIALS), budget)])
        best = validation[..., subsets].argmin(-1)[..., None]
        plain, mine = np.take_along_axis(test[..., subsets], best, -1).mean((1, 2, 3))
        assert row["effect"] == pytest.approx(mine - plain, abs=1e-6)
    whole = verdict.difference
    assert curve.loc[8, ["effect", "low", "high"]].tolist() == pytest.approx(
        [whole.mean, whole.low, whole.high]
    )


def test_a_models_own_range_is_searched_and_its_strength_can_be_pasted(command):
    Path("net.py").write_text(MODEL)
    small = ["run", "--dataset=iris", "--epochs=2", "--num_seeds=3", "--nofigures"]
    arm = "--arm=mine:model=net.py:make:width=5"
    status, output = command(*small, arm, "--trials=4", "--workdir=w")
    assert status == 0, output
    results = jd.load_results("w")
    chosen = results.to_dataframe().query("chosen and epoch == epochs")
    assert results.to_dataframe()["gain"].nunique() == 12
    quartiles = pd.read_csv("w/settings.csv").set_index("setting").loc["gain"]
    assert_allclose(
        quartiles[["low", "median", "high"]].astype(float),
        np.quantile(chosen["gain"], [0.25, 0.5, 0.75]),
        rtol=1e-5,
    )

    (flag,) = shlex.split(output[output.index("--arm=mine") :].splitlines()[0].strip("'"))
    status, output = command(*small, flag, "--workdir=again")
    assert status == 0, output
    run = jd.load_results("again").runs[0]
    assert run.settings["gain"] == pytest.approx(chosen["gain"].median(), rel=0.01)
    assert run.params["layers_0"]["kernel"].shape == (4, 5)
