"""The standard methods: each shipped trick against its equations in float64, names and stacks."""

import dataclasses
import inspect
import itertools
import re
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_softmax, softmax

import jaxdrop as jd
from jaxdrop import tricks
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse
from jaxdrop.core import trees
from jaxdrop.core.layers import STATISTICS_DECAY
from jaxdrop.flax.transformer import Transformer
from jaxdrop.settings.methods import METHODS

KEY = jax.random.key(0)
X, LABELS = toy.data().train
ONE_HOT, WITH_ONES = np.eye(3)[LABELS], np.c_[X, np.ones(len(X))]
LINEAR = jd.softmax(4, 3, init=jax.nn.initializers.normal(1.0))
PLAIN = jd.Recipe(model=LINEAR, optimizer=optax.sgd(0.5))
SMALL = ["run", "--dataset=iris", "--hidden=8", "--epochs=2", "--num_seeds=2", "--metric=loss"]
SMALL += ["--workdir=w", "--nofigures"]


def matrix(params):
    """The linear model's kernel, over its bias."""
    return np.vstack([params["layer_0"]["kernel"], params["layer_0"]["bias"]]).astype(float)


def states(recipe, steps=1, batch=(X, LABELS)):
    found, step = [jd.init_state(KEY, recipe)], jax.jit(jd.train_step)
    for _ in range(steps):
        found.append(step(found[-1], recipe, batch)[0])
    return found


def gradient(w, x=WITH_ONES):
    return x.T @ (softmax(x @ w, axis=1) - ONE_HOT) / len(x)


def by_differences(function, w):
    steps = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    return np.reshape([(function(w + h) - function(w - h)) / 2e-6 for h in steps], w.shape)


def test_input_noise_adds_fresh_normal_noise_to_the_inputs_alone():
    transform, x = tricks.input_noise(PLAIN, sd=0.3).transform, np.tile(X, (20, 1))
    (a, targets), (b, _) = (transform(jax.random.key(i), (x, LABELS)) for i in (0, 1))
    assert targets is LABELS
    assert stats.kstest(np.ravel(a - x), stats.norm(0, 0.3).cdf).pvalue > 0.01
    assert abs(np.corrcoef(np.ravel(a - x), np.ravel(b - x))[0, 1]) < 0.05


def test_weight_averaging_scores_the_debiased_average_and_trains_as_plain():
    recipe, plain = tricks.weight_averaging(PLAIN, average_decay=0.8), states(PLAIN, 5)
    last, shares = states(recipe, 5)[-1], 0.8 ** np.arange(4, -1, -1)
    average = np.average([matrix(s.params) for s in plain[1:]], axis=0, weights=shares)
    assert_allclose(matrix(last.params), matrix(plain[-1].params), atol=1e-6)
    assert_allclose(jd.predict(last, recipe, X), softmax(WITH_ONES @ average, axis=1), atol=1e-5)


def test_sam_steps_by_the_gradient_at_the_uphill_point():
    before, after = (matrix(s.params) for s in states(tricks.sam(PLAIN, radius=0.7)))
    uphill = before + 0.7 * gradient(before) / np.linalg.norm(gradient(before))
    assert_allclose(after, before - 0.5 * gradient(uphill), atol=1e-6)


def recording_masks(masks):
    """A linear model that notes the inputs' masks of each pass."""

    def apply(params, x, masks_of_pass=None):
        jax.debug.callback(masks.append, masks_of_pass[0], ordered=True)
        return LINEAR.apply(params, x, masks_of_pass)

    return dataclasses.replace(LINEAR, apply=lambda p, x, masks=None: apply(p, x, masks))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_rdrop_minimises_both_passes_losses_and_their_symmetric_divergence(task):
    masks, y = [], LABELS if task == "classification" else X[:, :3] ** 2
    recipe = dataclasses.replace(
        PLAIN, model=recording_masks(masks), noise=jd.bernoulli(0.6), task=task
    )
    before, after = states(tricks.rdrop(recipe, consistency=3.0), batch=(X, y))
    jax.effects_barrier()
    assert (len(masks)) == (2)
    assert (masks[0] != masks[1]).mean() > 0.3

    def objective(w):
        a, b = (np.c_[X * np.asarray(mask, float), np.ones(len(X))] @ w for mask in masks)
        if task == "regression":  # The loss is half the squared error, averaged over the targets.
            return ((a - y) ** 2 + (b - y) ** 2).mean() / 4 + 3 * ((a - b) ** 2).mean() / 2
        p, q = log_softmax(a, axis=1), log_softmax(b, axis=1)
        divergence = (np.exp(p) * (p - q) + np.exp(q) * (q - p)).sum(axis=1) / 2
        return (-((p + q) * ONE_HOT).sum(axis=1) / 2 + 3 * divergence).mean()

    w = matrix(before.params)
    assert_allclose(matrix(after.params), w - 0.5 * by_differences(objective, w), atol=2e-5)


