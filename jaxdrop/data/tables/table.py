"""Reading a table: its columns as features, targets and groups, and the doubts that they raise."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.core.tasks import named
from jaxdrop.data.copies import linked
from jaxdrop.data.doubts import Doubt, flag
from jaxdrop.data.examples import Examples, with_targets
from jaxdrop.data.inspection import Reading
from jaxdrop.data.tables import cells, dates, identifiers, labels, spelling
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.encoding import Column, FileFormat, is_categorical
from jaxdrop.data.tables.files import read_raw
from jaxdrop.data.tables.held_out import GroupKey, Part, TrainingFile, read_test_part
from jaxdrop.data.tables.raw import RawTable, ReadOptions, without_totals
from jaxdrop.data.tables.roles import Roles, TableOptions, find_roles
from jaxdrop.errors import InputError, listed, warn


def read_table(
    source: pd.DataFrame | Path, options: TableOptions, **common: Any
) -> tuple[Examples, Reading]:
    """`common` holds the task, and the options of `Examples` that arrays have too."""
    decimal, task = cells.decimal_separator(options.decimal), named(common["task"])
    if task.stratified and options.label_columns[1:]:
        raise InputError(
            f"label_columns names {len(options.label_columns)} columns, and an example has one "
            "class. Use --task=multilabel for columns of 0 and 1, or --task=regression."
        )
    if options.feature_columns and options.ignore_columns:
        raise InputError("Both feature_columns and ignore_columns are set. Use one or the other.")
    text = [*options.text_columns, *filter(None, [options.group_column])]
    text += options.label_columns if task.stratified else []
    read_options = ReadOptions(options.label_columns, text, options.header, decimal)
    raw = without_totals(read_raw(source, read_options))
    parser = ColumnParser(raw, decimal)
    roles, given = find_roles(parser, options)

    gaps = tuple(options.missing_values)
    columns, doubts = _spellings(raw, roles, gaps, are_chosen=bool(options.feature_columns))
    amounts = {} if task.stratified else {i: _target(raw, i, roles, gaps) for i in roles.targets}
    parsed = parser.parse(columns | amounts)
    if amounts:
        targets = labels.numbers(parser, amounts, parsed, binary=not task.standardised)
    else:
        (label,) = roles.targets
        is_text = label in roles.text or is_categorical(raw.frame[label])
        targets = labels.classes(parser, label, is_text, gaps)

    open_to_question = [i for i in columns if i not in (*roles.numbers, *roles.text)]
    left_out = {} if options.feature_columns else _no_features(parsed, open_to_question, doubts)
    parser.doubts += [doubt for i in doubts if i not in left_out for doubt in doubts[i]]
    parser.raise_problems(given)
    kept = [i for i in columns if i not in left_out]
    table = _feature_table(raw, {i: parsed[i] for i in kept}, left_out)

    keys = _group_keys(parser, roles, [*left_out, *roles.unused])
    file_format = FileFormat(parser.decimal)
    if options.header is False and raw.columns[0] == "1":  # A typed file keeps its names.
        where = tuple(roles.targets) if roles.targets[1:] else roles.targets[0]
        file_format = FileFormat(parser.decimal, len(raw.columns), where)
    encoding = tuple(columns[i] for i in kept)
    account = _account(raw, table, roles.targets, [*left_out, *roles.unused], [*keys.values()])
    train = Part(table, targets, {key.name: key.read(parser, i) for i, key in keys.items()})
    parts = {"train": train}
    if options.test_file is not None:
        trained = TrainingFile(
            options=read_options,
            file_format=file_format,
            encoding=encoding,
            amounts=[*amounts.values()],
            binary=not task.standardised,
            keys=[*keys.values()],
        )
        parts["test"] = read_test_part(options.test_file, train, trained)
        account["test"] = f"the {len(parts['test'].features):,} rows of the test file"
    examples = with_targets(
        {split: part.features for split, part in parts.items()},
        {split: part.targets for split, part in parts.items()},
        groups=_groups(list(parts.values())),
        columns=tuple(table.columns),
        encoding=encoding,
        trusted=given["number_columns"],
        file_format=file_format,
        account=account,
        **common,
    )
    may_group = [parsed[i] for i in left_out if i not in keys]
    return examples, Reading(given, parser.doubts, may_group)


def _spellings(
    raw: RawTable, roles: Roles, gaps: tuple[str, ...], are_chosen: bool
) -> tuple[dict[int, Column], dict[int, list[Doubt]]]:
    """How each feature is written, and the doubts about that."""
    columns, doubts = {}, {}
    for i in roles.features:
        name, column = raw.columns[i], raw.frame[i]
        if i in roles.text:
            columns[i] = spelling.as_written(name)
        elif i in roles.numbers:
            columns[i] = spelling.as_numbers(name, column, gaps)
            if zeros := columns[i].spelling.zeros:
                warn(f"In column {name!r}, {listed(map(repr, zeros))} is read as 0.")
        else:
            columns[i], doubts[i] = spelling.inferred(name, column, gaps)
            if are_chosen:
                doubts[i] = [_as_a_feature(doubt) for doubt in doubts[i]]
    return columns, doubts


def _as_a_feature(doubt: Doubt) -> Doubt:
    """For a column that `feature_columns` names, only how to read it is in question."""
    gone = ("ignore_columns", "group_column")
    answers = {option: case for option, case in doubt.answers.items() if option not in gone}
    return doubt._replace(answers=answers or {"text_columns": "they are categories"})


def _target(raw: RawTable, i: int, roles: Roles, gaps: tuple[str, ...]) -> Column:
    """A target of numbers. With a role, it is taken whole: none of its values is a gap."""
    if i in roles.numbers:
        return spelling.as_numbers(raw.columns[i], raw.frame[i], ())
    column, doubts = spelling.inferred(raw.columns[i], raw.frame[i], gaps)
    units = () if doubts else column.spelling.units
    return Column(raw.columns[i], 0.0, spelling=column.spelling._replace(gaps=gaps, units=units))


def _no_features(
    parsed: Mapping[int, pd.Series], positions: Sequence[int], doubts: Mapping[int, list[Doubt]]
) -> dict[int, str]:
    """The columns from which a model could surely learn nothing, and why."""
    reasons = {}
    for i in positions:
        column = parsed[i]
        filled = len(column) - _count_gaps(column)
        kinds = len(column.cat.categories) if is_categorical(column) else None
        if not filled and not doubts[i]:
            reasons[i] = "is empty"
        elif identifiers.is_saved_index(column):
            reasons[i] = "numbers the rows"
        elif identifiers.id_kind(column) in ("row", "person"):
            reasons[i] = "is an id"
        elif kinds == 1:
            reasons[i] = "holds the same text in every row"
        elif kinds and kinds > max(0.8 * filled, identifiers.FEW) and not doubts[i]:
            reasons[i] = "holds free text or nearly unique values"
    return reasons


def _feature_table(
    raw: RawTable, features: dict[int, pd.Series], left_out: dict[int, str]
) -> pd.DataFrame:
    for i, why in left_out.items():
        role = "number_columns" if raw.frame[i].dtype.kind in "iuf" else "text_columns"
        warn(
            f"Column {i + 1} ({raw.columns[i]!r}) of {raw.name} {why}, so it is left out. To make "
            f"it a feature, give {flag(role, [raw.columns[i]])}"
        )
    if not features:
        refuse_spaced_columns(raw)
        raise InputError(f"{raw.name} has no features. Add columns beside the target.")
    return pd.DataFrame(features, copy=False).set_axis([raw.columns[i] for i in features], axis=1)


def _group_keys(parser: ColumnParser, roles: Roles, unused: Sequence[int]) -> dict[int, GroupKey]:
    """The group's column; or else the ids of people, whether or not they were to be features."""
    raw = parser.table
    if (group := roles.group) is not None:
        is_text = group in roles.text or is_categorical(raw.frame[group])
        has_stems = identifiers.stems(labels.groups(parser, group, is_text)) is not None
        return {group: GroupKey(raw.columns[group], is_text, by_stem=has_stems, required=True)}
    keys = {}
    for i in unused:
        name, column = raw.columns[i], raw.frame[i]
        if column.dtype.kind not in "iuf":
            column = labels.groups(parser, i, is_text=False)
        is_index = i >= len(raw.columns) - raw.index_columns
        is_dated = is_index and column.nunique() > identifiers.FEW and not column.is_unique
        is_dated = is_dated and dates.are_written(name, column.astype("str"))
        if is_dated or identifiers.id_kind(column.rename(name)) == "person":
            keys[i] = GroupKey(name)
    return keys


