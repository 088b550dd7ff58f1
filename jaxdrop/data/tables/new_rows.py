"""The columns that a trained model needs, found by name and read as they were in training."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxdrop.data.doubts import refuse
from jaxdrop.data.tables import ADVICE, SUFFIXES, cells, files, format_of
from jaxdrop.data.tables.columns import ColumnParser, refuse_spaced_columns
from jaxdrop.data.tables.encoding import Column, FileFormat, encode
from jaxdrop.data.tables.raw import RawTable, ReadOptions
from jaxdrop.errors import InputError, warn

Read = TypeVar("Read")


def read_examples(
    source: ArrayLike | pd.DataFrame | str | os.PathLike,
    encoding: Sequence[Column],
    file_format: FileFormat,
    header: bool | None = None,
    decimal: str | None = None,
) -> ArrayLike | pd.DataFrame:
    """A table with the encoding's columns, parsed but not encoded; or an array."""
    if not isinstance(source, str | os.PathLike):
        if encoding and hasattr(source, "columns"):
            return _parse(files.read_raw(source, ReadOptions()), encoding, "")
        return source
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path of the input.")
    if path.suffix.lower() == ".npy":
        with files.explaining_errors(path):
            return np.load(path)
    if not path.name.lower().endswith(SUFFIXES):
        files.refuse_other_formats(path)
        raise InputError(f"{path} cannot be read. Save it as .npy, or {ADVICE}")
    options = ReadOptions(header=header, decimal=cells.decimal_separator(decimal))
    if encoding:
        return _read_file(path, encoding, file_format, options)
    # The model was trained on arrays, whose features have only their order.
    table = files.read_raw(path, options)
    refuse_spaced_columns(table)
    in_order = [Column(name) for name in table.columns if name.casefold() != "label"]
    return encode(in_order, _read_file(path, in_order, FileFormat(), options))


def _read_file(
    path: Path, encoding: Sequence[Column], trained: FileFormat, options: ReadOptions
) -> pd.DataFrame:
    header = options.header
    wanted = [column.name for column in encoding]
    text = [column.name for column in encoding if column.categories is not None]
    if header is None and trained.width:
        header = False
    elif header is None and all(name.replace(".", "").isdigit() for name in wanted):
        header = True

    def read(separator: str) -> pd.DataFrame:
        table = files.read_raw(path, ReadOptions(wanted, text, header, separator))
        if header is False:
            table = table._replace(columns=_names_by_position(table, trained, wanted))
        return _parse(table, encoding, separator)

    return with_trained_decimal(read, path, trained, options.decimal)


def with_trained_decimal(
    read: Callable[[str], Read], path: Path, trained: FileFormat, given: str
) -> Read:
    """A file that can be read with the training file's decimal separator is read with it."""
    # A training file's decimal comma says nothing of the text in another kind of file.
    carries_over = trained.decimal == "." or format_of(path) not in files.TYPED_READERS
    if trained.decimal and not given and carries_over:
        with contextlib.suppress(InputError):
            return read(trained.decimal)
    return read(given)


def _parse(table: RawTable, encoding: Sequence[Column], decimal: str) -> pd.DataFrame:
    parser = ColumnParser(table, decimal)
    features, _ = parse_features(parser, encoding, {})
    parser.raise_problems()
    refuse(table.name, parser.doubts, {})
    rows = table.frame.index
    if len(rows) and (blank := rows[-1] - rows[0] + 1 - len(rows)):
        warn(f"{table.name} has {blank:,} blank rows among the others, which get no answer.")
    return features


def parse_features(
    parser: ColumnParser, encoding: Sequence[Column], targets: Mapping[int, Column]
) -> tuple[pd.DataFrame, dict[int, pd.Series]]:
    """The encoding's columns, and the numbers at the positions of `targets`."""
    table, wanted = parser.table, [column.name for column in encoding]
    positions: list[int] = []
    in_table, in_training = Counter(table.columns), Counter(wanted)
    for name in wanted:  # Columns that share a name are told apart by their order.
        if in_table[name] == in_training[name] > 1:
            namesakes = {i for i, other in enumerate(table.columns) if other == name}
            positions.append(min(namesakes - set(positions)))
        else:
            positions.append(parser.find(name, "a feature in training"))
    parser.raise_problems()
    columns = dict(zip(positions, encoding, strict=True))
    parsed = parser.parse(columns | dict(targets))
    for i, column in columns.items():
        if column.categories is None and column.fill is None:
            parser.reject(i, parsed[i].isna(), "This folder has no value to fill it with.")
    features = pd.concat([parsed[i] for i in positions], axis=1).set_axis(wanted, axis=1)
    return features, {i: parsed[i] for i in targets}


def _names_by_position(table: RawTable, trained: FileFormat, wanted: list[str]) -> list[str]:
    """Without a header, only a file's width tells whether it has the target's column."""
    width = len(table.columns)
    if not trained.width:  # Then it has just the features, in their order.
        return wanted if width == len(wanted) else table.columns
    names = [str(i + 1) for i in range(trained.width)]
    if width == trained.width - np.size(trained.target):
        names = np.delete(names, trained.target).tolist()
    elif width != trained.width:
        refuse_spaced_columns(table)
        raise InputError(
            f"{table.name} has {width} columns and no header. Give it the training file's "
            f"{trained.width}, or all of them but the target."
        )
    return names
