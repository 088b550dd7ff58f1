import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import jaxdrop as jd

KEY = jax.random.key(0)


def gradient(model, params, x, labels, masks=None):
    return jax.jit(jax.grad(lambda p: model.loss(model.apply(p, x, masks), labels).mean()))(params)


def test_logistic_gradient_is_the_residual_times_the_input(rng):
    x, t = rng.normal(size=(7, 3)), rng.integers(2, size=7)
    w, b = rng.normal(size=(3, 1)), rng.normal(size=1)
    grads = gradient(jd.logistic(3), {"layer_0": {"kernel": w, "bias": b}}, x, t)["layer_0"]
    residual = expit(x @ w + b)[:, 0] - t
    assert_allclose(grads["kernel"][:, 0], residual @ x / 7, atol=1e-6)
    assert_allclose(grads["bias"], residual.mean(), atol=1e-6)


@pytest.mark.parametrize("target", [0, 1])
def test_logistic_loss_at_the_edges(target):
    model, x = jd.logistic(1), np.array([[2.0]])
    for logit in (0.0, 100.0, -100.0, 1e4, -1e4):
        params = {"layer_0": {"kernel": jnp.full((1, 1), logit / 2), "bias": jnp.zeros(1)}}
        loss = model.loss(model.apply(params, x), jnp.array([target]))
        assert_allclose(loss, np.logaddexp(0, logit) - target * logit, atol=1e-6)
        grads = gradient(model, params, x, jnp.array([target]))
        assert_allclose(grads["layer_0"]["kernel"], (expit(logit) - target) * x, atol=1e-6)


ACTIVATIONS = {
    "relu": (lambda a: np.maximum(a, 0), lambda a: a > 0),
    "sigmoid": (expit, lambda a: expit(a) * (1 - expit(a))),
    "tanh": (np.tanh, lambda a: 1 - np.tanh(a) ** 2),
}


@pytest.mark.parametrize(
    ("sizes", "activation"), [((5, 3), "relu"), *(((5, 6, 4, 3), name) for name in ACTIVATIONS)]
)
def test_gradients_follow_back_propagation_by_hand(rng, sizes, activation):
    f, slope = ACTIVATIONS[activation]
    model = jd.mlp(sizes, activation=activation) if sizes[2:] else jd.softmax(*sizes)
    ws = [rng.normal(size=shape) for shape in itertools.pairwise(sizes)]
    bs = [rng.normal(size=size) for size in sizes[1:]]
    x, t = rng.normal(size=(8, 5)), rng.integers(3, size=8)
    masks = tuple(1.0 * (rng.random((8, size)) < 0.6) for size in sizes[:-1])
    params = {f"layer_{i}": {"kernel": ws[i], "bias": bs[i]} for i in range(len(ws))}
    grads = gradient(model, params, x, t, masks)

    zs, activations = [masks[0] * x], [x]
    for i, (w, b) in enumerate(zip(ws, bs, strict=True), start=1):
        activations.append(zs[-1] @ w + b)
        if i < len(ws):
            zs.append(masks[i] * f(activations[-1]))
    delta = (softmax(activations[-1], axis=1) - np.eye(3)[t]) / 8
    for i in reversed(range(len(ws))):
        assert_allclose(grads[f"layer_{i}"]["kernel"], zs[i].T @ delta, atol=1e-5)
        assert_allclose(grads[f"layer_{i}"]["bias"], delta.sum(axis=0), atol=1e-5)
        delta = (delta @ ws[i].T) * masks[i] * slope(activations[i])


@pytest.mark.parametrize("kind", ["logistic", "softmax"])
def test_linear_models_reach_scikit_learns_optimum(digits, kind):
    x, labels = digits.train
    model = jd.softmax(64, 10) if kind == "softmax" else jd.logistic(64, positive_class=3)
    rule = jd.momentum(1.0, weight_decay=0.01)
    recipe = jd.Recipe(model=model, optimizer=rule, batch_size="full")
    state, history = jd.train(jd.init_state(KEY, recipe), recipe, digits, epochs=400)
    targets = labels if kind == "softmax" else labels == 3
    best = LogisticRegression(C=1 / (0.01 * len(x)), tol=1e-9, max_iter=2000)
    best.fit(x.astype(float), targets)
    assert_allclose(state.params["layer_0"]["kernel"], best.coef_.T, atol=1e-3)
    assert_allclose(history["train_error"][-1], 1 - best.score(x, targets), atol=1e-3)


def test_the_mean_mask_is_the_geometric_mean_over_all_masks(rng):
    keep, x = 0.7, rng.normal(size=(5, 3))
    model = jd.softmax(3, 4, init=jax.nn.initializers.normal(1.0))
    recipe = jd.Recipe(model=model, optimizer=jd.momentum(0.1), noise=jd.bernoulli(keep))
    state = jd.init_state(KEY, recipe)
    w, logs = np.asarray(state.params["layer_0"]["kernel"], float), 0
    for mask in map(np.array, itertools.product([0, 1], repeat=3)):
        logs += np.where(mask, keep, 1 - keep).prod() * np.log(softmax((x * mask) @ w, axis=1))
    assert_allclose(jd.predict(state, recipe, x), softmax(logs, axis=1), atol=1e-6)
    assert not np.allclose(softmax(x @ w, axis=1), softmax(logs, axis=1), atol=0.01)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_weight_takes_part_if_one_example_keeps_both_its_ends(rng, rows):
    model = jd.mlp((6, 5, 2))
    m_in, m_out = (2.0 * (rng.random((rows, size)) < 0.4) for size in (6, 5))
    active = model.active(model.init(KEY), (m_in, m_out))
    both = [[any(m_in[:, i] * m_out[:, j]) for j in range(5)] for i in range(6)]
    assert_array_equal(active["layer_0"]["kernel"], both)
    assert_array_equal(active["layer_0"]["bias"], m_out.any(axis=0))
    assert_array_equal(active["layer_1"]["kernel"][:, 0], m_out.any(axis=0))
    assert active["layer_1"]["bias"].all()
