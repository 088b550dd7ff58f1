"""Raw examples, and the data sets made of them: one fixed split, or a fold for each seed."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdrop import limits
from jaxdrop.choices import TASKS
from jaxdrop.data import splitting
from jaxdrop.data.dataset import Dataset, Padding, Split, with_train_size
from jaxdrop.data.preprocessing import as_features, fit_preprocessing
from jaxdrop.data.tables.encoding import FileFormat, encode, fit_encoding
from jaxdrop.data.targets import class_name, encode_labels, real_targets
from jaxdrop.errors import InputError, check_choice

Rows = dict[str, np.ndarray]  # Row numbers, by split.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    """Checked examples that are neither split nor preprocessed yet.

    Attributes:
        xs: An array for each split that was given, or a clean table for "train" alone.
        targets: Class indices or real numbers, for the rows of all of `xs` in turn.
        groups: Likewise, a number that is equal for rows that must stay together.
        account: What became of a table's columns, for people.
    """

    xs: Mapping[str, Any]
    targets: np.ndarray
    classes: tuple[str, ...]
    groups: np.ndarray | None
    name: str
    columns: tuple[str, ...]
    validation: bool
    scale: str
    center: bool
    account: Mapping[str, str] = dataclasses.field(default_factory=dict)
    file_format: FileFormat = dataclasses.field(default_factory=FileFormat)

    def dataset(self, folds: int | None = None) -> Dataset:
        if folds is not None:
            units = len(self.targets) if self.groups is None else len(np.unique(self.groups))
            if not (isinstance(folds, int | np.integer) and 2 <= folds <= units):
                raise InputError(f"folds is {folds!r}. Give a whole number from 2 to {units:,}.")
        data = self._prepared(self.rows(folds, seed=1)).replace(folds=folds and int(folds))
        # Not a field: raw examples must not enter `jit`, nor outlive a change to the splits.
        object.__setattr__(data, "examples", self)
        return data

    def rows(self, folds: int | None, seed: int) -> Rows:
        if not folds:
            return self._fixed_rows
        shuffle, fold = divmod(seed - 1, folds)
        kinds = splitting.strata(self.targets, self.classes)
        groups = np.arange(len(kinds)) if self.groups is None else self.groups
        tested = splitting.deal(folds, kinds, groups, shuffle % 2**32) == fold
        rest, test = np.flatnonzero(~tested), np.flatnonzero(tested)
        if not self.validation:
            return {"train": rest, "test": test}
        surplus = len(rest) - self._fold_sizes(folds)["train"][1]
        stay, held = splitting.take_groups(surplus, kinds[rest], groups[rest], seed)
        return {"train": rest[stay], "validation": rest[held], "test": test}

    def fold(self, folds: int, seed: int) -> Dataset:
        """A seed's splits, with the preprocessing of their own training rows."""
        return self._prepared(self.rows(folds, seed)).replace(folds=folds)

    def padded_fold(self, folds: int, seed: int, train_size: int | None) -> Dataset:
        """`fold`, in the one shape that all folds share, so that they can be stacked."""
        data, sizes = with_train_size(self.fold(folds, seed), train_size), self._fold_sizes(folds)
        sizes |= {"train": (train_size, train_size)} if train_size else {}
        spare = self._widest - data.features  # For categories that these training rows lack.
        splits, paddings = {}, {}
        for name, (x, targets) in data.splits.items():
            least, most = sizes[name]
            again = np.arange(most) % len(x)
            splits[name] = Split(np.pad(x[again], ((0, 0), (0, spare))), targets[again])
            paddings[name] = Padding(np.int32(most - len(x)), most - least)
        fitted = data.preprocessing.replace(
            offset=np.pad(data.preprocessing.offset, (0, spare)),
            divisor=np.pad(data.preprocessing.divisor, (0, spare), constant_values=1),
            encoding=(),
            origins=(),
        )
        return data.replace(
            **splits,
            preprocessing=fitted,
            paddings=paddings,
            test_groups=None,
            columns=self.columns,
            example_shape=(self._widest,) if self._is_table else data.example_shape,
        )

    def _fold_sizes(self, folds: int) -> dict[str, tuple[int, int]]:
        """The fewest and most rows of each split, in any fold of any shuffle."""
        total = len(self.targets)
        slack = 0 if self.groups is None else int(np.bincount(self.groups).max()) - 1
        test = max(total // folds - slack, 1), math.ceil(total / folds) + slack
        if not self.validation:
            return {"train": (total - test[1], total - test[0]), "test": test}
        rest = total - math.ceil(total / folds)
        held = max(math.ceil(splitting.VALIDATION_SHARE * rest), len(self.classes))
        train = rest - held
        validation = max(held - slack, 1), total - test[0] - train + slack
        return {"train": (train - 2 * slack, train), "validation": validation, "test": test}

    @functools.cached_property
    def _fixed_rows(self) -> Rows:
        ends = np.cumsum([len(x) for x in self.xs.values()])
        rows = dict(zip(self.xs, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        wanted = {"test": splitting.TEST_SHARE}
        wanted |= {"validation": splitting.VALIDATION_SHARE} if self.validation else {}
        for split, share in wanted.items():
            if split not in rows:
                train = rows["train"]
                groups = None if self.groups is None else self.groups[train]
                stay, held = splitting.hold_out(share, self.targets[train], self.classes, groups)
                rows["train"], rows[split] = train[stay], train[held]
        if not self.validation and "validation" in rows:
            rows["train"] = np.concatenate([rows["train"], rows.pop("validation")])
        return rows

    @property
    def _is_table(self) -> bool:
        return hasattr(self.xs["train"], "columns")

    @functools.cached_property
    def _widest(self) -> int:
        if not self._is_table:
            return self.xs["train"][0].size
        encoding = fit_encoding(self.xs["train"], np.arange(len(self.targets)))
        return sum(len(column.features) for column in encoding)

    def _take(self, rows: np.ndarray) -> np.ndarray:
        """Rows of one given split keep its dtype."""
        start = 0
        for x in self.xs.values():
            if start <= rows.min() and rows.max() < start + len(x):
                return x[rows - start]
            start += len(x)
        return np.concatenate(list(self.xs.values()))[rows]

    def _prepared(self, rows: Rows) -> Dataset:
        table, train = self.xs["train"], rows["train"]
        encoding = fit_encoding(table, train) if self._is_table else ()
        take = functools.partial(encode, encoding, table) if encoding else self._take
        x = take(train)
        fitted = fit_preprocessing(x, scale=self.scale, center=self.center)
        if not self.classes:
            y = self.targets[train]
            offset, divisor = np.float32(y.mean()), np.float32(y.std() or 1)
            fitted = fitted.replace(target_offset=offset, target_divisor=divisor)
        shape, xs = x.shape[1:], {"train": fitted(x)}
        del x
        xs |= {split: fitted(take(own)) for split, own in rows.items() if split != "train"}
        targets = {split: fitted.standardised(self.targets[own]) for split, own in rows.items()}
        splits: Any = {split: Split(x, targets[split]) for split, x in xs.items()}
        return Dataset(
            **splits,
            preprocessing=fitted.replace(encoding=encoding, file_format=self.file_format),
            name=self.name,
            classes=self.classes,
            example_shape=shape,
            columns=tuple(name for column in encoding for name in column.features) or self.columns,
            test_groups=None if self.groups is None else np.int32(self.groups[rows["test"]]),
        )


def examples_of(data: Dataset) -> Examples | None:
    """What a data set was made of, unless its splits were replaced since."""
    return vars(data).get("examples")


def from_arrays(given: Mapping[str, tuple], task: str, groups: Any, **options: Any) -> Examples:
    xs, ys = {}, {}
    for split, (x, y) in given.items():
        if (x is None) != (y is None):
            raise InputError(f"Only one of x_{split} and y_{split} is given. Give both.")
        if x is not None:
            xs[split], ys[split] = as_features(x, f"x_{split}"), y
    size = sum(x.size for x in xs.values())
    limits.check(size, limits.DATA_VALUES, "feature values", "Use fewer examples or features.")
    for split, x in xs.items():
        if x.shape[1:] != xs["train"].shape[1:]:
            raise InputError(
                f"An example has shape {x.shape[1:]} in x_{split} but {xs['train'].shape[1:]} "
                "in x_train. Give every split the same features."
            )
    if groups is not None:
        if len(xs) > 1 or np.shape(groups) != (len(xs["train"]),):
            raise InputError("groups needs one value for each row of x_train, and no other split.")
        names = [class_name(group) for group in np.asarray(groups).tolist()]
        if "" in names:
            raise InputError(f"groups has no value at row {names.index('')}. Fill it in.")
        groups = np.unique(names, return_inverse=True)[1]
    return with_targets(xs, ys, task, groups=groups, **options)


def with_targets(xs: Mapping[str, Any], ys: Mapping[str, Any], task: str, **rest: Any) -> Examples:
    sizes = {split: len(x) for split, x in xs.items()}
    if check_choice("task", task, TASKS) == "classification":
        classes, targets = encode_labels(ys, sizes)
    else:
        classes, targets = (), {k: real_targets(ys[k], f"y_{k}", n) for k, n in sizes.items()}
        if np.ptp(targets["train"]) == 0:
            raise InputError("Every training target is the same. Check that it is the right one.")
    return Examples(xs=xs, targets=np.concatenate(list(targets.values())), classes=classes, **rest)
