"""Checks on the numbers and masks that the pure functions get. Traced ones cannot be checked."""

import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core.model import Masks, Scalar, Site, Tree
from jaxdrop.errors import InputError, check_choice


def is_traced(value: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_zero(value: Tree) -> bool:
    """Whether a number is known to be 0 before tracing, so that its work can be left out."""
    return isinstance(value, int | float) and value == 0


def within(name: str, value: Tree, low: float, high: float = math.inf) -> None:
    for leaf in jax.tree.leaves(value):
        if not (callable(leaf) or is_traced(leaf) or np.all((low <= leaf) & (leaf <= high))):
            wanted = f"from {low} to {high}" if high < math.inf else f"that is {low} or more"
            raise InputError(f"{name} is {leaf}. Give a number {wanted}.")


def keeps(keep: Tree) -> None:
    for leaf in jax.tree.leaves(keep):
        if not (is_traced(leaf) or np.all((np.asarray(leaf) > 0) & (np.asarray(leaf) <= 1))):
            raise InputError(
                f"keep is {leaf}, but it is the probability of staying on. "
                "Give a number above 0 and at most 1."
            )


def plain_keeps(keep: Tree) -> Tree:
    """`keep` as Python's numbers, for a noise whose shapes follow from it."""
    if is_traced(keep):
        raise InputError(
            "fixed_count needs a plain number for keep, not a traced one. "
            'In a sweep, name the setting as static: sweep(..., static=["keep"]).'
        )
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), keep)


def keep_by_site(keep: Tree, sites: Sequence[Site]) -> list[tuple[Site, Scalar]]:
    """Pairs each site with its keep, given one number, one a site, or a dict by name."""
    names = [site.name for site in sites]
    if isinstance(keep, Mapping):
        layers = [name if name in keep else name.partition("#")[0] for name in names]
        for name in keep:
            check_choice("site", name, dict.fromkeys(names + layers))
        if unnamed := [name for name in layers if name not in keep]:
            raise InputError(f"keep has no value for {unnamed[0]!r}. Name every site; 1 is off.")
        keep = [keep[name] for name in layers]
    elif not isinstance(keep, Sequence) and np.ndim(keep) == 0:
        keep = [keep] * len(sites)
    if len(keep) != len(sites):
        raise InputError(
            f"keep has {len(keep)} values for {len(sites)} sites ({', '.join(names)}). "
            "Give one number, or one a site."
        )
    return list(zip(sites, keep, strict=True))


def masks(given: Masks, sites: Sequence[Site], batch_size: int) -> Masks:
    """What a `Noise` returned, as a tuple, if it is one fitting mask a site."""
    wanted = [(1 if site.weight else batch_size, *site.shape) for site in sites]
    if isinstance(given, jax.Array | np.ndarray) or not isinstance(given, Iterable):
        raise InputError(f"The noise gave a single mask. Return a tuple, with shapes {wanted}.")
    given = tuple(given)
    shapes = [jnp.shape(mask) for mask in given]
    if len(shapes) != len(wanted) or not all(map(_broadcasts, shapes, wanted)):
        raise InputError(
            f"The noise gave masks of shapes {shapes}. Return one a site, broadcasting to {wanted}."
        )
    return given


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)
