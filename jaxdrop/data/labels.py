"""Labels of any kind into class indices, and splits that respect them."""

import math
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdrop import limits
from jaxdrop.errors import InputError


def class_name(label: Any) -> str:
    """One spelling for each label: 1, 1.0 and " 1" are the same class. Empty if it is missing."""
    text = "" if label is None else (label.decode() if isinstance(label, bytes) else str(label))
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if text in ("nan", "NaN", "<NA>"):
        return ""
    whole, point, fraction = text.partition(".")
    return whole if point and _is_number(whole) and not fraction.strip("0") else text


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def encode_labels(
    labels: Mapping[str, Any], sizes: Mapping[str, int]
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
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
            "are probably a regression target. Name the column of classes, or bin the values."
        )
    limits.check(len(found), limits.CLASSES, "classes", "Merge the rare ones.")
    for split, values in names.items():
        if unseen := set(values) - found:
            raise InputError(
                f"The class {min(unseen)!r} is in y_{split} but not in y_train. "
                "Give it training examples, or remove it."
            )
    classes = sorted(found)
    if all(map(_is_number, classes)):
        classes.sort(key=float)
    index = {name: i for i, name in enumerate(classes)}
    return tuple(classes), {
        split: np.array([index[name] for name in values], np.int32)
        for split, values in names.items()
    }


def _names(labels: Any, where: str, size: int) -> list[str]:
    labels = np.asarray(labels)
    if labels.shape not in ((size,), (size, 1)):
        raise InputError(
            f"{where} has shape {labels.shape} for {size:,} examples. "
            "Give one label an example; for one-hot rows, take argmax(axis=1)."
        )
    names = [class_name(label) for label in labels.ravel().tolist()]
    if "" in names:
        raise InputError(
            f"{where} has no label at row {names.index('')} (counted from 0). "
            "Fill it in, or remove the example."
        )
    return names


def stratified_split(labels: np.ndarray, share: float, classes: tuple[str, ...]) -> list:
    """The indices that stay and those that are held out, the same at every call."""
    from sklearn.model_selection import train_test_split

    counts = np.bincount(labels)
    if counts.min() < 2:
        raise InputError(
            f"The class {classes[counts.argmin()]!r} has too few examples to split into "
            "training, validation and test sets. Give it at least 3, or remove it."
        )
    held = max(math.ceil(share * len(labels)), len(classes))
    return train_test_split(np.arange(len(labels)), test_size=held, stratify=labels, random_state=0)
