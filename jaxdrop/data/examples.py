"""Checked examples that are neither split nor preprocessed yet, and the rows of each split."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxdrop import limits
from jaxdrop.core.tasks import TASKS
from jaxdrop.data import row_assignment
from jaxdrop.data.copies import Sketch
from jaxdrop.data.preprocessing import as_features
from jaxdrop.data.tables.encoding import Column, FileFormat, encode
from jaxdrop.data.targets import READERS, check_ids, class_name, refuse_amounts
from jaxdrop.errors import InputError, check_choice, listed, warn

Rows = dict[str, np.ndarray]  # Row numbers, by split.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    """What a `Dataset` is made of.

    Attributes:
        xs: An array or a clean table for each split that was given.
        targets: As the task's reader gives them, for the rows of all of `xs` in turn.
        groups: Likewise, a number that is equal for rows that must stay together.
        encoding: How each of a table's columns is written. It is yet to be fitted.
        trusted: The columns that have been said to be numbers, whatever their values.
        account: What became of a table's columns, for people.
        target_names, vocabulary: As in `Dataset`.
        alphabet, pixel_blocks: As in `Preprocessing`.
        sketch: As in `DataInfo`.
    """

    xs: Mapping[str, Any]
    targets: np.ndarray
    task: str
    classes: tuple[str, ...]
    groups: np.ndarray | None
    name: str
    columns: tuple[str, ...]
    validation: bool
    validation_share: float | None = None
    scale: str
    center: bool
    encoding: tuple[Column, ...] = ()
    trusted: Collection[str] = ()
    account: Mapping[str, str] = dataclasses.field(default_factory=dict)
    file_format: FileFormat = dataclasses.field(default_factory=FileFormat)
    target_names: tuple[str, ...] = ()
    vocabulary: int = 0
    alphabet: str = ""
    pixel_blocks: tuple[int, ...] = ()
    sketch: Sketch = dataclasses.field(default_factory=list)

    @functools.cached_property
    def checksum(self) -> str:
        """The same however they are split and scaled."""
        digest = hashlib.sha256(np.ascontiguousarray(self.targets).data)
        for x in self.xs.values():
            if self.is_table:
                x = pd.util.hash_pandas_object(x, index=False)
            digest.update(np.ascontiguousarray(x).data)
        return digest.hexdigest()

    def rows(self, folds: int | None, seed: int) -> Rows:
        if not folds:
            return self._fixed_rows
        shuffle, fold = divmod(seed - 1, folds)
        kinds = self.targets if self._strata else np.zeros(len(self.targets), int)
        groups = np.arange(len(kinds)) if self.groups is None else self.groups
        tested = row_assignment.deal(folds, kinds, groups, shuffle % 2**32) == fold
        rest, test = np.flatnonzero(~tested), np.flatnonzero(tested)
        if not self.validation:
            return {"train": rest, "test": test}
        surplus = len(rest) - self.fold_sizes(folds)["train"][1]
        stay, held = row_assignment.take_groups(surplus, kinds[rest], groups[rest], seed)
        return {"train": rest[stay], "validation": rest[held], "test": test}

    def fold_sizes(self, folds: int) -> dict[str, tuple[int, int]]:
        """The fewest and most rows of each split, in any fold of any shuffle."""
        total = len(self.targets)
        slack = 0 if self.groups is None else int(np.bincount(self.groups).max()) - 1
        test = max(total // folds - slack, 1), math.ceil(total / folds) + slack
        if not self.validation:
            return {"train": (total - test[1], total - test[0]), "test": test}
        rest = total - math.ceil(total / folds)
        held = max(math.ceil(self._held_share * rest), len(self._strata))
        train = rest - held
        validation = max(held - slack, 1), total - test[0] - train + slack
        return {"train": (train - 2 * slack, train), "validation": validation, "test": test}

    @functools.cached_property
    def _fixed_rows(self) -> Rows:
        ends = np.cumsum([len(x) for x in self.xs.values()])
        rows = dict(zip(self.xs, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        if self.groups is not None:
            rows = _apart(rows, self.groups, self.validation)
        wanted = {"test": row_assignment.TEST_SHARE}
        wanted |= {"validation": self._held_share} if self.validation else {}
        for split, share in wanted.items():
            if split not in rows:
                train = rows["train"]
                groups = None if self.groups is None else self.groups[train]
                stay, held = row_assignment.hold_out(
                    share, self.targets[train], self._strata, groups
                )
                rows["train"], rows[split] = train[stay], train[held]
        if not self.validation and "validation" in rows:
            rows["train"] = np.concatenate([rows["train"], rows.pop("validation")])
        return rows

    @property
    def _held_share(self) -> float:
        return self.validation_share or row_assignment.VALIDATION_SHARE

    @property
    def is_table(self) -> bool:
        return hasattr(self.xs["train"], "columns")

    @property
    def _strata(self) -> tuple[str, ...]:
        """The classes whose proportions each split keeps, if any."""
        return self.classes if TASKS[self.task].stratified else ()

    def take(self, rows: np.ndarray, encoding: Sequence[Column] = ()) -> np.ndarray:
        """Rows of one given split keep its dtype. A table's are encoded."""
        start = 0
        for x in self.xs.values():
            if start <= rows.min() and rows.max() < start + len(x):
                return encode(encoding, x, rows - start) if encoding else x[rows - start]
            start += len(x)
        return self._joined[rows]

    @functools.cached_property
    def _joined(self) -> np.ndarray:
        return np.concatenate(list(self.xs.values()))


