"""What every format is read into, and how a header is found among titles and notes."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError, warn

Rows = list[list[str]]

HEADER_WITHIN = 30  # Lines of title and notes that may come before the header.
SAMPLE_ROWS = 300  # From which the layout and the decimal separator are judged.
_TOTAL = re.compile(r"(?i)(grand |overall )?(totals?|sum|summe|gesamt|average|avg|mean)\W*")
SMALLER = "Use fewer rows, or save the numbers as .npz."


class ReadOptions(NamedTuple):
    wanted: Collection[str] = ()  # Names by which to recognise the header.
    text: Collection[str] = ()  # The columns to leave as they are written.
    header: bool | None = None  # None refuses one that looks like data.
    decimal: str = ""  # The separator, if it is known.


class RawTable(NamedTuple):
    """Cells, of which only plain numbers have been read as such."""

    name: str  # For messages.
    columns: list[str]
    frame: pd.DataFrame  # Its columns are positions; its rows count as a spreadsheet's do.
    decimal: str = ""  # What the numeric columns were read with, if any has a fraction.
    delimiter: str = ""
    index_columns: int = 0  # So many of the last columns were a DataFrame's index.


def positions_of(names: Collection[str], row: Iterable[str]) -> list[int]:
    folded = {name.casefold() for name in names}
    return [i for i, cell in enumerate(row) if cell.strip().casefold() in folded]


def column_names(header: list[str] | None, width: int) -> list[str]:
    if header is None:
        return [str(i + 1) for i in range(width)]
    return header + [""] * (width - len(header))


def without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    blank = np.ones(len(frame), bool)
    for _, column in frame.items():
        rest = column[blank]
        blank[blank] = rest.isna() | (rest.str.isspace() if rest.dtype == "str" else False)
        if not blank.any():
            return frame
    return frame[~blank]


def without_totals(table: RawTable) -> RawTable:
    """Less a spreadsheet's first or last rows that sum up the others, by label or by numbers."""
    for way in (1, -1):
        frame = table.frame.iloc[::way]
        while len(frame) > 10 and (_has_total_label(frame) or _ends_in_sums(frame)):
            row, frame = frame.index[-1], frame.iloc[:-1]
            warn(f"Row {row} of {table.name} is a total of the others, so it is left out.")
            table = table._replace(frame=frame.iloc[::way])
    return table


def _has_total_label(frame: pd.DataFrame) -> bool:
    """One that is not also a category of its column, beside numbers that could be totals."""
    labels = {i: cell for i, cell in frame.iloc[-1].items() if _TOTAL.fullmatch(str(cell).strip())}
    if not any((frame[i] == cell).sum() == 1 for i, cell in labels.items()):
        return False
    numbers = frame.apply(pd.to_numeric, errors="coerce").astype(float)
    last = numbers.iloc[-1].dropna()
    above = numbers[last.index].iloc[:-1]
    is_sum = (last.abs() > above.abs().max()) | np.isclose(last, above.sum(), rtol=0.01)
    is_mean = (last - above.mean()).abs() <= 0.02 * above.std() + 0.005
    return last.empty or (is_sum | is_mean).mean() > 0.5


def _ends_in_sums(frame: pd.DataFrame) -> bool:
    """Whether at least two columns do, and at least half of those whose last cell is not 0."""
    last = pd.to_numeric(frame.iloc[-1], errors="coerce").dropna()
    last, summed = last[last != 0], 0
    for count, (i, value) in enumerate(last.items()):
        above = pd.to_numeric(frame[i].iloc[:-1], errors="coerce")
        summed += np.isclose(above.sum(), value, rtol=1e-4) and (above != 0).sum() > 2
        if count - summed > 10:
            return False
    return summed >= max(2, len(last) / 2)


def find_layout(
    name: str, samples: dict[str, Rows], options: ReadOptions, *, titles: bool = True
) -> tuple[str, int]:
    """Which of the samples' delimiters is the file's, and how many rows precede the examples.

    Without `titles`, only the first row that holds anything can be the header.
    """
    if not all(any(map(any, rows)) for rows in samples.values()):
        raise InputError(f"{name} is empty. Give it a header, and one row an example.")
    wanted = {name.casefold() for name in options.wanted}

    def evenness(delimiter: str) -> tuple[bool, int, bool]:
        # Decimal commas split rows too, but the true delimiter splits all alike.
        widths = {len(row) for row in samples[delimiter] if any(row)}
        return min(widths) > 1, -len(widths), delimiter != ","

    def likeness_to_a_header(candidate: tuple[str, int]) -> tuple[int, int, int]:
        delimiter, line = candidate
        row = samples[delimiter][line]
        found = len(wanted & {cell.casefold() for cell in row})
        return found, len(row) > 1 if found else sum(map(bool, row)), -line

    if options.header is False:
        return max(samples, key=evenness), 0
    candidates = [(d, i) for d, rows in samples.items() for i, row in enumerate(rows) if any(row)]
    near_top = [(d, i) for d, i in candidates if titles and i < HEADER_WITHIN]
    delimiter, line = max(near_top or candidates[:1], key=likeness_to_a_header)
    if options.header is None and _looks_like_data(samples[delimiter], line, wanted, titles):
        raise InputError(
            f"{name} seems to have no header: row {line + 1} holds numbers where names would be. "
            "Use --noheader (header=False), which names the columns 1, 2, ..., or --header if "
            "those are their names."
        )
    if not any(map(any, samples[delimiter][line + 1 :])):
        raise InputError(f"{name} has a header but no rows. Add one row an example.")
    return delimiter, line + 1


def _looks_like_data(rows: Rows, line: int, wanted: Collection[str], titles: bool) -> bool:
    names = [cell.replace(",", ".") for cell in rows[line] if cell]
    numbers = [name for name in names if is_number(name)]
    if line == 0 and names == list(map(str, range(len(names)))):  # As pandas numbers columns.
        return False
    if numbers == names:
        return True
    if not numbers or not all(map(is_number, wanted)):
        return False
    # A column that is asked for by number may be found in any row that holds that number.
    below_data = line > 0 and sum(map(bool, rows[line - 1])) >= len(names)
    return not titles or below_data or any("." in number for number in numbers)
