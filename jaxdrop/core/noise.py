"""Noise turns a key into masks: one multiplier for each site of a model.

Evaluation replaces each mask by its mean, and that one rule covers both conventions:

    scaling   training mask   evaluation mask
    "test"    0 or 1          keep
    "train"   0 or 1 / keep   1
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxdrop.choices import PER, SCALINGS
from jaxdrop.core import checks, streams
from jaxdrop.core.model import Masks, Scalar, Site, Tree
from jaxdrop.errors import check_choice

_MOST_STORED = 2**15

Keep = Scalar | Sequence[Scalar] | Mapping[str, Scalar]
Sample = Callable[[jax.Array, Sequence[Site], int], Masks]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Noise:
    """A distribution over masks.

    Attributes:
        sample: `(key, sites, batch_size) -> masks`, each broadcasting to `[batch, *shape]`.
        mean: `sites -> masks`, the multipliers used in evaluation.
        kept: `sites ->` the number of units that stay on at each, if every batch shares one
            mask with a fixed number. `submatrix_step` needs it.
        over_weights: Whether its sites are the model's kernels, in place of its units.
    """

    sample: Sample
    mean: Callable[[Sequence[Site]], Masks]
    kept: Callable[[Sequence[Site]], tuple[int, ...]] | None = None
    over_weights: bool = False

    def draw(self, key: jax.Array, sites: Sequence[Site], batch_size: int) -> Masks:
        """`sample`. A built-in noise gets the run's own key, and a user's one of JAX's kind."""
        key = key if isinstance(self.sample, _BuiltIn) else streams.as_user_key(key)
        return self.sample(key, sites, batch_size)


@dataclasses.dataclass(frozen=True)
class _BuiltIn:
    """A `Noise.sample` of ours. `masks` takes what `by_site(key, number of sites)` makes."""

    masks: Sample
    by_site: Callable[[jax.Array, int], jax.Array] = streams.site_bits

    def __call__(self, key: jax.Array, sites: Sequence[Site], batch_size: int) -> Masks:
        return self.masks(self.by_site(key, len(sites)), sites, batch_size)


def bernoulli(keep: Keep, *, per: str = "example", scaling: str | None = None) -> Noise:
    """Dropout: each unit stays on with probability `keep`, which may be traced.

    Args:
        keep: One number, one a site, or a dict by site name.
        per: "example" or "batch": what gets a mask of its own.
        scaling: "test" scales by `keep` in evaluation; "train" by `1 / keep` in training.
            By default it is "train" in place of a Flax module's own `Dropout`, and else "test".

    >>> sites = [Site(name="input", shape=(4,))]
    >>> bernoulli(0.5).sample(jax.random.key(0), sites, 100)[0].shape
    (100, 4)
    >>> float(bernoulli(0.5).mean(sites)[0]), float(bernoulli(0.5, scaling="train").mean(sites)[0])
    (0.5, 1.0)
    """

    def draw(bits: jax.Array, shape: tuple[int, ...], keep: Scalar, scaling: str) -> jax.Array:
        return _scaled(_stored(streams.uniform(bits, shape)) < _float32(keep), keep, scaling)

    return Noise(
        sample=_BuiltIn(_at_every_site(draw, keep, per, scaling)),
        mean=_means(lambda keep, _: keep, keep, scaling),
    )


def fixed_count(keep: Keep, *, per: str = "batch", scaling: str | None = None) -> Noise:
    """Keeps exactly `round(keep * units)` units of a site, and at least one.

    `keep` fixes shapes, so it cannot be traced. Scaling uses the share that is really kept.

    >>> sites = [Site(name="input", shape=(10,))]
    >>> int(fixed_count(0.8).sample(jax.random.key(0), sites, 100)[0].sum())
    8
    """
    keep = checks.plain_keeps(keep)

    def count(keep: Tree, units: int) -> int:
        return max(1, round(keep * units))

    def draw(key: jax.Array, shape: tuple[int, ...], keep: float, scaling: str) -> jax.Array:
        units = math.prod(shape[1:])
        on = streams.permutations(key, shape[0], units) < count(keep, units)
        return _scaled(on.reshape(shape), count(keep, units) / units, scaling)

    def kept(sites: Sequence[Site]) -> tuple[int, ...]:
        return tuple(count(k, math.prod(s.shape)) for s, k in checks.keep_by_site(keep, sites))

    return Noise(
        sample=_BuiltIn(_at_every_site(draw, keep, per, scaling), streams.site_keys),
        mean=_means(lambda k, units: count(k, units) / units, keep, scaling),
        kept=kept if per == "batch" else None,
    )


