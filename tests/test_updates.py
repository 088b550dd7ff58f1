import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop.core.trees import incoming_axes


def descend(rule, params, grads, actives=None):
    """Every step's weights and state."""
    rule = optax.with_extra_args_support(rule)
    state, path = rule.init(params), []
    for i, g in enumerate(grads):
        active = True if actives is None else actives[i]
        updates, state = jax.jit(rule.update)(g, state, params, active=active)
        params = optax.apply_updates(params, updates)
        path.append((params, state))
    return path


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("form", ["classical", "nesterov", "damped"])
def test_momentum_equals_a_float64_loop(rng, form, masked):
    def draw():
        return {"kernel": rng.normal(size=(3, 2)), "bias": rng.normal(size=2)}

    start, grads = draw(), [draw() for _ in range(8)]
    actives = [jax.tree.map(lambda z: (z > 0) | (not masked), draw()) for _ in grads]
    rate, decay = (lambda t: 0.3 / (1 + t)), (lambda t: 0.5 + 0.05 * t)
    options = {"nesterov": form == "nesterov", "damped": form == "damped"}
    rule = jd.momentum(rate, decay, weight_decay=0.1, **options)
    end, _ = descend(jd.freeze_dropped(rule) if masked else rule, start, grads, actives)[-1]

    for name, w in start.items():
        v = np.zeros_like(w)
        for t, (g, active) in enumerate(zip(grads, actives, strict=True)):
            push = rate(t) * (g[name] + (0.1 * w if name == "kernel" else 0))
            push *= 1 - decay(t) if form == "damped" else 1
            moved = decay(t) * v - push
            step = decay(t) * moved - push if form == "nesterov" else moved
            w, v = np.where(active[name], w + step, w), np.where(active[name], moved, v)
        assert_allclose(end[name], w, atol=1e-5)


def test_momentum_under_a_schedule_differs_from_optax_sgd():
    def rate(step):
        return jnp.where(step == 0, 0.1, 0.01)

    assert descend(jd.momentum(rate, 0.9), 0.0, [1.0, 1.0])[-1][0] == pytest.approx(-0.2)
    assert descend(optax.sgd(rate, 0.9), 0.0, [1.0, 1.0])[-1][0] == pytest.approx(-0.119)


def test_a_dropped_weight_freezes_and_a_kept_one_coasts():
    rule, grads = jd.momentum(1.0, 0.5), [1.0, 0.0, 1.0]
    assert descend(rule, 0.0, grads)[-1][0] == -2.75
    assert descend(jd.freeze_dropped(rule), 0.0, grads, [True, False, True])[-1][0] == -2.5
    assert descend(jd.freeze_dropped(rule), 0.0, grads, [True, True, True])[-1][0] == -2.75


@pytest.mark.parametrize(
    "inner",
    [
        jd.momentum(0.1, weight_decay=0.1),
        optax.adamw(0.1),
        optax.rmsprop(0.1, momentum=0.9),
        optax.lion(0.1),
        optax.partition({"a": optax.adam(0.1), "b": optax.sgd(0.1, 0.9)}, {"w": "a", "u": "b"}),
    ],
)
def test_any_elementwise_rule_is_frozen_bit_for_bit_even_against_nan(inner):
    params = {name: jnp.array([[1.0, 2.0, -0.0]]) for name in "wu"}
    grads = [dict.fromkeys("wu", jnp.array([[1.0, g, g]])) for g in (1.0, jnp.nan)]
    actives = [jnp.array([True, True, False]), jnp.array([True, False, False])]
    before, after = descend(jd.freeze_dropped(inner), params, grads, actives)
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        if old.ndim == 2:
            assert old[0, 1:].tobytes() == new[0, 1:].tobytes()
    assert np.signbit(after[0]["w"][0, 2])
    unfrozen = descend(inner, params, grads)[-1][0]
    assert_allclose(after[0]["w"][0, 0], unfrozen["w"][0, 0], rtol=1e-6)
    assert np.isnan(unfrozen["w"][0, 1])


@pytest.mark.parametrize("damped", [False, True])
def test_the_matched_update_follows_the_standard_one_on_average_and_the_masked_does_not(damped):
    keep, start = [0.8, 0.5], optax.tree.ones_like(jd.mlp((200, 200, 3)).init(jax.random.key(0)))
    model, noise = jd.mlp((200, 200, 3)), jd.bernoulli(keep, per="batch")

    def mean_end(rule):
        def step(carry, key):
            active = model.active(start, noise.sample(key, model.sites, 1))
            grads = jax.tree.map(lambda on, w: on * jnp.ones_like(w), active, start)
            updates, state = optax.with_extra_args_support(rule).update(
                grads, carry[1], carry[0], active=active
            )
            return (optax.apply_updates(carry[0], updates), state), None

        keys = jax.random.split(jax.random.key(1), 80)
        end = jax.lax.scan(step, (start, rule.init(start)), keys)[0][0]
        return np.array([1 - w.mean() for w in jax.tree.leaves(end)])

    numbers = {
        "learning_rate": 0.05 if damped else 0.001,
        "decay": 0.98,
        "weight_decay": 0.3,
        "damped": damped,
    }
    standard = mean_end(jd.momentum(**numbers))
    assert_allclose(mean_end(jd.matched_momentum(**numbers, keep=keep)), standard, rtol=0.05)
    assert mean_end(jd.freeze_dropped(jd.momentum(**numbers)))[1] < 0.6 * standard[1]
    with pytest.raises(jd.InputError, match=r"momentum is 0\.5.*from 0\.6 to 1"):
        jd.matched_momentum(0.1, 0.5, keep=keep)


