"""`Recipe.gradient` and fresh masks at each pass, with every kind of model and rule."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop import tricks
from jaxdrop.training.fast_paths import with_fastest_step

KEY = jax.random.key(0)
BATCH = X, LABELS = toy.data().train


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Dense(16)(x)))
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(x))


def recipe_of(kind):
    model, noise = {
        "mlp": lambda: (jd.mlp((4, 16, 3)), jd.bernoulli(0.5)),
        "batch_norm": lambda: (jd.mlp((4, 16, 3), batch_norm=True), jd.gaussian(0.5)),
        "weights": lambda: (jd.mlp((4, 16, 3)), jd.dropconnect(0.5)),
        "flax": lambda: (jd.from_flax(Net(), X[:1]), None),
        "flax with a keep": lambda: (jd.from_flax(Net(), X[:1]), jd.bernoulli(0.7)),
    }[kind]()
    return jd.Recipe(model=model, noise=noise, optimizer=jd.momentum(0.1))


def step(recipe):
    return jax.jit(jd.train_step)(jd.init_state(KEY, recipe), recipe, BATCH)


KINDS = ["mlp", "batch_norm", "weights", "flax", "flax with a keep"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_has_fresh_masks_unless_they_share_a_key(kind):
    recipe, seen = recipe_of(kind), []

    def objective(forward, loss, batch):
        (first, buffers), (second, _) = forward(X), forward(X)
        keyed = [forward(X, key=forward.key())[0] for _ in range(2)]
        jax.debug.callback(seen.extend, [second, first, *keyed, forward(X[:7])[0]])
        return loss(first, batch[1]).mean(), buffers

    (state, _), (plain, _) = step(dataclasses.replace(recipe, objective=objective)), step(recipe)
    jax.effects_barrier()
    assert not np.allclose(seen[0], seen[1])
    assert not np.allclose(seen[1], seen[2])
    assert_array_equal(seen[2], seen[3])
    assert seen[4].shape == (7, 3)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), state, plain)


@pytest.mark.parametrize("kind", KINDS)
def test_sam_has_one_steps_masks_in_both_passes_and_updates_statistics_once(kind):
    recipe = recipe_of(kind)
    (plain, _), (still, _), (moved, _) = (
        step(r) for r in (recipe, tricks.sam(recipe, radius=0), tricks.sam(recipe, radius=0.5))
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), still, plain)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), moved.buffers, plain.buffers)
    assert optax.tree.norm(optax.tree.sub(moved.params, plain.params)) > 1e-3


def test_the_masked_update_holds_only_the_units_that_every_pass_dropped():
    rule = jd.freeze_dropped(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.1)))
    model = jd.softmax(400, 3, init=jax.nn.initializers.normal(0.1))
    one = jd.Recipe(model=model, noise=jd.bernoulli(0.5, per="batch"), optimizer=rule)
    start, batch = jd.init_state(KEY, one), (np.tile(X, 100), LABELS)

    def held(recipe):
        end, _ = jax.jit(jd.train_step)(start, recipe, batch)
        return np.asarray(end.params["layer_0"]["kernel"] == start.params["layer_0"]["kernel"])[
            :, 0
        ]

    two = tricks.rdrop(one, consistency=1.0)
    assert 0.4 < held(one).mean() < 0.6
    assert 0.17 < held(two).mean() < 0.33
    assert not (held(two) & ~held(one)).any()
    assert_array_equal(held(tricks.sam(one, radius=0.1)), held(one))
    assert_array_equal(held(tricks.sam(two, radius=0.1)), held(two))


def test_the_submatrix_step_steps_aside():
    rule = jd.freeze_dropped(jd.momentum(0.1))
    recipe = jd.Recipe(model=jd.mlp((4, 16, 3)), noise=jd.fixed_count(0.5), optimizer=rule)
    assert with_fastest_step(recipe).step is jd.submatrix_step
    for changed in (tricks.sam(recipe, radius=0.1), tricks.rdrop(recipe, consistency=1.0)):
        assert with_fastest_step(changed).step is jd.dense_step
        with pytest.raises(jd.InputError, match="default objective and gradient"):
            step(dataclasses.replace(changed, step=jd.submatrix_step))


def test_a_sweep_with_a_short_last_batch_equals_a_loop_of_steps():
    recipe = tricks.sam(dataclasses.replace(recipe_of("mlp"), batch_size=25), radius=0.3)
    slow = dataclasses.replace(recipe, step=lambda *arguments: jd.dense_step(*arguments))
    fast, plain = (
        jd.sweep(lambda data, r=r: r, [{}], toy.data(), seeds=2, epochs=2).to_dataframe()
        for r in (recipe, slow)
    )
    assert_allclose(fast["test_loss"], plain["test_loss"], rtol=1e-5)


def test_a_gradient_that_drops_its_aux_is_refused():
    recipe = dataclasses.replace(
        recipe_of("mlp"), gradient=lambda grad, w: (grad(w)[0], jnp.ones(()))
    )
    with pytest.raises(jd.InputError, match=r"return \(grads, aux\)"):
        step(recipe)
