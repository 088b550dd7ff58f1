"""The one check of the data, from any source, before it is split.

What has one right answer is mended, and said. Anything else is refused, with the flag to use.
"""

import dataclasses
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from jaxdrop.core.tasks import PADDING, TASKS
from jaxdrop.data import copies
from jaxdrop.data.examples import Examples
from jaxdrop.data.tables.encoding import is_categorical
from jaxdrop.errors import InputError, listed, warn

_FEWEST_ROWS = 30  # With fewer, a column may give the target by chance.
_FEWEST_LEVELS = 12  # Of a column that is a number's target, rounded.
_FEWEST_PIXELS = 49
_JUMP = 20  # A stray value is this many times further from the median than the next.
_NINES = [10**digits - 1 for digits in range(2, 10)] + [999.9, 9999.9, 999.99, 9999.99]
_GAP_CODES = [*_NINES, *(-code for code in _NINES), -99.9, -99.99]


def inspected(examples: Examples, trusted: Collection[str], group_copies: bool | None) -> Examples:
    """`trusted` are the columns that the user named as features, which are taken as they are."""
    task, train = TASKS[examples.task], examples.xs["train"]
    if task.takes_ids:
        _refuse_unshifted(train, examples.targets[: len(train)])
    elif train.ndim == 2:
        names = examples.columns or tuple(map(str, range(train.shape[1])))
        judged = {i: name for i, name in enumerate(names) if name not in trusted}
        _refuse_giveaways(examples, judged)
        examples = _without_strays(examples, judged)
    if task.standardised:
        _refuse_stray_targets(examples.targets)
    parts = [_as_numbers(x) for x in examples.xs.values()]
    if examples.scale == "auto":
        examples = dataclasses.replace(examples, scale=_scale_for(examples, parts[0]))
    order = np.argsort(np.argsort(np.nanmean(parts[0], axis=0, dtype=float), kind="stable"))
    hashes = np.concatenate([copies.row_hashes(x, order) for x in parts])
    examples = dataclasses.replace(examples, sketch=copies.sketch(hashes, examples.targets))
    if group_copies is False or not (repeats := len(hashes) - len(pd.unique(hashes))):
        return examples
    if not group_copies and copies.coincide_by_chance(np.concatenate(parts), repeats):
        return examples
    return _with_copies_grouped(examples, hashes, every=bool(group_copies))


def _as_numbers(x: Any) -> np.ndarray:
    """`[rows, columns]`. A category is a number that follows from its name."""
    if not isinstance(x, pd.DataFrame):
        return x.reshape(len(x), -1)
    x = x.set_axis(range(x.shape[1]), axis=1)
    for i in (i for i, dtype in x.dtypes.items() if dtype == "category"):
        codes = [zlib.crc32(name.encode()) >> 8 for name in x[i].cat.categories]
        x[i] = np.array(codes, np.float32)[x[i].cat.codes]
    return x.to_numpy()


def _with_copies_grouped(examples: Examples, hashes: np.ndarray, every: bool) -> Examples:
    kind = pd.factorize(hashes)[0]
    # A row that makes up a twentieth of the data is no copy: new data will be full of it too.
    common = np.bincount(kind)[kind] > (np.inf if every else max(len(kind) / 20, 10))
    kind = np.where(common, len(kind) + np.arange(len(kind)), kind)
    if not (repeats := len(kind) - len(pd.unique(kind))):
        return examples
    keys = [kind] if examples.groups is None else [examples.groups, kind]
    said = f"{repeats:,} rows repeat others, and stay on their side of every split"
    return dataclasses.replace(
        examples, groups=copies.linked(keys), account={**examples.account, "copies": said}
    )


