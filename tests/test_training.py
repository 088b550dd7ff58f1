import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from flax import serialization
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import jaxdrop as jd
from jaxdrop.core import streams

KEY = jax.random.key(0)


def assert_trees_close(a, b, atol=1e-5):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol), a, b)


def test_a_vmap_over_keep_traces_once_and_matches_single_runs():
    traces = []

    def run(keep, data):
        traces.append(keep)
        recipe = toy.build(data, keep=keep)
        return jd.train(jd.init_state(KEY, recipe), recipe, data, epochs=2)[0].params

    keeps = [0.5, 0.8, 1.0]
    together = jax.jit(jax.vmap(run, (0, None)))(jnp.array(keeps), toy.data())
    assert len(traces) == 1
    for i, keep in enumerate(keeps):
        assert_trees_close(jax.tree.map(lambda w, i=i: w[i], together), run(keep, toy.data()))
    quiet = dataclasses.replace(toy.build(toy.data()), noise=None)
    plain = jd.train(jd.init_state(KEY, quiet), quiet, toy.data(), epochs=2)[0].params
    assert_allclose(together["layer_0"]["kernel"][2], plain["layer_0"]["kernel"], atol=1e-6)
    assert not np.allclose(together["layer_0"]["kernel"][1], plain["layer_0"]["kernel"], atol=1e-3)


def test_draws_are_bit_equal_alone_and_under_vmap():
    recipe = toy.build(toy.data())

    def start(seed):
        state = jd.init_state(jax.random.key(seed), recipe)
        return state.params, toy.masks(state, recipe, 5)

    together = jax.jit(jax.vmap(start))(jnp.arange(3))
    jax.tree.map(lambda many, one: assert_array_equal(many[2], one), together, jax.jit(start)(2))


@pytest.mark.parametrize(("batch_size", "steps"), [(7, 9), (1, 60), (100, 1), ("full", 1)])
def test_every_example_is_seen_once_an_epoch_in_a_new_order(batch_size, steps):
    def note_when_seen(state, _, batch):
        count, when = state.opt_state
        seen = count.at[batch[1]].add(1), when.at[batch[1]].set(state.step % steps)
        return state.replace(opt_state=seen, step=state.step + 1), {}

    data = toy.data()
    data = data.replace(train=data.train._replace(labels=np.arange(60)))
    recipe = dataclasses.replace(toy.build(data), batch_size=batch_size, step=note_when_seen)
    start = jd.init_state(KEY, recipe).replace(opt_state=(jnp.zeros(60, int),) * 2)
    train = jax.jit(jd.train, static_argnames="epochs")
    first, _ = train(start, recipe, data, epochs=1)
    second, _ = train(first, recipe, data, epochs=1)
    assert (first.step, second.step) == (steps, 2 * steps)
    assert_array_equal([first.opt_state[0], second.opt_state[0] - 1], 1)
    assert steps == 1 or (first.opt_state[1] != second.opt_state[1]).any()


@pytest.mark.parametrize(
    ("scaling", "rule"),
    [
        ("test", jd.freeze_dropped(jd.momentum(0.1, weight_decay=0.01))),
        ("train", jd.freeze_dropped(optax.adamw(0.01))),
        ("test", optax.chain(jd.freeze_dropped(jd.momentum(0.1)), jd.max_norm(1.0))),
    ],
)
def test_the_submatrix_step_equals_the_dense_step(digits, scaling, rule):
    noise = jd.fixed_count([0.8, 0.5, 0.3], scaling=scaling)
    dense = jd.Recipe(
        model=jd.mlp((64, 20, 30, 10), activation="tanh"), noise=noise, optimizer=rule
    )
    fast = dataclasses.replace(dense, step=jd.submatrix_step)
    batch, step = (digits.train.x[:50], digits.train.labels[:50]), jax.jit(jd.train_step)
    a = b = start = jd.init_state(KEY, dense)
    for _ in range(5):
        (a, dense_metrics), (b, fast_metrics) = step(a, dense, batch), step(b, fast, batch)
        assert_trees_close((a, dense_metrics), (b, fast_metrics))
    assert not np.allclose(b.params["layer_1"]["kernel"], start.params["layer_1"]["kernel"], 1e-3)