def _apart(rows: Rows, groups: np.ndarray, validation: bool) -> Rows:
    """The splits that were given, less the rows that belong with those of a later split."""
    kept = dict(rows)
    for split in rows:
        later = [k for k in list(rows)[list(rows).index(split) + 1 :] if validation or k == "test"]
        leaks = np.isin(groups[rows[split]], [g for k in later for g in groups[rows[k]]])
        said = (
            f"{leaks.sum():,} of the {len(leaks):,} {split} rows are copies of "
            f"{' or '.join(later)} rows, or share an id or a group with some"
        )
        if leaks.mean() > 0.5:
            raise InputError(
                f"{said}, so a model could look its answers up. Split them otherwise; or if that "
                "is meant, give --nogroup_copies, and name an id in --text_columns."
            )
        if leaks.any():
            warn(f"{said}, so they are left out.")
            kept[split] = rows[split][~leaks]
    return kept


def from_arrays(
    given: Mapping[str, tuple],
    task: str | None,
    groups: ArrayLike | None,
    features: Sequence[str],
    ignored: Sequence[str],
    columns: tuple[str, ...],
    **options: Any,
) -> Examples:
    """`features` and `ignored` name some of the `columns`, by position if they lack names."""
    xs, ys, train = {}, {}, given["train"][0]
    for split, (x, y) in given.items():
        if (x is None) != (y is None):
            raise InputError(f"Only one of x_{split} and y_{split} is given. Give both.")
        if x is not None:
            xs[split], ys[split] = as_features(_in_order_of(train, x, split), f"x_{split}"), y
    size = sum(x.size for x in xs.values())
    limits.check(size, limits.DATA_VALUES, "feature values", "Use fewer examples or features.")
    for split, x in xs.items():
        if x.shape[1:] != xs["train"].shape[1:]:
            raise InputError(
                f"An example has shape {x.shape[1:]} in x_{split} but {xs['train'].shape[1:]} "
                "in x_train. Give every split the same features."
            )
    if features or ignored:
        if xs["train"].ndim != 2:
            raise InputError("Only [examples, features] has columns to name. Leave the names out.")
        names = list(columns or map(str, range(xs["train"].shape[1])))
        for name in (*features, *ignored):
            check_choice("column", name, names)
        columns = tuple(name for name in features or names if name not in ignored)
        xs = {split: x[:, list(map(names.index, columns))] for split, x in xs.items()}
    if groups is not None:
        if len(xs) > 1 or np.shape(groups) != (len(xs["train"]),):
            raise InputError("groups needs one value for each row of x_train, and no other split.")
        names = [class_name(group) for group in np.asarray(groups).tolist()]
        if "" in names:
            raise InputError(f"groups has no value at row {names.index('')}. Fill it in.")
        groups = np.unique(names, return_inverse=True)[1]
    return with_targets(xs, ys, task, groups=groups, columns=columns, **options)


def _in_order_of(train: Any, x: Any, split: str) -> Any:
    """The columns of two DataFrames are matched by name."""
    are_named = hasattr(train, "columns") and hasattr(x, "columns")
    if not are_named or list(x.columns) == list(train.columns):
        return x
    if odd := set(x.columns) ^ set(train.columns):
        raise InputError(
            f"Only one of x_train and x_{split} has {listed(odd)}. Give both the same."
        )
    return x[list(train.columns)]


def with_targets(
    xs: Mapping[str, Any], ys: Mapping[str, Any], task: str | None, **rest: Any
) -> Examples:
    """Without a `task` the targets are classes, unless they may as well be amounts."""
    sizes, said, task = {split: len(x) for split, x in xs.items()}, task, task or "classification"
    classes, by_split, names = READERS[check_choice("task", task, READERS)](ys, sizes)
    targets = np.concatenate(list(by_split.values()))
    if not said:
        refuse_amounts(classes, targets)
    if TASKS[task].takes_ids:
        if rest["scale"] not in ("auto", "none"):
            warn(f"scale={rest['scale']} is not applied: the inputs of {task} are never scaled.")
        rest |= {"scale": "none", "center": False, "vocabulary": _vocabulary(xs)}
    return Examples(xs=xs, targets=targets, task=task, classes=classes, target_names=names, **rest)


def _vocabulary(xs: Mapping[str, np.ndarray]) -> int:
    """None of the inputs are ids if they are fractions, or a vector at each position."""
    if any(x.ndim != 2 or (x != np.round(x)).any() for x in xs.values()):
        return 0
    for split, x in xs.items():
        check_ids(x, f"x_{split}")
    return 1 + int(max(x.max() for x in xs.values()))
