"""What a trick may do, and what it may not see."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_softmax

import jaxdrop as jd

SMALL = ["run", "--dataset=iris", "--model=softmax", "--epochs=1", "--workdir=w", "--nofigures"]
HEAD = "import dataclasses, jax, jax.numpy as jnp, numpy as np, jaxdrop as jd\n"
PLAIN = jd.Recipe(model=jd.softmax(4, 3), optimizer=jd.momentum(0.1), task="classification")


def write_transform(expression, before=""):
    Path("mine.py").write_text(
        f"{HEAD}{before}\ndef trick(recipe, data):\n"
        f"    return dataclasses.replace(recipe, transform=lambda key, b: ({expression}, b[1]))\n"
    )
    return "--arm=mine:trick=mine.py:trick"


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_trick_is_not_given_the_rows_that_judge_it(command, split):
    status, output = command(*SMALL, write_transform(f"b[0] + data.{split}.x.mean()"))
    assert status == 2, output
    assert f"not given data.{split}" in output


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [(jax.random.poisson, stats.poisson(3)), (jax.random.gamma, stats.gamma(3))],
)
def test_a_tricks_key_draws_from_any_distribution(draw, distribution):
    def objective(forward, loss, batch):
        return draw(forward.key(), 3.0, (4000,)).var() + batch[0].mean(), forward(batch[0])[1]

    def transform(key, batch):
        return jnp.zeros_like(batch[0]) + draw(key, 3.0, (4000,)).mean(), batch[1]

    recipe = dataclasses.replace(PLAIN, transform=transform, objective=objective)
    state = jd.init_state(jax.random.key(1), recipe)
    _, metrics = jax.jit(jd.train_step)(state, recipe, toy.data().train)
    assert metrics["loss"] == pytest.approx(distribution.mean() + distribution.var(), rel=0.08)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 2.0])
def test_mixups_share_has_the_beta_distribution(alpha):
    keys, batch = jax.random.split(jax.random.key(0), 4000), (jnp.ones((2, 1)), jnp.arange(2))
    shares = jax.jit(jax.vmap(lambda key: jd.mixup(alpha)(key, batch)[1].share))(keys)
    assert stats.kstest(shares, stats.beta(alpha, alpha).cdf).statistic < 0.03


def test_a_transform_may_soften_its_targets():
    def soften(key, batch):
        return batch[0], 0.7 * jax.nn.one_hot(batch[1], 3) + 0.1

    recipe, (x, labels) = dataclasses.replace(PLAIN, transform=soften), toy.data().train
    state = jd.init_state(jax.random.key(0), recipe)
    logits = x @ state.params["layer_0"]["kernel"] + state.params["layer_0"]["bias"]
    expected = -np.sum((0.7 * np.eye(3)[labels] + 0.1) * log_softmax(logits, 1), 1).mean()
    assert_allclose(jd.train_step(state, recipe, (x, labels))[1]["loss"], expected, rtol=1e-5)


def test_class_weights_under_mixup_are_told_the_cause(command):
    Path("mine.py").write_text(
        f"{HEAD}def trick(recipe):\n"
        "    def objective(forward, loss, batch):\n"
        "        outputs, buffers = forward(batch[0])\n"
        "        return (jnp.arange(3.0)[batch[1]] * loss(outputs, batch[1])).mean(), buffers\n"
        "    return dataclasses.replace(recipe, objective=objective)\n"
    )
    status, output = command(*SMALL, "--arm=mixup+mine:trick=mine.py:trick")
    assert status == 2, output
    assert "mixup" in output.partition("error")[2]


@pytest.mark.parametrize("features", [29, 31])
def test_a_fixed_matrix_is_no_noise_on_any_number_of_features(command, rng, features):
    np.savez("d.npz", x_train=rng.normal(size=(90, features)), y_train=np.arange(90) % 3)
    matrix = f"M = np.random.default_rng(0).normal(size=({features}, {features}))"
    status, output = command(*SMALL, "--dataset=d.npz", write_transform("b[0] @ M", matrix))
    assert status == 0, output


def test_a_trick_comes_after_a_shift_and_before_mixup(command):
    """It overwrites the images, so a later shift would blank their edges."""
    Path("mine.py").write_text(
        f"{HEAD}def trick(recipe):\n"
        "    def transform(key, batch):\n"
        "        return jnp.ones_like(batch[0]) * batch[1][:, None], batch[1]\n"
        "    return dataclasses.replace(recipe, transform=transform)\n"
    )
    arm = "--arm=mine:trick=mine.py:trick:shift=2:mixup=1"
    status, output = command(*SMALL, "--dataset=digits", arm)
    assert status == 0, output
    recipe = jd.load_classifier(jd.load_results("w").runs[0], trick="mine.py:trick").recipe
    x, mixed = recipe.transform(jax.random.key(0), (jnp.zeros((8, 64)), jnp.arange(8)))
    expected = mixed.share * mixed.first + (1 - mixed.share) * mixed.second
    assert_allclose(x, np.broadcast_to(expected[:, None], x.shape), atol=1e-5)


def test_an_edited_trick_trains_under_a_new_name_only(command):
    assert command(*SMALL, write_transform("2 * b[0]"))[0] == 0
    edited = write_transform("3 * b[0]")
    assert command(*SMALL, edited)[0] == 2
    status, output = command(*SMALL, edited.replace("mine:", "edited:"))
    assert status == 0, output
    assert {run.settings["arm"] for run in jd.load_results("w").runs} == {"mine", "edited"}


def test_a_loop_of_unknown_length_has_no_cost(command):
    loop = "jax.lax.while_loop(lambda x: x.std() > 0.5, lambda x: x @ jnp.eye(4) / 2, b[0])"
    status, output = command(*SMALL, "--num_seeds=2", "--arm=plain", write_transform(loop))
    assert status == 0, output
    assert pd.read_csv("w/comparisons.csv")["cost"].isna().all()