@pytest.mark.parametrize("fast", [False, True])
def test_frozen_weights_and_velocities_keep_their_bits(digits, fast):
    recipe = jd.Recipe(
        model=jd.mlp((64, 20, 30, 10)),
        noise=jd.fixed_count(0.5),
        optimizer=jd.freeze_dropped(jd.momentum(0.1, weight_decay=0.01)),
        **({"step": jd.submatrix_step} if fast else {}),
    )
    step, after = jax.jit(jd.train_step), jd.init_state(KEY, recipe)
    for _ in range(4):
        before, (after, metrics) = after, step(after, recipe, digits.train)
    _, m_in, m_out = toy.masks(before, recipe, 1)
    idle = np.outer(m_in, m_out) == 0
    for part in (lambda s: s.params, lambda s: s.opt_state.inner.velocity):
        old, new = (np.asarray(part(s)["layer_1"]["kernel"]) for s in (before, after))
        assert old[idle].tobytes() == new[idle].tobytes()
        assert (old[~idle] != new[~idle]).all()
    moving = 32 * 10 + 10 + 10 * 15 + 15 + 15 * 10 + 10
    assert metrics["frozen_fraction"] == pytest.approx(1 - moving / optax.tree.size(after.params))


@pytest.mark.parametrize("per", ["example", "batch"])
def test_a_last_batch_that_is_filled_up_trains_as_a_smaller_one(per):
    filled = jd.Recipe(
        model=jd.mlp((4, 9, 3)),
        noise=jd.bernoulli(0.5, per=per),
        optimizer=jd.freeze_dropped(jd.momentum(0.1, weight_decay=0.1)),
        batch_size=29,
    )
    smaller = dataclasses.replace(filled, step=lambda *arguments: jd.dense_step(*arguments))
    ends = [jd.train(jd.init_state(KEY, r), r, toy.data(), epochs=2) for r in (filled, smaller)]
    assert_trees_close(*ends)
    assert ends[0][1]["frozen_fraction"].min() > 0.1


def jitter(key, x):
    return x + 0.5 * jax.random.normal(jax.random.split(key)[1], x.shape)


@pytest.mark.parametrize("change", [jitter, lambda key, x: jitter(key, x) + x[::-1] + 9 / len(x)])
def test_a_transform_sees_an_epochs_short_last_batch_as_it_is(change):
    recipe = dataclasses.replace(
        toy.build(data := toy.data()),
        batch_size=29,
        transform=lambda key, batch: (change(key, batch[0]), batch[1]),
    )
    state = jd.init_state(KEY, recipe)
    trained, _ = jd.train(state, recipe, data, epochs=1)
    order = streams.permutations(streams.stream(state.key, streams.ORDER, 0), 1, 60)[0]
    for rows in np.split(np.asarray(order), [29, 58]):
        batch = data.train.x[rows], data.train.labels[rows]
        state, _ = jax.jit(jd.train_step)(state, recipe, batch)
    assert_trees_close(trained, state)


