"""A sheet's columns as features, target and groups."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.examples import Examples, with_targets
from jaxdrop.data.tables import cells
from jaxdrop.data.tables.columns import Reader, mark_of
from jaxdrop.data.tables.encoding import Reading, is_text
from jaxdrop.data.tables.files import read_sheet
from jaxdrop.errors import InputError, listed, warn

_ID = re.compile(r"(?i:unnamed: \d+(\.\d+)?|level_0|index|id|row|#|no\.?|.*[ _]id)|.*[a-z]I[dD]")
_FOOTERS = ("total", "totals", "grand total", "sum")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The options of `load_dataset` that only tables have."""

    label_column: str
    feature_columns: Sequence[str] | None
    ignore_columns: Sequence[str]
    text_columns: Sequence[str]
    group_column: str | None
    group_copies: bool
    header: bool | None
    decimal: str | None


def read_table(source: Any, options: TableOptions, task: str, **rest: Any) -> Examples:
    o, mark = options, mark_of(options.decimal)
    if o.feature_columns is not None and o.ignore_columns:
        raise InputError("Both feature_columns and ignore_columns are set. Use one or the other.")
    typed = [] if task == "regression" else [o.label_column]
    typed += [*filter(None, [o.group_column]), *o.text_columns]
    reader = Reader(read_sheet(source, [o.label_column], typed, o.header, mark), mark)
    names, frame = reader.sheet.names, reader.sheet.frame
    target = reader.position(o.label_column, "label_column")
    group = reader.position(o.group_column, "group_column") if o.group_column else None
    ignored = [reader.position(name, "ignore_columns") for name in o.ignore_columns]
    asked = [reader.position(name, "feature_columns") for name in o.feature_columns or ()]
    declared = [reader.position(name, "text_columns") for name in o.text_columns]
    if target is None:
        reader.problems.append("Name the target with --label_column; see also --noheader.")
    elif target in asked:
        reader.problems.append(f"{o.label_column!r} is the target. Take it out of feature_columns.")
    reader.finish()
    assert target is not None

    chosen = [i for i in frame if i in asked or not (asked or i in (target, group, *ignored))]
    chosen = [i for i in chosen if names[i] or frame[i].notna().any()]
    numeric = [target] if task == "regression" else []
    left_out = {} if asked else {i: why for i in chosen if (why := _as_an_id(names[i], frame[i]))}
    features = reader.read([i for i in chosen if i not in left_out] + numeric, numeric, declared)
    targets = _targets(reader, target, features.pop(target, None))
    groups = None if group is None else cells.as_names(frame[group])
    if group is not None:
        reader.check(group, groups == "", "Every row needs a group. Fill it in.")
    reader.finish()
    if any(str(cell).strip().casefold() in _FOOTERS for cell in frame.iloc[-1]):
        warn(f"The last row of {reader.sheet.name} looks like a total. If it is one, remove it.")
    left_out |= {i: why for i, c in features.items() if not asked and (why := _uselessness(c))}
    for i, why in sorted(left_out.items()):
        warn(
            f"Column {i + 1} ({names[i]!r}) of {reader.sheet.name} {why}, so it is left out. "
            "--feature_columns can bring it back."
        )
    kept = {i: column for i, column in features.items() if i not in left_out}
    if not kept:
        raise InputError(f"{reader.sheet.name} has no features. Add columns beside the target.")
    table = pd.DataFrame(kept, copy=False).set_axis([names[i] for i in kept], axis=1)

    text = {k: len(c.cat.categories) for k, c in table.items() if is_text(c)}
    if many := [name for name, count in text.items() if count > limits.CATEGORIES]:
        warn(f"Only the {limits.CATEGORIES} commonest values of {listed(many)} get a feature.")
    gaps = {k: n for k, c in table.items() if (n := (c == "" if is_text(c) else c.isna()).sum())}
    account = {
        "table": f"{len(table):,} rows, with the target {names[target]!r}",
        "features": listed(table.columns),
        "encoded": listed(f"{name} ({count} values)" for name, count in text.items()),
        "filled": listed(f"{name} ({count:,} cells)" for name, count in gaps.items()),
        "left out": listed(names[i] or i + 1 for i in frame if i in (*left_out, *ignored)),
    }
    if rest["scale"] == "auto" and (text or gaps or numeric):
        rest["scale"] = "standard"
    return with_targets(
        {"train": table},
        {"train": targets},
        task,
        groups=_groups(table, groups, o.group_copies),
        columns=tuple(table.columns),
        reading=Reading(reader.mark, *(len(names), target) if o.header is False else ()),
        account={name: line for name, line in account.items() if line},
        **rest,
    )


