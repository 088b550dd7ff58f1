"""An arm never gains by diverging, and a suite says if many of its trials did."""

import dataclasses

import numpy as np
import pytest
from made_up import around, made_up

import jaxdrop as jd

GUESS = {"1": {"test_error": 0.3}}  # It beats a baseline that has overfitted.
ALL_LOST = dict.fromkeys(range(1, 6))


def study(folder, name, *rows):
    (folder / name).mkdir()
    results = made_up(folder / name, *rows, trivial=GUESS)
    unique = dict.fromkeys(("name", "checksum", "raw_checksum"), name)
    results.stored.name = name
    results.stored.manifest.data = dataclasses.replace(results.stored.manifest.data, **unique)
    return results


def arms(**errors):
    return [({"arm": arm}, 0.1, of_seeds) for arm, of_seeds in errors.items()]


@pytest.mark.parametrize("baseline", ["overfit", "lost"])
def test_a_diverged_seed_scores_no_better_than_its_rival(tmp_path, baseline):
    results = study(tmp_path, "one", *arms(overfit=around(0.5), lost=ALL_LOST))
    (found,) = jd.report(results, baseline=baseline, margin=50, figures=False).comparisons
    assert set(found.differences.values()) == {0}
    assert found.verdict not in ("better", "worse", "identical", "equivalent")


def test_against_a_good_rival_it_scores_the_guess(tmp_path):
    results = study(tmp_path, "one", *arms(good=around(0.1), lost=ALL_LOST))
    (found,) = jd.report(results, figures=False).comparisons
    assert found.verdict == "worse"
    assert found.difference.mean == pytest.approx(0.3 - 0.103)


def test_a_diverged_arm_wins_no_pooled_verdict_against_any_arm(tmp_path):
    rows = arms(overfit=around(0.5), other=around(0.4), lost=ALL_LOST)
    studies = [study(tmp_path, f"set{k}", *rows) for k in range(4)]
    for baseline in ("overfit", "other"):
        report = jd.pool(studies, baseline=baseline, figures=False)
        lost = next(c for c in report.comparisons if c.label == "lost")
        assert min(lost.differences.values()) >= 0
        assert lost.verdict not in ("better", "identical")
        assert "diverged on set0" in report.summary


def test_a_suite_says_what_share_of_an_arms_trials_diverged(rng):
    def build(data, learning_rate):
        return jd.Recipe(model=jd.softmax(3, 1), optimizer=jd.momentum(learning_rate))

    xs = {name: rng.normal(size=(60, 3)) for name in "abc"}
    data = {k: jd.Dataset.from_arrays(x, x.sum(1), task="regression") for k, x in xs.items()}
    points = [
        {"arm": "calm", "learning_rate": jd.between(0.01, 0.1)},
        {"arm": "wild", "learning_rate": jd.between(0.1, 1e4, scale="log")},
    ]
    results = jd.sweep(build, points, data, seeds=2, trials=8, epochs=5)
    share = np.mean([r.status == "diverged" for r in results.runs if r.settings["arm"] == "wild"])
    assert share > 0.5
    assert f"{share:.0%} of the trials of wild diverged" in str(jd.report(results, figures=False))
