"""Flax models as they are written: statistics, dropout, ids, attention, sharing and scans."""

import dataclasses
import signal
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import toy
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop.core import streams
from jaxdrop.settings.model_file import model_from_file
from jaxdrop.sweeps.trainer import Trainer
from jaxdrop.training import masking
from jaxdrop.training.step import batch_loss

KEY, EXAMPLE = jax.random.key(0), jnp.zeros((1, 4))


class Linen(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.8)(nn.Dense(6)(x))
        return nn.Dense(3)(nn.Dropout(self.rate, deterministic=not train, name="drop")(nn.tanh(x)))


class NNX(nnx.Module):
    def __init__(self, rngs, rate=0.0):
        self.first, self.norm = (
            nnx.Linear(4, 6, rngs=rngs),
            nnx.BatchNorm(6, momentum=0.8, rngs=rngs),
        )
        self.drop, self.second = nnx.Dropout(rate, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)

    def __call__(self, x):
        return self.second(self.drop(nnx.tanh(self.norm(self.first(x)))))


def close(a, b):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), a, b)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def linen_loop(start, rule, data, steps):
    @jax.jit
    def step(params, stats, opt_state):
        def loss(params):
            logits, moved = Linen().apply(
                {"params": params, **stats}, data.train.x, True, mutable=["batch_stats"]
            )
            return cross_entropy(logits, data.train.labels), moved

        grads, stats = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = rule.update(grads, opt_state)
        return optax.apply_updates(params, updates), stats, opt_state

    carry = start.params, start.buffers, rule.init(start.params)
    for _ in range(steps):
        carry = step(*carry)
    return *carry[:2], Linen().apply({"params": carry[0], **carry[1]}, data.test.x)


def nnx_loop(start, rule, data, steps):
    nnx.update(net := NNX(nnx.Rngs(0)), start.params)
    optimizer = nnx.Optimizer(net, rule, wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer):
        grads = nnx.grad(lambda net: cross_entropy(net(data.train.x), data.train.labels))(net)
        optimizer.update(net, grads)

    for _ in range(steps):
        step(net, optimizer)
    net.eval()
    return *(nnx.to_pure_dict(nnx.state(net, k)) for k in (nnx.Param, nnx.BatchStat)), net(
        data.test.x
    )


@pytest.mark.parametrize(("module", "loop"), [(Linen(), linen_loop), (NNX, nnx_loop)])
def test_a_model_with_batch_norm_trains_as_in_a_plain_flax_loop(module, loop):
    data, rule = toy.data(), optax.sgd(0.1, 0.9)
    recipe = jd.Recipe(model=jd.from_flax(module, EXAMPLE), optimizer=rule, batch_size="full")
    start = jd.init_state(KEY, recipe)
    state, history = jd.train(start, recipe, data, epochs=5)
    params, statistics, logits = loop(start, rule, data, 5)
    close((state.params, state.buffers), (params, statistics))
    close(history["test_loss"][-1], cross_entropy(logits, data.test.labels))
    assert not np.allclose(*(jax.tree.leaves(s.buffers)[1] for s in (start, state)), atol=0.1)


def passes(model, noise=None, x=None):
    """A training pass and an evaluation pass, as the step makes them."""
    x = jnp.ones((400, 50)) if x is None else x

    def objective(forward, loss, batch):
        return 0.0, [forward(x, noisy=noisy)[0] for noisy in (True, False)]

    recipe = jd.Recipe(model=model, noise=noise, optimizer=optax.sgd(0), objective=objective)

    @jax.jit
    def both():
        state = jd.init_state(KEY, recipe)
        masks = masking.draw(
            streams.stream(state.key, streams.MASKS), model, noise, state.params, len(x)
        )
        return batch_loss(state.params, state, recipe, (x, None), masks)[1].buffers

    return map(np.asarray, both())


class Switched(nn.Module):
    @nn.compact
    def __call__(self, x, *, deterministic):
        return nn.Dropout(0.75, name="drop")(x, deterministic)


class XDrop(nnx.Module):
    def __init__(self, rngs):
        self.drop = nnx.Dropout(0.75, rngs=rngs)

    def __call__(self, x):
        return self.drop(x)


