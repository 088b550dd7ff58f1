"""A classification data set, split and preprocessed."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from jaxdrop import limits
from jaxdrop.data.labels import encode_labels, stratified_split
from jaxdrop.data.preprocessing import Preprocessing, as_features, fit_preprocessing
from jaxdrop.errors import InputError

SPLITS = ("train", "validation", "test")
TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1


class Split(NamedTuple):
    """Float32 `x [examples, features]`, and int32 `labels [examples]` that index the classes."""

    x: Any
    labels: Any


class Dataset(struct.PyTreeNode, kw_only=True):
    """Examples ready for training. It is a pytree: pass it to `jit` as an argument.

    Make one with `Dataset.from_arrays` or `load_dataset`.

    Attributes:
        train, validation, test: `(x, labels)` pairs. The last two may be None.
        preprocessing: What turned raw examples into `x`; call it on new ones.
        name: For tables and folder names.
        classes: The name of each label.
        example_shape: The shape of an example before it was flattened.
        columns: The features' names, if they have any.
    """

    train: Split
    validation: Split | None = None
    test: Split | None = None
    preprocessing: Preprocessing
    name: str = struct.field(pytree_node=False)
    classes: tuple[str, ...] = struct.field(pytree_node=False)
    example_shape: tuple[int, ...] = struct.field(pytree_node=False)
    columns: tuple[str, ...] = struct.field(pytree_node=False, default=())

    @property
    def features(self) -> int:
        return math.prod(self.example_shape)

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that are present, by name."""
        return {name: split for name in SPLITS if (split := getattr(self, name)) is not None}

    @classmethod
    def from_arrays(
        cls,
        x_train: ArrayLike,
        y_train: ArrayLike,
        x_test: ArrayLike | None = None,
        y_test: ArrayLike | None = None,
        *,
        x_validation: ArrayLike | None = None,
        y_validation: ArrayLike | None = None,
        validation: bool = True,
        scale: str = "auto",
        center: bool = True,
        name: str = "arrays",
        columns: Sequence[str] = (),
    ) -> "Dataset":
        """Checks, splits and preprocesses examples of any shape, labelled by numbers or words.

        A missing test split takes 20% of the training set, and a missing validation split 10%
        of the rest, by a stratified draw that is the same every time.

        Args:
            validation: False trains on the validation examples too.
            scale: "auto" divides uint8 images by 255 and leaves other features alone;
                "none", "unit" (the training set's range to [0, 1]) and "standard" (each
                feature to unit variance) apply to anything.
            center: Subtracts each feature's mean over the training split.

        >>> data = Dataset.from_arrays(np.arange(200.0).reshape(100, 2) / 100, ["a", "b"] * 50)
        >>> data.classes, [len(split.x) for split in data.splits.values()]
        (('a', 'b'), [72, 8, 20])
        """
        given = [(x_train, y_train), (x_validation, y_validation), (x_test, y_test)]
        xs, ys = {}, {}
        for split, (x, y) in zip(SPLITS, given, strict=True):
            if (x is None) != (y is None):
                raise InputError(f"Only one of x_{split} and y_{split} is given. Give both.")
            if x is not None:
                xs[split], ys[split] = as_features(x, f"x_{split}"), y
        _check_shapes(xs)
        classes, labels = encode_labels(ys, {split: len(x) for split, x in xs.items()})
        raw = {split: Split(xs[split], labels[split]) for split in xs}

        if "test" not in raw:
            raw["train"], raw["test"] = _carve(raw["train"], TEST_SHARE, classes)
        if validation and "validation" not in raw:
            raw["train"], raw["validation"] = _carve(raw["train"], VALIDATION_SHARE, classes)
        if not validation and "validation" in raw:
            halves = zip(raw["train"], raw.pop("validation"), strict=True)
            raw["train"] = Split(*map(np.concatenate, halves))

        preprocessing = fit_preprocessing(raw["train"].x, scale=scale, center=center)
        ready = {split: Split(preprocessing(x), y) for split, (x, y) in raw.items()}
        return cls(
            **ready,
            preprocessing=preprocessing,
            name=name,
            classes=classes,
            example_shape=raw["train"].x.shape[1:],
            columns=tuple(map(str, getattr(x_train, "columns", columns))),
        )


def _check_shapes(xs: dict[str, np.ndarray]) -> None:
    size = sum(x.size for x in xs.values())
    limits.check(size, limits.DATA_VALUES, "feature values", "Use fewer examples or features.")
    for split, x in xs.items():
        if x.shape[1:] != xs["train"].shape[1:]:
            raise InputError(
                f"An example has shape {x.shape[1:]} in x_{split} but {xs['train'].shape[1:]} "
                "in x_train. Give every split the same features."
            )


def _carve(split: Split, share: float, classes: tuple[str, ...]) -> list[Split]:
    parts = stratified_split(split.labels, share, classes)
    return [Split(split.x[part], split.labels[part]) for part in parts]


def with_train_size(data: Dataset, size: int | None) -> Dataset:
    """Keeps `size` training examples, in the classes' proportions. Smaller subsets are nested."""
    labels = np.asarray(data.train.labels)
    if size is None or size == len(labels):
        return data
    if size > len(labels):
        raise InputError(
            f"train_size is {size:,}, but {data.name} has {len(labels):,} training examples. "
            "Ask for at most that."
        )
    # RandomState, unlike Generator, is guaranteed never to change its stream.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    depth = np.empty(len(labels))
    for label in np.unique(labels):
        members = shuffled[labels[shuffled] == label]
        depth[members] = np.arange(len(members)) / len(members)
    chosen = np.argsort(depth, kind="stable")[:size]
    return data.replace(train=Split(np.asarray(data.train.x)[chosen], labels[chosen]))


def describe(data: Dataset) -> dict[str, Any]:
    """What a run folder records about its data."""
    digest = hashlib.sha256()
    for split in data.splits.values():
        for array in split:
            digest.update(np.ascontiguousarray(array).data)
    return {
        "name": data.name,
        "checksum": digest.hexdigest(),
        "sizes": {name: len(split.x) for name, split in data.splits.items()},
        "example_shape": list(data.example_shape),
        "classes": list(data.classes),
        "columns": list(data.columns),
        "scale": data.preprocessing.scale,
        "center": data.preprocessing.center,
    }
