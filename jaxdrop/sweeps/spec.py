"""What a sweep asks for, as plain values that have been checked."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from pathlib import Path

from jaxdrop.choices import COVERS, PRECISIONS, SELECTIONS
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.splits import Splits
from jaxdrop.errors import InputError, check_choice
from jaxdrop.store.manifest import Choices
from jaxdrop.store.points import Point
from jaxdrop.store.ranges import Range, ranges_in
from jaxdrop.sweeps.points import RESERVED, representative
from jaxdrop.training.step import Recipe

Build = Callable[..., Recipe]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """Most fields are arguments of `sweep`.

    Attributes:
        seeds: Those of its shard alone.
        static: For each point, its float settings that are compiled in.
        choices: What the report is to remember, `metric` and `select` among them.
        flags: Those of the command that asked for it, if one did.
        files: The user's source files, by their names in those flags.
        implied: What each of `build`'s newer settings meant before it existed.
        default_ranges: Those that the command searches where nothing sets a value.
        respell: Gives a trial's settings the one spelling that lets the most arms share a program.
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
    flags: list[str]
    files: dict[str, Path]
    implied: Point
    default_ranges: dict[str, Range]
    respell: Callable[[Point], Point]

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("select", self.choices.get("select", "last"), SELECTIONS)
        check_choice("covers", self.choices.get("covers", "examples"), COVERS)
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
        return self.choices.get("metric") or TASKS[self.splits.data.task].metric

    @property
    def best_by(self) -> str | None:
        return self.metric if self.choices.get("select") == "best" else None

    def representative(self, point: Point) -> Point:
        """The point, or for a trial, a point with fixed values that has the same program."""
        return self.respell(representative(point)) if ranges_in(point) else point

    def epochs_between_evaluations(self, epochs: int) -> int:
        return self.eval_every or (1 if self.best_by else math.ceil(epochs / 10))


def settings_for(build: Build, point: Point) -> Point:
    """The point, less the reserved settings that `build` does not name."""
    ignored = set(RESERVED) - set(inspect.signature(build).parameters)
    return {name: value for name, value in point.items() if name not in ignored}
