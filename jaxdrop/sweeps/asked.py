"""The points and seeds that a sweep is given: making them, and checking them."""

import itertools
import json
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax

from jaxdrop import limits
from jaxdrop.choices import FIXED_SHAPES
from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.store.points import DEFAULT_ARM, Point, exact, identity, setting_names
from jaxdrop.store.ranges import at_share, between, ranges_in

RESERVED = ("arm", "epochs", "train_size")
FEWER_RUNS = "Use fewer seeds or values, or split the study over several workdirs."
_SEARCH_SEEDS = 10
_TRIALS_A_SETTING = 4  # With fewer, Sobol's dimensions coincide.

Static = Collection[str] | Callable[[Point], Collection[str]]


def grid(**axes: Any) -> list[Point]:
    """Every combination of the axes' values. A lone number or word is an axis of one value.

    >>> grid(keep=[0.5, 0.8], arm="dropout")
    [{'keep': 0.5, 'arm': 'dropout'}, {'keep': 0.8, 'arm': 'dropout'}]
    """
    values = [
        list(axis) if isinstance(axis, Iterable) and not isinstance(axis, str | dict) else [axis]
        for axis in axes.values()
    ]
    limits.check(math.prod(map(len, values)), limits.RUNS, "runs", FEWER_RUNS)
    return [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*values)]


def clean_points(points: Iterable[Mapping[str, Any]], epochs: int | None) -> list[Point]:
    """Plain JSON values, with `arm` and `epochs` filled in, and each axis of one number type."""
    if isinstance(points, Mapping):
        points = [points]
    try:
        filled = [{"arm": DEFAULT_ARM, "epochs": epochs, **point} for point in points]
        cleaned = json.loads(json.dumps(filled, allow_nan=False, default=lambda v: v.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"A point must be a dict of finite numbers, words, lists and None ({error}). "
            "Name anything else with a word, and look it up inside build."
        ) from error
    if not cleaned:
        raise InputError("There are no points. For one recipe with no settings, pass [{}].")
    floats = {name for point in cleaned for name, value in point.items() if has_floats(value)}
    for point in cleaned:
        for name in point.keys() & floats - set(RESERVED):
            point[name] = jax.tree.map(lambda v: float(v) if type(v) is int else v, point[name])
        _check_reserved(point)
    if len(set(map(exact, cleaned))) < len(cleaned):
        raise InputError("A point is listed twice. List each once, or give them different arms.")
    first: dict[str, Point] = {}
    return [point for point in cleaned if first.setdefault(identity(point), point) is point]


def check_names(point: Point, columns: Collection[str]) -> None:
    if taken := point.keys() & set(columns):
        raise InputError(f"{min(taken)} is a column of the results. Give the setting another name.")


def _check_reserved(point: Point) -> None:
    check_names(point, ("seed", "epoch", "status"))
    if not (isinstance(point["arm"], str) and point["arm"].strip() and point["arm"].isprintable()):
        raise InputError(f"arm is {point['arm']!r}. Name an arm with one line of text.")
    for name in ("epochs", "train_size"):
        value = point.get(name)
        if not (type(value) is int and value > 0) and (name == "epochs" or value is not None):
            raise InputError(f"{name} is {value!r}. Give a positive whole number.")


def default_seeds(folds: int | None, trials: int | None) -> int | None:
    """One a fold. A search has at least 10, in whole shuffles."""
    return math.ceil(_SEARCH_SEEDS / (folds or 1)) * (folds or 1) if trials else folds


def clean_seeds(
    seeds: int | Iterable[int], points: int, shard: tuple[int, int] | None
) -> list[int]:
    """A count N means seeds 1 to N. A seed's shard follows from its value, and so never changes."""
    share, shards = shard or (1, 1)
    if not 1 <= share <= shards:
        raise InputError(f"shard is {share}/{shards}. Give I/N, from 1/N to N/N.")
    chosen: Any = range(1, int(seeds) + 1) if isinstance(seeds, numbers.Integral) else seeds
    if not isinstance(chosen, Collection):
        chosen = list(itertools.islice(chosen, limits.RUNS + 1))
    limits.check(len(chosen) * points, limits.RUNS, "runs", FEWER_RUNS)
    valid = {
        int(s) for s in chosen if isinstance(s, numbers.Integral) and 0 <= int(s) <= limits.SEED
    }
    if not valid or len(valid) < len(chosen):
        raise InputError(
            f"seeds must be a count, or whole numbers from 0 to {limits.SEED:,} without repeats."
        )
    return [seed for seed in sorted(valid) if (seed - 1) % shards == share - 1]


def static_by_point(
    static: Static, points: list[Point], respell: Callable[[Point], Point] | None
) -> list[list[str]]:
    """The floats of each point that are compiled in, under either of its spellings."""
    static = [static] if isinstance(static, str) else static
    for name in () if callable(static) else static:
        check_choice("static setting", name, setting_names(points))
    found = []
    for point in points:
        fixed = representative(point)
        floats = traced_values(fixed, ()) | traced_values(respell(fixed) if respell else {}, ())
        names = floats.keys() & set(static(fixed) if callable(static) else static)
        traced = traced_values(fixed, names)
        if stuck := [
            name
            for name in point
            if point[name] != fixed.get(name, point[name]) and name not in traced
        ]:
            raise InputError(f"{stuck[0]} is a range, but it is compiled in. {FIXED_SHAPES}")
        found.append(sorted(names))
    return found


def has_floats(value: object) -> bool:
    return any(isinstance(leaf, float) for leaf in jax.tree.leaves(value))


def traced_values(point: Point, static: Collection[str]) -> Point:
    """The settings made only of floats, less the static ones."""
    return {
        name: value
        for name, value in point.items()
        if name not in static
        and has_floats(value)
        and all(isinstance(leaf, float) for leaf in jax.tree.leaves(value))
    }


def with_trials(points: list[Point], trials: int | None) -> list[Point]:
    """A point with ranges becomes one for each trial."""
    searched = [ranges_in(point) for point in points]
    if trials is None:
        if name := next((name for ranges in searched for name in ranges), None):
            raise InputError(
                f"{name} is a range, which needs a budget. Add --trials=16 (trials=16)."
            )
        return points
    if not (isinstance(trials, numbers.Integral) and int(trials) > 0):
        raise InputError(f"trials is {trials!r}. Give a positive whole number.")
    limits.check(trials, limits.TRIALS, "trials", "Use fewer, or narrower ranges.")
    limits.check(trials * sum(map(bool, searched)), limits.RUNS, "runs", FEWER_RUNS)
    for point, ranges in zip(points, searched, strict=True):
        check_names(point, ["trial"])
        for item in ranges.values():
            between(*item["between"], scale=item["scale"])
    if not any(searched):
        warn(
            "No setting is a range, so each arm is trained once. Give one, as in between(0.01, 1)."
        )
    elif trials < _TRIALS_A_SETTING * (most := max(map(len, searched))):
        warn(
            f"{trials} trials are few for searching {most} settings. "
            f"Use --trials={_TRIALS_A_SETTING * most} or more, or fix some settings."
        )
    numbered = [{"trial": trial} for trial in range(1, trials + 1)]
    return [p | n for p, r in zip(points, searched, strict=True) for n in (numbered if r else [{}])]


def representative(point: Point) -> Point:
    """The point, or for a trial, a point with fixed values that has the same program."""
    if "trial" not in point or not ranges_in(point):
        return point
    return {name: value for name, value in at_share(point, 0.5).items() if name != "trial"}