def gaussian(keep: Keep, *, per: str = "example") -> Noise:
    """Multiplies by `N(1, (1 - keep) / keep)`, which has the moments of "train"-scaled dropout.

    >>> float(gaussian(0.5).mean([Site(name="input", shape=(4,))])[0])
    1.0
    """

    def draw(bits: jax.Array, shape: tuple[int, ...], keep: Scalar, _: str) -> jax.Array:
        keep = _float32(keep)
        return 1 + jnp.sqrt((1 - keep) * _reciprocal(keep)) * _stored(streams.normal(bits, shape))

    sample = _BuiltIn(_at_every_site(draw, keep, per, "train"))
    return Noise(sample=sample, mean=_means(lambda keep, _: keep, keep, "train"))


def dropconnect(keep: Keep, *, scaling: str | None = None) -> Noise:
    """DropConnect: `a = z @ (m * w) + b`, with one Bernoulli mask a kernel and batch.

    Its sites are the model's kernels, named by their paths, unless the model has sites that
    name a `weight`.

    >>> site = Site(name="first", shape=(4, 3), weight="layer_0/kernel")
    >>> dropconnect(0.5).sample(jax.random.key(0), [site], 100)[0].shape
    (1, 4, 3)
    """
    return dataclasses.replace(bernoulli(keep, per="batch", scaling=scaling), over_weights=True)


def windowed(noise: Noise, start: Scalar, stop: Scalar) -> Callable[[jax.Array], Noise]:
    """`noise` while `start <= step < stop`. At other steps each mask is its mean.

    >>> early, sites = windowed(bernoulli(0.5), 0, 10), [Site(name="input", shape=(3,))]
    >>> early(10).sample(jax.random.key(0), sites, 1)[0].tolist()
    [[0.5, 0.5, 0.5]]
    """
    checks.within("The window's start", start, 0)
    checks.within("The window's length", stop - start, 0)

    def at(step: jax.Array) -> Noise:
        def sample(key: jax.Array, sites: Sequence[Site], batch_size: int) -> Masks:
            pairs = zip(noise.draw(key, sites, batch_size), noise.mean(sites), strict=True)
            return tuple(jnp.where((start <= step) & (step < stop), *pair) for pair in pairs)

        return dataclasses.replace(noise, sample=_BuiltIn(sample, lambda key, _: key), kept=None)

    return at


def own_dropout(sites: Sequence[Site]) -> Noise | None:
    """What a model's own `Dropout` layers do, as a noise."""
    keeps = [site.keep for site in sites if site.keep is not None]
    return bernoulli(keeps, scaling="train") if keeps else None


def _at_every_site(draw: Callable, keep: Keep, per: str, scaling: str | None) -> Sample:
    """Calls `draw(randomness, shape, keep, scaling)` for each site."""
    checks.keeps(keep)
    check_choice("per", per, PER)
    check_choice("scaling", scaling or "test", SCALINGS)

    def sample(randomness: jax.Array, sites: Sequence[Site], batch_size: int) -> Masks:
        rows = batch_size if per == "example" else 1
        numbers = {site.name: i for i, site in enumerate(sites)}
        sources = [numbers[s.draws_with] if s.draws_with else i for i, s in enumerate(sites)]
        return tuple(
            draw(
                randomness[sources[i]],
                (1 if site.weight else rows, *site.shape),
                k,
                _scaling_at(site, scaling),
            )
            for i, (site, k) in enumerate(checks.keep_by_site(keep, sites))
        )

    return sample


def _scaling_at(site: Site, scaling: str | None) -> str:
    return scaling or ("test" if site.keep is None else "train")


def _means(share: Callable, keep: Keep, scaling: str | None) -> Callable[[Sequence[Site]], Masks]:
    """`share(keep, units)` is the share of a site's units that stay on."""

    def mean(site: Site, k: Scalar) -> jax.Array:
        found = share(k, math.prod(site.shape)) if _scaling_at(site, scaling) == "test" else 1
        # A traced keep cannot be refused. An impossible one makes its run diverge instead.
        return _float32(jnp.where((k >= 0) & (k <= 1), found, jnp.nan))

    return lambda sites: tuple(mean(*pair) for pair in checks.keep_by_site(keep, sites))


def _stored(draws: jax.Array) -> jax.Array:
    """A large array of draws costs more to store than to hash again."""
    return streams.stored(draws) if draws.size <= _MOST_STORED else draws


def _scaled(on: jax.Array, keep: Scalar, scaling: str) -> jax.Array:
    return jnp.where(on, _reciprocal(_float32(keep)) if scaling == "train" else _float32(1), 0)


def _reciprocal(keep: jax.Array) -> jax.Array:
    """`1 / keep`, but finite at a traced 0."""
    return 1 / jnp.where(keep > 0, keep, 1)


def _float32(value: Scalar) -> jax.Array:
    return jnp.asarray(value, jnp.float32)
