"""The columns that a trained model needs, found by name and read as they were in training."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import pandas as pd

from jaxdrop.data.tables.columns import Reader, mark_of
from jaxdrop.data.tables.encoding import Column, Reading
from jaxdrop.data.tables.files import Sheet, read_sheet
from jaxdrop.errors import InputError, warn


def new_rows(
    source: Any,
    encoding: Sequence[Column],
    trained: Reading = Reading(),  # noqa: B008
    header: bool | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """A file that can be read with the training file's decimal mark is read with it."""
    is_text = not isinstance(source, pd.DataFrame) and source.suffix.lower() not in (
        ".xlsx",
        ".parquet",
    )
    if header is None and trained.width:
        header = False
    elif header is None and all(column.name.replace(".", "").isdigit() for column in encoding):
        header = True
    if is_text and trained.decimal and not decimal:
        with contextlib.suppress(InputError):
            return _read(source, encoding, trained, header, trained.decimal)
    return _read(source, encoding, trained, header, mark_of(decimal))


def _read(
    source: Any, encoding: Sequence[Column], trained: Reading, header: bool | None, mark: str
) -> pd.DataFrame:
    wanted = [column.name for column in encoding]
    text = [column.name for column in encoding if column.categories is not None]
    sheet = read_sheet(source, wanted, text, header, mark)
    if header is False and not isinstance(source, pd.DataFrame):
        sheet = _numbered_as_in_training(sheet, trained, wanted)
    reader, frame = Reader(sheet, mark), sheet.frame
    places: list[Any] = []
    for name in wanted:  # Columns that share a name are told apart by their order.
        same = [i for i, own in enumerate(sheet.names) if own == name]
        repeated = len(same) == wanted.count(name) > 1
        places.append(
            min(set(same) - set(places))
            if repeated
            else reader.position(name, "a feature in training")
        )
    reader.finish()
    numeric = [i for i, column in zip(places, encoding, strict=True) if column.categories is None]
    found = reader.read(places, numeric, places)
    for i, column in zip(places, encoding, strict=True):
        if column.categories is None and column.fill is None:
            reader.check(i, found[i].isna(), "This folder has no value to fill it with.")
    reader.finish()
    if len(frame) and (blank := frame.index[-1] - frame.index[0] + 1 - len(frame)):
        warn(f"{sheet.name} has {blank:,} blank rows among the others, which get no answer.")
    return pd.concat([found[i] for i in places], axis=1).set_axis(wanted, axis=1)


def _numbered_as_in_training(sheet: Sheet, trained: Reading, wanted: Sequence[str]) -> Sheet:
    """Without a header, only a file's width tells whether it has the target's column."""
    width = len(sheet.names)
    if not trained.width:  # Then it has just the features, in their order.
        return dataclasses.replace(sheet, names=list(wanted)) if width == len(wanted) else sheet
    names = [
        str(i + 1) for i in range(trained.width) if width == trained.width or i != trained.target
    ]
    if len(names) != width:
        raise InputError(
            f"{sheet.name} has {width} columns and no header. Give it the training file's "
            f"{trained.width}, or all of them but the target."
        )
    return dataclasses.replace(sheet, names=names)