@pytest.mark.parametrize("module", [Switched(), XDrop], ids=["linen", "nnx"])
def test_a_modules_dropout_drops_at_its_own_rate_until_a_noise_replaces_it(module):
    model = jd.from_flax(module, jnp.ones((1, 50)))
    assert [site.name for site in model.sites] == ["drop"]
    noises = {0.25: None, 0.5: jd.bernoulli({"drop": 0.5}), 1: jd.gaussian(0.9)}
    for survivors, noise in noises.items():
        training, evaluation = passes(model, noise)
        assert_allclose(
            [np.mean(training != 0), training.mean()], [survivors, evaluation.mean()], atol=0.03
        )
        assert training.std() > 0.3
        assert evaluation.std() == 0
    for noise in (None, jd.bernoulli(1.0), jd.bernoulli(0.5, scaling="train")):
        assert_array_equal(list(passes(model, noise))[1], 1)


def test_a_noise_without_a_site_is_refused():
    with pytest.raises(jd.InputError, match="no site"):
        passes(jd.from_flax(nn.Dense(3), jnp.ones((1, 50))), jd.bernoulli(0.5))


class Block(nn.Module):
    dropout: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = x * self.param("gain", nn.initializers.ones, ())
        return (nn.Dropout(0.5)(x) if self.dropout else jd.Mask("block")(x)), None


class Thrice(nn.Module):
    how: str
    dropout: bool

    @nn.compact
    def __call__(self, x):
        if self.how == "scan":
            rngs = {"params": True, "dropout": True}
            stack = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs=rngs, length=3)
            return stack(self.dropout)(x, None)[0]
        block = {"shared": Block, "jit": nn.jit(Block), "remat": nn.remat(Block)}[self.how](
            self.dropout
        )
        return block(block(block(x)[0])[0])[0]


