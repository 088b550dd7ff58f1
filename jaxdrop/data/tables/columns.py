"""Reading a sheet's columns as numbers or as categories. All problems are reported at once."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.choices import DECIMALS
from jaxdrop.data.tables import cells
from jaxdrop.data.tables.encoding import is_text
from jaxdrop.data.tables.files import Sheet
from jaxdrop.errors import InputError, check_choice, suggest, warn

_SHOWN_PROBLEMS = 20


class Reader:
    """Reads a sheet's columns, and collects what is wrong with them."""

    def __init__(self, sheet: Sheet, mark: str) -> None:
        self.sheet, self.mark = sheet, mark  # If it is not given, `read` may find it.
        self.problems: list[str] = []

    def position(self, name: str, role: str) -> int | None:
        names = self.sheet.names
        found = [i for i, own in enumerate(names) if own.casefold() == name.strip().casefold()]
        found = [i for i in found if names[i] == name and role != "label_column"] or found
        if len(found) == 1:
            return found[0]
        self.problems.append(
            f"It has {len(found)} columns named {name!r}. Keep one."
            if found
            else f"It has no column named {name!r} ({role}). {suggest(name, filter(None, names))}"
        )
        return None

    def check(self, i: int, bad: pd.Series, why: str) -> None:
        if bad.any():
            row, more = bad.idxmax(), bad.sum() - 1
            cell = self.sheet.frame[i][row]
            content = "is empty" if pd.isna(cell) or cell == "" else f"holds {str(cell).strip()!r}"
            others = f" (and {more:,} more rows)" if more else ""
            name = self.sheet.names[i] or str(i + 1)
            self.problems.append(f"row {row}, column {name!r} {content}{others}. {why}")

    def finish(self) -> None:
        if problems := self.problems[:_SHOWN_PROBLEMS]:
            more = [f"And {n} more."] if (n := len(self.problems) - len(problems)) else []
            joint = "\n  " if problems[1:] else " "
            raise InputError(joint.join([f"{self.sheet.name}:", *problems, *more]))

    def read(
        self, columns: Collection[int], numeric: Collection[int], text: Collection[Any] = ()
    ) -> dict[int, pd.Series]:
        """Each column as numbers or as categories. The `numeric` and `text` ones have no choice."""
        frame = self.sheet.frame
        declared = [i for i in columns if i not in numeric and (i in text or is_text(frame[i]))]
        declared += [i for i in columns if i not in numeric and _has_only_words(frame[i])]
        texts = {
            i: cells.tidy(frame[i])
            for i in columns
            if frame[i].dtype.kind not in "biuf" and i not in declared
        }
        fits = {i: cells.readings(own) for i, own in texts.items()}
        words = {i: (texts[i] != "") & ~(fit["."] | fit[","]) for i, fit in fits.items()}
        for i in list(texts):
            # A word or two among numbers is a slip. Many are categories, such as "5 or more".
            count, filled = words[i].sum(), (texts[i] != "").sum()
            if i not in numeric and count and (count > max(filled / 10, 2) or count >= filled / 2):
                if count < filled / 2:
                    name, row = self.sheet.names[i], words[i].idxmax()
                    warn(f"Column {name!r} is mostly numbers, but read as text: see row {row}.")
                del texts[i]
        decimal = self._decimal_mark(texts, fits)
        found = {}
        for i in columns:
            if i in texts:
                self.check(i, words[i], "The rest of it is numbers. Correct the cell, or empty it.")
                found[i] = cells.as_numbers(texts[i], decimal)
            elif i in fits or i in declared:
                found[i] = cells.as_categories(frame[i])
                continue
            else:
                found[i] = _plain(frame[i])
            if found[i].dtype.kind == "f":
                self.check(
                    i, found[i].abs() > limits.LARGEST, "Give a finite number, or empty the cell."
                )
        return found

    def _decimal_mark(self, texts: dict[int, pd.Series], fits: dict[int, dict]) -> str:
        shown = {self.mark} if self.mark else self.sheet.marks | cells.marks_shown(texts.values())
        decimal = "," if shown == {","} else "."
        for i, text in texts.items():
            other = (fits[i]["."] | fits[i][","]) & ~fits[i][decimal]
            self.check(i, other, "Other cells have another decimal mark. Use one mark.")
            if not shown:
                unsure = cells.either_way(text, ",")
                unsure |= cells.either_way(text, ".") & self.sheet.semicolons
                why = "Its mark may be a decimal one, or group thousands."
                self.check(i, unsure, f"{why} Say which with --decimal=point or --decimal=comma.")
        self.mark = decimal if shown else ""
        return decimal


def _has_only_words(column: pd.Series) -> bool:
    """A quick look at its distinct values, which spares most text a look at every cell."""
    if column.dtype.kind in "biuf":
        return False
    text = cells.tidy(pd.Series(column.unique()))
    return bool((text != "").any() and not text.str.contains(r"\d").any())


def _plain(numbers: pd.Series) -> pd.Series:
    """As a NumPy type that holds them exactly: float32 or smaller, else float64."""
    if isinstance(numbers.dtype, np.dtype) and np.can_cast(numbers.dtype, np.float32):
        return numbers.astype(np.uint8) if numbers.dtype == bool else numbers
    return numbers.astype(np.float64)


def mark_of(decimal: str | None) -> str:
    return (
        "" if decimal is None else ".,"[DECIMALS.index(check_choice("decimal", decimal, DECIMALS))]
    )
