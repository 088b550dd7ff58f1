"""A table's columns as features, target and groups."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import Dataset
from jaxdrop.data.examples import Examples, with_targets
from jaxdrop.data.tables import cells, labels
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.dates import holds_dates
from jaxdrop.data.tables.encoding import FileFormat, is_categorical, warn_of_gaps
from jaxdrop.data.tables.files import read_raw
from jaxdrop.data.tables.held_out import Rows, TrainingFile, read_test_rows
from jaxdrop.data.tables.raw import RawTable, ReadOptions
from jaxdrop.errors import InputError, listed, warn

_ID = re.compile(r"(?i:unnamed: \d+(\.\d+)?|level_0|index|id|row|#|no\.?|.*[ _]id)|.*[a-z]I[dD]")
_FOOTERS = ("total", "totals", "grand total", "sum")


class TableOptions(NamedTuple):
    """The options of `load_dataset` that only tables have."""

    label_columns: Sequence[str]
    test_file: Any
    feature_columns: Sequence[str] | None
    ignore_columns: Sequence[str]
    text_columns: Sequence[str]
    group_column: str | None
    group_copies: bool
    header: bool | None
    decimal: str | None


def read_table(source: pd.DataFrame | Path, options: TableOptions, **common: Any) -> Examples:
    """`common` holds the task, and the options of `Examples` that arrays have too."""
    decimal, task = cells.decimal_separator(options.decimal), TASKS[common["task"]]
    if task.stratified and options.label_columns[1:]:
        raise InputError(
            f"label_columns names {len(options.label_columns)} columns, and an example has one "
            "class. Use --task=multilabel for columns of 0 and 1, or --task=regression."
        )
    if options.feature_columns is not None and options.ignore_columns:
        raise InputError("Both feature_columns and ignore_columns are set. Use one or the other.")
    text = [*options.text_columns, *filter(None, [options.group_column])]
    text += options.label_columns if task.stratified else []
    read_options = ReadOptions(options.label_columns, text, options.header, decimal)
    raw = read_raw(source, read_options)
    parser = ColumnParser(raw, decimal)
    roles = _find_roles(parser, options)

    judged = [] if options.feature_columns else roles.features
    left_out = {i: why for i in judged if (why := _why_an_id(raw.columns[i], raw.frame[i]))}
    numeric = [] if task.stratified else roles.targets
    wanted = [i for i in roles.features if i not in left_out]
    features = parser.parse(wanted + numeric, numeric, dict.fromkeys(roles.text))
    binary = not task.standardised
    if numeric:
        targets = labels.numbers(parser, numeric, {i: features.pop(i) for i in numeric}, binary)
    else:
        targets = labels.classes(parser, roles.targets[0], roles.targets[0] in roles.text)
    groups_are_text = roles.group in roles.text
    groups = None if roles.group is None else labels.groups(parser, roles.group, groups_are_text)
    parser.raise_problems()
    if any(str(cell).strip().casefold() in _FOOTERS for cell in raw.frame.iloc[-1]):
        warn(f"The last row of {raw.name} looks like a total. If it is one, remove it.")
    left_out |= {i: why for i in judged if i in features and (why := _why_useless(features[i]))}
    table = _feature_table(raw, features, left_out)
    if options.test_file is None:
        _warn_of_dates(raw, {i: features[i] for i in features if i != roles.group}, left_out)
    account = _account(raw, table, roles.targets, [*left_out, *roles.ignored])
    if common["scale"] == "auto" and (task.standardised or account.keys() & {"encoded", "filled"}):
        common["scale"] = "standard"
    file_format = FileFormat(parser.decimal)
    if options.header is False and raw.columns[0] == "1":  # A typed file keeps its names.
        where = tuple(roles.targets) if roles.targets[1:] else roles.targets[0]
        file_format = FileFormat(parser.decimal, len(raw.columns), where)
    rows = {"train": Rows(table, targets, groups)}
    if options.test_file is not None:
        trained = TrainingFile(
            read_options, file_format, binary, options.group_column, groups_are_text
        )
        rows["test"] = read_test_rows(options.test_file, rows["train"], trained)
        account["test"] = f"the {len(rows['test'].features):,} rows of the test file"
    return with_targets(
        {split: part.features for split, part in rows.items()},
        {split: part.targets for split, part in rows.items()},
        groups=_groups_in_turn(list(rows.values()), options.group_copies),
        columns=tuple(table.columns),
        file_format=file_format,
        account=account,
        **common,
    )


class _Roles(NamedTuple):
    """The positions of the columns that the options name."""

    targets: list[int]
    group: int | None
    features: list[int]
    ignored: list[int]
    text: list[int]


def _find_roles(parser: ColumnParser, options: TableOptions) -> _Roles:
    names, frame = parser.table.columns, parser.table.frame
    targets = [parser.find(name, "label_column") for name in options.label_columns]
    group = parser.find(options.group_column, "group_column") if options.group_column else None
    ignored = [parser.find(name, "ignore_columns") for name in options.ignore_columns]
    asked = {parser.find(name, "feature_columns") for name in options.feature_columns or ()}
    text = [parser.find(name, "text_columns") for name in options.text_columns]
    if min(targets) < 0:
        remedy = "Name the target with --label_column, or several with --label_columns"
        parser.problems.append(f"{remedy}; see also --noheader.")
    elif len(set(targets)) < len(targets):
        parser.problems.append("label_columns names a column twice. List each once.")
    elif leaked := asked.intersection(targets):
        label = names[min(leaked)]
        parser.problems.append(f"{label!r} is the target. Take it out of feature_columns.")
    parser.raise_problems()
    text += [i for i, dtype in frame.dtypes.items() if dtype == "category"]
    chosen = asked or set(frame) - {*targets, group, *ignored}
    features = [i for i in sorted(chosen) if names[i] or frame[i].notna().any()]
    return _Roles(targets, group, features, ignored, text)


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
                "yourself, as a --test_file."
            )


def _account(
    raw: RawTable, table: pd.DataFrame, targets: list[int], unused: list[int]
) -> dict[str, str]:
    """What became of the columns, for people."""
    sizes = {name: len(c.cat.categories) for name, c in table.items() if is_categorical(c)}
    if many := [name for name, count in sizes.items() if count > limits.CATEGORIES]:
        warn(f"Only the {limits.CATEGORIES} commonest values of {listed(many)} get a feature.")
    gaps = {name: count for name, column in table.items() if (count := _count_gaps(column))}
    named = listed(repr(raw.columns[i]) for i in targets)
    account = {
        "table": f"{len(table):,} rows, with the target{'s' if targets[1:] else ''} {named}",
        "features": listed(table.columns),
        "encoded": listed(f"{name} ({count} values)" for name, count in sizes.items()),
        "filled": listed(f"{name} ({count:,} cells)" for name, count in gaps.items()),
        "left out": listed(raw.columns[i] or i + 1 for i in sorted(set(unused))),
    }
    return {topic: line for topic, line in account.items() if line}


def _count_gaps(column: pd.Series) -> int:
    return (column == "" if is_categorical(column) else column.isna()).sum()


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


def _groups_in_turn(files: Sequence[Rows], copies: bool) -> np.ndarray | None:
    """No two files share a number."""
    numbers: list[np.ndarray] = []
    for rows in files:
        if (in_file := _groups(rows.features, rows.groups, copies)) is None:
            return None
        numbers.append(in_file + sum(map(len, numbers)))
    return np.concatenate(numbers)


def warn_of_test_rows(examples: Examples, data: Dataset) -> None:
    if "test" not in examples.xs:
        _warn_of_copies(examples, data.folds)
        return
    warn_of_gaps(data.preprocessing.encoding, examples.xs["test"])
    train, test = (
        pd.util.hash_pandas_object(pd.DataFrame(data.splits[split].x), index=False)
        for split in ("train", "test")
    )
    if count := test.isin(train).sum():
        warn(
            f"{count:,} of the test file's {len(test):,} rows also occur among the training rows, "
            "which rewards memorising."
        )


def _warn_of_copies(examples: Examples, folds: int | None) -> None:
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
