"""A table's cells as numbers or as categories, however they were spelt."""

import numbers
from collections.abc import Callable, Collection, Iterable

import numpy as np
import pandas as pd

from jaxdrop.choices import DECIMALS
from jaxdrop.data.targets import class_name
from jaxdrop.errors import check_choice

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
GAPS = ["NaN", *MISSING, *map(str.upper, MISSING), *map(str.title, MISSING)]
_MISSING_NUMBER = (*MISSING, "none", "-", "\N{EN DASH}", "\N{EM DASH}", ".")
_UNITS = "$€£¥%"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
# What may group thousands, for each decimal separator.
_THOUSANDS = {".": f"[,{_SPACES}{_APOSTROPHES}]", ",": f"[.{_SPACES}{_APOSTROPHES}]"}


def normalise(cells: pd.Series) -> pd.Series:
    """Text, with one spelling for signs and truth values, and no unit if the column has one."""
    text = cells.astype("str").fillna("").str.strip().str.lower()
    text = text.str.replace("\N{MINUS SIGN}", "-").replace({"true": "1", "false": "0"})
    text = text.mask(text.isin(_MISSING_NUMBER), "")
    if text.str.contains(f"[{_UNITS}]").any():
        for unit in _UNITS:
            if text.str.contains(unit, regex=False)[text != ""].all():
                text = text.str.replace(unit, "", regex=False).str.strip()
    for minus in (r"^\((\d[\d.,]*)\)$", r"^(\d[\d.,]*)-$"):  # As accountants write it.
        text = text.str.replace(minus, r"-\1", regex=True)
    return text


def are_numbers(text: pd.Series, decimal: str) -> pd.Series:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{_THOUSANDS[decimal]}\d{{3}})+)"
    return text.str.fullmatch(rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?")


def are_typed_numbers(cells: pd.Series) -> pd.Series:
    """The cells that are stored as numbers, whatever their neighbours are."""
    if cells.dtype == "str":
        return pd.Series(False, cells.index)
    return cells.astype(object).map(lambda cell: isinstance(cell, numbers.Number)).astype(bool)


def are_words(text: pd.Series) -> pd.Series:
    return (text != "") & ~are_numbers(text, ".") & ~are_numbers(text, ",")


def decimal_separator(option: str | None) -> str:
    if option is None:
        return ""
    return "," if check_choice("decimal", option, DECIMALS) == "comma" else "."


def decimals_in(columns: Iterable[pd.Series]) -> set[str]:
    """The decimal separators that some cell of a mostly numeric column can only be read with."""
    found = set()
    for text in columns:
        point, comma = are_numbers(text, "."), are_numbers(text, ",")
        if (point | comma).sum() > (text != "").sum() / 2:
            needed = {".": point & ~comma, ",": comma & ~point}
            found |= {decimal for decimal, where in needed.items() if where.any()}
    return found


def as_numbers(text: pd.Series, decimal: str) -> pd.Series:
    """NaN where a cell is empty or no number."""
    digits = text.where(are_numbers(text, decimal), "")
    digits = digits.str.replace(_THOUSANDS[decimal], "", regex=True).str.replace(",", ".")
    return pd.to_numeric(digits, errors="coerce").astype(np.float64)


def written_name(value: object) -> str:
    """`class_name`, but text keeps the zeros that end it: as codes, 250.0 and 250.00 differ."""
    name = class_name(value)
    if isinstance(value, str) and "." in value and "." not in name:
        return value.strip()
    return name


def as_text(cells: pd.Series, known: Collection[str] | None = None) -> pd.Series:
    """Categories, in which 1.0 is 1 unless only such zeros tell some values apart.

    New rows follow the categories that are `known` from training.
    """
    written = as_categories(cells, lambda value: _category(written_name(value)))
    names = written.cat.categories.astype("str")
    if not names.str.contains(r"\.0*$").any():
        return written
    if known is None:
        zeros_matter = len({class_name(name) for name in names if name}) < (names != "").sum()
    else:
        zeros_matter = any("." in name and class_name(name) != name for name in known)
    return written if zeros_matter else as_categories(written, class_name)


def _category(name: str) -> str:
    """One name for a gap and, but for single letters, no capitals."""
    name = name.removesuffix(" 00:00:00")  # As a spreadsheet gives a date.
    if name.casefold() in MISSING:
        return ""
    return name.casefold() if len(name) > 1 else name


def as_categories(cells: pd.Series, name_of: Callable[[object], str]) -> pd.Series:
    codes, values = pd.factorize(cells)
    names = pd.Categorical([*map(name_of, values), ""])  # A gap's code is -1: the last name.
    return pd.Series(names.take(codes), cells.index).cat.remove_unused_categories()