class XBlock(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return jd.Mask("block")(x * self.gain)


class XThrice(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda _: XBlock())(jnp.arange(3))

    def __call__(self, x):
        return nnx.scan(lambda x, b: b(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, self.blocks
        )


@pytest.mark.parametrize(
    "module",
    [
        XThrice,
        *(Thrice(how, d) for how in ("scan", "shared", "jit", "remat") for d in (False, True)),
    ],
    ids=lambda module: f"{getattr(module, 'how', 'nnx')}-{getattr(module, 'dropout', '')}",
)
def test_each_use_of_a_layer_gets_a_mask_of_its_own(module):
    noise = jd.bernoulli(0.5, scaling="test")
    training, evaluation = passes(jd.from_flax(module, jnp.ones((1, 50))), noise)
    assert_allclose([np.mean(training != 0), training.mean(), evaluation.mean()], 0.125, atol=0.01)


def test_a_site_in_a_conditional_is_refused_by_name():
    net = nn.Sequential([lambda x: jax.lax.cond(x[0, 0] > 0, jd.Mask("maybe"), jnp.abs, x)])
    with pytest.raises(jd.InputError, match="'maybe' is inside a cond"):
        passes(jd.from_flax(net, jnp.ones((1, 50))), jd.bernoulli(0.5))


def test_stochastic_depth_drops_a_branch_for_whole_examples():
    net = nn.Sequential([lambda x: x + jd.Mask("branch", shape=(1,))(x), jd.Mask("units")])
    noise = jd.bernoulli({"branch": 0.75, "units": 1.0})
    training, evaluation = passes(jd.from_flax(net, jnp.ones((1, 50))), noise)
    assert set(map(tuple, training)) == {(1,) * 50, (2,) * 50}
    assert_allclose([training.mean(), evaluation.mean()], 1.75, atol=0.06)


class Attends(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        attend = nn.MultiHeadDotProductAttention(2, dropout_rate=0.5, name="attention")
        return attend(x, deterministic=not train).mean(axis=1)


def test_attentions_dropout_is_a_site_that_changes_nothing_at_keep_one(rng):
    x = rng.normal(size=(5, 3, 8)).astype(np.float32)
    model = jd.from_flax(Attends(), x)
    assert [(site.name, site.keep) for site in model.sites] == [("attention", 0.5)]
    own, exact = passes(model, None, x)
    for found in passes(model, jd.bernoulli(1.0), x):
        close(found, exact)
    assert not np.allclose(own, exact, atol=0.01)
    assert not np.allclose(*passes(model, jd.gaussian(0.5), x), atol=0.01)


class Lookup(nn.Module):
    cast: bool

    @nn.compact
    def __call__(self, ids):
        table = nn.Embed(700, 2, embedding_init=lambda *_: jnp.eye(2)[jnp.arange(700) % 2])
        return table(ids.astype(jnp.int32) if self.cast else ids)[:, 0]


@pytest.mark.parametrize("cast", [False, True])
def test_ids_reach_the_model_unchanged_even_in_bfloat16(cast):
    ids = np.arange(300, 700)[:, None]
    model = jd.from_flax(Lookup(cast), ids[:1])
    recipe = jd.Recipe(model=model, optimizer=optax.sgd(0.1), precision="bfloat16")
    data = jd.Dataset.from_arrays(ids, ids[:, 0] % 2, scale="none", center=False)
    state, metrics = jd.train_step(jd.init_state(KEY, recipe), recipe, data.train)
    assert_allclose(metrics["loss"], np.log(1 + np.exp(-1)), rtol=1e-5)
    with pytest.raises(jd.InputError, match="center=False"):
        jd.train(state, recipe, jd.Dataset.from_arrays(ids, ids[:, 0] % 2, scale="none"), epochs=0)


@pytest.mark.parametrize("module", [Linen(0.3), lambda rngs: NNX(rngs, 0.3)], ids=["linen", "nnx"])
def test_statistics_and_own_dropout_survive_a_sweep_a_resume_and_loading(
    tmp_path, monkeypatch, module
):
    def build(data):
        return jd.Recipe(
            model=jd.from_flax(module, EXAMPLE), optimizer=jd.momentum(0.1), batch_size=20
        )

    def stop(live, most):
        signal.raise_signal(signal.SIGINT)
        return train(live, 2)

    train, data = Trainer.train, toy.data()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train", stop)
        jd.sweep(build, [{}], data, seeds=2, epochs=2, workdir=tmp_path)
    run = jd.sweep(build, [{}], data, seeds=2, epochs=2, workdir=tmp_path).run(seed=2)
    recipe = build(data)
    alone, _ = jd.train(jd.init_state(jax.random.key(2), recipe), recipe, data, epochs=2)
    close((run.params, run.buffers), (alone.params, alone.buffers))
    loaded, raw = jd.load_classifier(run, build), data.test.x + data.preprocessing.offset
    close(loaded.predict(raw).probabilities, run.predictions)
    assert loaded.predict(raw, key=KEY, samples=3).spread.mean() > 0.01


class Inner(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.BatchNorm(use_running_average=not train)(x)


class ByHand(nn.Module):
    @nn.compact
    def __call__(self, x, noisy=True):
        return nn.Dense(10)(x * jax.random.bernoulli(self.make_rng("dropout"), 0.5, x.shape))


@pytest.mark.parametrize(
    ("module", "said"),
    [
        (nn.Sequential([nn.Dense(3), Inner()]), "never updated"),
        (nn.Sequential([nn.Dense(3), nn.Dropout(0.5, deterministic=True)]), "in training too"),
        (ByHand(), "in evaluation too"),
    ],
)
def test_a_layer_that_the_mode_does_not_reach_is_warned_of(module, said):
    with pytest.warns(jd.JaxdropWarning, match=said):
        jd.from_flax(module, EXAMPLE)


def test_an_nnx_module_may_have_plain_arrays_nested_switches_and_keyword_rngs():
    class Doubles(nnx.Module):
        def __init__(self):
            self.training, self.positions = True, jnp.arange(4.0)

        def __call__(self, x):
            return (x + self.positions) * (2 if self.training else 1)

    def factory(*, rngs):
        return nnx.Sequential(Doubles(), nnx.Linear(4, 3, rngs=rngs))

    training, evaluation = passes(jd.from_flax(factory, EXAMPLE), x=EXAMPLE)
    close(training, 2 * evaluation)
    assert evaluation.all()

    def step(key):  # As in a sweep, the model is made under the trace, for several seeds.
        recipe = jd.Recipe(model=jd.from_flax(factory, EXAMPLE), optimizer=jd.momentum(0.1))
        return jd.train_step(jd.init_state(key, recipe), recipe, toy.data().train)[1]["loss"]

    assert jax.eval_shape(jax.vmap(step), jax.random.split(KEY)).shape == (2,)


def test_dropconnect_replaces_the_modules_own_dropout():
    model = jd.from_flax(nn.Sequential([nn.Dense(3), nn.Dropout(0.5)]), jnp.ones((1, 50)))
    close(*passes(model, jd.dropconnect(1.0)))
    assert not np.allclose(*passes(model))


@pytest.mark.parametrize(
    ("layers", "kernel"),
    [
        ("nn.Conv(5, (3,)), flat", (3, 8, 5)),
        ("nn.Conv(5, (3, 3)), flat", (3, 3, 1, 5)),
        ("nn.Dense(5)", (64, 5)),
    ],
)
def test_a_files_model_gets_the_form_of_input_that_keeps_examples_apart(
    tmp_path, digits, layers, kernel
):
    (tmp_path / "net.py").write_text(
        "import flax.linen as nn\nflat = lambda x: x.reshape(len(x), -1)\n"
        f"make = lambda data: nn.Sequential([{layers}, nn.Dense(10)])"
    )
    model = model_from_file(f"{tmp_path}/net.py:make", digits, {})
    assert jax.eval_shape(model.init, KEY)["layers_0"]["kernel"].shape == kernel


def test_a_studys_model_is_found_from_any_folder_but_the_users_own_comes_first(command, digits):
    spec = "experiments/miyato.py:net"
    assert "Dense_4" in jax.eval_shape(model_from_file(spec, digits, {}).init, KEY)
    Path("experiments").mkdir()
    Path("experiments/miyato.py").write_text(
        "from flax import linen\nnet = lambda _: linen.Dense(10)"
    )
    assert set(jax.eval_shape(model_from_file(spec, digits, {}).init, KEY)) == {"kernel", "bias"}
    assert "There is no file" in command("run", "--model=jaxdrop/noise.py:bernoulli")[1]


def test_features_beside_an_id_are_not_rounded():
    net = nn.Sequential([lambda x: x[:, 1:] + jnp.arange(400.0)[x[:, :1].astype(int)]])
    model = jd.from_flax(net, jnp.zeros((1, 2)))
    assert model.integer_inputs
    close(next(passes(model, x=jnp.array([[301, 0.25]]))), np.array([[301.25]]))


def test_a_replaced_apply_takes_effect_or_is_refused():
    model = jd.softmax(4, 3)
    doubled = dataclasses.replace(model, apply=lambda *arguments: 2 * model.apply(*arguments))
    assert_array_equal(next(passes(doubled, x=EXAMPLE + 1)), 2 * next(passes(model, x=EXAMPLE + 1)))
    with pytest.raises(jd.InputError, match="Replace forward"):
        dataclasses.replace(jd.from_flax(Linen(), EXAMPLE), apply=model.apply)


FILE = """
import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(10)(nn.Dropout(0.5, deterministic=not train)(nn.relu(nn.Dense(9)(x))))

def make(data):
    return Net()
"""


def test_a_files_model_runs_from_the_command_and_a_change_to_it_is_noticed(command, no_figures):
    Path("net.py").write_text(FILE)
    flags = ["--epochs=3", "--batch_size=full", "--workdir=moved", "--model=net.py:make"]
    flags += ["--arm=own", "--arm=off:model=net.py:make:keep=1"]
    flags += ["--arm=same:keep=0.5:scaling=train"]
    assert command("run", *flags)[0] == 0
    loss = pd.read_csv("moved/results.csv").query("epoch == 3").set_index("arm")["train_loss"]
    assert loss["off"] != loss["own"] != loss["same"]

    np.save("x.npy", np.ones((2, 8, 8)))
    asking = ["predict", "moved", "--input=x.npy", "--output=y.csv"]
    assert "never makes jaxdrop import code" in command(*asking)[1]
    assert command(*asking, "--model=net.py:make")[0] == 0
    Path("net.py").write_text(FILE + "# Only a comment.\n")
    assert "with 0 left to train" in command("run", *flags)[1]
    Path("net.py").write_text(FILE.replace("relu", "tanh"))
    assert "had another model" in command("run", *flags, "--num_seeds=2")[1]
    assert "another model" in command(*asking, "--model=net.py:make")[1]
    Path("net.py").write_text("import jaxdrop" + FILE.replace("nn.relu", "jaxdrop.Mask('own')"))
    assert "even keep=1 leaves" in command("run", *flags, "--num_seeds=2")[1]
    assert "input_keep=0.5 cannot work" in command("run", *flags, "--input_keep=0.5")[1]
