"""At its own rates, or under a keep equal to them, a wrapped module draws as it does in Flax."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.core.noise import own_dropout

KEY = jax.random.key(0)
X = 1 + jax.random.uniform(KEY, (3, 4, 2))  # [batch, time, features]
DRAWS = 3000
STREAMS = ("params", "dropout", "noise", "other")


class Linen(nn.Module):
    body: Callable

    @nn.compact
    def __call__(self, x, train):
        return self.body(self, x, train).reshape(len(x), -1)


class Drop(nn.Module):
    stream: str = "dropout"

    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.Dropout(0.5, rng_collection=self.stream)(x, deterministic=False)


class Draw(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        noise, other = (jax.random.normal(self.make_rng(name), x.shape) for name in STREAMS[2:])
        return carry, x + noise - other / 2


class Cell(nn.RNNCellBase):
    num_feature_axes = 1

    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.Dropout(0.5, deterministic=False)(x)

    def initialize_carry(self, rng, shape):
        return jnp.zeros(shape)


class Nested(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return nn.scan(Drop, split_rngs={"dropout": False}, in_axes=1, out_axes=1)()(carry, x)


def dropout(**options):
    return lambda _, x, train: nn.Dropout(0.5, **options)(x, not train)


def attention(**options):
    layer = functools.partial(nn.MultiHeadAttention, 2, dropout_rate=0.5, **options)
    return lambda _, x, train: layer()(x, deterministic=not train)


def one_key(*rates):
    def body(self, x, train):
        key = self.make_rng("dropout")
        return jnp.stack([nn.Dropout(rate)(x, not train, rng=key) for rate in rates], 1)

    return body


def scan(layer, **split):
    scanned = nn.scan(layer, split_rngs=split, in_axes=1, out_axes=1)
    return lambda _, x, train: scanned()(0.0, x)[1] if train else x


def vmap(layer, axis, **split):
    mapped = nn.vmap(
        layer,
        split_rngs=split,
        in_axes=(None, axis),
        out_axes=(None, axis or 1),
        axis_size=None if axis is not None else 2,
    )
    return lambda _, x, train: mapped()(0.0, x)[1] if train else x


def twice(layer):
    def body(_, x, train):
        drop = layer()
        return jnp.stack([drop(0.0, x)[1], drop(0.0, x)[1]], 1)

    return body


def rnn(**options):
    return lambda _, x, train: nn.RNN(Cell(), **options)(x)


def guarded_draw(self, x, train):
    drawn = train and self.has_rng("noise")
    return x + jax.random.normal(self.make_rng("noise"), x.shape) if drawn else x


class NNX(nnx.Module):
    def __init__(self, make, body, rngs):
        self.layer, self.body = make(rngs), body

    def __call__(self, x):
        return self.body(self.layer, x).reshape(len(x), -1)


def in_nnx(body=lambda layer, x: layer(x), make=None, **options):
    make = make or (lambda rngs: nnx.Dropout(0.5, rngs=rngs, **options))
    return lambda rngs: NNX(make, body, rngs)


def nnx_attention(**options):
    layer = functools.partial(nnx.MultiHeadAttention, 2, 2, dropout_rate=0.5, decode=False)
    return in_nnx(make=lambda rngs: layer(rngs=rngs, **options))


def nnx_over_time(transform, state_axis):
    def body(layer, x):
        axes = nnx.StateAxes({...: state_axis})
        mapped = transform(lambda layer, x: layer(x), in_axes=(axes, 1), out_axes=1)
        return (nnx.split_rngs(splits=4)(mapped) if state_axis == 0 else mapped)(layer, x)

    return in_nnx(body)


def nnx_carried(layer, x):
    scanned = nnx.scan(lambda d, x: (d, d(x)), in_axes=(nnx.Carry, 1), out_axes=(nnx.Carry, 1))
    return scanned(layer, x)[1]


def nnx_one_key(layer, x):
    key = layer.rngs()
    return jnp.stack([layer(x, rngs=key), layer(x, rngs=key)], 1)


def nnx_twice(transform):
    call = transform(lambda layer, x: layer(x))
    return in_nnx(lambda layer, x: jnp.stack([call(layer, x), call(layer, x)], 1))


# Each module, and a word of the cause for which runs of release 0.2 cannot grow, if there is one.
BODIES = {
    "dropout": dropout(),
    "broadcast over time": dropout(broadcast_dims=(-2,)),
    "broadcast over the batch": dropout(broadcast_dims=(0,)),
    "another stream": dropout(rng_collection="noise"),
    "one key": one_key(0.5, 0.5),
    "one key, two rates": one_key(0.5, 0.25),
    "attention": attention(),
    "attention, unshared": attention(broadcast_dropout=False),
    "scan": scan(Drop, dropout=True),
    "scan, unsplit": scan(Drop, dropout=False),
    "scan of a remat, unsplit": scan(nn.remat(Drop), dropout=False),
    "scan of a jit, unsplit": scan(nn.jit(Drop), dropout=False),
    "scan, another stream": scan(functools.partial(Drop, "noise"), params=False, noise=True),
    "scan in a scan": scan(Nested, dropout=True),
    "vmap": vmap(Drop, 1, dropout=True),
    "vmap, unsplit": vmap(Drop, 1, dropout=False),
    "vmap of examples, unsplit": vmap(Drop, 0, dropout=False),
    "vmap of one input": vmap(Drop, None, dropout=True),
    "rnn": rnn(),
    "rnn, split": rnn(split_rngs={"params": False, "dropout": True}),
    "jit": twice(nn.jit(Drop)),
    "remat": twice(nn.remat(Drop)),
    "draws": scan(Draw, params=False, noise=True, other=False),
    "draws as params does": scan(Draw, params=True, noise=True, other=True),
    "draws, unsplit": scan(Draw, params=True, noise=False, other=False),
    "draws without params": scan(Draw, noise=True, other=True),
    "draws in a jit": scan(nn.jit(Draw), params=False, noise=True, other=True),
    "draws in a vmap": vmap(Draw, 1, params=False, noise=True, other=True),
    "draws if it can": guarded_draw,
}
MODULES = {name: Linen(body) for name, body in BODIES.items()} | {
    "nnx dropout": in_nnx(),
    "nnx broadcast": in_nnx(broadcast_dims=(0, 2)),
    "nnx one key": in_nnx(nnx_one_key),
    "nnx attention": nnx_attention(),
    "nnx attention, unshared": nnx_attention(broadcast_dropout=False),
    "nnx scan": nnx_over_time(nnx.scan, 0),
    "nnx scan, unsplit": nnx_over_time(nnx.scan, None),
    "nnx scan, carried": in_nnx(nnx_carried),
    "nnx vmap": nnx_over_time(nnx.vmap, 0),
    "nnx vmap, unsplit": nnx_over_time(nnx.vmap, None),
    "nnx jit": nnx_twice(nnx.jit),
    "nnx remat": nnx_twice(nnx.remat),
}


def in_flax(module, params, key):
    if isinstance(module, nn.Module):
        rngs = dict(zip(STREAMS, jax.random.split(key, len(STREAMS)), strict=True))
        return module.apply({"params": params}, X, True, rngs=rngs)
    nnx.update(net := module(nnx.Rngs(key)), params)
    net.train()
    return net(X)


def wrapped(model, noise, params, key):
    for_masks, key = jax.random.split(key)
    masks = noise and noise.sample(for_masks, model.sites, len(X))
    return model.forward(params, {}, X, masks=masks, key=key, train=True)[0]


def sampled(*passes):
    keys = jax.random.split(KEY, DRAWS)
    draws = jax.jit(jax.vmap(lambda key: [one(key).ravel() for one in passes]))(keys)
    return map(np.asarray, draws)


def distance(draws, reference):
    """The largest gap in a mean or a covariance of a batch's standardised outputs."""
    a, b = ((one - reference.mean(0)) / reference.std(0) for one in (draws, reference))
    return max(np.abs(a.mean(0)).max(), np.abs(np.cov(a.T) - np.cov(b.T)).max())


