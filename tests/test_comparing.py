"""Two arms differ in what they name and nothing else, and a verdict means what it says."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop.sweeps import devices

SMALL = ["run", "--dataset=iris", "--hidden=8", "--epochs=2", "--num_seeds=3", "--metric=loss"]
SMALL += ["--workdir=w", "--nofigures"]
TRICKS = """import dataclasses, jax, optax, jaxdrop as jd
def nothing(recipe):
    return recipe
def jitter(recipe, *, size=0.1):
    def transform(key, batch):
        return batch[0] + size * jax.random.normal(key, batch[0].shape), batch[1]
    return dataclasses.replace(recipe, transform=transform)
def lion(recipe, *, learning_rate):
    return dataclasses.replace(recipe, optimizer=optax.lion(learning_rate))
def squared(recipe):
    def objective(forward, loss, batch):
        outputs, buffers = forward(batch[0])
        return (loss(outputs, batch[1]) ** 2).mean(), buffers
    return dataclasses.replace(recipe, objective=objective)
def gauss(recipe):
    return dataclasses.replace(recipe, noise=jd.gaussian(0.9))
def quiet(recipe):
    return dataclasses.replace(recipe, transform=None)
"""
DROPS = """import flax.linen as nn
class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(nn.relu(nn.Dense(8)(x))))
def make(data):
    return Net()