def test_a_factored_rule_is_refused():
    with pytest.raises(jd.InputError, match="Adafactor"):
        jd.freeze_dropped(optax.adafactor(0.1)).init({"w": jnp.zeros((200, 200))})


@pytest.mark.parametrize("limit", [1.5, float("inf")])
def test_max_norm_bounds_each_units_incoming_vector(rng, limit):
    w = rng.normal(size=(5, 3)) * [3, 0.1, 0]
    g = rng.normal(size=(5, 3)) * [1, 1, 0]
    rule = optax.chain(jd.momentum(0.1), jd.max_norm(limit))
    ((end, _),) = descend(rule, {"w": w, "b": np.full(3, 9.0)}, [{"w": g, "b": np.zeros(3)}])
    expected = w - 0.1 * g
    expected[:, 0] *= min(1, limit / np.linalg.norm(expected[:, 0]))
    assert_allclose(end["w"], expected, atol=1e-6)
    assert_array_equal(end["b"], 9)


def test_max_norm_takes_a_limit_for_each_layer():
    params = {name: {"kernel": jnp.full((4, 1), 5.0)} for name in "ab"}
    updates, _ = jd.max_norm({"a": 2.0, "b": 4.0}).update(optax.tree.zeros_like(params), (), params)
    ends = optax.apply_updates(params, updates)
    assert_allclose([ends[name]["kernel"][0, 0] for name in "ab"], [1, 2], atol=1e-6)


def layer(kernel, bias=None):
    return {"kernel": np.ones(kernel)} | ({} if bias is None else {"bias": np.ones(bias)})


def boxed(weights):
    return {name: nn.Partitioned(w, (None,) * w.ndim) for name, w in weights.items()}


@pytest.mark.parametrize(
    ("name", "weights", "inputs"),
    [
        ("query", layer((16, 8, 4), (8, 4)), 16),
        ("query", layer((8, 8, 4), (8, 4)), 8),
        ("query", layer((16, 8, 4)), 16),
        ("k_proj", boxed(layer((16, 8, 4))), 16),
        ("any", layer((16, 8, 4), (8, 4)), 16),
        ("value", boxed(layer((16, 8, 4), (8, 4))), 16),
        ("query", layer((3, 16, 8, 4), (3, 8, 4)), 16),
        ("stack", layer((3, 16, 4), (3, 4)), 16),
        ("stack", layer((3, 3, 4), (3, 4)), 3),
        ("out", layer((8, 4, 16), 16), 32),
        ("out", layer((8, 4, 16)), 32),
        ("conv", layer((3, 8, 4)), 24),
        ("query", layer((9, 8, 4), 4), 72),
        ("query", layer((1, 8, 4)), 8),
        ("query", layer((3, 3, 8, 4)), 72),
        ("query", layer((16, 4), 4), 16),
    ],
)
def test_max_norm_bounds_each_unit_alone(name, weights, inputs):
    params = {name: weights}
    updates, _ = jd.max_norm(1.0).update(jax.tree.map(np.zeros_like, params), (), params)
    end = nn.unbox(optax.apply_updates(params, updates))[name]
    assert_allclose(end["kernel"], inputs**-0.5, rtol=1e-5)
    assert_array_equal(end.get("bias", 1), 1)


def test_stacked_attention_without_biases_is_known_by_its_output_projection():
    params = {"query": layer((3, 16, 8, 4)), "out": layer((3, 8, 4, 16))}
    assert incoming_axes(params) == {"query/kernel": (0, 1), "out/kernel": (0, 1, 2)}


@pytest.mark.parametrize("masked", [False, True])
def test_adamw_follows_schedules_for_its_decays(rng, masked):
    w, grads = rng.normal(size=(3, 2)), rng.normal(size=(5, 3, 2))
    decay, shrink = (lambda t: 0.5 + 0.1 * t), (lambda t: 0.1 * t)
    rule = jd.adamw(0.1, decay, weight_decay=shrink)
    end = descend(jd.freeze_dropped(rule) if masked else rule, w, grads)[-1][0]
    constant = descend(jd.adamw(0.1, 0.5, weight_decay=shrink), w, grads)[-1][0]
    m = v = 0
    for t, g in enumerate(grads):
        m, v = decay(t) * m + (1 - decay(t)) * g, 0.999 * v + 0.001 * g**2
        step = m / (1 - decay(t) ** (t + 1)) / np.sqrt(v / (1 - 0.999 ** (t + 1)))
        w = w - 0.1 * (step + shrink(t) * w)
    assert_allclose(end, w, atol=1e-4)
    assert not np.allclose(constant, w, atol=1e-2)
