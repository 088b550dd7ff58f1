"""A table's columns as features: gaps filled and text one-hot encoded, by the training rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.errors import listed, warn

_MEDIAN_SAMPLE = 20_000
_BLOCK_VALUES = 1_000_000


class Spelling(NamedTuple):
    """How a column's cells are written. New rows are read in the same way.

    Attributes:
        gaps, zeros: The spellings of a missing value, beside the usual ones; and of zero.
        units: Those that a number may have. They are left off.
        dates: The format of dates, which become numbers of days.
        capitals: Whether they are "kept" in text, "ignored", or ignored only in "words".
    """

    gaps: tuple[str, ...] = ()
    zeros: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    dates: str = ""
    capitals: str = "words"


class Column(NamedTuple):
    """Numbers, whose gaps take `fill`; or text, with a feature for each of its `categories`.

    A gap in text is the category "". A value that is no category gets zeros.
    """

    name: str
    fill: float | None = None
    categories: tuple[str, ...] | None = None
    spelling: Spelling = Spelling()

    @property
    def features(self) -> list[str]:
        if self.categories is None:
            return [self.name]
        return [f"{self.name}={value}" for value in self.categories]

    def with_gaps(self, gaps: Sequence[str]) -> "Column":
        return self._replace(spelling=self.spelling._replace(gaps=(*self.spelling.gaps, *gaps)))


class FileFormat(NamedTuple):
    """What a training file showed that a file of new rows may leave open."""

    decimal: str = ""  # Its decimal separator, if it showed one.
    width: int = 0  # If it had no header, the number of its columns,
    target: int | tuple[int, ...] = 0  # and the target's position, or those of several.


def is_categorical(cells: pd.Series) -> bool:
    return cells.dtype == "category"


def fit_encoding(
    unfitted: Sequence[Column], table: pd.DataFrame, rows: np.ndarray
) -> tuple[Column, ...]:
    """Gives each of a table's columns the categories, or the median, of these rows."""
    columns = []
    for column, (_, cells) in zip(unfitted, table.items(), strict=True):
        if is_categorical(cells):
            counts = cells.iloc[rows].value_counts(sort=False)
            common = counts[counts > 0].nlargest(limits.CATEGORIES).index
            columns.append(column._replace(categories=tuple(sorted(common))))
        else:
            # Where only new rows can have gaps, some of a large table's rows will do.
            stride = 1 if cells.hasnans else len(rows) // _MEDIAN_SAMPLE + 1
            values = cells.to_numpy()[rows[::stride]]
            values = values[~np.isnan(values)]
            columns.append(column._replace(fill=float(np.median(values)) if len(values) else 0.0))
    return tuple(columns)


def encode(
    encoding: Sequence[Column], table: pd.DataFrame, rows: np.ndarray | None = None
) -> np.ndarray:
    """`[rows, features]`. The table has the encoding's columns, in its order."""
    rows = np.arange(len(table)) if rows is None else rows
    width = sum(len(column.features) for column in encoding)
    limits.check(len(rows) * width, limits.DATA_VALUES, "feature values", "Leave text columns out.")
    dtype = np.float64 if (table.dtypes == "float64").any() else np.float32
    x = np.empty((len(rows), width), dtype)
    values = [_numbers_or_codes(column, table.iloc[:, i]) for i, column in enumerate(encoding)]
    # A block of rows at a time, in the table's order, stays in the cache while it is transposed.
    for block in np.array_split(np.argsort(rows), len(rows) * width // _BLOCK_VALUES + 1):
        features, taken = [], rows[block]
        for column, cells in zip(encoding, values, strict=True):
            if column.categories is None:
                features.append(cells[taken])
            else:
                features.append(np.arange(len(column.categories))[:, None] == cells[taken])
        x[block] = np.vstack(features).T
    return x


def _numbers_or_codes(column: Column, cells: pd.Series) -> np.ndarray:
    """Numbers without gaps; or each cell's index among the categories, -1 if it is none."""
    if column.categories is not None:
        return cells.cat.set_categories(column.categories).cat.codes.to_numpy()
    values = cells.to_numpy()
    if column.fill is None or not cells.hasnans:
        return values
    return np.where(np.isnan(values), column.fill or 0.0, values)


def warn_of_gaps(encoding: Sequence[Column], table: pd.DataFrame) -> None:
    for column, (_, cells) in zip(encoding, table.items(), strict=True):
        if column.categories is None:
            odd, kind = cells.isna(), "empty cell"
            fate = f", filled with {column.fill or 0:g}"
        else:
            odd, kind = ~cells.isin(column.categories), "unseen value"
            unseen = listed(map(repr, cells[odd].unique()))
            fate = f" ({unseen}), counted as no category"
        if count := int(odd.sum()):
            warn(f"Column {column.name!r} has {count:,} {kind}{'s' * (count > 1)}{fate}.")
