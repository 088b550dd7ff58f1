"""Parsing a table's columns, for training and new rows alike. All problems are named at once."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.choices import DECIMALS
from jaxdrop.data.doubts import Doubt, Given, questions
from jaxdrop.data.tables import cells, dates, format_of
from jaxdrop.data.tables.encoding import Column, Spelling
from jaxdrop.data.tables.raw import RawTable
from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError, suggest

_SHOWN_PROBLEMS = 20


class ColumnParser:
    """Parses columns, which it knows by position.

    It collects `problems`, for which the file has to be mended, and `doubts`, which a flag settles.
    """

    def __init__(self, table: RawTable, decimal: str) -> None:
        self.table = table
        self.decimal = decimal  # If it is "", `parse` may find it.
        self.problems: list[str] = []
        self.doubts: list[Doubt] = []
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

    def find_all(self, name: str, role: str) -> list[int]:
        """A role holds for all the columns of one name."""
        namesakes = [i for i, other in enumerate(self.table.columns) if other == name]
        return namesakes or [self.find(name, role)]

    def reject(self, i: int, bad: pd.Series, why: str) -> None:
        if bad.any():
            row, more = bad.idxmax(), bad.sum() - 1
            cell = self.table.frame[i][row]
            content = "is empty" if pd.isna(cell) or cell == "" else f"holds {str(cell).strip()!r}"
            others = f" (and {more:,} more rows)" if more else ""
            name = self.table.columns[i] or str(i + 1)
            self.problems.append(f"row {row}, column {name!r} {content}{others}. {why}")

    def raise_problems(self, given: Given | None = None) -> None:
        """With the doubts so far, so that one attempt can mend all."""
        if not self.problems:
            return
        refuse_spaced_columns(self.table)
        lines = self.problems[:_SHOWN_PROBLEMS]
        if len(self.problems) > _SHOWN_PROBLEMS:
            lines.append(f"And {len(self.problems) - _SHOWN_PROBLEMS} more.")
        separator = "\n  " if len(lines) > 1 else " "
        message = separator.join([f"{self.table.name}:", *lines])
        if self.doubts:
            message = f"{questions(self.table.name, self.doubts, given or {})}\nAlso, in {message}"
        raise InputError(message)

    def parse(self, columns: Mapping[int, Column]) -> dict[int, pd.Series]:
        """Each column as numbers or as categories, under its name."""
        parsed, numerals = {}, {}
        for i, column in columns.items():
            raw, spelling = self.table.frame[i], column.spelling
            if column.categories is not None:
                parsed[i] = cells.as_text(raw, spelling, column.categories or None)
            elif spelling.dates:
                parsed[i] = self._days(i, spelling)
            elif raw.dtype.kind in "biuf":
                parsed[i] = _as_numpy_numbers(raw)
            else:
                numerals[i] = self._numerals(i, spelling)
        # A typed number has no separator: it neither shows the table's, nor is read with it.
        typed = {i: cells.are_typed_numbers(self.table.frame[i]) for i in numerals}
        decimal = self._choose_decimal({i: numerals[i].mask(typed[i], "") for i in numerals})
        for i, text in numerals.items():
            parsed[i] = cells.as_numbers(text, decimal)
            if decimal == "," and typed[i].any():
                parsed[i] = parsed[i].mask(typed[i], cells.as_numbers(text, "."))
        for i, column in columns.items():
            if column.categories is None:
                parsed[i] = _without_codes(parsed[i], column.spelling.gaps)
            if parsed[i].dtype.kind == "f":
                why = "Give a finite number, or empty the cell."
                self.reject(i, parsed[i].abs() > limits.LARGEST, why)
        return {i: parsed[i].rename(column.name) for i, column in columns.items()}

    def _days(self, i: int, spelling: Spelling) -> pd.Series:
        text = cells.normalise(self.table.frame[i], spelling.gaps)
        days = dates.as_days(text, spelling.dates)
        why = "That is no date like the others. Write it like 2024-01-31, or empty the cell."
        self.reject(i, days.isna() & (text != ""), why)
        return days

    def _numerals(self, i: int, spelling: Spelling) -> pd.Series:
        """The cells as text that holds bare numbers."""
        text = cells.normalise(self.table.frame[i], spelling.gaps)
        text = text.mask(text.isin(spelling.zeros), "0")
        for unit in spelling.units:
            bare = cells.without_unit(text, unit)
            text = bare.where((bare != "") & ~cells.are_words(bare), text)
        why = "A number is needed there. Correct the cell, or empty it."
        if (words := cells.are_words(text)).all():
            why = (
                "Numbers are needed there. If it is a target of classes, use --task=classification."
            )
        elif words.any() and dates.are_written(self.table.columns[i], text[words]):
            why = "Those dates can be read in two ways, or in none. Write them like 2024-01-31."
        self.reject(i, words, why)
        return text

    def _choose_decimal(self, numerals: dict[int, pd.Series]) -> str:
        seen = set(self.decimal) or set(self.table.decimal) | cells.decimals_in(numerals.values())
        decimal, other = (",", ".") if seen == {","} else (".", ",")
        # Where semicolons separate the cells, a point often groups thousands.
        either = "[.,]" if self.table.delimiter == ";" else ","
        unsure: list[tuple] = []
        for i, text in numerals.items():
            misfits = cells.are_numbers(text, other) & ~cells.are_numbers(text, decimal)
            self.reject(i, misfits, "Other cells have another decimal mark. Use one mark.")
            if not seen:
                found = text[text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}{either}\d{{3}}")]
                unsure += [(self.table.columns[i], *cell) for cell in found.head(1).items()]
        for name, row, cell in unsure[:1]:
            finding = f"holds {cell!r}, whose mark may group thousands"
            answers = {f"decimal={mark}": f"the decimal mark is a {mark}" for mark in DECIMALS}
            self.doubts.append(Doubt((name,), finding, answers, row=row))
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


def _without_codes(numbers: pd.Series, gaps: tuple[str, ...]) -> pd.Series:
    """A gap that is spelt as a number is one however the cell writes it: -9999 or -9999.0."""
    if not (codes := [float(gap) for gap in gaps if is_number(gap)]):
        return numbers
    is_gap = numbers.isin(np.array(codes, np.float32 if numbers.dtype == np.float32 else float))
    return numbers.astype(np.float64).mask(is_gap) if is_gap.any() else numbers
