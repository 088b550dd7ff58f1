"""Recognising a column of dates, which a random split turns into a leak."""

import re

import pandas as pd

from jaxdrop.data.tables.encoding import is_categorical

_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_YEAR = r"(?:1[6-9]|20)\d\d"
# The first letters of the months in English, German, French, Spanish, Italian and Dutch.
_MONTH_NAME = (
    "(?:jan|ene|gen|f[eé][bv]|m[aä]r|mrz|mrt|maa|a[pvb]r|ma[yig]|mei|ju[nli]|giu|lug|aug|aoû|ago"
    r"|se[pt]|o[ckt]t|nov|d[eéi][cz])[a-zéû]{0,7}\.?"
)
_ORDINAL = rf"{_DAY}(?:st|nd|rd|th|\.)?"
_ANY_YEAR = rf"(?:{_YEAR}|'?\d\d)"
_DATES = (
    rf"{_YEAR}[-/. ] ?{_MONTH}[-/. ] ?{_DAY}\.?",
    rf"{_DAY}[-/. ] ?{_DAY}[-/. ] ?{_YEAR}",
    rf"{_DAY}[-/]{_DAY}[-/]\d\d|\d\d[-/]{_MONTH}[-/]{_DAY}|[0-3]\d\.[01]\d\.\d\d",
    rf"{_YEAR}[01]\d[0-3]\d(?:\d{{4}}|\d{{6}})?",
    rf"{_YEAR}[-/m]{_MONTH}|{_MONTH}[-/]{_YEAR}",
    rf"{_YEAR}[- ]?(?:q[1-4]|w[0-5]\d)|q[1-4][-/ ]{_YEAR}",
    rf"{_ORDINAL}(?:[-/ ]| de | of )?{_MONTH_NAME}(?:(?:[-/ ]|, | de )?{_ANY_YEAR})?",
    rf"{_MONTH_NAME}[-/ ]?(?:{_ORDINAL}(?:,? |[-/]))?{_ANY_YEAR}|{_MONTH_NAME} {_ORDINAL}",
    rf"{_YEAR}[-/ ]{_MONTH_NAME}(?:[-/ ]{_DAY})?",
    rf"{_YEAR}[年년] ?{_MONTH}[月월](?: ?{_DAY}[日일])?",
)
_WEEKDAY = "(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_TIME = r"(?:,? |t| at )\d\d?[:.h]?\d\d.*"
_DATE_NAME = re.compile(r"(?i)(.*[ _])?(date|datum|day|fecha|time|timestamp|datetime|at)([ _].*)?")
_SECONDS_A_DAY = 86_400


def days_of(name: str, column: pd.Series) -> pd.Series | None:
    """A parsed column's dates without their times, if it is dates: as text, or as 20240131.

    Under a name like a date's, so are 1.2.20 and Unix times.
    """
    is_named = _DATE_NAME.fullmatch(name)
    if is_categorical(column):
        values = pd.Series(column.cat.categories, dtype="str")
        spellings = "|".join([*_DATES, *([r"\d\d?\.\d\d?\.\d\d"] if is_named else [])])
        pattern = rf"^(?:{_WEEKDAY})?({spellings})(?:{_TIME}|/{_YEAR}-\d\d-\d\d)?$"
        if not values[values != ""].iloc[:200].str.match(pattern).mean() > 0.8:
            return None
        days = values.str.extract(pattern, expand=False).fillna(values)
        return pd.Series(days.to_numpy()[column.cat.codes], column.index)
    for unit in (1, 1000) if is_named else ():
        if column.dropna().between(6e8 * unit, 2.5e9 * unit).all():
            return column // (_SECONDS_A_DAY * unit)
    numbers = column.to_numpy()
    # Its first rows spare nearly every column the rest.
    if not (numbers[:20] > 1900_00_00).any() or (numbers[:20] > 2100_00_00).any():
        return None
    days = column.dropna().drop_duplicates()
    if (days % 1 != 0).any() or not days.between(1900_00_00, 2100_00_00).all():
        return None
    parsed = pd.to_datetime(days.astype(int).astype("str"), format="%Y%m%d", errors="coerce")
    return column if parsed.notna().all() else None