"""


@pytest.fixture(autouse=True)
def files(command):
    Path("mine.py").write_text(TRICKS)
    Path("net.py").write_text(DROPS)


def losses(folder="w"):
    last = jd.load_results(folder).to_dataframe().query("epoch == epochs")
    return {arm: rows["test_loss"].to_numpy() for arm, rows in last.groupby("arm")}


def test_an_arm_has_only_what_it_names_and_the_verdict_names_that(command):
    arms = ["plain", "idle:trick=mine.py:nothing", "told:keep=1", "longer:epochs=3:input_keep=0.9"]
    output = " ".join(command(*SMALL, *(f"--arm={arm}" for arm in arms))[1].split())
    found = losses()
    assert_allclose(found["idle"], found["plain"], rtol=1e-5)
    assert_allclose(found["told"], found["plain"], rtol=1e-5)
    assert "epochs=3 input_keep=0.9 hidden_keep=0.5, where plain has epochs=2 keep=1.0" in output


def test_a_command_without_arms_trains_the_dropout_mlp(command):
    command(*SMALL, "--num_seeds=1")
    (point,) = jd.load_results("w").points
    assert (point["input_keep"], point["hidden_keep"]) == (0.8, 0.5)


def test_a_tricks_transform_is_composed_with_mixup(command):
    arms = ["jitter:mixup=0:size=0.1", "both:mixup=1:size=0.1", "mixed:mixup=1:size=0"]
    command(*SMALL, "--trick=mine.py:jitter", *(f"--arm={arm}" for arm in arms))
    command(*SMALL, "--arm=mixup:mixup=1", "--workdir=alone")
    found = losses()
    assert_allclose(found["mixed"], losses("alone")["mixup"], rtol=1e-5)
    assert len({round(float(values[0]), 5) for values in found.values()}) == 3


@pytest.mark.parametrize(
    ("arm", "lost"),
    [
        ("a:trick=mine.py:lion:max_norm=2", "max_norm"),
        ("a:trick=mine.py:lion:schedule=linear", "schedule"),
        ("a:trick=mine.py:squared:label_smoothing=0.1", "label_smoothing"),
        ("dropout+a:trick=mine.py:gauss", "keep"),
        ("mixup+a:trick=mine.py:quiet", "mixup"),
        ("rdrop+a:trick=mine.py:squared", "rdrop"),
        ("weight_averaging+muon", "weight_averaging"),
    ],
)
def test_a_trick_that_would_discard_a_setting_is_refused_by_its_name(command, arm, lost):
    status, output = command(*SMALL, f"--arm={arm}")
    assert status == 2, output
    assert lost in output.partition("would discard")[2]
    assert not Path("w").exists()


def test_a_keep_on_a_flax_module_scales_as_flax_does(command):
    arms = ["--arm=same:keep=0.5", "--arm=told:keep=0.5:scaling=train"]
    command(*[flag for flag in SMALL if "hidden" not in flag], "--model=net.py:make", *arms)
    assert_allclose(*losses().values(), rtol=1e-6)


def test_a_diverged_seed_scores_what_the_trivial_guess_scores():
    def build(data, rate, risk):
        model = jd.softmax(data.features, data.num_classes)

        def init(key):
            spoilt = jax.random.uniform(jax.random.fold_in(key, 7)) < risk
            return jax.tree.map(lambda w: jnp.where(spoilt, jnp.inf, w), model.init(key))

        return dataclasses.replace(
            toy.build(data, rate), model=dataclasses.replace(model, init=init)
        )

    points = [
        {"arm": "steady", "rate": 0.001, "risk": 0.0},
        {"arm": "wild", "rate": 0.1, "risk": 0.7},
    ]
    results = jd.sweep(build, points, toy.data(), seeds=20, epochs=2)
    (found,) = jd.report(results, figures=False).comparisons
    last = results.to_dataframe().groupby(["arm", "seed"]).last()
    errors = last["test_error"].where(last["status"] == "ok", 2 / 3)
    assert found.verdict != "better"
    assert (found.difference.n) == (20)
    assert found.diverged[0] > 9
    assert_allclose(found.difference.mean, (errors["wild"] - errors["steady"]).mean(), atol=1e-6)


def test_rare_positives_are_judged_by_the_brier_score(rng):
    y = (np.arange(2000) % 100 == 0).astype(int)
    data = jd.Dataset.from_arrays(rng.normal(size=(2000, 3)) + np.outer(y, [3, 0, 0]), y)

    def build(data, sign):
        recipe = dataclasses.replace(toy.build(data, 0.01), noise=None)
        return dataclasses.replace(recipe, transform=lambda _, batch: (sign * batch[0], batch[1]))

    points = [{"arm": "sound", "sign": 1.0}, {"arm": "backwards", "sign": -0.1}]
    results = jd.sweep(build, points, data, seeds=5, epochs=10)
    (found,) = jd.report(results, figures=False).comparisons
    assert found.difference.mean > 0
    assert "in test Brier score" in " ".join(jd.report(results, figures=False).text.split())
    assert found.verdict != "identical"


def test_the_brier_score_is_the_squared_distance_to_the_one_hot_target(rng):
    logits, y = rng.normal(size=(50, 4)), rng.integers(4, size=50)
    p = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert_allclose(jd.brier(logits, y), ((p - np.eye(4)[y]) ** 2).sum(axis=1).mean(), rtol=1e-5)


def noisy_objective(forward, loss, batch):
    outputs, buffers = forward(batch[0] + np.random.normal(size=batch[0].shape))
    return loss(outputs, batch[1]).mean(), buffers


def changing(**fields):
    return lambda data: dataclasses.replace(toy.build(data), **fields)


def jittered(x):
    return x + np.random.normal(size=np.shape(x))


JITTERING_RULE = optax.stateless_with_tree_map(lambda gradient, _: jittered(gradient))


@pytest.mark.parametrize(
    "build",
    [
        changing(
            transform=lambda _, b: (b[0] + np.random.default_rng().normal(size=b[0].shape), b[1])
        ),
        changing(
            transform=lambda _, b: (b[0] + np.random.default_rng(0).normal(size=b[0].shape), b[1])
        ),
        changing(
            transform=lambda _, b: (b[0] + jax.random.normal(jax.random.key(0), b[0].shape), b[1])
        ),
        changing(objective=noisy_objective),
        changing(model=jd.mlp((4, 5, 3), activation=jittered), noise=None),
        changing(optimizer=jd.momentum(lambda step: abs(jittered(0.1)))),
        changing(optimizer=jd.freeze_dropped(JITTERING_RULE)),
    ],
)
def test_noise_that_ignores_its_key_is_refused(build):
    with pytest.raises(jd.InputError, match="same at every step"):
        toy.plan(None, build=build)


def test_a_tiny_last_batch_does_not_spoil_batch_norm(rng):
    x = rng.normal(size=(1300, 10))
    y = (x[:, 0] * x[:, 1] + x[:, 2] > 0).astype(int)

    def error(rows):
        data = jd.Dataset.from_arrays(x[:rows], y[:rows], x[500:], y[500:], validation=False)
        model = jd.mlp((10, 64, 64, 2), batch_norm=True)
        recipe = jd.Recipe(model=model, optimizer=jd.momentum(0.1))
        results = jd.sweep(lambda data: recipe, [{}], data, seeds=2, epochs=20, eval_every=20)
        return results.to_dataframe()["test_error"].mean()

    assert error(302) < error(300) + 0.025


def test_two_helpers_of_one_name_are_not_taken_for_each_other(command):
    trick = "import dataclasses, helper\ndef scale(recipe):\n    return dataclasses.replace("
    trick += "recipe, transform=lambda key, batch: (helper.FACTOR * batch[0], batch[1]))\n"
    for name, factor in (("a", 1.0), ("b", 0.0)):
        Path(name).mkdir()
        Path(name, f"{name}.py").write_text(trick)
        Path(name, "helper.py").write_text(f"FACTOR = {factor}")
    status, output = command(*SMALL, "--arm=a:trick=a/a.py:scale", "--arm=b:trick=b/b.py:scale")
    assert (status == 2 and "helper" in output) or (losses()["a"] < losses()["b"]).all()


def test_a_cgroup_without_memory_stat_still_gives_its_limit(monkeypatch):
    Path("own").write_text("0::/job\n")
    Path("groups/job").mkdir(parents=True)
    Path("groups/job/memory.max").write_text("4000000000\n")
    monkeypatch.setattr(devices, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(devices, "_CGROUPS", Path("groups"))
    assert 0 < devices.host_memory() <= 4_000_000_000


def test_the_precision_reaches_the_products_of_a_trick_and_of_a_loss():
    def turn(x):
        return x @ jnp.eye(x.shape[-1])

    plain = toy.build(toy.data())
    recipe = dataclasses.replace(
        plain,
        model=dataclasses.replace(plain.model, loss=lambda y, _: turn(y).sum(-1)),
        transform=lambda _, batch: (turn(batch[0]), batch[1]),
        objective=lambda forward, loss, b: (loss(turn(forward(b[0])[0]), b[1]).mean(), {}),
    )
    with jax.default_matmul_precision(None):
        state = jd.init_state(jax.random.key(0), recipe)
        text = str(jax.make_jaxpr(jd.train_step)(state, recipe, toy.data().train))
    assert text.count("precision=(Precision.HIGHEST") == text.count("dot_general") > 5


def test_a_classifier_from_another_build_is_refused():
    def build(activation):
        model = jd.mlp((4, 5, 3), activation=activation)
        return lambda data: dataclasses.replace(toy.build(data), model=model)

    run = jd.sweep(build("relu"), [{}], toy.data(), seeds=1, epochs=1).run(seed=1)
    assert len(jd.load_classifier(run, build("relu")).predict(np.ones((2, 4))).probabilities) == 2
    with pytest.raises(jd.InputError, match="model"):
        jd.load_classifier(run, build("sigmoid"))


def test_growing_with_only_a_baseline_keeps_the_metric(command):
    study = [flag for flag in SMALL if "metric" not in flag] + ["--arm=a", "--arm=b:momentum=0.5"]
    command(*study, "--metric=loss")
    command(*study, "--baseline=b")
    table = pd.read_csv("w/comparisons.csv")
    assert_array_equal(table[["baseline", "metric"]], [["b", "loss"]])

    Path("w/margins.json").write_text(json.dumps([]))
    status, output = command("report", "w", "--nofigures")
    assert status == 2, output
    assert "margins.json" in output


def test_our_own_error_is_not_blamed_on_a_trick(command, monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: {}["a fault of jaxdrop's"])
    with pytest.raises(KeyError, match="a fault of jaxdrop's"):
        command(*SMALL, "--trick=mine.py:nothing")


@pytest.mark.parametrize(
    ("line", "said"),
    [("--arm=plain --keep=1", "several flags"), ("--weight_decay=0,1..2", "0,1..2")],
)
def test_a_line_of_a_flag_file_that_cannot_be_meant_is_refused(command, line, said):
    Path("f.flags").write_text(f"{line}\n")
    status, output = command(*SMALL, "--trials=2", "--flagfile=f.flags")
    assert status == 2, output
    assert said in output


def test_xlas_own_caches_are_kept_out_of_a_folder_that_hosts_may_share(command, monkeypatch):
    setting = "jax_persistent_cache_enable_xla_caches"
    monkeypatch.delenv(setting.upper(), raising=False)
    jax.config.update(setting, "all")
    command(*SMALL, "--dataset=absent.csv")
    assert jax.config.values[setting] == "none"
