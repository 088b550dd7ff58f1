"""A table's columns as features: gaps filled and text one-hot encoded, by the training rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdrop import limits
from jaxdrop.errors import listed, warn

if TYPE_CHECKING:
    import pandas as pd


_SAMPLE = 20_000
_BLOCK_VALUES = 1_000_000


class Column(NamedTuple):
    """Numbers, whose gaps take `fill`; or text, with a feature for each of its `categories`.

    A gap in text is the category "". A value that is no category gets zeros.
    """

    name: str
    fill: float | None = None
    categories: tuple[str, ...] | None = None

    @property
    def features(self) -> list[str]:
        if self.categories is None:
            return [self.name]
        return [f"{self.name}={value}" for value in self.categories]


class Reading(NamedTuple):
    """What a training file showed that a file of new rows may leave open.

    Attributes:
        decimal: Its decimal mark, or "".
        width, target: If it had no header, the number of its columns, and the target's from 0.
    """

    decimal: str = ""
    width: int = 0
    target: int = 0


def is_text(cells: pd.Series) -> bool:
    return cells.dtype == "category"


def fit_encoding(table: pd.DataFrame, rows: np.ndarray) -> tuple[Column, ...]:
    columns = []
    for name, cells in table.items():
        if is_text(cells):
            counts = cells.iloc[rows].value_counts(sort=False).sort_index(key=lambda i: i.map(str))
            common = counts[counts > 0].nlargest(limits.CATEGORIES).index
            columns.append(Column(name, categories=tuple(sorted(common))))
        else:
            # Where only new rows can have gaps, some of a large table's rows will do.
            values = cells.to_numpy()[rows[:: 1 if cells.hasnans else len(rows) // _SAMPLE + 1]]
            values = values[~np.isnan(values)]
            columns.append(Column(name, fill=float(np.median(values)) if len(values) else 0.0))
    return tuple(columns)


def encode(
    encoding: Sequence[Column], table: pd.DataFrame, rows: np.ndarray | None = None
) -> np.ndarray:
    """`[rows, features]`. The table has the encoding's columns, in its order."""
    rows = np.arange(len(table)) if rows is None else rows
    width = sum(len(column.features) for column in encoding)
    limits.check(len(rows) * width, limits.DATA_VALUES, "feature values", "Leave text columns out.")
    x = np.empty(
        (len(rows), width), np.float64 if (table.dtypes == "float64").any() else np.float32
    )
    readers = [
        _reader(column, cells) for column, (_, cells) in zip(encoding, table.items(), strict=True)
    ]
    # A block of rows at a time, in the table's order, stays in the cache while it is transposed.
    for places in np.array_split(np.argsort(rows), len(rows) * width // _BLOCK_VALUES + 1):
        own = rows[places]
        x[places] = np.vstack([read(own) for read in readers]).T
    return x


def _reader(column: Column, cells: pd.Series) -> Callable[[np.ndarray], np.ndarray]:
    """From row numbers to `[features, rows]`."""
    if column.categories is not None:
        one_hot, codes = _one_hot(column, cells.cat.categories).T, cells.cat.codes.to_numpy()
        return lambda rows: one_hot[:, codes[rows]]
    values = cells.to_numpy()
    if column.fill is None or not cells.hasnans:
        return values.take
    return lambda rows: np.where(np.isnan(own := values[rows]), column.fill or 0.0, own)


def warn_of_gaps(encoding: Sequence[Column], table: pd.DataFrame) -> None:
    for column, (_, cells) in zip(encoding, table.items(), strict=True):
        if column.categories is None:
            odd, found = cells.isna(), f"empty cells, filled with {column.fill or 0:g}"
        else:
            odd = ~cells.isin(column.categories)
            found = f"unseen values ({listed(map(repr, cells[odd].unique()))}), ignored"
        if odd.any():
            warn(f"Column {column.name!r} has {odd.sum():,} {found}.")


def _one_hot(column: Column, values: Sequence[str]) -> np.ndarray:
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(
        categories=[list(column.categories or ())],
        handle_unknown="ignore",
        sparse_output=False,
        dtype=bool,
    )
    return encoder.fit_transform(np.array(values, object)[:, None])
