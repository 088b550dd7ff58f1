"""Columns that say which row, person or day it is. A model could look its answers up by them."""

import re
from typing import NamedTuple

import pandas as pd

from jaxdrop.data.tables.dates import days_of
from jaxdrop.data.tables.encoding import is_categorical

_ID = re.compile(
    r"(?i:unnamed: \d+(\.\d+)?|level_0|index|idx|row|#|no\.?|nr\.?|number|(.*[ _.-])?(uu|gu)?id"
    r"|id[ _.-].*)|.*[a-z]I[dD]"
)
_NUMBER = r"[ _.-]?(id|no\.?|nr|nbr|num|number|name|code|key|#)"
_PEOPLE = (
    "patient|subj|participant|person|user|customer|client|speaker|author|writer|student|animal"
    "|mouse|donor|individual|volunteer|respondent|employee|player|specimen"
)
_THINGS = "subject|household|family|session|device|recording|account"  # These may name kinds too.
_SOMEONE = re.compile(rf"(?i)({_PEOPLE})({_NUMBER})?|({_THINGS}){_NUMBER}")
_KIND = re.compile(r"(?i).*(post|zip|diagnos|icd|type|class|categor|region|district|model).*")
_MEASURE = re.compile(r"(?i)(.*[ _])?(year|yr|jahr|month|week|day|hour|time|t|age|dose)s?([ _].*)?")
_FEW = 10  # Up to so many values are categories, whatever their column is called.


class Identifier(NamedTuple):
    """`keys` are equal for the rows that belong together. None means that each row is alone."""

    why: str
    keys: pd.Series | None = None


def identifier_in(name: str, column: pd.Series) -> Identifier | None:
    """What a parsed column identifies, if anything."""
    if (days := days_of(name, column)) is not None:
        return _identifier("holds dates", days) if days.nunique() > _FEW / 2 else None
    if not is_categorical(column):
        if (column.iloc[:100] % 1 > 0).any() or (column % 1 > 0).any():
            return None
        if _counts_rows(name, column):
            return Identifier("numbers the rows")
    # With more distinct values than this, it is an id.
    if _SOMEONE.fullmatch(name) or (name.lower() == "subject" and _are_numbered(column)):
        most = _FEW // 2
    elif _ID.fullmatch(name):
        most = _FEW
    elif re.fullmatch(_THINGS, name.lower()) or (_are_codes(column) and not _KIND.fullmatch(name)):
        most = 3 * _FEW
    elif not name:
        most = len(column) - 1
    else:
        return None
    is_id = column.nunique() > min(most, len(column) - 1)
    return _identifier("is an id", column) if is_id else None


def _are_numbered(column: pd.Series) -> bool:
    return not is_categorical(column) or column.cat.categories.str.contains(r"\d|^$").all()


def _are_codes(column: pd.Series) -> bool:
    """Words with a number: long ones, like 01-701-1015, or ones that count from P1."""
    if not is_categorical(column):
        return False
    values = pd.Series(column.cat.categories, dtype="str")[lambda values: values != ""]
    numbers = values.str.extract(r"^\S*?(\d+)[^\s\d]*$", expand=False).astype(float)
    return numbers.notna().mean() > 0.95 and (values.str.len().min() > 3 or numbers.min() <= 1)


def _identifier(why: str, keys: pd.Series) -> Identifier:
    known = keys.astype(object).mask(keys.isna() | (keys == ""))
    return Identifier(why, known if known.dropna().duplicated().any() else None)


def _counts_rows(name: str, column: pd.Series) -> bool:
    """In any order. A measure may count up too, as a year does: by its name, or by its start."""
    low, high = float(column.min()), float(column.max())
    if high - low + 1 != len(column) or not column.is_unique or _MEASURE.fullmatch(name):
        return False
    is_year = low >= 1500 and high <= 2200
    return not is_year and (0 <= low <= 2 or low >= 100)
