"""Each trick against its formula, in float64 NumPy or by hand."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax

import jaxdrop as jd
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse
from jaxdrop.core import streams
from jaxdrop.core.objectives import Forward
from jaxdrop.settings.build import build

KEY = jax.random.key(0)
X, LABELS = toy.data().train
ONE_HOT = np.eye(3)[LABELS]
LINEAR = jd.softmax(4, 3, init=jax.nn.initializers.normal(1.0))


def one_step(**parts):
    """The linear model's kernel, its gradient in one step, and the state before that."""
    recipe = jd.Recipe(**{"model": LINEAR, "optimizer": optax.sgd(1.0)} | parts)
    start = jd.init_state(KEY, recipe)
    end, _ = jax.jit(jd.train_step)(start, recipe, (X, LABELS))
    before, after = (np.asarray(s.params["layer_0"]["kernel"], float) for s in (start, end))
    return before, before - after, start


def gradient(x, w, targets):
    return x.T @ (softmax(x @ w, axis=1) - targets) / len(x)


def test_dropconnect_masks_the_weights_and_evaluates_at_their_mean():
    noise = jd.dropconnect(0.5)
    w, found, start = one_step(noise=noise)
    mask = np.asarray(
        toy.masks(start, jd.Recipe(model=LINEAR, noise=noise, optimizer=optax.identity()), len(X))[
            0
        ][0]
    )
    assert 0 < mask.sum() < mask.size
    assert_allclose(found, mask * gradient(X, mask * w, ONE_HOT), atol=1e-6)
    recipe = jd.Recipe(model=LINEAR, noise=noise, optimizer=jd.freeze_dropped(optax.sgd(1.0)))
    state = jd.init_state(KEY, recipe)
    assert_allclose(jd.predict(state, recipe, X), softmax(X @ w / 2, axis=1), atol=1e-6)
    frozen = jd.train_step(state, recipe, (X, LABELS))[1]["frozen_fraction"]
    assert_allclose(frozen, (12 - mask.sum()) / 15)


def test_label_smoothing_trains_on_smoothed_targets_and_leaves_the_reported_loss_alone():
    w, found, start = one_step(objective=jd.label_smoothing(0.3))
    assert_allclose(found, gradient(X, w, 0.7 * ONE_HOT + 0.1), atol=1e-6)
    recipe = jd.Recipe(model=LINEAR, optimizer=optax.sgd(1.0), objective=jd.label_smoothing(0.3))
    plain = -np.log(softmax(X @ w, axis=1)[ONE_HOT > 0]).mean()
    assert_allclose(jd.evaluate(start, recipe, (X, LABELS))["loss"], plain, rtol=1e-5)


def test_the_adversarial_step_follows_the_gradient_without_noise_and_trains_with_noise():
    noise = jd.bernoulli(0.5)
    w, found, start = one_step(objective=jd.adversarial(1.5), noise=noise)
    (mask,) = toy.masks(
        start, jd.Recipe(model=LINEAR, noise=noise, optimizer=optax.identity()), len(X)
    )
    slope = (softmax(X @ w / 2, axis=1) - ONE_HOT) @ w.T
    moved = X + 1.5 * slope / np.linalg.norm(slope, axis=1, keepdims=True)
    assert_allclose(found, gradient(moved * np.asarray(mask), w, ONE_HOT), atol=1e-5)


@pytest.mark.parametrize("spread", [1.0, 8.0])  # The second makes some predictions all but sure.
def test_the_virtual_adversarial_loss_pulls_the_moved_prediction_to_the_unmoved_one(spread):
    model, noise = jd.softmax(4, 3, init=jax.nn.initializers.normal(spread)), jd.gaussian(0.9)
    w, found, start = one_step(model=model, objective=jd.virtual_adversarial(1.5), noise=noise)
    mask = np.asarray(
        toy.masks(start, jd.Recipe(model=model, noise=noise, optimizer=optax.identity()), len(X))[
            0
        ],
        float,
    )
    drawn = np.asarray(
        jax.random.normal(streams.user_key(start.key, streams.OBJECTIVE, 0), X.shape), float
    )
    p = softmax(X * mask @ w, axis=1)
    # A pair of classes adds p_i p_j (w_i - w_j)(w_i - w_j)^T to the Hessian.
    gaps = mask[:, :, None, None] * (w[:, :, None] - w[:, None, :])
    r = np.einsum("ni,nj,naij,nbij,nb->na", p, p, gaps, gaps, drawn)
    moved = X + 1.5 * r / np.linalg.norm(r, axis=1, keepdims=True)
    expected = gradient(X * mask, w, ONE_HOT) + gradient(moved * mask, w, p)
    assert_allclose(found, expected, atol=1e-5)