def test_a_transform_may_pass_on_plain_values_and_be_debugged_without_jit():
    def first_half(forward, loss, batch):
        x, (labels, half) = batch
        outputs, buffers = forward(x[:half])
        return loss(outputs, labels[:half]).mean(), buffers

    def halving(key, batch):
        return jitter(key, batch[0]), (batch[1], len(batch[0]) // 2)

    def looking(_, batch):
        seen.append(float(abs(batch[0]).sum()))
        return batch

    seen, data = [], toy.data()
    recipe = dataclasses.replace(toy.build(data), batch_size=40, noise=None)
    halved = dataclasses.replace(recipe, transform=halving, objective=first_half)
    assert jd.train(jd.init_state(KEY, halved), halved, data, epochs=1)[0].step == 2
    with jax.disable_jit():
        recipe = dataclasses.replace(recipe, transform=looking)
        jd.train(jd.init_state(KEY, recipe), recipe, data, epochs=1)
    assert sum(seen[-2:]) == pytest.approx(abs(data.train.x).sum(), rel=1e-5)


@pytest.mark.parametrize("former", [{"lead": None}, {"lead": np.float32(2)}, {"buffers": ...}])
def test_a_state_that_an_earlier_release_saved_still_loads(former):
    recipe = toy.build(toy.data())
    like, state = (jd.init_state(jax.random.key(seed), recipe) for seed in (0, 1))
    fields = serialization.to_state_dict(state) | former
    saved = serialization.msgpack_serialize({k: v for k, v in fields.items() if v is not ...})
    assert_trees_close(serialization.from_bytes(like, saved), state)


def test_the_submatrix_step_refuses_other_noise():
    recipe = dataclasses.replace(toy.build(toy.data()), step=jd.submatrix_step)
    with pytest.raises(jd.InputError, match="fixed_count"):
        jd.train_step(jd.init_state(KEY, recipe), recipe, toy.data().train)


def test_bfloat16_keeps_float32_state_and_stays_close(digits):
    exact = jd.Recipe(
        model=jd.mlp((64, 32, 10)), noise=jd.bernoulli(0.8), optimizer=jd.momentum(0.1)
    )
    rough = dataclasses.replace(exact, precision="bfloat16")
    a, b = (jd.train(jd.init_state(KEY, r), r, digits, epochs=1)[0] for r in (exact, rough))
    assert {w.dtype.name for w in jax.tree.leaves((b.params, b.opt_state.velocity))} == {"float32"}
    assert 1e-5 < np.abs(a.params["layer_0"]["kernel"] - b.params["layer_0"]["kernel"]).max() < 0.02


def test_monte_carlo_converges_to_the_average_over_all_masks():
    model = jd.softmax(2, 3, init=jax.nn.initializers.normal(2.0))
    recipe = jd.Recipe(model=model, noise=jd.bernoulli(0.5), optimizer=jd.momentum(0.1))
    state, x = jd.init_state(KEY, recipe), np.array([[1.0, -2.0]])
    w = np.asarray(state.params["layer_0"]["kernel"], float)
    exact = np.mean([softmax((x * m) @ w, axis=1) for m in ([0, 0], [0, 1], [1, 0], [1, 1])], 0)
    sampled = jd.predict(state, recipe, x, key=KEY, samples=20_000)
    assert_allclose(sampled, exact, atol=0.01)
    assert not np.allclose(jd.predict(state, recipe, x), exact, atol=0.03)
    metrics = jd.evaluate(state, recipe, (x, np.array([1])), key=KEY, samples=20_000)
    assert_allclose(metrics["loss"], -np.log(sampled[0, 1]), rtol=1e-5)


def test_evaluation_covers_a_ragged_set_at_the_noise_that_it_last_trained_with(digits):
    def noise(step):
        return jd.bernoulli(0.5 + 0.1 * step)

    model = jd.softmax(64, 10, init=jax.nn.initializers.normal(1.0))
    recipe = jd.Recipe(model=model, noise=noise, optimizer=jd.momentum(0.1))
    state = jd.init_state(KEY, recipe).replace(step=jnp.int32(3))
    x, labels = digits.train
    y = softmax(0.7 * x @ np.asarray(state.params["layer_0"]["kernel"], float), axis=1)
    metrics = jax.jit(jd.evaluate)(state, recipe, digits.train)
    assert_allclose(metrics["loss"], -np.log(y[np.arange(len(x)), labels]).mean(), rtol=1e-5)
    assert_allclose(metrics["error"], np.mean(y.argmax(axis=1) != labels), rtol=1e-6)
