"""Parsing a table's columns as numbers or as categories. All problems are reported at once."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.tables import cells, format_of
from jaxdrop.data.tables.encoding import is_categorical
from jaxdrop.data.tables.raw import RawTable
from jaxdrop.errors import InputError, suggest

_SHOWN_PROBLEMS = 20
_BOUND = r"[<>≤≥~]=?\s*[-\d.,]+$"


class ColumnParser:
    """Parses columns, which it knows by position, and collects what is wrong with them."""

    def __init__(self, table: RawTable, decimal: str) -> None:
        self.table = table
        self.decimal = decimal  # If it is "", `parse` may find it.
        self.problems: list[str] = []
        self._positions: dict[str, list[int]] = {}
        for i, name in enumerate(table.columns):
            self._positions.setdefault(name.casefold(), []).append(i)

    def find(self, name: str, role: str) -> int:
        """The column's position; or -1, and a problem is noted."""
        names = self.table.columns
        found = self._positions.get(name.strip().casefold(), [])
        if role != "label_column":  # Two spellings of the target would leak it.
            found = [i for i in found if names[i] == name] or found
        if len(found) == 1:
            return found[0]
        if found:
            self.problems.append(f"It has {len(found)} columns named {name!r}. Keep one.")
        else:
            # Only problems that are shown get a suggestion, which is slow in a wide table.
            shown = len(self.problems) < _SHOWN_PROBLEMS
            remedy = suggest(name, filter(None, names)) if shown else ""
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
        if self.problems:
            refuse_spaced_columns(self.table)
        lines = self.problems[:_SHOWN_PROBLEMS]
        if len(self.problems) > _SHOWN_PROBLEMS:
            lines.append(f"And {len(self.problems) - _SHOWN_PROBLEMS} more.")
        if lines:
            separator = "\n  " if len(lines) > 1 else " "
            raise InputError(separator.join([f"{self.table.name}:", *lines]))

    def parse(
        self,
        positions: Collection[int],
        numeric: Collection[int],
        text: Mapping[int, Collection[str] | None],
    ) -> dict[int, pd.Series]:
        """Each column as numbers or as categories. The `numeric` and `text` ones have no choice.

        `text` gives the categories that a column had in training, if that is past.
        """
        frame = self.table.frame
        parsed, numerals, typed = {}, {}, {}
        for i in positions:
            if i not in numeric and (i in text or self._holds_categories(i)):
                parsed[i] = cells.as_text(frame[i], text.get(i))
            elif frame[i].dtype.kind in "biuf":
                parsed[i] = _as_numpy_numbers(frame[i])
            else:
                numerals[i] = cells.normalise(frame[i])
                typed[i] = cells.are_typed_numbers(frame[i])
        # A typed number has no separator: it neither shows the table's, nor is read with it.
        decimal = self._choose_decimal({i: numerals[i].mask(typed[i], "") for i in numerals})
        for i in positions:
            if i in numerals:
                why = "The rest of it is numbers. Correct the cell, or empty it. "
                why += "If all are codes, name the column in --text_columns."
                if i in numeric and cells.are_words(numerals[i]).all():
                    why = "This task needs numbers. For classes, use --task=classification."
                self.reject(i, cells.are_words(numerals[i]), why)
                parsed[i] = cells.as_numbers(numerals[i], decimal)
                if decimal == "," and typed[i].any():
                    parsed[i] = parsed[i].mask(typed[i], cells.as_numbers(numerals[i], "."))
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
        kinds = text[cells.are_words(text)]
        numbers = (text != "").sum() - len(kinds)
        # Among many numbers, <0.5 or a few words like "trace" stand for numbers too.
        if numbers > 10 and words and (kinds.str.match(_BOUND).all() or len(kinds) <= 5):
            return False
        # Among a few numbers, a word that recurs is one more level, as "3+" or "none" is.
        is_none = pd.Series(values).astype("str").str.strip().str.lower() == "none"
        if numbers <= 10 and words + is_none.to_numpy()[codes].sum() > 2:
            return True
        return words > max(filled / 10, 2) or (words > 0 and words >= filled / 2)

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


def refuse_spaced_columns(table: RawTable) -> None:
    """Names the cause where a table is being refused because it was split at the wrong places."""
    is_csv = table.delimiter and format_of(Path(table.name)) not in (".data", ".test")
    if not is_csv or table.frame[0].dtype != "str":
        return
    first = table.frame[0].dropna().str.strip()
    several_cells = r"\S+\s+\S" if len(table.columns) == 1 else r"[-\d.]+\s+[-\d.]+\s+\S"
    if first.str.match(several_cells).mean() > 0.9:
        raise InputError(
            f"The columns of {table.name} seem to be separated by spaces. Give it the suffix "
            ".data, which is read so, or separate them by commas."
        )


def _as_numpy_numbers(numbers: pd.Series) -> pd.Series:
    """As a NumPy type that holds them exactly: float32 or smaller, else float64."""
    if isinstance(numbers.dtype, np.dtype) and np.can_cast(numbers.dtype, np.float32):
        return numbers.astype(np.uint8) if numbers.dtype == bool else numbers
    return numbers.astype(np.float64)