def test_the_virtual_adversarial_loss_of_one_logit_is_that_of_two_classes():
    def value(outputs):
        forward = Forward(lambda x, noisy: (outputs(x @ jnp.arange(4.0)), {}), lambda: KEY)
        return jd.virtual_adversarial(0.5)(forward, lambda y, _: jnp.zeros(len(y)), (X, None))[0]

    assert_allclose(value(lambda z: z), value(lambda z: jnp.stack([0 * z, z], 1)), rtol=1e-5)
    assert value(lambda z: z) > 0.01


def test_mixup_mixes_inputs_and_targets_by_one_beta_share():
    def mixed(key):
        return jd.mixup(0.4)(key, (X, np.arange(60)))

    xs, targets = jax.jit(jax.vmap(mixed))(jax.random.split(KEY, 500))
    assert stats.kstest(np.asarray(targets.share), stats.beta(0.4, 0.4).cdf).pvalue > 0.01
    i = np.abs(targets.share - 0.4).argmin()
    share, order = float(targets.share[i]), np.asarray(targets.second[i])
    assert sorted(order) == list(range(60)) != list(order)
    assert_allclose(xs[i], share * X + (1 - share) * X[order], atol=1e-6)

    batch = xs[i], targets._replace(first=LABELS, second=LABELS[order], share=share)
    w, found, _ = one_step(transform=lambda *_: batch)
    soft = share * ONE_HOT + (1 - share) * ONE_HOT[order]
    assert_allclose(found, gradient(np.asarray(xs[i], float), w, soft), atol=1e-6)


def test_a_shift_moves_each_raw_image_its_own_way_and_brings_in_zeros(digits):
    def raw(x):
        return (np.asarray(x) * digits.preprocessing.divisor + digits.preprocessing.offset).reshape(
            -1, 8, 8
        )

    padded = np.pad(raw(digits.test.x), ((0, 0), (1, 1), (1, 1)))
    moves = np.stack([padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)])
    x, labels = jd.shift(1, digits)(KEY, digits.test)
    matches = np.abs(moves - raw(x)).max(axis=(2, 3)) < 1e-4
    assert_array_equal(matches.sum(axis=0), 1)
    assert stats.chisquare(matches.sum(axis=1)).pvalue > 0.01
    assert_array_equal(labels, digits.test.labels)


def test_batch_norm_uses_the_batchs_moments_and_then_their_running_averages(rng):
    model = jd.mlp((4, 5, 3), batch_norm=True)
    params = jax.tree.map(lambda w: rng.normal(size=w.shape), model.init(KEY))
    first, norm, last = (params[name] for name in ("layer_0", "norm_0", "layer_1"))
    a = X @ first["kernel"] + first["bias"]

    def expected(mean, var):
        z = norm["scale"] * (a - mean) / np.sqrt(var + 1e-5) + norm["bias"]
        return np.maximum(z, 0) @ last["kernel"] + last["bias"]

    options = {"masks": None, "key": KEY}
    training, buffers = model.forward(params, model.init_buffers(KEY), X, train=True, **options)
    evaluation, _ = model.forward(params, buffers, X, train=False, **options)
    assert_allclose(training, expected(a.mean(0), a.var(0)), atol=1e-4)
    assert_allclose(evaluation, expected(0.1 * a.mean(0), 0.9 + 0.1 * a.var(0)), atol=1e-4)


def recipe_for(data, *flags):
    (point,) = sweep_arguments(parse("run", ["--hidden=8", *flags]))["points"]
    return build(data, **{k: v for k, v in point.items() if k not in ("arm", "train_size")})


def path(rule, grads):
    params = {"layer_0": {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}}
    state, update = rule.init(params), jax.jit(rule.update)
    for g in grads:
        updates, state = update(optax.tree.full_like(params, g), state, params)
        params = optax.apply_updates(params, updates)
    return params["layer_0"]["kernel"][0, 0], params["layer_0"]["bias"][0]


def test_adamw_equals_a_float64_loop_and_decays_kernels_only(digits, rng):
    grads, w, m, v = rng.normal(size=9), np.ones(2), 0, 0
    for t, g in enumerate(grads, start=1):
        m, v = 0.8 * m + 0.2 * g, 0.999 * v + 0.001 * g**2
        w -= 0.001 * (
            m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + np.array([3, 0]) * w
        )
    rule = recipe_for(digits, "--optimizer=adamw", "--momentum=0.8", "--weight_decay=3").optimizer
    assert_allclose(path(rule, grads), w, atol=1e-6)


def test_the_ramp_and_the_exponential_decay_equal_a_float64_loop(digits, rng):
    grads, w, v = rng.normal(size=24), 1, 0
    for t, g in enumerate(grads):
        v = np.interp(t, [0, 4], [0.5, 0.9]) * v - np.geomspace(0.1, 0.001, 24)[t] * g
        w += v
    flags = ["--momentum=0.5", "--final_momentum=0.9", "--schedule=exponential"]
    rule = recipe_for(digits, *flags, "--epochs=24", "--batch_size=full").optimizer
    assert_allclose(path(rule, grads), w, atol=1e-5)


