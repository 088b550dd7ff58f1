"""A table's cells as numbers or as categories, however they were spelt."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxdrop.data.targets import class_name

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_NO_NUMBER = (*MISSING, "none", "-", "\N{EN DASH}", "\N{EM DASH}", ".")  # In a numeric column.
_OTHER_MARK = {".": ",", ",": "."}
_UNITS = "$€£¥%"
_SPACES = (
    " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
)


def _grouped(marks: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+"


def _number(decimal: str) -> str:
    whole = rf"(?:[-+]?\d+|{_grouped(_OTHER_MARK[decimal] + _SPACES)})"
    return rf"(?:{whole}(?:[{decimal}]\d*)?|[-+]?[{decimal}]\d+)(?:e[-+]?\d+)?"


def tidy(cells: pd.Series) -> pd.Series:
    """Text, with one spelling for signs and truth values, and no unit if the column has one."""
    text = cells.astype("str").fillna("").str.strip().str.lower()
    text = text.str.replace("\N{MINUS SIGN}", "-").replace({"true": "1", "false": "0"})
    text = text.mask(text.isin(_NO_NUMBER), "")
    if text.str.contains(f"[{_UNITS}]").any():
        for unit in _UNITS:
            if text.str.contains(unit, regex=False)[text != ""].all():
                text = text.str.replace(unit, "", regex=False).str.strip()
    for minus in (r"^\((\d[\d.,]*)\)$", r"^(\d[\d.,]*)-$"):  # As accountants write it.
        text = text.str.replace(minus, r"-\1", regex=True)
    return text


def readings(text: pd.Series) -> dict[str, pd.Series]:
    """Which cells are numbers under each decimal mark."""
    return {mark: text.str.fullmatch(_number(mark)) for mark in ".,"}


def marks_shown(columns: Iterable[pd.Series]) -> set[str]:
    """The decimal marks that some cell of a mostly numeric column can only be read with."""
    shown = set()
    for text in columns:
        fits = readings(text)
        if (fits["."] | fits[","]).sum() > (text != "").sum() / 2:
            shown |= {mark for mark in ".," if (fits[mark] & ~fits[_OTHER_MARK[mark]]).any()}
    return shown


def either_way(text: pd.Series, mark: str) -> pd.Series:
    """The cells such as `1,234`, whose `mark` may be a decimal one or group thousands."""
    return text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}{re.escape(mark)}\d{{3}}")


def as_numbers(text: pd.Series, decimal: str) -> pd.Series:
    """NaN where a cell is empty or no number."""
    plain = text.where(text.str.fullmatch(_number(decimal)), "")
    plain = plain.str.replace(f"[{_OTHER_MARK[decimal]}{_SPACES}]", "", regex=True)
    return pd.to_numeric(plain.str.replace(",", "."), errors="coerce").astype(np.float64)


def as_names(cells: pd.Series) -> pd.Series:
    """Each cell's `class_name`, as a categorical series."""
    return _by_value(cells, class_name)


def as_categories(cells: pd.Series) -> pd.Series:
    """`as_names`, with one name for a gap and, but for single letters, without capitals."""

    def category(value: object) -> str:
        name = class_name(value).removesuffix(" 00:00:00")  # As a spreadsheet gives a date.
        return "" if name.casefold() in MISSING else name.casefold() if name[1:] else name

    return _by_value(cells, category)


def _by_value(cells: pd.Series, spell: object) -> pd.Series:
    codes, values = pd.factorize(cells)
    spelt = pd.Categorical([*map(spell, values), ""])  # type: ignore[call-overload]
    return pd.Series(spelt.take(codes), cells.index).cat.remove_unused_categories()