def _groups(parts: Sequence[Part]) -> np.ndarray | None:
    """A number for each row of all the parts. A row that lacks a key is alone in that."""
    keys, names = [], list(parts[0].keys)
    for name in names:
        of_parts = (part.keys.get(name, pd.Series("", part.features.index)) for part in parts)
        values = pd.concat([values.astype(object) for values in of_parts])
        codes = pd.factorize(values.mask(values == ""))[0]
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


def _account(
    raw: RawTable,
    table: pd.DataFrame,
    targets: Sequence[int],
    unused: Sequence[int],
    keys: Sequence[GroupKey],
) -> dict[str, str]:
    """What became of the columns, for people."""
    sizes = {name: len(c.cat.categories) for name, c in table.items() if is_categorical(c)}
    if many := [name for name, count in sizes.items() if count > limits.CATEGORIES]:
        warn(f"Only the {limits.CATEGORIES} commonest values of {listed(many)} get a feature.")
    gaps = {name: count for name, column in table.items() if (count := _count_gaps(column))}
    names = listed(repr(raw.columns[i]) for i in targets)
    shared = " or ".join(key.name + " less its last part" * key.by_stem for key in keys)
    unused = [i for i in sorted(unused) if raw.columns[i] or raw.frame[i].notna().any()]
    account = {
        "table": f"{len(table):,} rows, with the target{'s' if targets[1:] else ''} {names}",
        "features": listed(table.columns),
        "encoded": listed(f"{name} ({count} values)" for name, count in sizes.items()),
        "filled": listed(f"{name} ({count:,} cells)" for name, count in gaps.items()),
        "left out": listed(raw.columns[i] or i + 1 for i in unused),
        "groups": shared and f"rows with the same {shared} stay on one side of every split",
    }
    return {topic: line for topic, line in account.items() if line}


def _count_gaps(column: pd.Series) -> int:
    return (column == "" if is_categorical(column) else column.isna()).sum()
