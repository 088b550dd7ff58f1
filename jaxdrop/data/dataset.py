"""A data set, split and preprocessed."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.data.splitting import spread_evenly
from jaxdrop.errors import InputError

SPLITS = ("train", "validation", "test")


class Split(NamedTuple):
    """Float32 `x [examples, features]`, and `labels [examples]`.

    Labels are int32 indices of the classes, or in regression the standardised float32 target.
    """

    x: Any
    labels: Any


class Padding(struct.PyTreeNode):
    """A split's last `rows` repeat earlier ones, so that folds have one shape. At `most` do."""

    rows: Any
    most: int = struct.field(pytree_node=False)


class Dataset(struct.PyTreeNode, kw_only=True):
    """Examples ready for training. It is a pytree: pass it to `jit` as an argument.

    Make one with `Dataset.from_arrays` or `load_dataset`.

    Attributes:
        train, validation, test: `(x, labels)` pairs. The last two may be None.
        preprocessing: What turned raw examples into `x`; call it on new ones.
        name: For tables and folder names.
        classes: The name of each label. Regression has none.
        example_shape: The shape of an example before it was flattened.
        columns: The features' names, if they have any.
        folds: K, if a sweep is to cross-validate. These splits are then those of seed 1.
        test_groups: The group of each test example, if there are groups.
    """

    train: Split
    validation: Split | None = None
    test: Split | None = None
    preprocessing: Preprocessing
    name: str = struct.field(pytree_node=False)
    classes: tuple[str, ...] = struct.field(pytree_node=False)
    example_shape: tuple[int, ...] = struct.field(pytree_node=False)
    columns: tuple[str, ...] = struct.field(pytree_node=False, default=())
    folds: int | None = struct.field(pytree_node=False, default=None)
    test_groups: Any = None
    paddings: Any = None

    @property
    def features(self) -> int:
        return math.prod(self.example_shape)

    @property
    def num_classes(self) -> int:
        """The outputs that a model needs, so 1 in regression."""
        return len(self.classes) or 1

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    def padding(self, split: str) -> Padding | None:
        return self.paddings and self.paddings[split]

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
        task: str = "classification",
        groups: ArrayLike | None = None,
        folds: int | None = None,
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
            task: "classification", or "regression" for a numeric target.
            groups: One value for each row of `x_train`. Rows that share one stay together.
            folds: Cross-validate over this many folds of all the examples.

        >>> data = Dataset.from_arrays(np.arange(200.0).reshape(100, 2) / 100, ["a", "b"] * 50)
        >>> data.classes, [len(split.x) for split in data.splits.values()]
        (('a', 'b'), [72, 8, 20])
        """
        from jaxdrop.data.examples import from_arrays

        given = [(x_train, y_train), (x_validation, y_validation), (x_test, y_test)]
        return from_arrays(
            dict(zip(SPLITS, given, strict=True)),
            task,
            groups,
            name=name,
            columns=tuple(map(str, getattr(x_train, "columns", columns))),
            validation=validation,
            scale=scale,
            center=center,
        ).dataset(folds)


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
    chosen = spread_evenly(labels if data.classes else np.zeros(len(labels)), 0)[:size]
    return data.replace(train=Split(np.asarray(data.train.x)[chosen], labels[chosen]))


def describe(data: Dataset) -> dict[str, Any]:
    """What a run folder records about its data."""
    digest, fitted = hashlib.sha256(), data.preprocessing
    extras = (fitted.target_offset, fitted.target_divisor, data.test_groups)
    for array in jax.tree.leaves((list(data.splits.values()), extras)):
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
        "folds": data.folds,
        "grouped": data.test_groups is not None,
    }
