import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

import jaxdrop as jd


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_auc_equals_scikit_learns_with_ties_too(rng, classes):
    labels = rng.integers(max(classes, 2), size=200)
    logits = rng.normal(size=(200, classes)) + np.eye(max(classes, 2))[labels][:, -classes:]
    logits[100:] = logits[:100]
    if classes == 1:
        logits, expected = logits[:, 0], roc_auc_score(labels, expit(logits[:, 0]))
    else:
        p = softmax(logits, axis=1)
        expected = roc_auc_score(labels, p[:, 1] if classes == 2 else p, multi_class="ovr")
    assert_allclose(jd.auc(logits, labels), expected, atol=1e-5)


def test_calibration_error_equals_a_loop_over_bins(rng):
    logits, labels = 2 * rng.normal(size=(500, 3)), rng.integers(3, size=500)
    labels[:300] = logits[:300].argmax(axis=1)
    confidence, right = softmax(logits, axis=1).max(axis=1), logits.argmax(axis=1) == labels
    expected = 0
    for low in np.arange(15) / 15:
        if (inside := (low < confidence) & (confidence <= low + 1 / 15)).any():
            expected += inside.mean() * abs(right[inside].mean() - confidence[inside].mean())
    assert_allclose(jd.calibration(logits, labels), expected, atol=1e-5)


@pytest.mark.parametrize(("sharpness", "least", "most"), [(1, 0.7, 1.1), (9, 0.5, 2)])
def test_the_bias_of_a_small_samples_calibration_error_is_estimated(rng, sharpness, least, most):
    logits = 2 * rng.normal(size=(500, 100))
    sample = sharpness * logits, (rng.random(logits.shape) < expit(logits)).astype(int)
    bias = jax.vmap(jd.calibration)(*sample).mean() - jd.calibration(*map(np.ravel, sample))
    estimated = jax.vmap(jd.calibration.bias)(*sample, np.ones(logits.shape, bool)).mean()
    assert least < estimated / bias < most


def test_the_spread_of_aucs_scores_is_its_spread_over_samples(rng):
    labels = (rng.random((2000, 300)) < 0.3).astype(int)
    logits = rng.normal(size=labels.shape) + labels
    spread = np.std([roc_auc_score(*sample) for sample in zip(labels[:400], logits, strict=False)])
    scores = jd.auc.over(jnp.ravel(logits[:20]), jnp.ravel(labels[:20]), jnp.ones(6000, bool), None)
    assert_allclose(np.std(scores) / np.sqrt(300), spread, rtol=0.12)


def test_users_metrics_and_a_steps_extras_become_columns_and_verdicts(no_figures):
    def step(state, recipe, batch):
        state, metrics = jd.dense_step(state, recipe, batch)
        return state, metrics | {"count": state.step}

    def build(data, rate):
        metrics = {
            "hits": jd.Metric(
                function=lambda y, t: y.argmax(1) == t, higher_is_better=True, unit="%"
            ),
            "peak": lambda y, t: jnp.abs(y).max(),
            "nothing": lambda y, t: jnp.nan,
        }
        recipe = toy.build(data, rate)
        # A loss below zero is no sign of divergence, and neither is a metric that is NaN.
        model = dataclasses.replace(recipe.model, loss=lambda y, t: recipe.model.loss(y, t) - 5)
        return dataclasses.replace(recipe, model=model, metrics=metrics, step=step)

    points = [{"arm": "still", "rate": 0.0}, {"arm": "moving", "rate": 0.1}]
    results = jd.sweep(build, points, toy.data(), seeds=8, epochs=2)
    table = results.to_dataframe()
    assert set(table["status"]) == {"ok"}
    assert_allclose(table["test_hits"], 1 - table["test_error"], atol=1e-6)
    assert_allclose(table["count"], np.where(table["epoch"] == 1, 3.5, 9.5))
    (hits,), (peak,) = (jd.report(results, metric=name).comparisons for name in ("hits", "peak"))
    assert (hits.verdict) == ("better")
    assert (hits.covers) == ("examples")
    assert hits.difference.mean > 0
    assert (peak.verdict, peak.covers) == ("worse", "seeds")
    assert "one number" in peak.caveat
    assert "no finite test nothing" in jd.report(results, metric="nothing").text
