"""A table's columns as features, target and groups."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.examples import Examples, with_targets
from jaxdrop.data.tables import cells
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.dates import holds_dates
from jaxdrop.data.tables.encoding import FileFormat, is_categorical
from jaxdrop.data.tables.files import read_raw
from jaxdrop.data.tables.raw import RawTable, ReadOptions
from jaxdrop.data.targets import class_name
from jaxdrop.errors import InputError, listed, warn

_ID = re.compile(r"(?i:unnamed: \d+(\.\d+)?|level_0|index|id|row|#|no\.?|.*[ _]id)|.*[a-z]I[dD]")
_FOOTERS = ("total", "totals", "grand total", "sum")


class TableOptions(NamedTuple):
    """The options of `load_dataset` that only tables have."""

    label_column: str
    feature_columns: Sequence[str] | None
    ignore_columns: Sequence[str]
    text_columns: Sequence[str]
    group_column: str | None
    group_copies: bool
    header: bool | None
    decimal: str | None


def read_table(source: pd.DataFrame | Path, options: TableOptions, **common: Any) -> Examples:
    """`common` holds the task, and the options of `Examples` that arrays have too."""
    decimal, regression = cells.decimal_separator(options.decimal), common["task"] == "regression"
    if options.feature_columns is not None and options.ignore_columns:
        raise InputError("Both feature_columns and ignore_columns are set. Use one or the other.")
    text = [*options.text_columns, *filter(None, [options.group_column])]
    text += [] if regression else [options.label_column]
    raw = read_raw(source, ReadOptions([options.label_column], text, options.header, decimal))
    parser = ColumnParser(raw, decimal)
    roles = _find_roles(parser, options)

    judged = [] if options.feature_columns else roles.features
    left_out = {i: why for i in judged if (why := _why_an_id(raw.columns[i], raw.frame[i]))}
    numeric = [roles.target] if regression else []
    wanted = [i for i in roles.features if i not in left_out]
    features = parser.parse(wanted + numeric, numeric, dict.fromkeys(roles.text))
    targets = _targets(parser, roles.target, features.pop(roles.target, None))
    if not regression and roles.target in roles.text:
        _reject_merged_classes(parser, roles.target)
    groups = None
    if roles.group is not None:
        name_of = cells.written_name if roles.group in roles.text else class_name
        groups = cells.as_categories(raw.frame[roles.group], name_of)
        parser.reject(roles.group, groups == "", "Every row needs a group. Fill it in.")
    parser.raise_problems()
    if any(str(cell).strip().casefold() in _FOOTERS for cell in raw.frame.iloc[-1]):
        warn(f"The last row of {raw.name} looks like a total. If it is one, remove it.")
    left_out |= {i: why for i in judged if i in features and (why := _why_useless(features[i]))}
    table = _feature_table(raw, features, left_out)
    _warn_of_dates(raw, {i: features[i] for i in features if i != roles.group}, left_out)
    account = _account(raw, table, roles.target, [*left_out, *roles.ignored])
    if common["scale"] == "auto" and (regression or "encoded" in account or "filled" in account):
        common["scale"] = "standard"
    file_format = FileFormat(parser.decimal)
    if options.header is False and raw.columns[0] == "1":  # A typed file keeps its names.
        file_format = FileFormat(parser.decimal, len(raw.columns), roles.target)
    return with_targets(
        {"train": table},
        {"train": targets},
        groups=_groups(table, groups, options.group_copies),
        columns=tuple(table.columns),
        file_format=file_format,
        account=account,
        **common,
    )


class _Roles(NamedTuple):
    """The positions of the columns that the options name."""

    target: int
    group: int | None
    features: list[int]
    ignored: list[int]
    text: list[int]


def _find_roles(parser: ColumnParser, options: TableOptions) -> _Roles:
    names, frame = parser.table.columns, parser.table.frame
    target = parser.find(options.label_column, "label_column")
    group = parser.find(options.group_column, "group_column") if options.group_column else None
    ignored = [parser.find(name, "ignore_columns") for name in options.ignore_columns]
    asked = {parser.find(name, "feature_columns") for name in options.feature_columns or ()}
    text = [parser.find(name, "text_columns") for name in options.text_columns]
    if target < 0:
        parser.problems.append("Name the target with --label_column; see also --noheader.")
    elif target in asked:
        label = options.label_column
        parser.problems.append(f"{label!r} is the target. Take it out of feature_columns.")
    parser.raise_problems()
    text += [i for i, dtype in frame.dtypes.items() if dtype == "category"]
    chosen = asked or set(frame) - {target, group, *ignored}
    features = [i for i in sorted(chosen) if names[i] or frame[i].notna().any()]
    return _Roles(target, group, features, ignored, text)


def _feature_table(
    raw: RawTable, features: dict[int, pd.Series], left_out: dict[int, str]
) -> pd.DataFrame:
    for i, why in sorted(left_out.items()):
        warn(
            f"Column {i + 1} ({raw.columns[i]!r}) of {raw.name} {why}, so it is left out. "
            "--feature_columns can bring it back."
        )
    kept = {i: column for i, column in features.items() if i not in left_out}
    if not kept:
        refuse_spaced_columns(raw)
        raise InputError(f"{raw.name} has no features. Add columns beside the target.")
    return pd.DataFrame(kept, copy=False).set_axis([raw.columns[i] for i in kept], axis=1)


def _warn_of_dates(raw: RawTable, features: dict[int, pd.Series], left_out: dict[int, str]) -> None:
    for i, column in features.items():
        if i not in left_out and holds_dates(column):
            name = raw.columns[i]
            warn(
                f"Column {name!r} holds dates. The split is random, so a model can look a test "
                "row's answer up by its date, and seem better than it will be on new dates. Use "
                f"--group_column={name} to test on unseen dates, or --ignore_columns={name} and "
                "numbers made of them, such as the month. To forecast, hold out the latest rows "
                "yourself, as x_test of an .npz file."
            )


def _account(raw: RawTable, table: pd.DataFrame, target: int, unused: list[int]) -> dict[str, str]:
    """What became of the columns, for people."""
    sizes = {name: len(c.cat.categories) for name, c in table.items() if is_categorical(c)}
    if many := [name for name, count in sizes.items() if count > limits.CATEGORIES]:
        warn(f"Only the {limits.CATEGORIES} commonest values of {listed(many)} get a feature.")
    gaps = {name: count for name, column in table.items() if (count := _count_gaps(column))}
    account = {
        "table": f"{len(table):,} rows, with the target {raw.columns[target]!r}",
        "features": listed(table.columns),
        "encoded": listed(f"{name} ({count} values)" for name, count in sizes.items()),
        "filled": listed(f"{name} ({count:,} cells)" for name, count in gaps.items()),
        "left out": listed(raw.columns[i] or i + 1 for i in sorted(set(unused))),
    }
    return {topic: line for topic, line in account.items() if line}


def _count_gaps(column: pd.Series) -> int:
    return (column == "" if is_categorical(column) else column.isna()).sum()


def _targets(parser: ColumnParser, i: int, numbers: pd.Series | None) -> np.ndarray:
    raw = parser.table.frame[i]
    if numbers is not None:
        empty = numbers.isna() if raw.dtype.kind in "biuf" else cells.normalise(raw) == ""
        parser.reject(i, empty, "Every row needs a target. Fill it in, or remove the row.")
        return numbers.to_numpy()
    labels = cells.as_categories(raw, class_name)
    spellings = pd.Series(labels.unique().astype(str))
    folded = spellings.str.casefold()
    missing = labels.isin(spellings[folded.isin(cells.MISSING)])
    why = "That reads as a missing label. Fill it in, remove the row, or rename the class."
    parser.reject(i, missing, why)
    respelt = labels.isin(spellings[folded.duplicated() & (spellings.str.len() > 1)])
    why = "An earlier label differs from it only in capitals. Spell each class one way."
    parser.reject(i, respelt, why)
    if len(spellings) == 1:
        name, remedy = parser.table.columns[i], "Name the column of classes with --label_column."
        found = f"Column {name!r} holds the single class {spellings[0]!r} in every row."
        parser.problems.append(f"{found} {remedy}")
    return labels.to_numpy(object)


def _reject_merged_classes(parser: ColumnParser, i: int) -> None:
    """Classes are named alike wherever they come from, so two such codes cannot both be one."""
    labels = cells.as_categories(parser.table.frame[i], cells.written_name)
    spellings = pd.Series(labels.unique().astype(str))
    merged = labels.isin(spellings[spellings.map(class_name).duplicated()])
    why = "An earlier label is the same number. Spell it one way, or put a letter before each code."
    parser.reject(i, merged, why)


def _why_an_id(name: str, column: pd.Series) -> str | None:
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
    counts_up = start.iloc[0] >= 0 and start.iloc[0] % 1 == 0 and (np.diff(start) == 1).all()
    return "numbers the rows" if counts_up and (np.diff(numbers(column)) == 1).all() else None


def _why_useless(column: pd.Series) -> str | None:
    filled = len(column) - _count_gaps(column)
    if not filled:
        return "is empty"
    values = column.cat.categories if is_categorical(column) else ()
    if len(values) == 1:
        return "holds the same text in every row"
    sentences = len(values) > 20 and np.mean([value.count(" ") for value in values]) > 5
    if sentences or len(values) > max(filled / 2, 10):
        if holds_dates(column):
            return (
                "holds nearly unique dates (make numbers of them, such as the month; to forecast, "
                "hold out the latest rows yourself, since the split is random)"
            )
        return "holds free text or nearly unique values"
    return None


def _copies(table: pd.DataFrame) -> np.ndarray:
    """A number that is equal for rows with equal features."""
    return pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]


def _groups(table: pd.DataFrame, named: pd.Series | None, copies: bool) -> np.ndarray | None:
    if named is None:
        return _copies(table) if copies else None
    groups = pd.factorize(named)[0]
    if not copies:
        return groups
    from scipy import sparse

    # Two groups that share a copy become one.
    rows = len(table)
    links = sparse.coo_array((np.ones(rows), (groups, rows + _copies(table))), (2 * rows, 2 * rows))
    return pd.factorize(sparse.csgraph.connected_components(links, directed=False)[1][groups])[0]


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
