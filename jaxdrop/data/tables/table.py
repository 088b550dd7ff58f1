"""A table's columns as features, target and groups."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.core.tasks import named
from jaxdrop.data.copies import linked
from jaxdrop.data.examples import Examples, with_targets
from jaxdrop.data.tables import cells, labels
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.encoding import FileFormat, is_categorical
from jaxdrop.data.tables.files import read_raw
from jaxdrop.data.tables.held_out import Rows, TrainingFile, read_test_rows
from jaxdrop.data.tables.identifiers import identifier_in
from jaxdrop.data.tables.raw import RawTable, ReadOptions, without_totals
from jaxdrop.errors import InputError, listed, warn


class TableOptions(NamedTuple):
    """The options of `load_dataset` that only tables have."""

    label_columns: Sequence[str]
    test_file: Any
    feature_columns: Sequence[str] | None
    ignore_columns: Sequence[str]
    text_columns: Sequence[str]
    group_column: str | None
    header: bool | None
    decimal: str | None


def read_table(source: pd.DataFrame | Path, options: TableOptions, **common: Any) -> Examples:
    """`common` holds the task, and the options of `Examples` that arrays have too."""
    decimal, task = cells.decimal_separator(options.decimal), named(common["task"])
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
    raw = without_totals(read_raw(source, read_options))
    parser = ColumnParser(raw, decimal)
    roles = _find_roles(parser, options)

    numeric = [] if task.stratified else roles.targets
    features = parser.parse(roles.features + numeric, numeric, dict.fromkeys(roles.text))
    binary = not task.standardised
    if numeric:
        targets = labels.numbers(parser, numeric, {i: features.pop(i) for i in numeric}, binary)
    else:
        targets = labels.classes(parser, roles.targets[0], roles.targets[0] in roles.text)
    groups_are_text = roles.group in roles.text
    groups = None if roles.group is None else labels.groups(parser, roles.group, groups_are_text)
    parser.raise_problems()

    # Rows belong together whether or not the column that shows it was to be a feature.
    judged = {} if options.feature_columns else features
    unused = set(raw.frame) - {*roles.targets, *roles.features, roles.group}
    loose = ColumnParser(raw, parser.decimal).parse(sorted(unused), [], dict.fromkeys(roles.text))
    ids = {
        i: found for i, c in (judged | loose).items() if (found := identifier_in(raw.columns[i], c))
    }
    left_out = {
        i: why for i in judged if (why := ids[i].why if i in ids else _why_useless(judged[i]))
    }
    table = _feature_table(raw, features, left_out)
    account = _account(raw, table, roles.targets, [*left_out, *roles.ignored])
    keys = {raw.columns[i]: found.keys for i, found in ids.items() if found.keys is not None}
    if groups is not None:
        keys = {str(options.group_column): groups}
    if keys:
        account["groups"] = (
            f"rows with the same {' or '.join(keys)} stay on one side of every split"
        )
    file_format = FileFormat(parser.decimal)
    if options.header is False and raw.columns[0] == "1":  # A typed file keeps its names.
        where = tuple(roles.targets) if roles.targets[1:] else roles.targets[0]
        file_format = FileFormat(parser.decimal, len(raw.columns), where)
    rows = {"train": Rows(table, targets, keys)}
    if options.test_file is not None:
        trained = TrainingFile(
            read_options, file_format, binary, options.group_column, groups_are_text
        )
        rows["test"] = read_test_rows(options.test_file, rows["train"], trained)
        account["test"] = f"the {len(rows['test'].features):,} rows of the test file"
    return with_targets(
        {split: part.features for split, part in rows.items()},
        {split: part.targets for split, part in rows.items()},
        groups=_groups(list(rows.values())),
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
    ignored += {*range(len(names) - parser.table.index_columns, len(names))} - {*targets, *asked}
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


def _account(
    raw: RawTable, table: pd.DataFrame, targets: list[int], unused: list[int]
) -> dict[str, str]:
    """What became of the columns, for people."""
    sizes = {name: len(c.cat.categories) for name, c in table.items() if is_categorical(c)}
    if many := [name for name, count in sizes.items() if count > limits.CATEGORIES]:
        warn(f"Only the {limits.CATEGORIES} commonest values of {listed(many)} get a feature.")
    gaps = {name: count for name, column in table.items() if (count := _count_gaps(column))}
    names = listed(repr(raw.columns[i]) for i in targets)
    account = {
        "table": f"{len(table):,} rows, with the target{'s' if targets[1:] else ''} {names}",
        "features": listed(table.columns),
        "encoded": listed(f"{name} ({count} values)" for name, count in sizes.items()),
        "filled": listed(f"{name} ({count:,} cells)" for name, count in gaps.items()),
        "left out": listed(raw.columns[i] or i + 1 for i in sorted(set(unused))),
    }
    return {topic: line for topic, line in account.items() if line}


def _count_gaps(column: pd.Series) -> int:
    return (column == "" if is_categorical(column) else column.isna()).sum()


def _why_useless(column: pd.Series) -> str | None:
    filled = len(column) - _count_gaps(column)
    if not filled:
        return "is empty"
    values = column.cat.categories if is_categorical(column) else ()
    if len(values) == 1:
        return "holds the same text in every row"
    sentences = len(values) > 20 and np.mean([value.count(" ") for value in values]) > 5
    if sentences or len(values) > max(filled / 2, 10):
        return "holds free text or nearly unique values"
    return None


def _groups(files: Sequence[Rows]) -> np.ndarray | None:
    """A number for each row of all the files. A row that lacks a key is alone in that."""
    keys, names = [], list(files[0].keys)
    for name in names:
        parts = (file.keys.get(name, pd.Series(None, file.features.index)) for file in files)
        codes = pd.factorize(pd.concat([part.astype(object) for part in parts]))[0]
        keys.append(np.where(codes < 0, -1 - np.arange(len(codes)), codes))
    if not keys:
        return None
    groups = linked(keys)
    if names[1:] and np.bincount(groups).max() > len(groups) / 3:
        raise InputError(
            f"Between them, {listed(names)} link so many rows that no split keeps those together. "
            "Name the one whose new values a model must handle, with --group_column."
        )
    return groups