def test_muon_steps_by_the_newton_schulz_iterate_of_nesterovs_momentum():
    plain = jd.Recipe(model=jd.mlp((4, 3, 3), activation="tanh"), optimizer=optax.sgd(0.5))
    given = {"data": toy.data(), "rate_at": lambda _: 0.1, "max_norm": None, "weight_decay": 0.2}
    found = states(tricks.muon(plain, **given), 3)
    momentum = np.zeros((4, 3))
    for t, (before, after) in enumerate(itertools.pairwise(found), 1):
        w, last = matrix(before.params), before.params["layer_1"]
        hidden = np.tanh(WITH_ONES @ w)
        slope = (softmax(hidden @ last["kernel"] + last["bias"], axis=1) - ONE_HOT) / len(X)
        g = X.T @ (slope @ last["kernel"].T * (1 - hidden**2))
        momentum = 0.95 * momentum + 0.05 * g
        x = 0.95 * momentum / (1 - 0.95 ** (t + 1)) + 0.05 * g / (1 - 0.95**t)
        x = x.T / np.linalg.norm(x)
        for _ in range(5):
            x = 3.4445 * x + (-4.775 * x @ x.T + 2.0315 * x @ x.T @ x @ x.T) @ x
        assert_allclose(matrix(after.params)[:4], w[:4] - 0.1 * (x.T + 0.2 * w[:4]), atol=1e-4)

    # The output layer gets AdamW, whose first step has one size for every weight.
    first, second = (state.params["layer_1"]["kernel"] for state in found[:2])
    assert np.ptp(np.abs(second - (1 - 0.1 * 0.2) * first)) < 1e-4


def test_muon_is_for_convolutions_and_attention_but_not_for_embeddings_or_the_output_layer():
    ids = np.zeros((1, 5), np.int32)
    found = jd.hidden_kernels(jd.from_flax(Transformer(7, 7, (8,)), ids), ids)
    parts = ["key", "out", "query", "value"]
    attention = [f"MultiHeadDotProductAttention_0/{part}/kernel" for part in parts]
    assert sorted(found) == ["Dense_0/kernel", "Dense_1/kernel", *attention]
    assert found[attention[0]] == ((0,), (1, 2))
    assert found[attention[1]] == ((0, 1), (2,))

    net = nn.Sequential([nn.Conv(3, (2, 2)), nn.relu, lambda x: x.mean((1, 2)), nn.Dense(2)])
    model = jd.from_flax(net, np.zeros((1, 4, 4, 1), np.float32))
    assert jd.hidden_kernels(model, np.zeros((1, 16), np.float32)) == {
        "layers_0/kernel": ((0, 1, 2), (3,))
    }


def test_muon_keeps_a_max_norm(command):
    status, output = command(*SMALL, "--arm=muon+max_norm:max_norm=0.1")
    assert status == 0, output
    kernel = jd.load_results("w").runs[0].params["layer_0"]["kernel"]
    assert np.linalg.norm(kernel, axis=0).max() == pytest.approx(0.1, rel=1e-4)


def test_averaged_weights_are_scored_with_batch_norm_statistics_of_their_own():
    plain = jd.Recipe(model=jd.mlp((4, 5, 3), batch_norm=True), optimizer=optax.sgd(5.0))
    recipe = tricks.weight_averaging(plain, average_decay=0.9)
    found, expected = states(recipe, 4, (X + 1, LABELS)), np.zeros(5)
    for state in found[1:]:
        mean = (X + 1).mean(0) @ recipe.scored_params(state)["layer_0"]["kernel"]
        expected = STATISTICS_DECAY * expected + (1 - STATISTICS_DECAY) * mean
    (scored,), (trained,) = (
        [leaf for path, leaf in trees.flatten(buffers).items() if path.endswith("mean")]
        for buffers in (found[-1].scored_buffers, found[-1].buffers)
    )
    assert_allclose(scored, expected, atol=1e-5)
    assert np.abs(scored - trained).max() > 0.01


def final_losses(folder="w"):
    last = jd.load_results(folder).to_dataframe().query("epoch == epochs")
    return {arm: rows["test_loss"].to_numpy() for arm, rows in last.groupby("arm")}


