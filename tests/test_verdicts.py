"""Intervals over seeds and examples, folds, and the choice of metric and epoch."""

import shutil

import jax
import numpy as np
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxdrop as jd
from experiments.benchmarks import coverage, coverage_search
from experiments.publishing.keeping import write_kept_scores
from jaxdrop.analysis import statistics
from jaxdrop.analysis.study import Study
from jaxdrop.data.splits import splits_of

pytestmark = pytest.mark.usefixtures("no_figures")
ARMS = [{"arm": "plain", "keep": 1.0}, {"arm": "noisy", "keep": 0.5}]


def two_way(d):
    seeds, examples = d.shape
    a, b = d.mean(1).var(ddof=1) / seeds, d.mean(0).var(ddof=1) / examples
    rest = d - d.mean(1)[:, None] - d.mean(0) + d.mean()
    v = max(a + b - (rest**2).sum() / ((seeds - 1) * (examples - 1) * d.size), a, b)
    df = v**2 / (a**2 / (seeds - 1) + b**2 / (examples - 1))
    return stats.t(df, d.mean(), np.sqrt(v))


def losses(run):
    return -np.log(run.predictions[np.arange(len(run.targets)), run.targets].astype(float))


@pytest.fixture(scope="module")
def results():
    return jd.sweep(toy.build, ARMS, toy.data(), seeds=5, epochs=3, metric="loss")


def test_the_interval_is_the_two_way_formula_on_the_stored_predictions(results):
    plain, noisy = (np.stack([losses(r) for r in results.runs if r.point == i]) for i in (0, 1))
    report = jd.report(results)
    (found,), expected = report.comparisons, two_way(noisy - plain)
    assert_allclose(
        [found.difference.low, found.difference.high], expected.interval(0.95), atol=1e-5
    )
    assert_allclose(found.p_value, 2 * min(expected.cdf(0), expected.sf(0)), rtol=1e-3)
    assert "covering seeds and test examples" in report.text
    (narrow,) = jd.report(results, covers="seeds").comparisons
    expected = stats.ttest_rel(noisy.mean(1), plain.mean(1)).confidence_interval()
    assert_allclose([narrow.difference.low, narrow.difference.high], expected, atol=1e-5)


def test_a_folder_without_the_examples_scores_falls_back_and_says_so(results, tmp_path):
    shutil.copytree(results.workdir, tmp_path / "a", ignore=lambda *_: ["chunks"])
    report = jd.report(jd.load_results(tmp_path / "a"))
    assert report.comparisons[0].covers == "seeds"
    assert "The interval covers seeds alone: the folder lacks" in report.text
    write_kept_scores(tmp_path / "a", results.runs, "loss")
    assert jd.report(jd.load_results(tmp_path / "a")).comparisons == jd.report(results).comparisons


def test_an_undecided_verdict_says_when_no_number_of_seeds_would_do(results):
    report = jd.report(results, metric="error")
    assert (report.comparisons[0].verdict, report.comparisons[0].seeds_needed) == (
        "undecided",
        None,
    )
    assert "more test data, or --folds" in report.text


@pytest.mark.parametrize("sizes", [[1] * 60, [20] * 20, [2, 5, 30] * 8])
def test_coverage_in_simulation_with_and_without_groups(rng, sizes):
    groups, held = np.repeat(np.arange(len(sizes)), sizes), []
    for _ in range(600):
        d = rng.normal(size=(8, len(groups))) + 0.1 * rng.normal(size=(8, 1))
        d += rng.normal(size=len(sizes))[groups]
        found = statistics.over_seeds_and_examples(d, groups), jd.summarize(d.mean(axis=1))
        held.append([estimate.low < 0 < estimate.high for estimate in found])
    ours, seeds_alone = np.mean(held, axis=0)
    assert seeds_alone < 0.7 < 0.925 < ours < 0.98


def rows_and_groups(rng, grouped):
    labels = np.arange(62) % 3
    x = rng.normal(size=(62, 4)) + np.eye(3, 4)[labels]
    return x, labels, np.arange(62) // 4 if grouped else None