def _targets(reader: Reader, i: int, numbers: pd.Series | None) -> np.ndarray:
    raw = reader.sheet.frame[i]
    if numbers is not None:
        empty = numbers.isna() if raw.dtype.kind in "biuf" else cells.tidy(raw) == ""
        reader.check(i, empty, "Every row needs a target. Fill it in, or remove the row.")
        return numbers.to_numpy()
    labels = cells.as_names(raw)
    spellings = pd.Series(labels.unique().astype(str))
    folded = spellings.str.casefold()
    missing = labels.isin(spellings[folded.isin(cells.MISSING)])
    why = "That reads as a missing label. Fill it in, remove the row, or rename the class."
    reader.check(i, missing, why)
    respelt = labels.isin(spellings[folded.duplicated() & (spellings.str.len() > 1)])
    why = "An earlier label differs from it only in capitals. Spell each class one way."
    reader.check(i, respelt, why)
    if len(spellings) == 1:
        reader.problems.append(
            f"Column {reader.sheet.names[i]!r} holds the single class {spellings[0]!r} in every "
            "row. Name the column of classes with --label_column."
        )
    return labels.to_numpy(object)


def _as_an_id(name: str, column: pd.Series) -> str | None:
    """Why a column only tells rows apart, if it does."""

    def numbers(part: pd.Series) -> pd.Series:
        if part.dtype.kind not in "biuf":
            part = pd.to_numeric(part.astype("str").str.replace(",", "."), errors="coerce")
        return part.astype(np.float64)

    if (_ID.fullmatch(name) or not name) and not (numbers(column) % 1 > 0).any():
        distinct = column.nunique(dropna=False)
        if distinct == len(column):
            return "numbers the rows"
        if name and distinct > len(column) / 2:
            return "is an id, though some values repeat (--group_column keeps those rows together)"
        if name and distinct > 10:
            warn(f"Column {name!r} is named like an id, but used as a feature. See --group_column.")
    start = numbers(column.iloc[:10])
    if start.iloc[0] >= 0 and start.iloc[0] % 1 == 0 and (np.diff(start) == 1).all():
        return "numbers the rows" if (np.diff(numbers(column)) == 1).all() else None
    return None


def _uselessness(column: pd.Series) -> str | None:
    filled = (column != "" if is_text(column) else column.notna()).sum()
    if not filled:
        return "is empty"
    if is_text(column):
        values = column.cat.categories
        if len(values) == 1:
            return "holds the same text in every row"
        sentences = len(values) > 20 and np.mean(values.str.count(" ")) > 5
        if sentences or len(values) > max(filled / 2, 10):
            return "holds free text or nearly unique values"
    return None


def _copies(table: pd.DataFrame) -> np.ndarray:
    """A number that is equal for rows with equal features."""
    return pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]


def _groups(table: pd.DataFrame, named: pd.Series | None, copies: bool) -> np.ndarray | None:
    from scipy import sparse

    own = None if named is None else pd.factorize(named)[0]
    if own is None or not copies:
        return _copies(table) if copies else own
    # Two groups that share a copy become one.
    rows = len(table)
    links = sparse.coo_array((np.ones(rows), (own, rows + _copies(table))), (2 * rows, 2 * rows))
    return pd.factorize(sparse.csgraph.connected_components(links, directed=False)[1][own])[0]


def warn_of_copies(examples: Examples, folds: int | None) -> None:
    rows, table = examples.rows(folds, seed=1), examples.xs["train"]
    # A few columns tell most rows apart, and only the others need all of theirs looked at.
    copies = _copies(table.iloc[:, ::6])
    alike = np.bincount(copies)[copies] > 1
    copies[alike] = len(table) + _copies(table[alike])
    if count := np.isin(copies[rows["test"]], copies[rows["train"]]).sum():
        warn(
            f"{count:,} of {len(rows['test']):,} test rows also occur among the training rows, "
            "which rewards memorising. --group_copies keeps copies on one side of every split."
        )
