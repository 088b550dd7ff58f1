"""One verdict over several data sets."""

import dataclasses

import numpy as np
import pytest
from made_up import around, made_up
from numpy.testing import assert_allclose
from scipy import stats

import jaxdrop as jd
from jaxdrop.analysis.effects import new_data_set


def study(folder, number, **errors):
    (folder / str(number)).mkdir()
    rows = [({"arm": arm}, 0.1, around(error)) for arm, error in errors.items()]
    results = made_up(folder / str(number), *rows)
    unique = dict.fromkeys(("name", "checksum", "raw_checksum"), f"set{number}")
    results.stored.name = f"set{number}"
    results.stored.manifest.data = dataclasses.replace(results.stored.manifest.data, **unique)
    return results


def test_the_pooled_difference_is_a_t_interval_of_relative_differences_with_holm(tmp_path):
    a, b = np.array([0.1, 0.2, 0.4, 0.05]), np.array([0.08, 0.19, 0.3, 0.01])
    studies = [
        study(tmp_path, k, a=a[k], b=b[k], **({"c": 1.1 * a[k]} if k else {})) for k in range(4)
    ]
    report, r = jd.pool(studies, output=tmp_path / "pooled"), (b - a) / ((a + b) / 2)
    found, test = report.comparisons[0], stats.ttest_1samp(r, 0)
    assert_allclose(
        [found.difference.low, found.difference.high], test.confidence_interval(), rtol=1e-4
    )
    assert found.p_value == pytest.approx(2 * test.pvalue, rel=1e-4)
    low, high = stats.t(3, r.mean(), r.std(ddof=1) * np.sqrt(1.25)).interval(0.95)
    for expected in (
        f"expect {low:+.1%} to {high:+.1%}",
        "over 100% on set3",
        "c is not compared on set0",
    ):
        assert expected in report.text
    assert report.to_dataframe()["pairs"].tolist() == [4, 3]
    assert (tmp_path / "pooled/figures/forest.pdf").exists()
    assert {c.verdict for c in jd.pool(studies[1:3], figures=False).comparisons} == {"none"}


def test_the_pooled_interval_and_that_of_a_new_data_set_cover_effects_that_vary(rng):
    def effects(count):
        ratios = np.exp(rng.normal(-0.1, 0.2, count) + rng.normal(0, rng.uniform(0.01, 0.1, count)))
        return 2 * (ratios - 1) / (ratios + 1)

    truth, means = effects(200_000).mean(), [jd.summarize(effects(5)) for _ in range(2000)]
    assert 0.93 < np.mean([mean.low < truth < mean.high for mean in means]) < 0.97
    ends = np.array([new_data_set(mean) for mean in means]).T
    assert 0.93 < np.mean((ends[0] < (new := effects(2000))) & (new < ends[1])) < 0.97


def test_a_metric_that_can_be_negative_is_refused(tmp_path):
    with pytest.raises(jd.InputError, match=r"set0.*can be negative"):
        jd.pool([study(tmp_path, 0, a=0.1, b=-0.1)])


def test_unequal_budgets_and_meanings_are_never_pooled_silently(tmp_path):
    studies = [study(tmp_path, k, a=0.1, b=0.2) for k in range(3)]
    studies[1].stored.points[1]["mixup"] = 0.2
    rows = [
        ({"arm": arm, "learning_rate": rate}, rate, around(0.1))
        for arm in "ab"
        for rate in (0.1, 0.2)
    ]
    text = jd.pool([*studies, made_up(tmp_path, *rows)], figures=False).text
    assert "the budgets of b differ" in text
    assert "mixup=0.2 on set1" in text
