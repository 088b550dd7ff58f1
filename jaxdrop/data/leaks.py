"""Columns in which a model could look its answers up: the target again, or a person's id."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from jaxdrop.core.tasks import TASKS
from jaxdrop.data.doubts import Doubt
from jaxdrop.data.examples import Examples
from jaxdrop.data.tables.encoding import is_categorical
from jaxdrop.data.tables.identifiers import FEW, stems

_FEWEST_ROWS = 30  # With fewer, a column may give the target by chance.
_FEWEST_LEVELS = 12  # Of a column that is a number's target, rounded.
_SAMPLE = 200  # Rows. They clear nearly every column, and only the others are looked at in full.
_MOST_CELLS = 8_000_000  # That are searched for people.
_MOST_COMPARED = 20  # Of the features or targets by which rows are alike.


def giveaways(examples: Examples, columns: Sequence[pd.Series]) -> Iterator[Doubt]:
    """The columns that are the target under another name."""
    train = examples.xs["train"]
    if len(train) < _FEWEST_ROWS or train.shape[1] < 2:
        return
    targets = examples.targets[: len(train)].reshape(len(train), -1).T
    sample = slice(None, None, len(train) // _SAMPLE + 1)
    sampled_ranks = _standard_ranks(pd.DataFrame(targets.T[sample]))
    marks_a_class: dict[int, pd.Series] = {}
    for column in columns:
        values = _with_gaps_as_nan(column)
        if TASKS[examples.task].stratified and _marks_a_class(np.isnan(values), targets[0]):
            yield _giveaway([column], "is filled, or empty, in just the rows of one class")
            continue
        suspects = targets
        if len(targets) > 1 and not is_categorical(column):
            ranks = _standard_ranks(pd.DataFrame(values[sample]))[:, 0]
            is_unrelated = np.abs(ranks @ sampled_ranks) < 0.5 * len(ranks)
            suspects = targets[~(is_unrelated & sampled_ranks.any(axis=0))]
        for y in suspects:
            may_give = np.ptp(y[sample]) == 0 or _gives(examples, column, values[sample], y[sample])
            if may_give and _gives(examples, column, values, y):
                yield _giveaway([column], "alone gives every target")
                break
        else:
            marked = np.unique(targets[0][values == 1])
            is_one_class = TASKS[examples.task].stratified and len(marked) == 1
            if is_one_class and (values == (targets[0] == marked[0])).all():
                marks_a_class[marked[0]] = column
    if len(marks_a_class) >= max(len(examples.classes) - 1, 2):
        yield _giveaway([*marks_a_class.values()], "marks one of the classes")


def _marks_a_class(is_gap: np.ndarray, classes: np.ndarray) -> bool:
    """As a cause of death does, which only the dead have."""
    if min(is_gap.sum(), (~is_gap).sum()) < FEW:
        return False
    return any((side == (classes == classes[side][0])).all() for side in (is_gap, ~is_gap))


def _giveaway(columns: Sequence[pd.Series], how: str) -> Doubt:
    answers = {
        "ignore_columns": "it will not be known for new rows",
        keeping(columns[0]): "it will be",
    }
    names = tuple(str(column.name) for column in columns)
    return Doubt(names, f"{how}, so a model could read its answers there", answers)


def keeping(column: pd.Series) -> str:
    """The option that makes a column a feature, as it stands."""
    return "text_columns" if is_categorical(column) else "number_columns"


def _gives(examples: Examples, column: pd.Series, x: np.ndarray, y: np.ndarray) -> bool:
    if (filled := ~np.isnan(x)).mean() < 0.5:
        return False
    x, y = x[filled], y[filled]
    kinds, classes = len(np.unique(x)), len(np.unique(y))
    if classes < 2 or kinds < min(classes, _FEWEST_LEVELS):
        return False
    if TASKS[examples.task].standardised and not is_categorical(column):
        if not examples.is_table:  # Made-up arrays often have a target that is a feature, scaled.
            return np.allclose(x, y, rtol=1e-6, atol=0)
        steps = np.diff(x[np.argsort(y)].astype(float))  # The same order, as in other units.
        return kinds <= classes and bool((steps >= 0).all() or (steps <= 0).all())
    # Finer categories give the classes too. Numbers that fall into classes are a fair problem.
    is_code = kinds == classes or (is_categorical(column) and 5 * kinds <= len(column))
    return is_code and len(set(zip(x.tolist(), y.tolist(), strict=True))) == kinds


def people(
    examples: Examples, columns: Sequence[pd.Series], left_out: Sequence[pd.Series]
) -> Iterator[Doubt]:
    """The columns whose many recurring values all but give the target, as a person's id does.

    Of those that are `left_out` already, only the groups are in question.
    """
    train = examples.xs["train"]
    rows = np.random.RandomState(0).permutation(len(train))[: _MOST_CELLS // train.shape[1]]
    rows = rows[: _MOST_CELLS // _MOST_COMPARED]
    numbers = pd.DataFrame(train, copy=False).select_dtypes("number")
    numbers = numbers.iloc[:, :: numbers.shape[1] // _MOST_COMPARED + 1].iloc[rows]
    features = dict(zip(map(str, numbers), _standard_ranks(numbers).T, strict=True))
    targets = _standard_targets(examples, rows)
    groups = rows if examples.groups is None else examples.groups[rows]

    def is_a_person(column: pd.Series) -> bool:
        others = {name: values for name, values in features.items() if name != column.name}
        return _identifies(column.iloc[rows], groups, targets, others)

    for column in (*columns, *left_out):
        is_left_out = any(column is other for other in left_out)
        if (stem := stems(column)) is not None and is_a_person(stem):
            example = f"{stem.iloc[0]!r} in {column.iloc[0]!r}"
            finding = f"has parts, such as {example}, that recur and all but give the target"
        elif is_a_person(column):
            finding = f"has {column.nunique():,} values that recur and all but give the target"
        else:
            continue
        answers = {
            "group_column": "they are people or the like, and new rows will have others",
            keeping(column): "new rows will have the same ones",
        }
        if is_left_out:
            del answers[keeping(column)]
        answers["ignore_columns"] = "the column is not needed, and its rows may be parted"
        yield Doubt((str(column.name),), finding, answers)


def _identifies(
    column: pd.Series, groups: np.ndarray, targets: np.ndarray, features: Mapping[str, np.ndarray]
) -> bool:
    """Whether rows that share a value are alike, and for a number, unlike the neighbouring values'.

    A measure makes rows with neighbouring values alike too, which an id does not.
    """
    values, is_text = _with_gaps_as_nan(column), is_categorical(column)
    if (values % 1 > 0).any():
        return False
    # Rows that stay together anyway cannot leak, so one of them stands for all.
    rows = np.flatnonzero(~np.isnan(values) & ~pd.DataFrame({0: values, 1: groups}).duplicated())
    _, kind, sizes = np.unique(values[rows], return_inverse=True, return_counts=True)
    recurring, recurs = np.count_nonzero(sizes > 1), sizes[kind] > 1
    if recurring <= FEW or len(rows) - len(sizes) < max(_FEWEST_ROWS, 0.2 * len(values)):
        return False

    def explained(standard: np.ndarray, beyond_neighbours: bool = not is_text) -> float:
        """The share of the variance that the other rows of a row's value explain."""
        shares = []
        for y in standard[rows].reshape(len(rows), -1).T:
            sums = np.bincount(kind, y)
            by_others = (sums[kind] - y) / np.maximum(sizes[kind] - 1, 1)
            means = np.pad(sums / sizes, 1, mode="reflect")
            by_neighbours = (means[kind] + means[kind + 2]) / 2 if beyond_neighbours else 0
            shares.append(np.mean(y * (by_others - by_neighbours) * recurs))
        return float(np.mean(shares))

    # A few extreme values that have a class to themselves are no people.
    weights = sum(np.bincount(kind, y) ** 2 / sizes for y in targets[rows].T)
    if np.sum(weights) ** 2 < FEW / 2 * np.sum(weights**2):
        return False
    has_few_rows_each = recurring >= max(3 * FEW, len(rows) / 20)
    if explained(targets) > (0.5 if has_few_rows_each else 0.93):
        return True
    # Where the other features tell who it is, less will do. Numbers may also run class by class.
    if len(features) < 2 or np.median([explained(x) for x in features.values()]) < 0.5:
        return False
    return explained(targets) > 0.3 or explained(targets, beyond_neighbours=False) > 0.7


def _standard_targets(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """`[rows, columns]`, with means of 0 and a mean variance of 1. Classes are one-hot."""
    y = examples.targets[rows].reshape(len(rows), -1)
    if not TASKS[examples.task].stratified:
        return _standard_ranks(pd.DataFrame(y[:, :_MOST_COMPARED]))
    commonest = np.argsort(-np.bincount(y[:, 0]))[:_MOST_COMPARED]
    one_hot = (y == commonest).astype(np.float32)
    return (one_hot - one_hot.mean(axis=0)) / (np.sqrt(one_hot.var(axis=0).mean()) or 1)


def _standard_ranks(table: pd.DataFrame) -> np.ndarray:
    """With a mean of 0 and a variance of 1 in each column that varies. A gap is 0."""
    ranks = table.rank()
    return ((ranks - ranks.mean()) / ranks.std(ddof=0)).fillna(0).to_numpy(float)


def _with_gaps_as_nan(column: pd.Series) -> np.ndarray:
    values = column.cat.codes.mask(column == "") if is_categorical(column) else column
    return values.to_numpy(float)
