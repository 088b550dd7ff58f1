"""A data set, split and preprocessed."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from jaxdrop import limits
from jaxdrop.core.tasks import TASKS
from jaxdrop.data import usual
from jaxdrop.data.copies import Sketch
from jaxdrop.data.examples import Examples, Rows, from_arrays
from jaxdrop.data.images import pixel_blocks, shrunk
from jaxdrop.data.inspection import Reading, inspected
from jaxdrop.data.preprocessing import Preprocessing, fit_preprocessing
from jaxdrop.data.row_assignment import spread_evenly
from jaxdrop.data.scales import scale_for
from jaxdrop.data.tables.encoding import fit_encoding
from jaxdrop.errors import InputError

SPLITS = ("train", "validation", "test")
_RARE = 0.1


class Split(NamedTuple):
    """Float32 `x [examples, features]`, and `labels [examples]`.

    Labels are int32 indices of the classes, or in regression the standardised float32 target.
    Several targets an example are `[examples, targets]`.
    """

    x: Any
    labels: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Withheld:
    """Stands in for a split that a trick must not see. Any use of it is refused."""

    name: str

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            f"A trick or a model is not given data.{self.name}, since it could learn from the rows "
            "that judge it. Use data.train."
        )

    __iter__ = __getitem__ = __len__ = _refuse
    x = labels = property(_refuse)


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
        task: The kind of target.
        target_names: Of the columns, if an example has several numbers or labels.
        vocabulary: If the inputs are tokens' ids, the rows that an embedding of them needs.
        examples: What it was made of, from which a sweep makes folds.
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
    paddings: dict[str, Padding] | None = None
    task: str = struct.field(pytree_node=False)
    target_names: tuple[str, ...] = struct.field(pytree_node=False, default=())
    vocabulary: int = struct.field(pytree_node=False, default=0)
    # Not a field: raw examples must not enter `jit`, nor outlive a change to the splits.
    examples: ClassVar[Examples | None] = None

    @property
    def features(self) -> int:
        return math.prod(self.example_shape)

    @property
    def num_classes(self) -> int:
        """The outputs that a model needs: one for each class, label or number."""
        return len(self.classes or self.target_names) or 1

    @property
    def target_shape(self) -> tuple[int, ...]:
        """Of one example's targets."""
        return np.shape(self.train.labels)[1:]

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that are present, by name."""
        splits = {name: getattr(self, name) for name in SPLITS}
        return {k: split for k, split in splits.items() if not isinstance(split, Withheld | None)}

    def for_seed(self, seed: int) -> "Dataset":
        """The splits that a sweep gives this seed. Under folds, each has its own preprocessing.

        >>> import jaxdrop as jd
        >>> data = jd.load_dataset("iris", folds=5)
        >>> sum(len(data.for_seed(seed).test.x) for seed in range(1, 6))
        150
        """
        if not self.folds:
            return self
        if self.examples is None or seed < 1:
            raise InputError("Folds need a seed from 1 up, and the Dataset as it was loaded.")
        return prepare(self.examples, self.examples.rows(self.folds, seed)).replace(
            folds=self.folds
        )

    def for_training_alone(self) -> "Dataset":
        """What a trick or a user's model is given."""
        return self.replace(validation=Withheld("validation"), test=Withheld("test"))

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
        validation_share: float | None = None,
        scale: str = "auto",
        center: bool = True,
        name: str = "arrays",
        columns: Sequence[str] = (),
        task: str | None = None,
        groups: ArrayLike | None = None,
        folds: int | None = None,
        feature_columns: Sequence[str | int] | None = None,
        ignore_columns: Sequence[str | int] = (),
        number_columns: Sequence[str | int] = (),
        group_copies: bool | None = None,
        shrink: int | None = None,
    ) -> "Dataset":
        """Checks, splits and preprocesses examples of any shape, labelled by numbers or words.

        A missing test split takes 20% of the training set, and a missing validation split 10%
        of the rest, by a stratified draw that is the same every time.

        Args:
            validation: False trains on the validation examples too.
            validation_share: In place of those 10%.
            scale: "auto" brings pixels to [0, 1], and standardises other features unless they are
                of about unit size already. "none", "unit" (the training set's range to [0, 1])
                and "standard" (each feature to unit variance) apply to anything.
            center: Subtracts each feature's mean over the training split.
            task: "classification"; "regression" for numbers, `[n]` or `[n, k]`; "multilabel" for
                `[n, k]` of 0 and 1; or "tokens" for `[n, length]` of ids, padded with -1.
                Without it they are classes, and numbers that may be amounts are refused.
            groups: One value for each row of `x_train`. Rows that share one stay together.
            folds: Cross-validate over this many folds of all the examples.
            feature_columns, ignore_columns: Use exactly these, or leave these out. Columns are
                given by name or position.
            number_columns: These are features as they stand, so no doubt is raised about them.
            group_copies: Copies of a row stay on one side of every split. True keeps even rows
                together that are equal by chance, and False none.
            shrink: Averages blocks of so many by so many pixels, also in new images.

        >>> data = Dataset.from_arrays(np.arange(200.0).reshape(100, 2) / 100, ["a", "b"] * 50)
        >>> data.classes, [len(split.x) for split in data.splits.values()]
        (('a', 'b'), [72, 8, 20])
        """
        given = [(x_train, y_train), (x_validation, y_validation), (x_test, y_test)]
        roles = {
            "feature_columns": list(map(str, () if feature_columns is None else feature_columns)),
            "ignore_columns": list(map(str, ignore_columns)),
            "number_columns": list(map(str, number_columns)),
        }
        examples = from_arrays(
            dict(zip(SPLITS, given, strict=True)),
            task,
            groups,
            roles["feature_columns"],
            roles["ignore_columns"],
            name=name,
            columns=tuple(map(str, getattr(x_train, "columns", columns))),
            trusted=roles["number_columns"],
            validation=validation,
            validation_share=validation_share,
            scale=scale,
            center=center,
        )
        if shrink is not None:
            blocks = pixel_blocks(examples.xs["train"].shape[1:], shrink)
            xs = {split: shrunk(x, blocks) for split, x in examples.xs.items()}
            examples = dataclasses.replace(examples, xs=xs, pixel_blocks=blocks)
        return make_dataset(inspected(examples, Reading(roles), group_copies), folds)


