"""The paths that spare a small table's compiling give what the plain ones give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop.core import streams
from jaxdrop.data.splits import splits_of
from jaxdrop.sweeps import first_bits, signature
from jaxdrop.training import evaluation


def several_draws(root, number):
    key = streams.stream(root, streams.WEIGHTS)
    a, b, c = jax.random.split(key, 3)
    return [
        jax.random.normal(a, (7, 5)),
        jax.random.truncated_normal(b, -2, 2, (2, 3, 4)),
        jax.random.uniform(jax.random.fold_in(c, 1)),
        jax.random.uniform(c, (2**14 + 1,)),  # Too long.
        jax.random.uniform(c, (3,), jnp.float16),
        jax.random.uniform(jax.random.fold_in(c, number), (3,)),
        jax.random.uniform(jax.random.key(0), (3,)),  # Another generator.
        jax.vmap(jax.random.uniform)(jnp.stack([a, b])),
    ]


def test_short_draws_by_the_seed_alone_are_the_start_of_long_ones():
    root, other, number = (
        streams.seed_root(np.uint32(1)),
        streams.seed_root(np.uint32(2)),
        np.int32(9),
    )
    program = signature.trace(several_draws, root, number)

    @jax.jit
    def with_bits_of(source):
        return first_bits.run_with(first_bits.long_draws(program, source), program, root, number)

    plain = jax.jit(several_draws)(root, number)
    jax.tree.map(assert_array_equal, with_bits_of(root), plain)
    assert list(map(np.array_equal, with_bits_of(other), plain)) == [False] * 3 + [True] * 5


def scored(recipe, data):
    state = jd.init_state(jax.random.key(0), recipe)
    return jax.jit(lambda: evaluation.evaluate_splits(state, recipe, data))()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_one_pass_scores_each_split_as_a_pass_of_its_own_does(task, rng, monkeypatch):
    x, is_number = rng.normal(size=(103, 4)), task == "regression"
    y = x[:, :2] * [1, 50] + rng.normal(size=(103, 2)) if is_number else np.arange(103) % 3
    data = splits_of(jd.Dataset.from_arrays(x, y, task=task, folds=5)).for_training(5, None)
    assert any(padding.rows for padding in data.paddings.values())
    metrics = {"brier": jd.brier, "auc": jd.auc, "calibration": jd.calibration}
    recipe = jd.Recipe(
        model=jd.mlp((4, 6, data.num_classes)),
        optimizer=jd.momentum(0.1),
        metrics={} if is_number else metrics,
        task=task,
    )
    assert evaluation._fit_one_pass(recipe, data)
    together = scored(recipe, data)
    monkeypatch.setattr(evaluation, "_ONE_PASS_NUMBERS", 0)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5, 1e-5), together, scored(recipe, data))
    assert together.metrics["test_loss"] != pytest.approx(together.metrics["validation_loss"])


def test_a_users_metric_sees_one_split_at_a_time(rng):
    data = jd.Dataset.from_arrays(rng.normal(size=(100, 4)), np.arange(100) % 2)
    metrics = {"rows": lambda outputs, _: jnp.full(len(outputs), len(outputs))}
    recipe = jd.Recipe(model=jd.softmax(4, 2), optimizer=jd.momentum(0.1), metrics=metrics)
    found = scored(recipe, data).metrics
    assert [found[f"{name}_rows"] for name in data.splits] == [
        len(b.x) for b in data.splits.values()
    ]


def test_in_one_pass_an_overflow_in_one_split_leaves_the_others_alone(rng):
    data = jd.Dataset.from_arrays(rng.normal(size=(100, 4)), np.arange(100) % 3)
    spoilt = data.replace(test=data.test._replace(x=np.full_like(data.test.x, np.inf)))
    metrics = {"brier": jd.brier, "auc": jd.auc, "calibration": jd.calibration}
    recipe = jd.Recipe(model=jd.mlp((4, 6, 3)), optimizer=jd.momentum(0.1), metrics=metrics)
    assert evaluation._fit_one_pass(recipe, spoilt)
    found, expected = scored(recipe, spoilt).metrics, scored(recipe, data).metrics
    assert np.isnan(found["test_calibration"])
    for name in (name for name in found if not name.startswith("test_")):
        assert_allclose(found[name], expected[name], 1e-6)