def test_a_noise_window_is_on_for_its_share_of_the_steps_and_else_its_mean(digits):
    recipe = recipe_for(digits, "--noise_window=0.2/0.6", "--epochs=10", "--batch_size=full")
    masks = jax.vmap(lambda i: recipe.noise(i).sample(KEY, recipe.model.sites, 50)[1])(
        jnp.arange(10)
    )
    assert [np.unique(mask).tolist() for mask in masks] == [[0.5]] * 2 + [[0, 1]] * 4 + [[0.5]] * 4


def test_an_epoch_is_scored_with_the_noise_that_it_last_trained_with():
    def loss(noise):
        recipe = dataclasses.replace(toy.build(toy.data()), noise=noise)
        return jd.train(jd.init_state(KEY, recipe), recipe, toy.data(), epochs=2)[1]["test_loss"]

    late, never = loss(lambda step: jd.bernoulli(jnp.where(step >= 6, 0.5, 1.0))), loss(None)
    assert np.isclose(late, never, atol=1e-6).tolist() == [True, False]


def test_a_trick_that_is_off_leaves_no_trace_in_the_program(digits):
    def program(recipe):
        state = jax.eval_shape(lambda: jd.init_state(KEY, recipe))
        return str(jax.make_jaxpr(lambda s: jd.train_step(s, recipe, digits.test))(state))

    flagged = recipe_for(digits, "--mixup=0", "--adversarial=0", "--noise_window=0/1")
    plain = jd.Recipe(
        model=flagged.model, noise=jd.bernoulli([0.8, 0.5]), optimizer=flagged.optimizer
    )
    assert (
        program(flagged) == program(plain) != program(recipe_for(digits, "--label_smoothing=0.1"))
    )


def test_a_grid_over_the_tricks_compiles_once_and_each_matters(command, compilations, no_figures):
    axes = [
        "--label_smoothing=0,0.1",
        "--mixup=0,9",
        "--adversarial=0,1",
        "--virtual_adversarial=0,1",
        "--noise_window=0/1,0/0.5",
    ]
    flags = ["--model=softmax", "--keep=0.5", "--epochs=2", "--batch_size=full"]
    assert command("run", *flags, *axes, "--workdir=grid")[0] == 0
    assert sum("advance" in name for name in compilations) == 1
    assert command("run", *flags, "--workdir=none")[0] == 0
    grid, none = (pd.read_csv(f"{f}/results.csv").query("epoch == 2") for f in ("grid", "none"))
    assert grid["test_loss"].nunique() == 32
    assert_allclose(grid["test_loss"].iloc[0], none["test_loss"], rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--dataset=t.csv --shift=1", "shift"),
        ("--model=softmax --batch_norm=true", "batch_norm"),
        ("--optimizer=adamw --momentum_form=nesterov", "momentum_form"),
        ("--dataset=t.csv --task=regression --label_smoothing=0.1", "label_smoothing"),
        ("--dataset=t.csv --task=regression --virtual_adversarial=1", "virtual_adversarial"),
        ("--dataset=t.csv --task=regression --metric=auc", "AUC needs classes"),
        ("--noise_window=0.5/0.2", "noise_window"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_by_name(command, flags, said):
    pd.DataFrame(X).assign(label=LABELS).to_csv("t.csv", index=False)
    status, output = command("run", *flags.split())
    assert status == 2, output
    assert said in output
    assert not (Path("runs").exists())


@pytest.mark.parametrize(
    "flag", ["--batch_norm=true", "--adversarial=1", "--noise_window=0/0.5", "--mixup=0.2"]
)
def test_the_submatrix_step_is_taken_only_where_it_equals_the_dense_one(digits, flag):
    recipe = recipe_for(digits, "--update=masked", "--mask_per=batch", "--noise=fixed_count", flag)
    assert (recipe.step is jd.submatrix_step) == (flag == "--mixup=0.2")
    state = jd.init_state(KEY, recipe)
    fast, dense = (dataclasses.replace(recipe, step=s) for s in (jd.submatrix_step, jd.dense_step))
    if recipe.step is jd.submatrix_step:
        ends = (jax.jit(jd.train_step)(state, r, digits.test)[0].params for r in (fast, dense))
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), *ends)
    else:
        with pytest.raises(jd.InputError, match="submatrix_step needs"):
            jd.train_step(state, fast, digits.test)


def test_the_submatrix_step_refuses_a_replaced_apply():
    model = dataclasses.replace(LINEAR, apply=lambda *arguments: 2 * LINEAR.apply(*arguments))
    with pytest.raises(jd.InputError, match="its own apply"):
        one_step(model=model, noise=jd.fixed_count(0.5), step=jd.submatrix_step)
