"""Noise turns a key into masks: one multiplier for each site of a model.

Evaluation replaces each mask by its mean, and that one rule covers both conventions:

    scaling   training mask   evaluation mask
    "test"    0 or 1          keep
    "train"   0 or 1 / keep   1
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop import draws
from jaxdrop.choices import PER, SCALINGS
from jaxdrop.errors import InputError, check_choice
from jaxdrop.models.model import Masks, Site

Keep = float | jax.Array | Sequence[float | jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Noise:
    """A distribution over masks.

    Attributes:
        sample: `(key, sites, batch_size) -> masks`, each broadcasting to `[batch, *shape]`.
        mean: `sites -> masks`, the multipliers used in evaluation.
        kept: `sites ->` the number of units that stay on at each, if every batch shares one
            mask with a fixed number. `submatrix_step` needs it.
    """

    sample: Callable[[jax.Array, Sequence[Site], int], Masks]
    mean: Callable[[Sequence[Site]], Masks]
    kept: Callable[[Sequence[Site]], tuple[int, ...]] | None = None


def checked(masks: Masks, sites: Sequence[Site], batch_size: int) -> Masks:
    """What a `Noise` returned, as a tuple, if it is one fitting mask a site."""
    wanted = [(batch_size, *site.shape) for site in sites]
    if isinstance(masks, jax.Array | np.ndarray) or not isinstance(masks, Iterable):
        raise InputError(f"The noise gave a single mask. Return a tuple, with shapes {wanted}.")
    masks = tuple(masks)
    shapes = [jnp.shape(mask) for mask in masks]
    if len(shapes) != len(wanted) or not all(map(_broadcasts, shapes, wanted)):
        raise InputError(
            f"The noise gave masks of shapes {shapes}. Return one a site, broadcasting to {wanted}."
        )
    return masks


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def bernoulli(keep: Keep, *, per: str = "example", scaling: str = "test") -> Noise:
    """Dropout: each unit stays on with probability `keep`, which may be traced.

    Args:
        keep: One number, or one a site.
        per: "example" or "batch": what gets a mask of its own.
        scaling: "test" scales by `keep` in evaluation; "train" by `1 / keep` in training.

    >>> sites = [Site(name="input", shape=(4,))]
    >>> bernoulli(0.5).sample(jax.random.key(0), sites, 100)[0].shape
    (100, 4)
    >>> float(bernoulli(0.5).mean(sites)[0]), float(bernoulli(0.5, scaling="train").mean(sites)[0])
    (0.5, 1.0)
    """
    check_choice("scaling", scaling, SCALINGS)

    def draw(key: jax.Array, shape: tuple[int, ...], keep: Any) -> jax.Array:
        return _scaled(draws.uniform(key, shape) < _float32(keep), keep, scaling)

    return _at_every_site(keep, per, draw, lambda keep, _: keep if scaling == "test" else 1)


def fixed_count(keep: Keep, *, per: str = "batch", scaling: str = "test") -> Noise:
    """Keeps exactly `round(keep * units)` units of a site, and at least one.

    `keep` fixes shapes, so it cannot be traced. Scaling uses the share that is really kept.

    >>> sites = [Site(name="input", shape=(10,))]
    >>> int(fixed_count(0.8).sample(jax.random.key(0), sites, 100)[0].sum())
    8
    """
    check_choice("scaling", scaling, SCALINGS)
    if any(isinstance(value, jax.core.Tracer) for value in jax.tree.leaves(keep)):
        raise InputError(
            "fixed_count needs a plain number for keep, not a traced one. "
            'In a sweep, name the setting as static: sweep(..., static=["keep"]).'
        )
    keep = np.asarray(keep).tolist()

    def count(keep: float, units: int) -> int:
        return max(1, round(keep * units))

    def draw(key: jax.Array, shape: tuple[int, ...], keep: float) -> jax.Array:
        units = math.prod(shape[1:])
        on = draws.permutations(key, shape[0], units) < count(keep, units)
        return _scaled(on.reshape(shape), count(keep, units) / units, scaling)

    def mean(keep: float, units: int) -> float:
        return count(keep, units) / units if scaling == "test" else 1

    def kept(sites: Sequence[Site]) -> tuple[int, ...]:
        return tuple(count(k, math.prod(site.shape)) for site, k in _by_site(keep, sites))

    noise = _at_every_site(keep, per, draw, mean)
    return dataclasses.replace(noise, kept=kept if per == "batch" else None)


def gaussian(keep: Keep, *, per: str = "example") -> Noise:
    """Multiplies by `N(1, (1 - keep) / keep)`, which has the moments of "train"-scaled dropout.

    >>> float(gaussian(0.5).mean([Site(name="input", shape=(4,))])[0])
    1.0
    """

    def draw(key: jax.Array, shape: tuple[int, ...], keep: Any) -> jax.Array:
        keep = _float32(keep)
        return 1 + jnp.sqrt((1 - keep) * _reciprocal(keep)) * draws.normal(key, shape)

    return _at_every_site(keep, per, draw, lambda keep, _: 1)


def _at_every_site(keep: Keep, per: str, draw: Callable, mean: Callable) -> Noise:
    check_choice("per", per, PER)
    for value in jax.tree.leaves(keep):
        if not isinstance(value, jax.core.Tracer) and not _is_probability(np.asarray(value)):
            raise InputError(
                f"keep is {value}, but it is the probability of staying on. "
                "Give a number above 0 and at most 1."
            )

    def sample(key: jax.Array, sites: Sequence[Site], batch_size: int) -> Masks:
        rows = batch_size if per == "example" else 1
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(sites)))
        return tuple(
            draw(keys[i], (rows, *site.shape), k)
            for i, (site, k) in enumerate(_by_site(keep, sites))
        )

    def means(sites: Sequence[Site]) -> Masks:
        # A traced keep cannot be refused. An impossible one poisons the run instead, which
        # a sweep then reports as diverged.
        return tuple(
            _float32(jnp.where((k >= 0) & (k <= 1), mean(k, math.prod(site.shape)), jnp.nan))
            for site, k in _by_site(keep, sites)
        )

    return Noise(sample=sample, mean=means)


def _is_probability(keep: np.ndarray) -> bool:
    return bool(np.all((keep > 0) & (keep <= 1)))


def _by_site(keep: Any, sites: Sequence[Site]) -> list[tuple[Site, Any]]:
    if not isinstance(keep, Sequence) and np.ndim(keep) == 0:
        return [(site, keep) for site in sites]
    if len(keep) != len(sites):
        raise InputError(
            f"keep has {len(keep)} values for {len(sites)} sites "
            f"({', '.join(site.name for site in sites)}). Give one number, or one a site."
        )
    return list(zip(sites, keep, strict=True))


def _scaled(on: jax.Array, keep: Any, scaling: str) -> jax.Array:
    return jnp.where(on, _reciprocal(_float32(keep)) if scaling == "train" else _float32(1), 0)


def _reciprocal(keep: jax.Array) -> jax.Array:
    """`1 / keep`, but finite at a traced 0."""
    return 1 / jnp.where(keep > 0, keep, 1)


def _float32(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.float32)
