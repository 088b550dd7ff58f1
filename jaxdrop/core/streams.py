"""Every random stream of a run, as a function of its seed.

Philox derives the keys. A mask or a shuffle then takes a few bits from its key and stretches
them with an integer hash, which fuses into whatever consumes it and so costs almost nothing.
These streams are part of the run folder's format: change one only together with `GENERATOR`.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

GENERATOR = "philox4x32+lowbias32"
WEIGHTS, ORDER, MASKS, MODEL, TRANSFORM, OBJECTIVE, PASSES = range(7)  # New streams are appended.
IMPL = "philox4x32"
_SHUFFLE_ROUNDS = 32
_GAMMA_TRIES = 8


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


def user_key(root: jax.Array, which: int, step: jax.Array) -> jax.Array:
    """The key of a transform or an objective at one step. It is Threefry's, JAX's default.

    `jax.random.poisson` takes no other, and `gamma` would draw one run at a time. Threefry is a
    cipher, so keys that differ only by a count still give independent numbers.
    """
    counts = jnp.stack([_hash(jnp.uint32(which)), jnp.asarray(step, jnp.uint32)])
    return jax.random.wrap_key_data(root + counts, impl="threefry2x32")


def as_user_key(key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")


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


def log_gamma(bits: jax.Array, shape: jax.Array) -> jax.Array:
    """The logarithm of one draw from `Gamma(shape)`, by Marsaglia and Tsang's method.

    It makes all its tries at once, where `jax.random.gamma` has a loop that a GPU would wait for.
    Each succeeds with a chance of over 95%, so all fail less than once in 10**10 draws.
    """
    for_x, for_u, (for_boost, *_) = uniform(bits, (3, _GAMMA_TRIES))
    d = shape + 2 / 3  # It draws for `shape + 1`, and the last term corrects that.
    x = math.sqrt(2) * jax.lax.erf_inv(2 * for_x - 1)
    v = (1 + x / jnp.sqrt(9 * d)) ** 3
    is_accepted = jnp.log(for_u) < x**2 / 2 + d * (1 - v + jnp.log(v))  # Never, if v < 0.
    first = jnp.where(is_accepted.any(), v[is_accepted.argmax()], 1)
    return jnp.log(d * first) + jnp.log(for_boost) / shape


@functools.partial(jax.jit, static_argnums=(1, 2))
def permutations(key: jax.Array, rows: int, size: int) -> jax.Array:
    """`[rows, size]`: an independent shuffle of `range(size)` in each row."""
    # A loop compiles faster, but a GPU would launch two kernels for each of its rounds.
    return jax.lax.platform_dependent(
        cpu=lambda: shuffles(key, rows, size, unroll=False),
        default=lambda: shuffles(key, rows, size, unroll=True),
    )


def shuffles(key: jax.Array, rows: int, size: int, *, unroll: bool) -> jax.Array:
    """The swap-or-not shuffle of Hoang, Morris and Rogaway. Unlike a sort, it is all elementwise.

    Each round pairs `x` with `pivot - x`, and tosses one coin a pair.
    """
    bits = jax.random.bits(key, (_SHUFFLE_ROUNDS, 2, rows, 1), jnp.uint32)
    n = np.uint32(size)

    def swap_or_not(x: jax.Array, choices: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        pivot, salt = choices
        partner = jnp.where(pivot >= x, pivot - x, pivot + n - x)
        heads = _hash(jnp.maximum(x, partner) ^ salt) >> 31 == 1
        return jnp.where(heads, partner, x), None

    places = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (rows, size))
    choices = bits[:, 0] % n, bits[:, 1]
    return jax.lax.scan(swap_or_not, places, choices, unroll=unroll)[0].astype(jnp.int32)


def stored(draws: jax.Array) -> jax.Array:
    """A CPU would compute draws again for each run that shares them. On a GPU that is cheaper."""
    return jax.lax.platform_dependent(draws, cpu=jax.lax.optimization_barrier, default=lambda x: x)
