"""Dates and times: recognising them, and reading them as numbers."""

import re
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

COMPACT = "%Y%m%d"
_ISO, _CLOCK = "ISO8601", "clock"
_TIME_ALONE = r"(?:\d+ days? )?\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"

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


def are_written(name: str, values: pd.Series) -> bool:
    """Whether a column's distinct texts are dates or times. Under a date's name, 1.2.20 is one."""
    spellings = [*_DATES, *([r"\d\d?\.\d\d?\.\d\d"] if _DATE_NAME.fullmatch(name) else [])]
    date = rf"(?:{_WEEKDAY})?(?:{'|'.join(spellings)})(?:{_TIME}|/{_YEAR}-\d\d-\d\d)?"
    return bool(values.iloc[:200].str.lower().str.fullmatch(f"{date}|{_TIME_ALONE}").mean() > 0.8)


def are_numbered(name: str, column: pd.Series) -> bool:
    """Whether numbers are more than five days: like 20240131, or Unix times under a date's name."""
    if not (column.to_numpy()[:20] > 1900_00_00).any():  # That spares nearly every column the rest.
        return False
    numbers = column.dropna().drop_duplicates()
    for unit in (1, 1000) if _DATE_NAME.fullmatch(name) else ():
        if numbers.between(6e8 * unit, 2.5e9 * unit).all():
            return (numbers // (_SECONDS_A_DAY * unit)).nunique() > 5
    return len(numbers) > 5 and format_of(numbers.astype("str")) == COMPACT


def format_of(values: pd.Series) -> str:
    """The one format that reads all these texts. Empty if none does, or if two disagree."""
    if values.empty:
        return ""
    if values.str.fullmatch(_TIME_ALONE).all():
        return _CLOCK
    if values.str.fullmatch(rf"{_YEAR}[01]\d[0-3]\d(?:\.0)?").all():
        formats = {COMPACT}
    elif values.str.match(rf"{_YEAR}-\d\d").all():
        formats = {_ISO}
    elif values.str.match(rf"{_YEAR}[-/. ]|.*[-/., ]{_YEAR}").all():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # That an order does not fit.
            orders = (False,) if re.match(_YEAR, values.iloc[0]) else (False, True)
            samples = [(text, first) for text in values.iloc[:20] for first in orders]
            formats = {guess_datetime_format(text, dayfirst=first) for text, first in samples}
    else:
        return ""
    readings = {form: as_days(values, form) for form in sorted(filter(None, formats))}
    whole = {tuple(days): form for form, days in readings.items() if days.notna().all()}
    return whole.popitem()[1] if len(whole) == 1 else ""


def as_days(text: pd.Series, form: str) -> pd.Series:
    """Since 1970, or for a time alone, since midnight. NaN where a cell does not fit."""
    day = pd.Timedelta(days=1)
    if form == _CLOCK:
        with_seconds = text.mask(text.str.count(":") == 1, text + ":00")
        return pd.to_timedelta(with_seconds.where(text.str.contains(":")), errors="coerce") / day
    text = text.str.removesuffix(".0")
    found = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    # New rows may come from a spreadsheet or a DataFrame, whose dates have this form.
    iso = text.where(text.str.match(rf"{_YEAR}-\d\d"))
    found = found.fillna(pd.to_datetime(iso, format=_ISO, errors="coerce", utc=True))
    return (found - pd.Timestamp(0, tz="UTC").as_unit("s")) / day
