"""A table of official test rows, read as its training table was."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxdrop.data.doubts import refuse
from jaxdrop.data.tables import ADVICE, SUFFIXES, identifiers, labels
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.encoding import Column, FileFormat, is_categorical
from jaxdrop.data.tables.files import read_raw
from jaxdrop.data.tables.new_rows import parse_features, with_trained_decimal
from jaxdrop.data.tables.raw import ReadOptions, without_totals
from jaxdrop.errors import InputError


class Part(NamedTuple):
    """One file's examples. Targets are an array of classes' names, or a table of numbers.

    `keys` has, by column, what is equal for rows that belong together.
    """

    features: pd.DataFrame
    targets: Any
    keys: dict[str, pd.Series]


class GroupKey(NamedTuple):
    """A column that says which rows belong together.

    Attributes:
        is_text: Whether 1.0 and 1 differ in it.
        by_stem: Whether its values count without their last part, as `S01` in `S01_3`.
        required: Whether a test file must have it too.
    """

    name: str
    is_text: bool = False
    by_stem: bool = False
    required: bool = False

    def read(self, parser: ColumnParser, i: int) -> pd.Series:
        values = labels.groups(parser, i, self.is_text)
        return identifiers.stem_of(values) if self.by_stem else values


class TrainingFile(NamedTuple):
    """How the training table was read.

    Attributes:
        options: Its reader's. They want the targets' columns.
        encoding, amounts: Its features; and its targets, unless those are classes.
        binary: Whether those targets are 0 or 1.
    """

    options: ReadOptions
    file_format: FileFormat
    encoding: Sequence[Column]
    amounts: Sequence[Column]
    binary: bool
    keys: Sequence[GroupKey]


def read_test_part(source: Any, train: Part, trained: TrainingFile) -> Part:
    encoding = [
        column._replace(categories=tuple(cells.cat.categories)) if is_categorical(cells) else column
        for column, (_, cells) in zip(trained.encoding, train.features.items(), strict=True)
    ]
    text = [*trained.options.text, *(c.name for c in encoding if c.categories is not None)]
    wanted = [*trained.options.wanted, *train.features.columns]

    def read(decimal: str) -> Part:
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
        return read(trained.options.decimal)
    source = _table_path(source)
    return with_trained_decimal(read, source, trained.file_format, trained.options.decimal)


def _parse(
    parser: ColumnParser, encoding: Sequence[Column], train: Part, trained: TrainingFile
) -> Part:
    positions = [parser.find(name, "label_column") for name in trained.options.wanted]
    present = {name.casefold() for name in parser.table.columns}
    keys = [key for key in trained.keys if key.required or key.name.casefold() in present]
    of_keys = [parser.find(key.name, "group_column") for key in keys]
    amounts = dict(zip(positions, trained.amounts, strict=False))
    features, parsed = parse_features(parser, encoding, amounts)
    if amounts:
        targets = labels.numbers(parser, amounts, parsed, trained.binary)
    else:
        targets = labels.known_classes(parser, positions[0], set(train.targets))
    parser.raise_problems()
    refuse(parser.table.name, parser.doubts, {})
    groups = {key.name: key.read(parser, i) for key, i in zip(keys, of_keys, strict=True)}
    return Part(features, targets, groups)


def _table_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"test_file is a {type(source).__name__}. Give a path or a DataFrame.")
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"There is no file {path}. Check the path of the test file.")
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"The test file {path} is not a table. Save it {ADVICE}")
    return path
