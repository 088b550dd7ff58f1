"""Each task's targets, checked: classes as indices, numbers, labels of 0 and 1, or tokens."""

import functools
import math
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdrop import limits
from jaxdrop.core.tasks import PADDING
from jaxdrop.errors import InputError, warn

REGRESSION = 'To predict a number, use --task=regression (task="regression").'


class Targets(NamedTuple):
    classes: tuple[str, ...]
    by_split: dict[str, np.ndarray]
    names: tuple[str, ...] = ()  # Of the columns, if an example has several.


def class_name(label: object) -> str:
    """One spelling for each label: 1, 1.0 and " 1" are the same class. Empty if it is missing."""
    text = "" if label is None else (label.decode() if isinstance(label, bytes) else str(label))
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if text in ("nan", "NaN", "<NA>"):
        return ""
    whole, point, fraction = text.partition(".")
    return whole if point and is_number(whole) and not fraction.strip("0") else text


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _classes(labels: Mapping[str, ArrayLike], sizes: Mapping[str, int]) -> Targets:
    """The sorted class names, and each split's labels as indices into them."""
    names = {split: _names(labels[split], f"y_{split}", sizes[split]) for split in labels}
    found = set(names["train"])
    if len(found) < 2:
        raise InputError(
            f"Every training label is {names['train'][0]!r}: a single class. "
            "Check that the right column holds the labels."
        )
    if len(found) > max(sizes["train"] / 2, 2):
        raise InputError(
            f"{len(found):,} of the {sizes['train']:,} training labels are distinct, so they "
            f"are probably a regression target. {REGRESSION} Else name the column of classes."
        )
    limits.check(len(found), limits.CLASSES, "classes", "Merge the rare ones.")
    for split, values in names.items():
        if unseen := set(values) - found:
            raise InputError(
                f"The class {min(unseen)!r} is in y_{split} but not in y_train. "
                "Give it training examples, or remove it."
            )
    classes = sorted(found)
    if all(map(is_number, classes)):
        classes.sort(key=float)
    index = {name: i for i, name in enumerate(classes)}
    indices = {
        split: np.fromiter(map(index.__getitem__, values), np.int32)
        for split, values in names.items()
    }
    return Targets(tuple(classes), indices)


def refuse_amounts(classes: tuple[str, ...], labels: np.ndarray) -> None:
    """Refuses classes that look like ratings, ages or counts. Numbered classes start at 0 or 1."""
    if len(classes) < 3 or not all(map(is_number, classes)):
        return
    values, counts = np.array(classes, float), np.bincount(labels)
    numbered = values[0] in (0, 1) and values[-1] - values[0] < 1.1 * len(values)
    uneven = len(values) > 20 and counts.max() > 10 * counts.min()
    if (values % 1).any() or (len(values) > 10 and (uneven or not numbered)):
        raise InputError(
            f"The labels are {len(values)} numbers from {classes[0]} to {classes[-1]}, which may "
            f"be amounts. {REGRESSION} If they name classes, say so with --task=classification."
        )


def _names(labels: ArrayLike, where: str, size: int) -> list[str]:
    spelt = functools.lru_cache(maxsize=limits.CLASSES, typed=True)(class_name)
    try:
        names = list(map(spelt, _one_each(labels, where, size).tolist()))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{where} holds the bytes {error.object!r}, which are not UTF-8 text. Decode the "
            "labels, and save them as str."
        ) from error
    if "" in names:
        raise InputError(
            f"{where} has no label at row {names.index('')} (counted from 0). "
            "Fill it in, or remove the example."
        )
    return names


def _numbers(values: Mapping[str, ArrayLike], sizes: Mapping[str, int]) -> Targets:
    columns = _columns(values, sizes, "[examples], or [examples, targets]", allow_flat=True)
    if (is_constant := np.ptp(columns["train"], axis=0) == 0).any():
        which = (
            f" of column {is_constant.argmax()} (counted from 0)" if is_constant[1:].size else ""
        )
        fault = f"Every training target{which} is the same."
        if is_constant.all():
            raise InputError(f"{fault} Check that it is the right one.")
        warn(f"{fault} Such columns are not scaled, and lower the overall RMSE.")
    if len(is_constant) == 1:
        return Targets((), {split: y.ravel() for split, y in columns.items()})
    return Targets((), columns, _column_names(values))


