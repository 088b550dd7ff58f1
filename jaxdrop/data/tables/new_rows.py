"""The columns that a trained model needs, found by name and read as they were in training."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxdrop.data.tables import SUFFIXES, cells, files
from jaxdrop.data.tables.columns import ColumnParser
from jaxdrop.data.tables.encoding import Column, FileFormat, encode
from jaxdrop.errors import InputError, warn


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
            return _parse(files.read_raw(source, files.ReadOptions()), encoding, "")
        return source
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path of the input.")
    if path.suffix.lower() == ".npy":
        with files.explaining_errors(path):
            return np.load(path)
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"{path} cannot be read. Save it as .csv, .parquet, .xlsx or .npy.")
    options = files.ReadOptions(header=header, decimal=cells.decimal_separator(decimal))
    if encoding:
        return _read_file(path, encoding, file_format, options)
    # The model was trained on arrays, whose features have only their order.
    names = files.read_raw(path, options._replace(decimal="")).columns
    in_order = [Column(name) for name in names if name.casefold() != "label"]
    return encode(in_order, _read_file(path, in_order, FileFormat(), options))


def _read_file(
    path: Path, encoding: Sequence[Column], trained: FileFormat, options: files.ReadOptions
) -> pd.DataFrame:
    """A file that can be read with the training file's decimal separator is read with it."""
    header = options.header
    wanted = [column.name for column in encoding]
    text = [column.name for column in encoding if column.categories is not None]
    if header is None and trained.width:
        header = False
    elif header is None and all(name.replace(".", "").isdigit() for name in wanted):
        header = True

    def read(separator: str) -> pd.DataFrame:
        table = files.read_raw(path, files.ReadOptions(wanted, text, header, separator))
        if header is False:
            table = table._replace(columns=_names_by_position(table, trained, wanted))
        return _parse(table, encoding, separator)

    if trained.decimal and not options.decimal and path.suffix.lower() not in (".xlsx", ".parquet"):
        with contextlib.suppress(InputError):
            return read(trained.decimal)
    return read(options.decimal)


def _parse(table: files.RawTable, encoding: Sequence[Column], decimal: str) -> pd.DataFrame:
    parser, wanted = ColumnParser(table, decimal), [column.name for column in encoding]
    positions: list[int] = []
    for name in wanted:  # Columns that share a name are told apart by their order.
        if table.columns.count(name) == wanted.count(name) > 1:
            namesakes = {i for i, other in enumerate(table.columns) if other == name}
            positions.append(min(namesakes - set(positions)))
        else:
            positions.append(parser.find(name, "a feature in training"))
    parser.raise_problems()
    numeric = {i: c for i, c in zip(positions, encoding, strict=True) if c.categories is None}
    parsed = parser.parse(positions, numeric, text=positions)
    for i, column in numeric.items():
        if column.fill is None:
            parser.reject(i, parsed[i].isna(), "This folder has no value to fill it with.")
    parser.raise_problems()
    rows = table.frame.index
    if len(rows) and (blank := rows[-1] - rows[0] + 1 - len(rows)):
        warn(f"{table.name} has {blank:,} blank rows among the others, which get no answer.")
    return pd.concat([parsed[i] for i in positions], axis=1).set_axis(wanted, axis=1)


def _names_by_position(table: files.RawTable, trained: FileFormat, wanted: list[str]) -> list[str]:
    """Without a header, only a file's width tells whether it has the target's column."""
    width = len(table.columns)
    if not trained.width:  # Then it has just the features, in their order.
        return wanted if width == len(wanted) else table.columns
    names = [str(i + 1) for i in range(trained.width)]
    if width == trained.width - 1:
        del names[trained.target]
    elif width != trained.width:
        raise InputError(
            f"{table.name} has {width} columns and no header. Give it the training file's "
            f"{trained.width}, or all of them but the target."
        )
    return names
