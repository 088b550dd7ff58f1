"""optax's optimisers and wrappers: each trains as it would alone, or is refused by name."""

import dataclasses
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from numpy.testing import assert_allclose
from optax import contrib

import jaxdrop as jd

KEY, MODEL, BATCH = jax.random.key(0), jd.softmax(4, 3), toy.data().train
SGD = optax.sgd(0.1, 0.9)
SPECIAL = {
    "MultiSteps": lambda: optax.MultiSteps(SGD, 2).gradient_transformation(),
    "apply_every": lambda: optax.chain(SGD, optax.apply_every(2)),
    "apply_if_finite": lambda: optax.apply_if_finite(SGD, 3),
    "flatten": lambda: optax.flatten(SGD),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "lookahead": lambda: optax.lookahead(SGD, 2, 0.5),
    "masked": lambda: optax.masked(SGD, {"layer_0": {"kernel": True, "bias": False}}),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "polyak_sgd": optax.polyak_sgd,
    "dpsgd": lambda: contrib.dpsgd(0.1, 1.0, 0.1, 0),
    "mechanize": lambda: contrib.mechanize(SGD),
    "reduce_on_plateau": lambda: optax.chain(SGD, contrib.reduce_on_plateau(patience=1)),
    "sam": lambda: contrib.sam(SGD, optax.sgd(0.01)),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.1), 0.1),
}
# Every optimiser that takes a rate first, so that one that optax adds is tested too.
RULES = {
    name: lambda make=make: make(0.1)
    for library in (optax, contrib)
    for name, make in inspect.getmembers(library, inspect.isfunction)
    if list(inspect.signature(make).parameters)[:1] == ["learning_rate"] and name[0] != "_"
} | SPECIAL
REFUSED = {"lookahead", "sam", "lbfgs", "sophia", "dpsgd"}


def loss(params):
    return MODEL.loss(MODEL.apply(params, BATCH.x), BATCH.labels).mean()


def ours(rule, noise=None):
    recipe = jd.Recipe(model=MODEL, optimizer=rule, noise=noise)

    def step(state, _):
        state = jd.train_step(state, recipe, BATCH)[0]
        return state, state.params["layer_0"]["kernel"]

    return lambda state: jax.lax.scan(
        step, state.replace(opt_state=rule.init(state.params)), length=4
    )[1]


def alone(rule):
    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = optax.with_extra_args_support(rule).update(
            grads, carry[1], carry[0], value=value
        )
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params["layer_0"]["kernel"]

    return lambda state: jax.lax.scan(step, (state.params, rule.init(state.params)), length=4)[1]


@pytest.fixture(scope="module")
def start():
    return jd.init_state(KEY, jd.Recipe(model=MODEL, optimizer=SGD))


@pytest.mark.parametrize("name", RULES)
def test_a_rule_trains_as_it_would_alone_plain_and_masked_or_is_refused(start, name):
    rule = RULES[name]()
    if name in REFUSED:
        with pytest.raises(jd.InputError, match=f"(?i){name}"):
            jax.eval_shape(ours(rule), start)
        return
    ways = [alone(rule), ours(rule)]
    # Unit 0 is dropped from the third step on.
    late = jd.Noise(sample=None, mean=lambda _: (1.0,))

    def noise(step):
        mask = jnp.where(step < 2, 1.0, jnp.arange(4) > 0)[None]
        return dataclasses.replace(late, sample=lambda *_: (mask,))

    try:
        jax.eval_shape(masked := ours(jd.freeze_dropped(rule), noise), start)
        ways.append(masked)
    except jd.InputError as refusal:
        assert "freeze_dropped needs" in str(refusal) or "MultiSteps" in str(refusal)
        assert name not in ("sgd", "adam", "adamw", "lion", "rmsprop", "reduce_on_plateau")
    expected, plain, *masked = jax.jit(lambda state: [way(state) for way in ways])(start)
    assert_allclose(plain, expected, atol=1e-5)
    assert (plain[-1] != start.params["layer_0"]["kernel"]).any()
    for path in masked:
        assert_allclose(path[:2], expected[:2], atol=1e-5)
        assert (path[-1, 0] == path[1, 0]).all()


@pytest.mark.parametrize(
    "rule",
    [
        jd.freeze_dropped(SPECIAL["MultiSteps"]()),
        optax.MultiSteps(jd.freeze_dropped(SGD), 2).gradient_transformation(),
    ],
)
def test_accumulation_with_the_masked_update_is_refused(rule):
    with pytest.raises(jd.InputError, match="MultiSteps"):
        jd.init_state(KEY, jd.Recipe(model=MODEL, optimizer=rule))


def test_a_schedule_free_rule_is_scored_and_saved_at_its_evaluation_weights():
    def build(data):
        return jd.Recipe(model=MODEL, optimizer=contrib.schedule_free_adamw(0.3), batch_size=20)

    data = toy.data()
    run, recipe = jd.sweep(build, [{}], data, seeds=1, epochs=2).run(), build(data)
    state, _ = jd.train(jd.init_state(jax.random.key(1), recipe), recipe, data, epochs=2)
    right = contrib.schedule_free_eval_params(state.opt_state, state.params)
    assert_allclose(run.history["train_loss"][-1], loss(right), rtol=1e-5)
    assert_allclose(loss(run.params), loss(right), rtol=1e-5)
    assert not np.isclose(loss(state.params), loss(right), rtol=1e-3)
    assert_allclose(jd.evaluate(state, recipe, BATCH)["loss"], loss(right), rtol=1e-5)
    answer = jd.load_classifier(run, build).predict(data.test.x + data.preprocessing.offset)
    assert_allclose(answer.probabilities, run.predictions, atol=1e-5)


@pytest.mark.parametrize(
    "rule", [jd.momentum(1.0, weight_decay=0.1), jd.max_norm(1.0), jd.adamw(1.0, weight_decay=0.1)]
)
def test_biases_and_scales_are_exempt_whatever_their_shape_and_other_matrices_are_not(rule):
    attention = nn.MultiHeadDotProductAttention(2).init(KEY, jnp.ones((1, 3, 8)))["params"]
    params = {
        "attention": attention,
        "stack": dict.fromkeys(("scale", "bias", "w"), jnp.ones((6, 8))),
    }
    params = optax.tree.ones_like(params)
    updates, _ = rule.update(optax.tree.zeros_like(params), rule.init(params), params)
    moved = {path[-1].key for path, u in jax.tree.leaves_with_path(updates) if u.any()}
    assert moved == {"kernel", "w"}
