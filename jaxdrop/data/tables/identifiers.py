"""Columns that say which row, person or day it is. A model could look its answers up by them."""

import re
from typing import NamedTuple

import pandas as pd

from jaxdrop.data.tables.dates import days_of
from jaxdrop.data.tables.encoding import is_categorical

_ID = re.compile(
    r"(?i:unnamed: \d+(\.\d+)?|level_0|index|idx|row|#|no\.?|nr\.?|number|(.*[ _.-])?(uu|gu)?id"
    r"|id[ _.-].*)|.*[a-z]I[dD]|"
)
_SOMEONE = re.compile(
    r"(?i)(patient|subject|subj|participant|person|user|customer|client|speaker|author|writer"
    r"|student|animal|mouse|household|family|session|device|recording|donor|individual|volunteer"
    r"|respondent|employee|account|player|specimen)[ _.-]?(id|no\.?|nr|num|number|name|code|key|#)?"
)
_MEASURE = re.compile(r"(?i)(.*[ _])?(year|yr|jahr|month|week|day|hour|time|t|age|dose)s?([ _].*)?")
_FEW = 10  # Up to so many values are categories, whatever their column is called.


class Identifier(NamedTuple):
    """`keys` are equal for the rows that belong together. None means that each row is alone."""

    why: str
    keys: pd.Series | None = None


def identifier_in(name: str, column: pd.Series) -> Identifier | None:
    """What a parsed column identifies, if anything."""
    if (days := days_of(column)) is not None:
        return _identifier("holds dates", days) if days.nunique() > _FEW / 2 else None
    if is_categorical(column):
        # Codes like P17, of which there are too many to be kinds.
        codes = pd.Series(column.cat.categories, dtype="str").str.fullmatch(r"\D{1,12}\d+|")
        is_coded = len(codes) > 3 * _FEW and codes.all()
    elif (column.iloc[:100] % 1 > 0).any() or (column % 1 > 0).any():
        return None
    elif _counts_rows(name, column):
        return Identifier("numbers the rows")
    else:
        is_coded = False
    someone = _SOMEONE.fullmatch(name)
    if not (is_coded or someone or _ID.fullmatch(name)):
        return None
    distinct, unnamed = column.nunique(), not name and not is_coded
    if distinct == len(column) or (distinct > (_FEW / 2 if someone else _FEW) and not unnamed):
        return _identifier("is an id", column)
    return None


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
