"""The probes, against float64 NumPy, and `--track`."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import toy
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jaxdrop as jd

BATCH = X, LABELS = toy.data().train
RECIPE = jd.Recipe(model=jd.mlp((4, 5, 3), activation="tanh"), optimizer=jd.momentum(0.1))


def loss(flat):
    """Of `RECIPE`'s weights, in the order of `ravel_pytree`."""
    b0, w0, b1, w1 = np.split(flat, [5, 25, 28])
    logits = np.tanh(X @ w0.reshape(4, 5) + b0) @ w1.reshape(5, 3) + b1
    return -log_softmax(logits, axis=1)[np.arange(len(X)), LABELS].mean()


def slopes(function, flat, h):
    return np.array([function(flat + e) - function(flat - e) for e in h * np.eye(43)]) / (2 * h)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_norms_and_the_sharpness_are_those_of_the_exact_derivatives(seed):
    state = jd.init_state(jax.random.key(seed), RECIPE)
    flat = np.asarray(ravel_pytree(state.params)[0], float)
    hessian = slopes(lambda w: slopes(loss, w, 1e-4), flat, 1e-4)
    found = [jax.jit(p)(state, RECIPE, BATCH) for p in (jd.weight_norm, jd.grad_norm, jd.sharpness)]
    exact = [
        *map(np.linalg.norm, (flat, slopes(loss, flat, 1e-6))),
        np.linalg.eigvalsh(hessian)[-1],
    ]
    assert_allclose(found, exact, rtol=2e-3)


def test_the_sharpness_is_the_largest_eigenvalue_though_a_negative_one_is_larger():
    model = dataclasses.replace(
        jd.softmax(4, 2), loss=lambda outputs, _: outputs[:, 0] ** 2 - 5 * outputs[:, 1] ** 2
    )
    recipe, x = dataclasses.replace(RECIPE, model=model), np.c_[X, np.ones(len(X))]
    found = jd.sharpness(jd.init_state(jax.random.key(0), recipe), recipe, BATCH)
    assert_allclose(found, np.linalg.eigvalsh(2 * x.T @ x / len(x))[-1], rtol=2e-2)


def test_dead_units_are_the_relus_that_never_fire():
    recipe = dataclasses.replace(RECIPE, model=jd.mlp((4, 10, 10, 3)))
    state = jd.init_state(jax.random.key(0), recipe)
    for name, units in (("layer_0", 3), ("layer_1", 2)):
        state.params[name]["bias"] = np.where(np.arange(10) < units, -1e4, 20).astype(np.float32)
    state.params["layer_1"]["kernel"] = abs(state.params["layer_1"]["kernel"])
    assert jd.dead_units(state, recipe, BATCH) == 0.25


def test_tracking_adds_columns_and_a_figure_and_changes_no_run(command):
    Path("mine.py").write_text("def steps(state, recipe, batch):\n    return state.step\n")
    study = [
        "run",
        "--dataset=iris",
        "--hidden=8",
        "--epochs=3",
        "--num_seeds=2",
        "--batch_size=54",
    ]
    study += ["--arm=plain", "--arm=dropout"]
    names = ["grad_norm", "weight_norm", "dead_units", "sharpness"]
    command(*study, "--workdir=off", "--nofigures")
    assert command(*study, "--workdir=on", f"--track={','.join(names)},mine.py:steps")[0] == 0
    off, on = (pd.read_csv(f"{folder}/results.csv") for folder in ("off", "on"))
    pd.testing.assert_frame_equal(on.drop(columns=[*names, "steps"]), off, check_exact=True)
    assert np.isfinite(on[names].to_numpy()).all()
    assert (on["steps"] == 2 * on["epoch"]).all()
    assert Path("on/figures/tracked.png").exists()


def test_a_probe_that_is_not_one_number_is_refused():
    recipe = dataclasses.replace(RECIPE, probes={"rows": lambda state, recipe, batch: batch[1]})
    with pytest.raises(jd.InputError, match="probe 'rows' gives shape"):
        toy.plan(None, build=lambda data: recipe)