def _scale_for(examples: Examples, x: np.ndarray) -> str:
    """Pixels share one scale. Other features each get their own, if a table or their sizes ask."""
    train = examples.xs["train"]
    if train.ndim > 2 and train.dtype == np.uint8:
        return "auto"  # It divides by 255.
    spreads = x[:: len(x) // 1000 + 1].std(axis=0, dtype=float)
    least, most = spreads.min(where=spreads > 0, initial=np.inf), spreads.max()
    is_plain = not (examples.is_table and any(map(is_categorical, dict(train.items()).values())))
    if train.ndim > 2 or (is_plain and x.shape[1] >= _FEWEST_PIXELS and _are_pixels(x)):
        return "unit" if examples.is_table or not 0.1 < most < 10 else "auto"
    alike = least > 0.1 and most < min(10, 10 * least)
    return "auto" if alike and not examples.is_table else "standard"


def _are_pixels(x: np.ndarray) -> bool:
    """Whether the columns run from 0 to one brightest value, as an image's do, in 256 levels."""
    brightest, levels = x.max(axis=0), np.unique(x[:: len(x) // 1000 + 1]).astype(float)
    is_coarse = np.diff(levels).min(initial=np.inf) > brightest.max() / 512
    return bool(x.min() == 0 and is_coarse and np.median(brightest) >= 0.9 * brightest.max())


def _refuse_unshifted(x: np.ndarray, y: np.ndarray) -> None:
    def repeat(inputs: np.ndarray, targets: np.ndarray) -> bool:
        counted = targets != PADDING
        return bool(counted.any() and np.mean(inputs == targets, where=counted) > 0.99)

    if x.shape != y.shape or repeat(x[:, 1:], y[:, :-1]):
        return
    if (same := repeat(x, y)) or repeat(x[:, :-1], y[:, 1:]):
        raise InputError(
            f"The targets are {'the inputs' if same else 'the inputs before them'}, so a model "
            "could read its answers. To predict the next token, give ids[:, :-1] as the inputs and "
            "ids[:, 1:] as the targets."
        )


def _refuse_giveaways(examples: Examples, judged: dict[int, str]) -> None:
    """Refuses a column that is the target under another name."""
    train = examples.xs["train"]
    if len(train) < _FEWEST_ROWS or train.shape[1] < 2:
        return
    table, rows = pd.DataFrame(train, copy=False), slice(None, None, len(train) // 200 + 1)
    targets = examples.targets[: len(train)].reshape(len(train), -1).T[:_FEWEST_ROWS]
    classes: dict[float, str] = {}  # Those that a column of two values marks exactly.
    for i, name in judged.items():
        column = table.iloc[:, i]
        values = _with_gaps_as_nan(column)
        for y in targets:
            # A sample clears nearly every column, and only the others are looked at in full.
            if all(_gives(examples, column, values[r], y[r]) for r in (rows, slice(None))):
                raise _giveaway([name], may_be_id=column.nunique() > len(np.unique(y)))
        if TASKS[examples.task].stratified and len(marked := np.unique(y[values == 1])) == 1:
            classes |= {marked[0]: name} if (values == (y == marked[0])).all() else {}
    if len(classes) >= max(len(examples.classes) - 1, 2):
        raise _giveaway([*classes.values()], may_be_id=False)


def _with_gaps_as_nan(column: pd.Series) -> np.ndarray:
    return (column.cat.codes.mask(column == "") if is_categorical(column) else column).to_numpy()


def _giveaway(names: list[str], may_be_id: bool) -> InputError:
    grouping = f"If it is an id, give --group_column={names[0]}. " * may_be_id
    return InputError(
        f"The column {' with '.join(map(repr, names))} alone gives every target, so a model could "
        f"read its answers there. {grouping}Leave it out with --ignore_columns={','.join(names)}, "
        "or if it will be known for new rows, name it in --feature_columns (feature_columns=)."
    )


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


def _without_strays(examples: Examples, judged: dict[int, str]) -> Examples:
    """A value like -9999 would decide a test score alone, or flatten its column when scaled."""
    xs = dict(examples.xs)
    tables = [pd.DataFrame(x, copy=False) for x in xs.values()]
    ends, dtypes = np.cumsum([len(x) for x in tables]), tables[0].dtypes.tolist()
    for i, name in judged.items():
        if dtypes[i].kind not in "if":
            continue
        values = np.concatenate([table.iloc[:, i].to_numpy(float) for table in tables])
        if not (stray := _strays(values)).any():
            continue
        warn(
            f"Column {name!r} holds {listed(f'{v:g}' for v in np.unique(values[stray]))}, far from "
            f"all its other values, in {stray.sum():,} of its cells. Those count as empty. To keep "
            "them, name the column in --feature_columns (feature_columns=)."
        )
        values[stray] = np.nan if examples.is_table else np.median(values[~stray])
        for split, part in zip(xs, np.split(values, ends[:-1]), strict=True):
            xs[split] = xs[split].copy() if examples.is_table else xs[split].astype(float)
            if examples.is_table:
                xs[split].isetitem(i, part)
            else:
                xs[split][:, i] = part
    return dataclasses.replace(examples, xs=xs)


def _refuse_stray_targets(targets: np.ndarray) -> None:
    for y in targets.reshape(len(targets), -1).T:
        if (stray := _strays(y) & np.isin(y, _GAP_CODES)).any():
            raise InputError(
                f"The target of row {stray.argmax()} (counted from 0) is {y[stray][0]:g}, far from "
                "all the others, so it seems to stand for a missing one. Remove such rows."
            )


def _strays(values: np.ndarray) -> np.ndarray:
    """A few values that are far beyond all others, or any number of a code such as -999."""
    sample = values[:: len(values) // 2000 + 1]
    usual = np.unique(sample[np.isfinite(sample) & ~np.isin(sample, _GAP_CODES)])
    coded = np.isin(values, _GAP_CODES)
    if len(usual) < 2 or coded.mean() > 0.5:
        return np.zeros(len(values), bool)
    distances, jump = np.abs(values - np.median(usual)), _JUMP * (1 if len(usual) > 10 else 5)
    others, few = distances[np.isfinite(values) & ~coded], min(max(len(values) // 100, 2), 10_000)
    few = min(few, len(others) - 1)
    furthest = np.sort(np.partition(others, -few - 1)[-few - 1 :])
    jumps = np.flatnonzero((furthest[1:] > jump * furthest[:-1]) & (furthest[:-1] > 0))
    reach = furthest[jumps[0] if len(jumps) else -1]
    is_far_code = (distances > _JUMP / 4 * reach) | ((values < 0) & (usual[0] >= 0))
    return np.where(coded, is_far_code, distances > reach)