def make_dataset(examples: Examples, folds: int | None) -> Dataset:
    if (share := examples.validation_share) is not None:
        if not 0 < share <= 0.5:
            raise InputError(f"validation_share is {share}. Give a share above 0, up to 0.5.")
        if not examples.validation or ("validation" in examples.xs and not folds):
            raise InputError(
                "validation_share has no effect here, since the data has its own validation split "
                "or is to have none. Leave it out."
            )
    if folds is not None:
        if examples.is_table and "test" in examples.xs:
            raise InputError("Folds test on every row, and test_file on its own. Use one of them.")
        groups = examples.groups
        units = len(examples.targets if groups is None else np.unique(groups))
        if not (isinstance(folds, int | np.integer) and 2 <= folds <= units):
            raise InputError(f"folds is {folds!r}. Give a whole number from 2 to {units:,}.")
    data = prepare(examples, examples.rows(folds, seed=1)).replace(folds=folds and int(folds))
    # The first fold's training rows have chosen the scale for all folds.
    examples = dataclasses.replace(examples, scale=data.preprocessing.scale)
    object.__setattr__(data, "examples", examples)
    return data


def prepare(examples: Examples, rows: Rows) -> Dataset:
    """These rows as splits, with preprocessing that is fitted on the training rows alone."""
    table, train = examples.xs["train"], rows["train"]
    encoding = fit_encoding(examples.encoding, table, train) if examples.is_table else ()
    x, task = examples.take(train, encoding), TASKS[examples.task]
    scale = scale_for(x, encoding) if examples.scale == "auto" else examples.scale
    fitted = fit_preprocessing(x, scale=scale, center=examples.center)
    columns = tuple(name for column in encoding for name in column.features) or examples.columns
    if x.ndim == 2 and not task.takes_ids:
        names = columns or map(str, range(x.shape[1]))
        trusted = {i for i, name in enumerate(names) if name in examples.trusted}
        fitted = fitted.replace(usual=usual.of_features(x, trusted))
    for split in rows:
        if task.counted and not task.counted(examples.targets[rows[split]]).any():  # type: ignore[arg-type]
            raise InputError(
                f"The {split} split is padding alone. Remove the rows without targets."
            )
    if task.standardised:
        y = examples.targets[train]
        spread = np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
        offset, divisor = np.float32(y.mean(axis=0)), np.float32(spread)
        fitted = fitted.replace(target_offset=offset, target_divisor=divisor)
    shape, xs = x.shape[1:], {"train": fitted(x)}
    del x
    xs |= {k: fitted(examples.take(rows[k], encoding)) for k in rows if k != "train"}
    splits: dict[str, Any] = {
        split: Split(x, fitted.standardised(examples.targets[rows[split]]))
        for split, x in xs.items()
    }
    return Dataset(
        **splits,
        preprocessing=fitted.replace(
            encoding=encoding,
            file_format=examples.file_format,
            alphabet=examples.alphabet,
            pixel_blocks=examples.pixel_blocks,
        ),
        name=examples.name,
        task=examples.task,
        classes=examples.classes,
        target_names=examples.target_names,
        vocabulary=examples.vocabulary,
        example_shape=shape,
        columns=columns,
        test_groups=None if examples.groups is None else np.int32(examples.groups[rows["test"]]),
    )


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
    strata = labels if TASKS[data.task].stratified else np.zeros(len(labels))
    chosen = spread_evenly(strata, 0)[:size]
    return data.replace(train=Split(np.asarray(data.train.x)[chosen], labels[chosen]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataInfo:
    """What a run folder records about its data. Most fields are those of `Dataset`.

    Attributes:
        checksum, raw_checksum: Of the preprocessed splits, and of the examples before that.
        sizes: The examples in each split.
        by_seed: Whether each seed has splits of its own.
        grouped: Whether rows come in groups that stay together.
        metric: What a study of it is judged by, unless that says otherwise.
        sketch: A few of its rows, hashed, by which to know the same data in another form.
        done: What the check of the data did, for people.
    """

    name: str
    checksum: str
    sizes: dict[str, int]
    example_shape: list[int]
    task: str
    classes: list[str]
    columns: list[str]
    scale: str
    center: bool
    raw_checksum: str | None = None
    folds: int | None = None
    by_seed: bool = False
    grouped: bool = False
    metric: str
    sketch: Sketch = dataclasses.field(default_factory=list)
    done: list[str] = dataclasses.field(default_factory=list)
    target_shape: list[int] = dataclasses.field(default_factory=list)
    target_names: list[str] = dataclasses.field(default_factory=list)
    vocabulary: int = 0


def reported_targets(data: Dataset | DataInfo) -> dict[str, int]:
    """The metric that each target has to itself, such as `rmse_height`, and the target's column."""
    if len(data.target_names) > limits.REPORTED_TARGETS:
        return {}
    return {f"{TASKS[data.task].metric}_{name}": i for i, name in enumerate(data.target_names)}


def default_metric(data: Dataset, in_suite: bool = False) -> str:
    """The task's. But errors are too few to pool, or to tell much where a guess is mostly right."""
    task, labels = TASKS[data.task], np.asarray(data.train.labels)
    if task.metric != "error":
        return task.metric
    if in_suite and task.stratified:
        return "brier"
    labels = labels if data.examples is None else data.examples.targets
    return "brier" if task.guess(labels, labels)["error"] <= _RARE + 1e-9 else "error"


def describe(data: Dataset) -> DataInfo:
    digest, fitted = hashlib.sha256(), data.preprocessing
    extras = (fitted.target_offset, fitted.target_divisor, data.test_groups)
    for array in jax.tree.leaves((list(data.splits.values()), extras)):
        digest.update(np.ascontiguousarray(array).data)
    return DataInfo(
        name=data.name,
        checksum=digest.hexdigest(),
        sizes={name: len(split.x) for name, split in data.splits.items()},
        example_shape=list(data.example_shape),
        task=data.task,
        metric=default_metric(data),
        classes=list(data.classes),
        columns=list(data.columns),
        scale=fitted.scale,
        center=fitted.center,
        folds=data.folds,
        grouped=data.test_groups is not None,
        target_shape=list(data.target_shape),
        target_names=list(data.target_names),
        vocabulary=data.vocabulary,
    )