def test_switched_off_each_shipped_trick_is_plain(command):
    off = ["input_noise:sd=0", "weight_averaging:average_decay=0", "sam:radius=0", "rdrop:keep=1"]
    assert command(*SMALL, "--arm=plain", *(f"--arm={arm}" for arm in off))[0] == 0
    found = final_losses()
    assert len(found) == 5
    for losses in found.values():
        assert_allclose(losses, found["plain"], rtol=1e-5)


def test_a_stack_trains_and_the_verdict_gives_its_cost(command):
    arms = ["plain", "sam", "sam+rdrop+mixup"]
    output = command(*SMALL, "--hidden=64/64", *(f"--arm={arm}" for arm in arms))[1]
    found, table = final_losses(), pd.read_csv("w/comparisons.csv").set_index("arm")
    assert len({round(float(losses[0]), 5) for losses in found.values()}) == 3
    assert np.isfinite([*found.values()]).all()
    assert 1.7 < table["cost"]["sam"] < 2.2
    assert 3.4 < table["cost"]["sam+rdrop+mixup"] < 5
    assert re.search(r"\d\.\d times the arithmetic", " ".join(output.split()))


def points_of(*flags):
    return sweep_arguments(parse("run", ["--dataset=iris", *flags]))["points"]


@pytest.mark.parametrize("flags", [[], ["--trials=4"]])
def test_each_of_sixteen_names_is_an_arm_that_differs_from_all_others(flags):
    points = points_of(*flags, *(f"--arm={name}" for name in METHODS))
    assert len({str(point | {"arm": ""}) for point in points}) == len(points) == 16
    by_name = {point["arm"]: point for point in points}
    dropping = {name for name, point in by_name.items() if point["keep"] != 1}
    assert dropping == {"dropout", "gaussian", "dropconnect", "masked", "rdrop"}


def test_a_declared_range_is_searched_or_else_its_midpoint_and_flags_override_it():
    plain, sam, muon = points_of("--trials=4", "--arm=plain", "--arm=sam", "--arm=muon")
    assert sam["radius"] == jd.between(0.005, 0.5, scale="log")
    assert sam["learning_rate"] == plain["learning_rate"] != muon["learning_rate"]
    assert points_of("--arm=sam")[0]["radius"] == pytest.approx(0.05)
    assert points_of("--arm=mixup", "--mixup=0.7")[0]["mixup"] == 0.7
    assert points_of("--arm=mixup:mixup=0.4", "--mixup=0.7")[0]["mixup"] == 0.4


def test_the_transformers_dropout_is_searched(command, rng):
    Path("t.txt").write_text("".join(rng.choice([*"abc"], 3000)))
    flags = ["--dataset=t.txt", "--task=tokens", "--context=8", "--trials=4"]
    plain, dropout = points_of(*flags, "--arm=plain", "--arm=dropout")
    assert (plain["keep"], dropout["keep"]["scale"]) == (1, "log1m")


MINE = """import dataclasses
def sam(recipe, *, size=1.0):
    return recipe
def other(recipe, *, radius=0.1):
    return recipe
"""


def test_tricks_stack_in_order_and_ones_own_replaces_the_standard_one(command):
    Path("mine.py").write_text(MINE)
    arms = ["rdrop+sam", "input_noise+x:trick=mine.py:other", "sam+rdrop:trick=mine.py:sam"]
    stacks = [point["trick"] for point in points_of(*(f"--arm={arm}" for arm in arms))]
    assert stacks == ["rdrop+sam", "input_noise+mine.py:other", "mine.py:sam+rdrop"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--arm=sam+x:trick=mine.py:other", "have a setting 'radius'"),
        ("--arm=dropout+gaussian", "cannot be stacked"),
        ("--arm=sam+mixp", "mixup"),
        ("--arm=label_smoothing --dataset=diabetes --task=regression", "label_smoothing"),
        ("--track=sharpnes", "sharpness"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_training(command, flags, said):
    Path("mine.py").write_text(MINE)
    status, output = command(*SMALL, *flags.split())
    assert status == 2, output
    assert said in output
    assert not (Path("w").exists())


def test_the_shipped_tricks_use_only_public_names():
    source = inspect.getsource(tricks)
    assert re.findall(r"(?m)^(?:from|import) jaxdrop.*", source) == ["import jaxdrop as jd"]
    assert set(re.findall(r"\bjd\.(\w+)", source)) <= set(jd.__all__)