@pytest.mark.parametrize("grouped", [False, True])
def test_each_shuffle_tests_every_row_once_and_keeps_classes_or_groups(rng, grouped):
    x, labels, groups = rows_and_groups(rng, grouped)
    data = jd.Dataset.from_arrays(x, labels, groups=groups, scale="standard")
    folds = [data.examples.rows(4, seed) for seed in range(1, 9)]
    for shuffle in (folds[:4], folds[4:]):
        assert sorted(np.concatenate([rows["test"] for rows in shuffle])) == list(range(62))
    assert set(folds[0]["test"]) != set(folds[4]["test"])
    for seed, rows in enumerate(folds, start=1):
        assert sorted(np.concatenate(list(rows.values()))) == list(range(62))
        if grouped:
            assert sum(len(set(groups[own])) for own in rows.values()) == 16
        else:
            assert np.ptp(np.bincount(labels[rows["test"]])) <= 1
        train = x[rows["train"]]
        assert_allclose(
            splits_of(data, 4).for_seed(seed).test.x,
            (x[rows["test"]] - train.mean(0)) / train.std(0),
            atol=1e-5,
        )


def test_folds_train_as_alone_tune_within_themselves_grow_shard_and_predict(rng, tmp_path):
    x, labels, _ = rows_and_groups(rng, False)
    data = jd.Dataset.from_arrays(x, labels)
    points = [arm | rate for arm in ARMS for rate in jd.grid(learning_rate=[0.02, 0.1])]
    options = {"epochs": 3, "folds": 4, "metric": "loss"}
    assert len(jd.sweep(toy.build, points, data, workdir=tmp_path / "a", **options).runs) == 16
    results = jd.sweep(toy.build, points, data, seeds=9, workdir=tmp_path / "a", **options)

    fold, recipe = splits_of(data, 4).for_seed(7), toy.build(data, 0.1, 0.5)
    _, history = jd.train(jd.init_state(jax.random.key(7), recipe), recipe, fold, epochs=3)
    run = results.run(arm="noisy", learning_rate=0.1, seed=7)
    for name in ("train_loss", "validation_loss", "test_loss", "test_error"):
        assert_allclose(run.history[name], history[name], atol=1e-5)

    by_row = np.zeros((2, 62))
    for seed in range(1, 9):
        plain, noisy = (
            min(
                (r for r in results.runs if (r.seed, r.settings["arm"]) == (seed, arm)),
                key=lambda run: run.history["validation_loss"][-1],
            )
            for arm in ("plain", "noisy")
        )
        by_row[(seed - 1) // 4, data.examples.rows(4, seed)["test"]] = losses(noisy) - losses(plain)
    (found,) = jd.report(results).comparisons
    choices = [
        (stats.sem(v), len(v) - 1) for v in (by_row.mean(0), list(found.differences.values()))
    ]
    se, df = max(choices)
    assert_allclose(
        [found.difference.low, found.difference.high],
        stats.t(df, by_row.mean(), se).interval(0.95),
        atol=1e-5,
    )
    assert "seeds 9 to 12" in found.caveat
    assert len({run.point for group in Study(results.stored).groups for run in group.runs}) > 2

    for share in (1, 2):
        jd.sweep(
            toy.build, points, data, seeds=8, workdir=tmp_path / "b", shard=(share, 2), **options
        )
    (sharded,) = jd.report(jd.load_results(tmp_path / "b")).comparisons
    assert_allclose(sharded.difference.low, found.difference.low, atol=1e-5)
    tested = x[data.examples.rows(4, 8)["test"]]
    answer = jd.load_ensemble(results, toy.build, arm="noisy", seed=8).predict(tested)
    assert_allclose(answer.probabilities, noisy.predictions, atol=1e-5)


def test_select_best_keeps_the_best_validation_epoch_and_the_folder_remembers(tmp_path):
    jd.sweep(
        toy.build,
        ARMS,
        toy.data(),
        seeds=5,
        epochs=12,
        metric="loss",
        select="best",
        workdir=tmp_path,
    )
    results, counted = jd.load_results(tmp_path), []
    for run in results.runs:
        best = run.history["validation_loss"].argmin()
        counted.append(run.history["test_loss"][best])
        assert run.step == 6 * (best + 1)
        assert_allclose(losses(run).mean(), counted[-1], rtol=1e-5)
    raw = toy.data().test.x + toy.data().preprocessing.offset
    early = min(results.runs, key=lambda run: run.step)
    assert early.step < 72
    assert_allclose(
        jd.load_classifier(early, toy.build).predict(raw).probabilities,
        early.predictions,
        atol=1e-5,
    )
    (found,) = jd.report(results).comparisons
    assert_allclose(found.difference.mean, np.mean(counted[5:]) - np.mean(counted[:5]), atol=1e-6)
    assert found.covers == "examples"


def test_weak_results_are_pointed_out():
    points = jd.grid(learning_rate=[1e-4, 2e-4]) + jd.grid(arm="flat", learning_rate=[0.0, 1e-20])
    text = jd.report(
        jd.sweep(toy.build, points, toy.data(), seeds=2, epochs=2, metric="loss", select="best")
    ).text
    assert "the grid of learning_rate is too narrow for default" in text
    assert "ties with others on validation data for flat" in text
    assert "best epoch is often the last for default" in text


def test_the_coverage_benchmark_goes_through_whole_studies(tmp_path):
    rows = coverage.measure(tmp_path, draws=2, tasks=coverage.TASKS[4:])
    assert_array_equal(rows["folds"], [0, 0, 5, 5])
    assert rows["own"].nunique() == 4
    # Its scoring in NumPy, on which every figure rests, must be the product's own.
    task, run = coverage.TASKS[4], jd.load_results(tmp_path / "4-None-0").runs[0]
    x, y, groups = task.draw(np.random.default_rng([4, False, 0]))
    tested = jd.Dataset.from_arrays(x, y, task="regression", groups=groups).examples.rows(None, 1)
    score = coverage.unseen_scores(run, x[tested["test"]], y[tested["test"]])
    assert_allclose(score["rmse"], run.history["test_rmse"][-1], rtol=1e-5)
    rows = rows.assign(own=[0, 2, 1, 1], low=[0.5, 1.5, 0, 0], high=[1.5, 3, 2, 2])
    assert coverage.summary(rows)[-1][5:7] == ["75.0", "75.0"]
    rows = coverage_search.measure(tmp_path / "search", 2, coverage_search.SEARCHES[1:2])
    assert (rows["truth"].nunique()) == (2)
    assert (rows["low"] < rows["high"]).all()
    rows = rows.assign(truth=[0, 2], low=[-1, 0], high=[1.5, 1.5])
    assert coverage_search.summary(rows)[-1][3:5] == ["50.0", "100.0"]


@pytest.mark.parametrize(
    ("of_seeds", "of_examples"), [(0, 0), (0.1, 0), (0.3, 0.3), (1, 0), (0, 1)]
)
def test_two_seeds_give_false_verdicts_at_most_one_time_in_twenty(rng, of_seeds, of_examples):
    def p_value():
        d = rng.normal(size=(2, 200)) + of_seeds * rng.normal(size=(2, 1))
        return statistics.over_seeds_and_examples(d + of_examples * rng.normal(size=200)).p_value

    assert np.mean([p_value() < 0.05 for _ in range(1000)]) <= 0.06


def test_two_seeds_with_equal_means_are_not_certain():
    d = np.zeros((2, 300))
    d[0, :3] = d[1, 3:6] = 1
    assert statistics.over_seeds_and_examples(d).p_value > 0.05
    assert jd.summarize([0.01, 0.01]).low < 0


def test_with_folds_of_unequal_groups_the_table_agrees_with_the_verdict(rng):
    groups = np.repeat(np.arange(12), [25, *[2] * 6, *[8] * 5])
    x = rng.normal(size=(len(groups), 4))
    data = jd.Dataset.from_arrays(x, x[:, :3].argmax(1), groups=groups, folds=3)
    study = Study(jd.sweep(toy.build, ARMS, data, epochs=3, metric="loss").stored)
    plain, noisy = (study.mean(group, "test") for group in study.groups)
    (found,) = study.comparisons
    assert_allclose(noisy - plain, found.difference.mean, atol=1e-6)
    assert abs(np.mean([*found.differences.values()]) - found.difference.mean) > 1e-4
