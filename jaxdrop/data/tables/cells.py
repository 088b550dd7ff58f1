"""A table's cells as numbers or as categories, however they were spelt."""

import numbers
import re
from collections.abc import Callable, Collection, Iterable

import numpy as np
import pandas as pd

from jaxdrop.choices import DECIMALS
from jaxdrop.data.tables.encoding import Spelling
from jaxdrop.data.targets import class_name
from jaxdrop.errors import check_choice

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
# "Na" is left out, since it is sodium.
GAPS = sorted({"NaN", *MISSING, *map(str.upper, MISSING), *map(str.title, MISSING)} - {"Na"})
NOTHING = ("none", "nil", "-", "\N{EN DASH}", "\N{EM DASH}", ".")  # A gap, or a zero.
SIGNS = tuple("$€£¥%")
_PREFIX = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽]|[A-Z]{3} )"
_SUFFIX = r"[%‰°$€£¥µμΩA-Za-z][A-Za-z°²³µμΩ/. ]{0,11}[23]?"
_YES_OR_NO = ("no", "ja", "si", "on", "off", "ok", "all", "non")
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
# What may group thousands, for each decimal separator.
_THOUSANDS = {".": f"[,{_SPACES}{_APOSTROPHES}]", ",": f"[.{_SPACES}{_APOSTROPHES}]"}


def normalise(cells: pd.Series, gaps: Collection[str] = ()) -> pd.Series:
    """Text, with one spelling for signs and truth values, and "" for every gap."""
    text = cells.astype("str").fillna("").str.strip().str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(r"^[$€£¥]\s*-$|^-\s*[$€£¥]$", "-", regex=True)  # An accountant's dash.
    lower = text.str.lower()
    text = text.mask(lower == "true", "1").mask(lower == "false", "0")
    return _with_minus_in_front(text.mask(lower.isin([*MISSING, *map(str.lower, gaps)]), ""))


def _with_minus_in_front(text: pd.Series) -> pd.Series:
    for minus in (r"^\((\d[\d.,]*)\)$", r"^(\d[\d.,]*)-$"):  # As accountants write it.
        text = text.str.replace(minus, r"-\1", regex=True)
    return text


def units_of(text: pd.Series) -> pd.Series:
    """The "$" of `$5` and the "kg" of `5 kg`. NaN where a cell is not a number with a unit."""
    parts = text.str.extract(rf"^[-+(]?({_PREFIX})?[^A-Za-z]*?\d\s*({_SUFFIX})?\)?$")
    units = parts[0].fillna(parts[1]).str.strip()
    for unit in units.dropna().unique()[:20]:
        has_unit = units == unit
        units = units.mask(has_unit & are_words(without_unit(text, unit)))
    return units


def without_unit(text: pd.Series, unit: str) -> pd.Series:
    bare = text.str.replace(unit, "", n=1, regex=False).str.strip()
    return _with_minus_in_front(bare.str.replace(r"^([-+(])\s+", r"\1", regex=True))


def are_numbers(text: pd.Series, decimal: str) -> pd.Series:
    in_lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if decimal == "." else ""  # As in India: 10,07,442.
    whole = rf"(?:\d+{in_lakhs}|[1-9]\d{{0,2}}(?:{_THOUSANDS[decimal]}\d{{3}})+)"
    number = rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return text.str.fullmatch(rf"{number}(?:[eE][-+]?\d+)?")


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


def as_text(
    cells: pd.Series, spelling: Spelling, known: Collection[str] | None = None
) -> pd.Series:
    """Categories, in which 1.0 is 1 unless only such zeros tell some values apart.

    New rows follow the categories that are `known` from training.
    """
    written = as_categories(cells, lambda value: _category(written_name(value), spelling))
    names = written.cat.categories.astype("str")
    if not names.str.contains(r"\.0*$").any():
        return written
    if known is None:
        zeros_matter = len({class_name(name) for name in names if name}) < (names != "").sum()
    else:
        zeros_matter = any("." in name and class_name(name) != name for name in known)
    return written if zeros_matter else as_categories(written, class_name)


def _category(name: str, spelling: Spelling) -> str:
    """Every gap is the category ""."""
    name = name.removesuffix(" 00:00:00")  # As a spreadsheet gives a date.
    if spelling.capitals == "ignored":
        return "" if name.casefold() in MISSING else name.casefold() if name[1:] else name
    if name in GAPS or name.lower() in map(str.lower, spelling.gaps):
        return ""
    return name if spelling.capitals == "kept" else without_idle_capitals(name)


def without_idle_capitals(name: str) -> str:
    """`Yes` is `yes`. A short code keeps its capitals, since `CO` is not `Co`."""
    folded = name.casefold()
    is_word = len(set(folded)) > 2 and name.isalpha() and (name.isupper() or name[1:].islower())
    is_long = len(name) > 4 and not re.fullmatch(r"((\w)\2)+", folded)  # AaBbCc is a genotype.
    return folded if (is_word and len(name) <= 4) or is_long or folded in _YES_OR_NO else name


def as_categories(cells: pd.Series, name_of: Callable[[object], str]) -> pd.Series:
    codes, values = pd.factorize(cells)
    names = pd.Categorical([*map(name_of, values), ""])  # A gap's code is -1: the last name.
    return pd.Series(names.take(codes), cells.index).cat.remove_unused_categories()
