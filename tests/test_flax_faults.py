"""Modules written for many devices, and modules that would otherwise go wrong without a word."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from flax import nnx
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.settings.model_file import model_from_file

KEY, EXAMPLE = jax.random.key(0), jnp.zeros((1, 4))
KERNEL = nn.initializers.lecun_normal()


class Normalised(nn.Module):
    axis: str | tuple[str, ...] | None

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, axis_name=self.axis)(nn.Dense(6)(x))
        return nn.Dense(3)(nn.Dropout(0.5)(x, not train))


def normalised_nnx(axis):
    return lambda rngs: nnx.Sequential(
        nnx.BatchNorm(4, axis_name=axis, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(4, 3, rngs=rngs),
    )


class Partitioned(nn.Module):
    box: str | None

    @nn.compact
    def __call__(self, x):
        init = getattr(nn, self.box)(KERNEL, ("data", None)) if self.box else KERNEL
        with nn.logical_axis_rules([("data", "devices")]):
            x = nn.with_logical_constraint(x, ("data", None)) if self.box else x
            return nn.Dense(3, kernel_init=init)(nn.Dropout(0.5)(x))


def partitioned_nnx(names):
    init = nnx.with_partitioning(KERNEL, names) if names else KERNEL
    return lambda rngs: nnx.Sequential(
        nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 3, kernel_init=init, rngs=rngs)
    )


def after_a_step(module, seed=0):
    """The weights and statistics, by a program that is shared among devices as a sweep's is."""

    def step(key):
        model = jd.from_flax(module, EXAMPLE)
        recipe = jd.Recipe(model=model, noise=jd.bernoulli(0.7), optimizer=jd.momentum(0.1))
        state = jd.train_step(jd.init_state(key, recipe), recipe, data.train)[0]
        return jnp.concatenate([w.ravel() for w in jax.tree.leaves((state.params, state.buffers))])

    data, whole = toy.data(), PartitionSpec()
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("run",))
    shared = jax.shard_map(step, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return jax.jit(shared)(jax.random.key(seed))


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (Normalised, ["batch", ("hosts", "devices")]),
        (normalised_nnx, ["batch"]),
        (Partitioned, ["with_partitioning", "with_logical_partitioning"]),
        (partitioned_nnx, [("data", None)]),
    ],
)
def test_a_module_with_named_axes_trains_as_one_without(make, names):
    plain = after_a_step(make(None))
    for name in names:
        assert_allclose(after_a_step(make(name)), plain, atol=1e-6)
    assert not np.allclose(after_a_step(make(None), seed=1), plain, atol=0.01)


def test_a_partitioned_layer_can_be_named_for_the_masked_update():
    model = jd.from_flax(
        Partitioned("with_partitioning"), EXAMPLE, active={"Dense_0": ("Dropout_0", None)}
    )
    active = model.active(model.init(KEY), (jnp.array([[1, 0, 0, 1]]),))
    assert active["Dense_0"]["kernel"].value.ravel().tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("last", "outputs", "said"),
    [
        (nn.softmax, 3, "softmax"),
        (lambda x: jax.jit(nn.softmax)(x).astype(jnp.bfloat16), 3, "softmax"),
        (nn.sigmoid, 3, "sigmoid"),
        (nn.sigmoid, 1, None),
        (nn.log_softmax, 3, None),
        (lambda x: x / 2, 3, None),
        (lambda x: x * nn.softmax(x), 3, None),
    ],
)
def test_a_module_that_ends_in_probabilities_is_refused(last, outputs, said):
    model = jd.from_flax(nn.Sequential([nn.Dense(outputs), last]), np.zeros((1, 4), np.float32))
    x, recipe = toy.data().train.x, jd.Recipe(model=model, optimizer=jd.momentum(0.1))
    data = toy.data() if outputs > 1 else jd.Dataset.from_arrays(x, x.sum(1), task="regression")
    refusal = pytest.raises(jd.InputError, match=f"Remove the {said}")
    with refusal if said else contextlib.nullcontext():
        toy.plan(None, build=lambda data: recipe, dataset=data)


@pytest.mark.parametrize(
    "layer",
    [
        lambda rngs: nnx.BatchNorm(4, use_running_average=True, rngs=rngs),
        lambda rngs: nnx.Dropout(0.5, deterministic=True, rngs=rngs),
    ],
)
def test_an_nnx_layer_that_training_thaws_is_warned_of(layer):
    with pytest.warns(jd.JaxdropWarning, match="freezes layers/0.*where it is called"):
        jd.from_flax(lambda rngs: nnx.Sequential(layer(rngs), nnx.Linear(4, 3, rngs=rngs)), EXAMPLE)


def test_samples_that_miss_a_training_only_dropout_are_refused():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(3)(nn.Dropout(0.5, deterministic=False)(x) if train else x)

    def predict(**options):
        recipe = jd.Recipe(model=jd.from_flax(Net(), EXAMPLE), optimizer=jd.momentum(0.1))
        return jd.predict(jd.init_state(KEY, recipe), recipe, EXAMPLE, **options)

    assert jax.eval_shape(predict).shape == (1, 3)
    with pytest.raises(jd.InputError, match=r"Dropout_0 only in training.*deterministic=not"):
        jax.eval_shape(lambda: predict(key=KEY, samples=2))


FILE = """import flax.linen as nn
class Net(nn.Module):
    @nn.compact
    def __call__(self, {arguments}):
        batch, rows, columns, channels = x.shape
        return {outputs}
make = lambda data: Net()
"""


def from_file(tmp_path, data, arguments, outputs):
    (tmp_path / "net.py").write_text(FILE.format(arguments=arguments, outputs=outputs))
    return model_from_file(f"{tmp_path}/net.py:make", data, {})


@pytest.mark.parametrize(
    ("arguments", "outputs", "said"),
    [
        ("x", "nn.Dens(10)(x)", r"float32\[batch, 8, 8, 1\].*line 6.*'Dens'"),
        ("x", "nn.Dense(10)(x)", r"8, 8, 1\].*Return logits"),
        ("x", "nn.Dense(10)((x - x.mean(0)).reshape(batch, -1))", "depends on the others"),
        ("*, x", "x", "^The module's __call__ takes 'x' as a keyword-only"),
    ],
)
def test_the_search_for_an_input_shows_the_cause(tmp_path, digits, arguments, outputs, said):
    with pytest.raises(jd.InputError, match=said):
        from_file(tmp_path, digits, arguments, outputs)


def test_a_model_of_the_wrong_width_keeps_the_input_that_suits_it(tmp_path, digits):
    model = from_file(tmp_path, digits, "x", "nn.Dense(7)(x.reshape(batch, -1))")
    assert jax.eval_shape(model.init, KEY)["Dense_0"]["kernel"].shape == (64, 7)
