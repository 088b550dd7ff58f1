"""Parsing a table's columns as numbers or as categories. All problems are reported at once."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.tables import cells
from jaxdrop.data.tables.encoding import is_categorical
from jaxdrop.data.tables.files import RawTable
from jaxdrop.errors import InputError, suggest, warn

_SHOWN_PROBLEMS = 20


class ColumnParser:
    """Parses columns, which it knows by position, and collects what is wrong with them."""

    def __init__(self, table: RawTable, decimal: str) -> None:
        self.table = table
        self.decimal = decimal  # If it is "", `parse` may find it.
        self.problems: list[str] = []

    def find(self, name: str, role: str) -> int:
        """The column's position; or -1, and a problem is noted."""
        names = self.table.columns
        found = [i for i, other in enumerate(names) if other.casefold() == name.strip().casefold()]
        if role != "label_column":  # Two spellings of the target would leak it.
            found = [i for i in found if names[i] == name] or found
        if len(found) == 1:
            return found[0]
        if found:
            self.problems.append(f"It has {len(found)} columns named {name!r}. Keep one.")
        else:
            remedy = suggest(name, filter(None, names))
            self.problems.append(f"It has no column named {name!r} ({role}). {remedy}")
        return -1

    def reject(self, i: int, bad: pd.Series, why: str) -> None:
        if bad.any():
            row, more = bad.idxmax(), bad.sum() - 1
            cell = self.table.frame[i][row]
            content = "is empty" if pd.isna(cell) or cell == "" else f"holds {str(cell).strip()!r}"
            others = f" (and {more:,} more rows)" if more else ""
            name = self.table.columns[i] or str(i + 1)
            self.problems.append(f"row {row}, column {name!r} {content}{others}. {why}")

    def raise_problems(self) -> None:
        lines = self.problems[:_SHOWN_PROBLEMS]
        if len(self.problems) > _SHOWN_PROBLEMS:
            lines.append(f"And {len(self.problems) - _SHOWN_PROBLEMS} more.")
        if lines:
            separator = "\n  " if len(lines) > 1 else " "
            raise InputError(separator.join([f"{self.table.name}:", *lines]))

    def parse(
        self, positions: Collection[int], numeric: Collection[int], text: Collection[int]
    ) -> dict[int, pd.Series]:
        """Each column as numbers or as categories. The `numeric` and `text` ones have no choice."""
        frame = self.table.frame
        parsed, numerals = {}, {}
        for i in positions:
            if i not in numeric and (i in text or self._holds_categories(i)):
                parsed[i] = cells.as_categories(frame[i])
            elif frame[i].dtype.kind in "biuf":
                parsed[i] = _as_numpy_numbers(frame[i])
            else:
                numerals[i] = cells.normalise(frame[i])
        decimal = self._choose_decimal(numerals)
        for i in positions:
            if i in numerals:
                why = "The rest of it is numbers. Correct the cell, or empty it."
                self.reject(i, cells.are_words(numerals[i]), why)
                parsed[i] = cells.as_numbers(numerals[i], decimal)
            if parsed[i].dtype.kind == "f":
                why = "Give a finite number, or empty the cell."
                self.reject(i, parsed[i].abs() > limits.LARGEST, why)
        return {i: parsed[i] for i in positions}

    def _holds_categories(self, i: int) -> bool:
        """A word or two among numbers is a slip. Many are categories, such as "5 or more"."""
        column = self.table.frame[i]
        if column.dtype.kind in "biuf" or is_categorical(column):
            return is_categorical(column)
        codes, values = pd.factorize(column, use_na_sentinel=False)
        text = cells.normalise(pd.Series(values))
        is_word = cells.are_words(text).to_numpy()[codes]
        words, filled = is_word.sum(), (text != "").to_numpy()[codes].sum()
        if max(filled / 10, 2) < words < filled / 2:
            name, row = self.table.columns[i], column.index[is_word.argmax()]
            warn(f"Column {name!r} is mostly numbers, but read as text: see row {row}.")
            return True
        return words > 0 and words >= filled / 2

    def _choose_decimal(self, numerals: dict[int, pd.Series]) -> str:
        seen = set(self.decimal) or set(self.table.decimal) | cells.decimals_in(numerals.values())
        decimal, other = (",", ".") if seen == {","} else (".", ",")
        for i, text in numerals.items():
            misfits = cells.are_numbers(text, other) & ~cells.are_numbers(text, decimal)
            self.reject(i, misfits, "Other cells have another decimal mark. Use one mark.")
            if not seen:
                # Where semicolons separate the cells, a point often groups thousands.
                either = "[.,]" if self.table.delimiter == ";" else ","
                unsure = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}{either}\d{{3}}")
                why = "Its mark may be a decimal one, or group thousands."
                self.reject(i, unsure, f"{why} Say which with --decimal=point or --decimal=comma.")
        self.decimal = decimal if seen else ""
        return decimal


def _as_numpy_numbers(numbers: pd.Series) -> pd.Series:
    """As a NumPy type that holds them exactly: float32 or smaller, else float64."""
    if isinstance(numbers.dtype, np.dtype) and np.can_cast(numbers.dtype, np.float32):
        return numbers.astype(np.uint8) if numbers.dtype == bool else numbers
    return numbers.astype(np.float64)
