"""Every random stream of a run, as a function of its seed.

Philox derives the keys. A mask or a shuffle then takes a few bits from its key and stretches
them with an integer hash, which fuses into whatever consumes it and so costs almost nothing.
These streams are part of the run folder's format: change one only together with `GENERATOR`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

GENERATOR = "philox4x32+lowbias32"
WEIGHTS, ORDER, MASKS, MODEL, TRANSFORM, OBJECTIVE, PASSES = range(7)  # New streams are appended.
IMPL = "philox4x32"
_SHUFFLE_ROUNDS = 32


def root(key: jax.Array) -> jax.Array:
    """Turns a key of any generator into the raw bits from which a run's streams descend."""
    mixed = jax.random.key(0, impl=IMPL)
    for word in jax.random.key_data(key):
        mixed = jax.random.fold_in(mixed, word)
    return jax.random.key_data(mixed)


def seed_root(seed: jax.Array) -> jax.Array:
    """`root(jax.random.key(seed))` under JAX's default settings, whatever the settings are."""
    bits = jnp.stack([jnp.zeros_like(seed), seed])
    return root(jax.random.wrap_key_data(bits, impl="threefry2x32"))


def stream(root: jax.Array, which: int, index: jax.Array | int = 0) -> jax.Array:
    """The key of one stream at one epoch or step."""
    key = jax.random.wrap_key_data(root, impl=IMPL)
    return jax.random.fold_in(jax.random.fold_in(key, which), index)


def _hash(x: jax.Array) -> jax.Array:
    """A bijection of uint32 with full avalanche; the constants are Chris Wellons's lowbias32."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def site_keys(key: jax.Array, sites: int) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(sites))


def site_bits(key: jax.Array, sites: int) -> jax.Array:
    """`[sites, 2]`: all that `uniform` and `normal` take from Philox for one step's masks."""
    return jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(site_keys(key, sites))


def uniform(bits: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Float32 draws strictly between 0 and 1, stretched from 64 random bits."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    hashed = _hash(_hash(counter + bits[0]) ^ bits[1])
    return ((hashed >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def normal(bits: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(bits, shape) - 1)


def permutations(key: jax.Array, rows: int, size: int) -> jax.Array:
    """`[rows, size]`: an independent shuffle of `range(size)` in each row."""
    return shuffled(key, jnp.broadcast_to(jnp.arange(size), (rows, size)), size)


def shuffled(key: jax.Array, places: jax.Array, size: jax.Array | int) -> jax.Array:
    """For each row of `places`, what a shuffle of `range(size)` of its own has at those places.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway. Each round pairs `x` with
    `pivot - x` and tosses one coin a pair. Unlike a sort, it is all elementwise.
    """
    bits = jax.random.bits(key, (_SHUFFLE_ROUNDS, 2, len(places), 1), jnp.uint32)
    n = jnp.uint32(size)

    def swap_or_not(x: jax.Array, choices: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        pivot, salt = choices
        partner = jnp.where(pivot >= x, pivot - x, pivot + n - x)
        heads = _hash(jnp.maximum(x, partner) ^ salt) >> 31 == 1
        return jnp.where(heads, partner, x), None

    def shuffle(unroll: bool) -> jax.Array:
        choices = bits[:, 0] % n, bits[:, 1]
        return jax.lax.scan(swap_or_not, places.astype(jnp.uint32), choices, unroll=unroll)[0]

    # A loop compiles faster, but a GPU would launch two kernels for each of its rounds.
    found = jax.lax.platform_dependent(cpu=lambda: shuffle(False), default=lambda: shuffle(True))
    return found.astype(jnp.int32)


def stored(draws: jax.Array) -> jax.Array:
    """A CPU would compute draws again for each run that shares them. On a GPU that is cheaper."""
    return jax.lax.platform_dependent(draws, cpu=jax.lax.optimization_barrier, default=lambda x: x)
