"""Which data each seed of a sweep gets: one fixed split, or a fold of its own."""

import dataclasses
import functools
import threading

import jax
import numpy as np

from jaxdrop.data.dataset import (
    DataInfo,
    Dataset,
    Padding,
    Split,
    describe,
    make_dataset,
    with_train_size,
)
from jaxdrop.data.examples import Examples
from jaxdrop.data.tables.encoding import fit_encoding
from jaxdrop.errors import InputError

_BYTES_KEPT = 1 << 20  # Of a small table's folds, each of which a sweep asks for several times.


class Splits:
    """One split for every seed. Another way to split is a subclass.

    Attributes:
        by_seed: Whether seeds get different data.
        round_size: The number of seeds that between them test every example once, if any do.
    """

    by_seed = False
    round_size: int | None = None

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self._shapes: dict[int | None, Dataset] = {}

    def for_seed(self, seed: int) -> Dataset:
        """A seed's splits, with their own preprocessing."""
        return self.data

    def for_training(self, seed: int, train_size: int | None) -> Dataset:
        """The same, in a shape that all seeds share, so that they can be stacked."""
        return with_train_size(self.for_seed(seed), train_size)

    def forget(self) -> None:
        """Frees what `for_training` has kept."""

    def test_ids(self, seed: int) -> dict[str, np.ndarray]:
        """Which `row` and `group` each test example is, where an interval needs to know."""
        return {} if self.data.test_groups is None else {"group": self.data.test_groups}

    def shapes(self, train_size: int | None) -> Dataset:
        """`for_training`, with shapes in place of arrays."""
        if train_size not in self._shapes:
            self._shapes[train_size] = jax.eval_shape(lambda d: d, self.for_training(1, train_size))
            self.forget()
        return self._shapes[train_size]

    @functools.cached_property
    def info(self) -> DataInfo:
        shape = list(self.shapes(None).example_shape)
        info = dataclasses.replace(describe(self.data), example_shape=shape, by_seed=self.by_seed)
        if not (examples := self.data.examples):
            return info
        done = [
            examples.account[topic] for topic in ("groups", "copies") if topic in examples.account
        ]
        return dataclasses.replace(
            info, raw_checksum=examples.checksum, sketch=examples.sketch, done=done
        )


class Folds(Splits):
    """Seed `s` tests on fold `(s - 1) % K` of shuffle `(s - 1) // K`."""

    by_seed = True
    round_size: int

    def __init__(self, examples: Examples, data: Dataset, folds: int) -> None:
        super().__init__(data)
        self._examples, self.round_size = examples, folds
        self._prepared = {1: data}
        self._latest: dict[tuple, Dataset] = {}
        self._lock = threading.Lock()

    def for_seed(self, seed: int) -> Dataset:
        if seed in self._prepared:
            return self._prepared[seed]
        data = self.data.for_seed(seed)
        if len(self._prepared) * data.train.x.nbytes < _BYTES_KEPT:
            self._prepared[seed] = data
        return data

    def for_training(self, seed: int, train_size: int | None) -> Dataset:
        """A seed's chunks follow each other, so the latest few are kept until `forget`."""
        with self._lock:
            if (seed, train_size) not in self._latest:
                self._latest = dict(list(self._latest.items())[-1:])
                self._latest[seed, train_size] = self._in_one_shape(seed, train_size)
            return self._latest[seed, train_size]

    def forget(self) -> None:
        self._latest = {}

    def _in_one_shape(self, seed: int, train_size: int | None) -> Dataset:
        """Short splits repeat their first rows, and categories that a fold lacks are zeros."""
        data = with_train_size(self.for_seed(seed), train_size)
        sizes = self._examples.fold_sizes(self.round_size)
        if train_size:
            sizes["train"] = (train_size, train_size)
        spare = self._most_features - data.features
        splits, paddings = {}, {}
        for name, (x, targets) in data.splits.items():
            least, most = sizes[name]
            paddings[name] = Padding(np.int32(most - len(x)), most - least)
            if spare or len(x) != most:
                rows = np.arange(most) % len(x)
                splits[name] = Split(np.pad(x[rows], ((0, 0), (0, spare))), targets[rows])
        fitted = data.preprocessing.replace(
            offset=np.pad(data.preprocessing.offset, (0, spare)),
            divisor=np.pad(data.preprocessing.divisor, (0, spare), constant_values=1),
            encoding=(),
            origins=(),
            usual=(),
        )
        return data.replace(
            **splits,
            preprocessing=fitted,
            paddings=paddings,
            test_groups=None,
            columns=self._examples.columns,
            example_shape=(self._most_features,) if self._examples.is_table else data.example_shape,
        )

    def test_ids(self, seed: int) -> dict[str, np.ndarray]:
        """Padding has the id -1."""
        examples = self._examples
        rows = examples.rows(self.round_size, seed)["test"]
        ids = {"row": rows} | ({} if examples.groups is None else {"group": examples.groups[rows]})
        padding = np.full(examples.fold_sizes(self.round_size)["test"][1] - len(rows), -1)
        return {name: np.append(values, padding).astype(np.int32) for name, values in ids.items()}

    @functools.cached_property
    def _most_features(self) -> int:
        if not self._examples.is_table:
            return self.data.features
        table = self._examples.xs["train"]
        encoding = fit_encoding(self._examples.encoding, table, np.arange(len(table)))
        return sum(len(column.features) for column in encoding)


def splits_of(data: Dataset, folds: int | None = None) -> Splits:
    """`folds` replaces the data's own."""
    if not isinstance(data, Dataset):
        raise InputError("data is not a Dataset. Use load_dataset or Dataset.from_arrays.")
    if (folds := data.folds if folds is None else folds) is None:
        return Splits(data)
    if (examples := data.examples) is None:
        raise InputError(
            "Folds need the raw examples, and this Dataset was changed after it was loaded. Pass "
            "it as load_dataset or Dataset.from_arrays made it."
        )
    return Folds(examples, data if folds == data.folds else make_dataset(examples, folds), folds)
