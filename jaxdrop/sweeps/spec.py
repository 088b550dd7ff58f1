"""What a sweep asks for, as plain values that have been checked."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from jaxdrop.analysis.study import check_options
from jaxdrop.choices import PRECISIONS
from jaxdrop.data.dataset import Dataset, default_metric
from jaxdrop.data.splits import Splits, splits_of
from jaxdrop.errors import InputError, check_choice
from jaxdrop.store.manifest import Choices, Recorded
from jaxdrop.store.points import Point
from jaxdrop.store.ranges import ranges_in
from jaxdrop.store.sources import Files, code_by_arm
from jaxdrop.sweeps.asked import (
    RESERVED,
    Static,
    clean_points,
    clean_seeds,
    default_seeds,
    representative,
    static_by_point,
    with_trials,
)
from jaxdrop.training.step import Recipe

Build = Callable[..., Recipe]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """That of one data set. Most fields are arguments of `sweep`.

    Attributes:
        seeds: Those of its shard alone.
        static: For each point, its float settings that are compiled in.
        choices: What the report is to remember, `metric` and `select` among them.
    """

    build: Build
    points: list[Point]
    static: list[list[str]]
    splits: Splits
    seeds: list[int]
    trials: int | None
    max_parallel: int | None
    eval_every: int | None
    precision: str
    shard: tuple[int, int] | None
    deterministic: bool
    save_weights: bool
    save_predictions: bool
    build_version: str
    choices: Choices
    flags: Sequence[str]
    sources: Files
    respell: Callable[[Point], Point] | None
    recorded: Recorded | None

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        check_options(self.compared, self.choices)
        for name in ("max_parallel", "eval_every"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} is {value}. Give a positive whole number.")
        if self.best_by and (self.splits.data.validation is None or (self.eval_every or 1) > 1):
            raise InputError(
                "select=best needs a validation split and an evaluation at every epoch. Leave "
                "out --novalidation and --eval_every."
            )
        if self.trials and self.splits.data.validation is None:
            raise InputError("A search chooses on validation data. Leave out --novalidation.")
        if self.splits.round_size and 0 in self.seeds:
            raise InputError("With folds, seeds start at 1, which tests on the first fold.")

    @property
    def metric(self) -> str:
        return self.choices.get("metric") or self.splits.info.metric

    @property
    def best_by(self) -> str | None:
        return self.metric if self.choices.get("select") == "best" else None

    @property
    def baseline(self) -> str:
        return self.choices.get("baseline") or self.compared[0]["arm"]

    @property
    def compared(self) -> list[Point]:
        """The recorded points, and those that train."""
        methods = self.recorded["methods"] if self.recorded else []
        return [*(method["point"] for method in methods), *self.points]

    def seeds_of(self, point: Point) -> list[int]:
        """Those on which it trains: all that the record lacks."""
        record = self.recorded
        if record and any(method["point"]["arm"] == point["arm"] for method in record["methods"]):
            return [seed for seed in self.seeds if seed not in record["seeds"]]
        return self.seeds

    @property
    def runs(self) -> int:
        return sum(len(self.seeds_of(point)) for point in self.points)

    @functools.cached_property
    def code(self) -> dict[str, dict[str, str]]:
        """As `Manifest.code`."""
        own_build = None if self.flags else getattr(self.build, "__name__", None)
        return code_by_arm(self.points, self.sources, [self.metric, own_build])

    def representative(self, point: Point) -> Point:
        """The point, or for a trial, a point with fixed values that has the same program."""
        fixed = representative(point)
        return self.respell(fixed) if self.respell and ranges_in(point) else fixed

    def values_of(self, settings: Point, traced: Collection[str]) -> Point:
        """A run's traced values. They may be spelt unlike its family's, as keep=1 is."""
        if self.respell and any(settings[name] is None for name in traced):
            settings = self.respell(settings)
        return {name: settings[name] for name in traced}

    def without(self, arms: Collection[str]) -> "Spec":
        kept = [i for i, point in enumerate(self.points) if point["arm"] not in arms]
        named = tuple(f"--arm={arm}:" for arm in arms)
        return dataclasses.replace(
            self,
            points=[self.points[i] for i in kept],
            static=[self.static[i] for i in kept],
            flags=[flag for flag in self.flags if not f"{flag}:".startswith(named)],
        )

    def epochs_between_evaluations(self, epochs: int) -> int:
        return self.eval_every or (1 if self.best_by else math.ceil(epochs / 10))


def spec_of(
    in_suite: bool,
    *,
    points: Iterable[Mapping[str, Any]],
    data: Dataset,
    seeds: int | Iterable[int] | None,
    epochs: int | None,
    static: Static,
    folds: int | None,
    build_version: str,
    **others: Any,
) -> Spec:
    """From the arguments of `sweep`."""
    splits, trials = splits_of(data, folds), others["trials"]
    if in_suite:
        splits.info = dataclasses.replace(splits.info, metric=default_metric(data, in_suite))
    all_recorded = others["recorded"] and not points
    cleaned = [] if all_recorded else with_trials(clean_points(points, epochs), trials)
    if (seeds := default_seeds(splits.round_size, trials) if seeds is None else seeds) is None:
        raise InputError("sweep needs seeds. Give their number, or list them.")
    given = {name: others.pop(name) for name in Choices.__annotations__}
    choices: Any = {name: value for name, value in given.items() if value is not None}
    if "tune" in choices:
        choices["tune"] = [given["tune"]] if isinstance(given["tune"], str) else list(given["tune"])
    return Spec(
        points=cleaned,
        static=static_by_point(static, cleaned, others["respell"]),
        splits=splits,
        seeds=clean_seeds(seeds, len(cleaned), others["shard"]),
        build_version=str(build_version),
        choices=choices,
        **others,
    )


def settings_for(build: Build, point: Point) -> Point:
    """The point, less the reserved settings that `build` does not name."""
    ignored = set(RESERVED) - set(inspect.signature(build).parameters)
    return {name: value for name, value in point.items() if name not in ignored}