def _labels(values: Mapping[str, ArrayLike], sizes: Mapping[str, int]) -> Targets:
    columns = _columns(values, sizes, "[examples, labels] of 0 and 1")
    for split, y in columns.items():
        _refuse((y != 0) & (y != 1), y, f"y_{split}", "A label is 0 or 1.")
    if not np.ptp(columns["train"], axis=0).any():
        raise InputError("Every training example has the same labels. Check their columns.")
    names = _column_names(values)
    return Targets(names, {split: y.astype(np.int32) for split, y in columns.items()}, names)


def _tokens(values: Mapping[str, ArrayLike], sizes: Mapping[str, int]) -> Targets:
    columns = _columns(values, sizes, f"[examples, length] of ids, padded with {PADDING}")
    for split, y in columns.items():
        check_ids(y, f"y_{split}")
    classes = 1 + int(max(y.max() for y in columns.values()))
    if classes < 2:
        raise InputError(f"Every token is 0 or padding ({PADDING}). Check the targets.")
    ids = {split: y.astype(np.int32) for split, y in columns.items()}
    return Targets(tuple(map(str, range(classes))), ids)


def check_ids(ids: np.ndarray, where: str) -> None:
    bad = (ids < PADDING) | (ids >= limits.VOCABULARY) | (ids != np.round(ids))
    remedy = f"Give whole ids from 0 to {limits.VOCABULARY - 1:,}, and {PADDING} for padding."
    _refuse(bad, ids, where, remedy)


def _columns(
    values: Mapping[str, ArrayLike], sizes: Mapping[str, int], form: str, allow_flat: bool = False
) -> dict[str, np.ndarray]:
    """Each split's targets as finite float64 `[examples, columns]`."""
    columns = {}
    for split, size in sizes.items():
        try:
            y = np.asarray(values[split]).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"y_{split} is not all numbers ({error}). Give {form}.") from error
        if y.shape[:1] != (size,) or not y.size or y.ndim not in ((1, 2) if allow_flat else (2,)):
            raise InputError(f"y_{split} has shape {y.shape} for {size:,} examples. Give {form}.")
        columns[split] = y = y.reshape(size, -1)
        if y.shape[1] != columns["train"].shape[1]:
            raise InputError(
                f"y_{split} has shape {y.shape}, and y_train {columns['train'].shape}. Give every "
                "split as many targets an example."
            )
        if not (finite := np.abs(y) <= limits.LARGEST).all():
            row, column = np.argwhere(~finite)[0]
            where = f"row {row}, column {column}" if y.shape[1] > 1 else f"row {row}"
            raise InputError(
                f"y_{split} has no finite value at {where} (counted from 0). "
                "Fill it in, or remove the example."
            )
    return columns


def _refuse(bad: np.ndarray, y: np.ndarray, where: str, remedy: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise InputError(
            f"{where} holds {y[row, column]:.10g} at row {row}, column {column} (counted from 0). "
            f"{remedy}"
        )


def _column_names(values: Mapping[str, ArrayLike]) -> tuple[str, ...]:
    """A DataFrame's own, or else the positions."""
    train = values["train"]
    names = tuple(map(str, getattr(train, "columns", range(np.shape(train)[1]))))
    if len(set(names)) < len(names):
        raise InputError("Two targets have the same name. Give each its own.")
    for split, y in values.items():
        if hasattr(train, "columns") and tuple(map(str, getattr(y, "columns", names))) != names:
            raise InputError(f"y_{split} has other columns than y_train. Give them in one order.")
    return names


def _one_each(values: ArrayLike, where: str, size: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape not in ((size,), (size, 1)):
        raise InputError(
            f"{where} has shape {array.shape} for {size:,} examples. "
            "Give one label an example; for one-hot rows, take argmax(axis=1). For several "
            "targets an example, set the task to multilabel, regression or tokens."
        )
    return array.ravel()


READERS = {
    "classification": _classes,
    "regression": _numbers,
    "multilabel": _labels,
    "tokens": _tokens,
}
