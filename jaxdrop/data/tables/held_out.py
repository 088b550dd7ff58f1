"""A table of official test rows, read as its training table was."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxdrop.data.tables import ADVICE, SUFFIXES, labels
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.dates import days_of
from jaxdrop.data.tables.encoding import Column, FileFormat, is_categorical
from jaxdrop.data.tables.files import read_raw
from jaxdrop.data.tables.new_rows import parse_features, with_trained_decimal
from jaxdrop.data.tables.raw import ReadOptions, without_totals
from jaxdrop.errors import InputError


class Rows(NamedTuple):
    """One file's examples. Targets are an array of classes' names, or a table of numbers.

    `keys` has, by column, what is equal for rows that belong together.
    """

    features: pd.DataFrame
    targets: Any
    keys: dict[str, pd.Series]


class TrainingFile(NamedTuple):
    """How the training table was read."""

    options: ReadOptions  # It wants the targets' columns.
    file_format: FileFormat
    binary: bool  # Whether the targets are 0 or 1.
    group_column: str | None
    groups_are_text: bool


def read_test_rows(source: Any, train: Rows, trained: TrainingFile) -> Rows:
    encoding = [
        Column(name, categories=tuple(c.cat.categories)) if is_categorical(c) else Column(name, 0.0)
        for name, c in train.features.items()
    ]
    text = [*trained.options.text, *(c.name for c in encoding if c.categories is not None)]
    wanted = [*trained.options.wanted, *train.features.columns]

    def read(decimal: str) -> Rows:
        options = trained.options._replace(wanted=wanted, text=text, decimal=decimal)
        raw = without_totals(read_raw(source, options))
        if trained.file_format.width not in (0, len(raw.columns)):
            refuse_spaced_columns(raw)
            raise InputError(
                f"{raw.name} has {len(raw.columns)} columns and no header. Give it the training "
                f"file's {trained.file_format.width}, in the same order."
            )
        return _parse(ColumnParser(raw, decimal), encoding, train, trained)

    if hasattr(source, "columns"):
        test = read(trained.options.decimal)
    else:
        source = _table_path(source)
        test = with_trained_decimal(read, source, trained.file_format, trained.options.decimal)
    return test


def _parse(
    parser: ColumnParser, encoding: Sequence[Column], train: Rows, trained: TrainingFile
) -> Rows:
    positions = [parser.find(name, "label_column") for name in trained.options.wanted]
    group = parser.find(trained.group_column, "group_column") if trained.group_column else None
    numeric = positions if isinstance(train.targets, pd.DataFrame) else []
    features, parsed = parse_features(parser, encoding, numeric)
    if numeric:
        targets = labels.numbers(parser, positions, parsed, trained.binary)
        targets = targets.set_axis(train.targets.columns, axis=1)
    else:
        targets = labels.known_classes(parser, positions[0], set(train.targets))
    keys = {}
    if group is not None:
        keys[str(trained.group_column)] = labels.groups(parser, group, trained.groups_are_text)
    names = [name.casefold() for name in parser.table.columns]
    for name in (name for name in train.keys.keys() - keys.keys() if name.casefold() in names):
        (column,) = parser.parse([names.index(name.casefold())], [], {}).values()
        keys[name] = column if (days := days_of(name, column)) is None else days
    parser.raise_problems()
    return Rows(features, targets, keys)


def _table_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"test_file is a {type(source).__name__}. Give a path or a DataFrame.")
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"There is no file {path}. Check the path of the test file.")
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"The test file {path} is not a table. Save it {ADVICE}")
    return path
