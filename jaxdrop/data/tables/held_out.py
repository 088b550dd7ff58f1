"""A table of official test rows, read as its training table was."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxdrop.data.tables import ADVICE, SUFFIXES, labels
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.encoding import Column, FileFormat, is_categorical
from jaxdrop.data.tables.files import read_raw
from jaxdrop.data.tables.new_rows import parse_features, with_trained_decimal
from jaxdrop.data.tables.raw import ReadOptions
from jaxdrop.errors import InputError, listed, warn


class Rows(NamedTuple):
    """One file's examples. Targets are an array of classes' names, or a table of numbers."""

    features: pd.DataFrame
    targets: Any
    groups: pd.Series | None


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
        raw = read_raw(source, trained.options._replace(wanted=wanted, text=text, decimal=decimal))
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
    if train.groups is not None and (shared := set(train.groups) & set(test.groups)):  # type: ignore[arg-type]
        warn(
            f"{len(shared):,} groups have both training and test rows ({listed(sorted(shared))}), "
            "so the test does not tell how a model does on new groups."
        )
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
    groups = None if group is None else labels.groups(parser, group, trained.groups_are_text)
    parser.raise_problems()
    return Rows(features, targets, groups)


def _table_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"test_file is a {type(source).__name__}. Give a path or a DataFrame.")
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"There is no file {path}. Check the path of the test file.")
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"The test file {path} is not a table. Save it {ADVICE}")
    return path
