import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxdrop as jd
from jaxdrop.analysis.compare import Comparison, judge
from jaxdrop.analysis.statistics import equivalence_p, estimate, holm


def verdicts(*differences, margin=0.1):
    pairs = [
        Comparison(
            label="a", baseline="b", differences=dict(enumerate(d)), difference=jd.summarize(d)
        )
        for d in differences
    ]
    return judge(pairs, margin)


@pytest.mark.parametrize("n", [2, 5, 40])
def test_intervals_and_tests_equal_scipys(rng, n):
    a, b = rng.normal(size=(2, n))
    for ours, theirs in [
        (jd.summarize(a), stats.ttest_1samp(a, 0)),
        (jd.compare(a, b), stats.ttest_rel(a, b)),
    ]:
        assert_allclose([ours.low, ours.high], theirs.confidence_interval())
        assert_allclose([ours.p_value, ours.n], [theirs.pvalue, n])
    sides = [stats.ttest_1samp(a, m, alternative=s) for m, s in [(0.7, "less"), (-0.7, "greater")]]
    assert_allclose(equivalence_p(jd.summarize(a), 0.7), max(side.pvalue for side in sides))


def test_coverage_and_false_verdicts_in_simulation(rng):
    trials = rng.normal(size=(1500, 3, 8))
    estimates = [jd.summarize(trial[0] + 3) for trial in trials]
    assert 0.935 < np.mean([e.low < 3 < e.high for e in estimates]) < 0.965
    for comparisons in (1, 3):
        # The wide margin only spares the search for the seeds needed.
        judged = (verdicts(*trial[:comparisons], margin=99) for trial in trials[:900])
        false = [any(c.verdict in ("better", "worse") for c in trial) for trial in judged]
        assert 0.033 < np.mean(false) < 0.067


@pytest.mark.parametrize(
    ("bias", "ends", "distance"), [(0.5, (0.5, 1), 0.5), (-2, (1, 3), 1), (2, (-1, 1), 0)]
)
def test_a_bias_moves_one_end_of_the_interval_and_the_tests(bias, ends, distance):
    found, t = estimate(1.0, np.arange(5.0), variance=0.04, df=4, bias=bias), stats.t(4, 0, 0.2)
    assert_allclose([found.low, found.high], np.add(ends, t.interval(0.95)))
    assert_allclose(found.p_value, 2 * t.sf(distance))
    assert_allclose(equivalence_p(found, 4), t.sf(4 - ends[1]))


def test_holm_by_hand():
    assert_allclose(holm([0.04, 0.01, 0.03, 0.9]), [0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([-1.0, -1.1, -0.9], "better"),
        ([1.0, 1.1, 0.9], "worse"),
        ([0.01, -0.01, 0.02, -0.02], "equivalent"),
        ([1.0, -1.0, 0.5], "undecided"),
        ([0.0, 0.0], "identical"),
        ([-5.0], "none"),
        ([-1.0, -1.0], "undecided"),
        ([-1.0] * 8, "better"),
    ],
)
def test_verdicts(differences, verdict):
    assert verdicts(differences)[0].verdict == verdict


def test_the_seeds_needed_give_a_verdict_about_four_times_in_five(rng):
    pilot = stats.zscore(rng.normal(size=6), ddof=1) + 0.4
    needed = verdicts(pilot)[0].seeds_needed
    p_values = stats.ttest_1samp(rng.normal(0.4, 1, size=(4000, needed)), 0, axis=1).pvalue
    assert 0.77 < np.mean(p_values < 0.05) < 0.84


def test_pairs_are_matched_by_seed_and_bad_values_are_refused():
    a = pd.Series([1.0, 2.0, 4.0], pd.Index([1, 2, 3], name="seed"))
    assert jd.compare(a, a[::-1]).sd == 0
    assert np.isnan(jd.summarize([1.0]).low)
    for b, message in [(a[:2], "same seeds"), ([1.0], "one pair"), ([1, np.nan, 2], "diverged")]:
        with pytest.raises(jd.InputError, match=message):
            jd.compare(a, b)
