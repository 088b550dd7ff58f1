"""A table's columns as features: gaps filled and text one-hot encoded, by the training rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdrop import limits
from jaxdrop.errors import listed, warn

if TYPE_CHECKING:
    import pandas as pd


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
            values = cells.to_numpy()[rows]
            values = values[~np.isnan(values)]
            columns.append(Column(name, fill=float(np.median(values)) if len(values) else 0.0))
    return tuple(columns)


def encode(
    encoding: Sequence[Column],
    table: pd.DataFrame,
    rows: np.ndarray | slice = slice(None),
    *,
    warn_of_gaps: bool = False,
) -> np.ndarray:
    """`[rows, features]`. The table has the encoding's columns, in its order."""
    count = len(np.arange(len(table))[rows])
    width = sum(len(column.features) for column in encoding)
    limits.check(count * width, limits.DATA_VALUES, "feature values", "Leave text columns out.")
    x = np.empty((count, width), np.float64 if (table.dtypes == "float64").any() else np.float32)
    start = 0
    for column, (_, cells) in zip(encoding, table.items(), strict=True):
        block = x[:, start : start + len(column.features)]
        start += block.shape[1]
        if column.categories is None:
            values = cells.to_numpy()[rows]
            odd = np.isnan(values)
            block[:, 0] = np.where(odd, np.nan if column.fill is None else column.fill, values)
            found = f"empty cells, filled with {column.fill or 0:g}"
        else:
            block[:] = _one_hot(column, cells.cat.categories)[cells.cat.codes.to_numpy()[rows]]
            odd = ~block.any(axis=1)
            found = f"unseen values ({listed(map(repr, cells.iloc[rows][odd].unique()))}), ignored"
        if warn_of_gaps and odd.any() and (column.fill is not None or column.categories):
            warn(f"Column {column.name!r} has {odd.sum():,} {found}.")
    return x


def _one_hot(column: Column, values: Sequence[str]) -> np.ndarray:
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(
        categories=[list(column.categories or ())],
        handle_unknown="ignore",
        sparse_output=False,
        dtype=bool,
    )
    return encoder.fit_transform(np.array(values, object)[:, None])
