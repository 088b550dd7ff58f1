"""What the studies measure beyond their reports."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxdrop as jd
from experiments.publishing import profile, tables, uncertainty


def test_uncertainty_scores_choose_the_true_model_and_match_its_gaussian():
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    table = pd.DataFrame({"x": x, "target": 100 + 10 * x + rng.normal(0, 2, len(x))})
    data = jd.load_dataset(table, label_column="target", task="regression")
    line = np.polyfit(data.train.x[:, 0], data.train.labels, 1)

    def fitted(x):
        return [np.polyval(line, x[:, 0])]

    def constant(x):
        return [np.zeros(len(x))]

    found = uncertainty.scores([constant, fitted], (1, 1 / 4, 1 / 16), data)

    units = data.preprocessing.own_units
    residuals = units(data.test.labels) - units(fitted(data.test.x)[0])
    assert found["precision"] == 1 / 4
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=1e-4)
    assert found["rmse"] == pytest.approx(2, abs=0.15)
    assert found["log_likelihood"] == pytest.approx(stats.norm.logpdf(residuals, 0, 2).mean(), 1e-4)
    assert found["held_0.95"] == pytest.approx(np.mean(np.abs(residuals) < 2 * 1.96), abs=2e-3)
    assert uncertainty.scores([fitted], (1,), data)["held_0.95"] < 0.75


def test_the_profiles_tables_agree_with_the_reports_cells():
    """The page works some cells out from the record by itself."""
    kept = tables.RESULTS / "own_trick"
    for name in profile.NAMES:
        effect = np.mean(profile._log_ratios(kept, name, "adamw", "plain"))
        assert effect == pytest.approx(profile.cells(kept).loc[("adamw", name), "effect"], abs=2e-3)