@pytest.mark.parametrize("name", MODULES)
def test_a_keep_changes_the_rate_and_nothing_else(name):
    module = MODULES[name]
    model = jd.from_flax(module, X)
    params = jax.jit(model.init)(KEY)
    noises = [None, own_dropout(model.sites)] if model.sites else [None]
    passes = [functools.partial(wrapped, model, noise, params) for noise in noises]
    reference, *ours = sampled(functools.partial(in_flax, module, params), *passes)
    for draws in ours:
        assert distance(draws, reference) < 0.15
    if model.sites:  # Evaluation passes one example at a time, with the masks' means.
        evaluate = functools.partial(model.forward, params, {}, X[:1], key=KEY, train=False)
        means = noises[1].mean(model.sites)
        masked, plain = jax.jit(lambda: (evaluate(masks=means)[0], evaluate(masks=None)[0]))()
        np.testing.assert_allclose(masked, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "names", [("scan", "scan, unsplit"), ("attention", "attention, unshared"), ("jit", "one key")]
)
def test_the_comparison_tells_shared_masks_from_independent_ones(names):
    modules = [MODULES[name] for name in names]
    params = jd.from_flax(modules[0], X).init(KEY)
    assert distance(*sampled(*(functools.partial(in_flax, m, params) for m in modules))) > 0.5


def test_another_keep_shares_its_masks_in_the_same_way():
    model = jd.from_flax(MODULES["rnn"], X)
    (draws,) = sampled(functools.partial(wrapped, model, jd.bernoulli(0.8), {}))
    kept = draws.reshape(DRAWS, *X.shape) != 0
    assert_allclose(kept.mean(), 0.8, atol=0.02)
    assert (kept == kept[:, :, :1]).all()
    assert not (kept == kept[:, :1]).all()


def test_a_weight_is_active_by_the_mask_that_the_batch_shares():
    def active(shared):
        drop = nn.Dropout(0.5, broadcast_dims=shared)
        net = nn.Sequential([drop, nn.Dense(3)])
        model = jd.from_flax(net, X[:, 0], active={"layers_1": ("layers_0", None)})
        masks = (jnp.eye(2).reshape(2, *model.sites[0].shape),)
        return model.active(model.init(KEY), masks)["layers_1"]["kernel"].ravel().tolist()

    assert (active((0,)), active(())) == ([True, False], [True, True])


def test_a_constant_key_is_refused():
    net = Linen(lambda _, x, train: nn.Dropout(0.5)(x, not train, rng=KEY))
    with pytest.raises(jd.InputError, match="constant key"):
        jd.from_flax(net, X)


def test_a_site_within_the_modules_own_derivative_takes_no_mask():
    model = jd.from_flax(Linen(lambda _, x, train: jax.grad(lambda x: jd.Mask("m")(x).sum())(x)), X)
    with pytest.raises(jd.InputError, match="differentiates through"):
        wrapped(model, jd.bernoulli(0.5), {}, KEY)
