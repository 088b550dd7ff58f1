"""What `fixtures/release_1` holds, computed through the public names alone.

The code of commit f2bd4a3 wrote those files. They are never written again.
"""

import itertools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import toy
from flax import nnx

import jaxdrop as jd

FOLDER = Path(__file__).parent / "fixtures/release_1"
TABLE = ["--dataset=table.csv", "--hidden=4", "--epochs=3", "--batch_size=16", "--scale=standard"]
ARMS = ["--arm=plain:keep=1", "--arm=masked:update=masked:mask_per=batch"]
NOISES = {
    "none": lambda per: None,
    "bernoulli": lambda per: jd.bernoulli([0.8, 0.5], per=per),
    "inverted": lambda per: jd.bernoulli([0.8, 0.5], per=per, scaling="train"),
    "fixed_count": lambda per: jd.fixed_count([0.8, 0.5], per=per),
    "gaussian": lambda per: jd.gaussian([0.8, 0.5], per=per),
}
RUNS = [
    *(f"{noise} example standard" for noise in NOISES),
    *(f"{noise} batch masked" for noise in NOISES),
    *(f"bernoulli example {rule}" for rule in ("masked", "nesterov", "damped", "max_norm")),
    "fixed_count batch submatrix",
    "bernoulli example bfloat16",
    "bernoulli example nnx",
]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(6, name="first")(jd.Mask("input")(x)))
        return nn.Dense(3, name="second")(jd.Mask("hidden")(x))


class NNXNet(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)

    def __call__(self, x):
        return self.second(jd.Mask("hidden")(nnx.tanh(self.first(jd.Mask("input")(x)))))


def flax_build(data, learning_rate):
    ends = {"first": ("input", "hidden"), "second": ("hidden", None)}
    return jd.Recipe(
        model=jd.from_flax(Net(), jnp.zeros((1, 4)), active=ends),
        noise=jd.bernoulli(0.7, per="batch"),
        optimizer=jd.freeze_dropped(optax.adamw(learning_rate, weight_decay=0.1)),
        batch_size=16,
    )


def flax_sweep(workdir):
    points = jd.grid(learning_rate=[0.01, 0.03])
    return jd.sweep(flax_build, points, toy.data(), seeds=2, epochs=3, workdir=workdir)


def short_run(name):
    """Three epochs with a ragged last batch: the history, and the first layer's weights."""
    noise, per, kind = name.split()
    rule = jd.momentum(0.1, weight_decay=0.01, nesterov=kind == "nesterov", damped=kind == "damped")
    if kind in ("masked", "submatrix"):
        rule = jd.freeze_dropped(rule)
    recipe = jd.Recipe(
        model=jd.from_flax(NNXNet, jnp.zeros((1, 4))) if kind == "nnx" else jd.mlp((4, 6, 3)),
        noise=NOISES[noise](per),
        optimizer=optax.chain(rule, jd.max_norm(1.0)) if kind == "max_norm" else rule,
        batch_size=16,
        step=jd.submatrix_step if kind == "submatrix" else jd.dense_step,
        precision="bfloat16" if kind == "bfloat16" else "float32",
    )

    def run(data):
        return jd.train(jd.init_state(jax.random.key(3), recipe), recipe, data, epochs=3)

    state, history = jax.jit(run)(toy.data())
    found = history | {"weights": jax.tree.leaves(state.params)[1].ravel()}
    return {name: values.tolist() for name, values in found.items()}


def masks(noise):
    """The masks of three steps of three seeds, read off as the slope of a linear loss."""
    sites = (jd.Site(name="a", shape=(5,)), jd.Site(name="b", shape=(2, 3)))
    model = jd.Model(
        init=lambda _: tuple(jnp.zeros((2, *site.shape)) for site in sites),
        apply=lambda params, x, masks: sum(map(jnp.vdot, params, masks))[None],
        loss=lambda outputs, _: outputs,
        sites=sites,
    )
    recipe = jd.Recipe(model=model, noise=NOISES[noise]("example"), optimizer=optax.identity())

    def at(seed, step):
        state = jd.init_state(jax.random.key(seed), recipe).replace(step=step)
        return jd.train_step(state, recipe, (jnp.zeros((2, 1)), jnp.zeros(2, int)))[0].params

    draw = jax.jit(at)
    return [
        np.concatenate(draw(np.uint32(seed), np.int32(step)), axis=None).tolist()
        for seed, step in itertools.product((1, 2, 4_000_000_000), (0, 1, 70_000))
    ]


def batch_order(seed):
    """The rows of two epochs, in the order in which they are trained on."""

    def note(state, _, batch):
        at = state.step // 4 * 60 + state.step % 4 * 16
        seen = jax.lax.dynamic_update_slice_in_dim(state.opt_state, batch[1], at, 0)
        return state.replace(opt_state=seen, step=state.step + 1), {}

    data = toy.data()
    data = data.replace(train=data.train._replace(labels=np.arange(60, dtype=np.int32)))
    recipe = jd.Recipe(model=jd.softmax(4, 3), optimizer=optax.identity(), batch_size=16, step=note)
    state = jd.init_state(jax.random.key(seed), recipe).replace(opt_state=jnp.zeros(120, jnp.int32))
    return jax.jit(lambda s: jd.train(s, recipe, data, epochs=2)[0].opt_state)(state).tolist()
