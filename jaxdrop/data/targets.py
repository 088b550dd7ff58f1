"""Targets: labels of any kind as class indices, or a regression's numbers."""

import functools
import math
import unicodedata
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from jaxdrop import limits
from jaxdrop.errors import InputError, warn

REGRESSION = 'To predict a number, use --task=regression (task="regression").'

Targets = tuple[tuple[str, ...], dict[str, np.ndarray]]  # The classes, and each split's targets.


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
        if len(classes) > 2 and not all(float(name).is_integer() for name in classes):
            warn(f"The labels are fractions, taken as {len(classes)} classes. {REGRESSION}")
    index = {name: i for i, name in enumerate(classes)}
    return tuple(classes), {
        split: np.fromiter(map(index.__getitem__, values), np.int32)
        for split, values in names.items()
    }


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
    targets = {split: _finite(values[split], f"y_{split}", size) for split, size in sizes.items()}
    if np.ptp(targets["train"]) == 0:
        raise InputError("Every training target is the same. Check that it is the right one.")
    return (), targets


def _finite(values: ArrayLike, where: str, size: int) -> np.ndarray:
    targets = _one_each(values, where, size)
    try:
        targets = targets.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} is not all numbers ({error}), as regression needs.") from error
    if not (finite := np.abs(targets) <= np.finfo(np.float32).max).all():
        raise InputError(
            f"{where} has no finite value at row {finite.argmin()} (counted from 0). "
            "Fill it in, or remove the example."
        )
    return targets


def _one_each(values: ArrayLike, where: str, size: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape not in ((size,), (size, 1)):
        raise InputError(
            f"{where} has shape {array.shape} for {size:,} examples. "
            "Give one label an example; for one-hot rows, take argmax(axis=1)."
        )
    return array.ravel()


READERS = {"classification": _classes, "regression": _numbers}
