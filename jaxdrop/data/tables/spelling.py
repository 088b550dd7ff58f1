"""How a training table's column is written: as numbers, dates, amounts with a unit, or text.

Where that is in doubt, the column is still given a reading, so that other doubts can be found too.
"""

import pandas as pd

from jaxdrop.data.doubts import Doubt, flag
from jaxdrop.data.tables import cells, dates
from jaxdrop.data.tables.encoding import Column, Spelling, is_categorical
from jaxdrop.data.tables.identifiers import FEW

_BOUND = r"[<>≤≥~]=?\s*[-\d.,]+$"
_SEVERAL_NUMBERS = r"\W*\d+(?:[^\w.,]+\d+)+\W*"  # A blood pressure, or a height in feet and inches.
_MOST_KINDS = 5  # Of words or of units among numbers.

Read = tuple[Column, list[Doubt]]


def as_written(name: str) -> Column:
    return Column(name, categories=(), spelling=Spelling(capitals="kept"))


def as_numbers(name: str, raw: pd.Series, gaps: tuple[str, ...]) -> Column:
    """For a column that is numbers whatever it looks like. The parser refuses what is left over."""
    values = _distinct(raw, gaps).index.to_series()
    words = values[cells.are_words(values)]
    if (form := dates.format_of(values)) and (len(words) or form == dates.COMPACT):
        return Column(name, 0.0, spelling=Spelling(gaps=gaps, dates=form))
    zeros = words[words.str.lower().isin(cells.NOTHING)]
    units = cells.units_of(words).dropna()
    spelling = Spelling(gaps=gaps, zeros=tuple(zeros), units=tuple(units.mode()[:1]))
    return Column(name, 0.0, spelling=spelling)


def inferred(name: str, raw: pd.Series, gaps: tuple[str, ...]) -> Read:
    """For a column that has no role."""
    numbers = Column(name, 0.0, spelling=Spelling(gaps=gaps))
    text = Column(name, categories=(), spelling=Spelling(gaps=gaps))
    if is_categorical(raw):  # Its type has been declared.
        return text._replace(spelling=Spelling(gaps=gaps, capitals="kept")), []
    if raw.dtype.kind in "biuf":
        return numbers, [_about_dates(name, True)] if dates.are_numbered(name, raw) else []

    counts = _distinct(raw, gaps)
    values = counts.index.to_series()
    if not (is_word := cells.are_words(values)).any():
        is_dates = dates.are_numbered(name, pd.to_numeric(values, errors="coerce"))
        return numbers, [_about_dates(name, True)] if is_dates else []
    if dates.are_written(name, values):
        return _of_dates(name, raw, values, gaps) if len(values) > FEW / 2 else (text, [])

    units = cells.units_of(values[is_word]).dropna()
    has_one_sign = units.nunique() == 1 and units.iloc[0] in cells.SIGNS
    has_units = len(units) > is_word.sum() / 2 and units.nunique() <= _MOST_KINDS
    if has_one_sign or (has_units and len(values) > FEW):
        return _of_amounts(name, raw, counts, units, gaps)
    if _are_numbers_with_words(counts, is_word):
        odd = tuple(values[is_word])
        return numbers._replace(spelling=Spelling(gaps=gaps + odd)), _about_words(name, raw, odd)
    if len(values) > counts.sum() / 2 > FEW and values.str.fullmatch(_SEVERAL_NUMBERS).mean() > 0.8:
        finding = f"holds several numbers a cell, such as {values.iloc[0]!r}. Give each a column"
        return text, [Doubt((name,), finding, {"ignore_columns": "they are not needed"})]
    return text, _about_capitals(name, values)


def _distinct(raw: pd.Series, gaps: tuple[str, ...]) -> pd.Series:
    """How often each cell occurs, in its `cells.normalise` form. Gaps are left out."""
    codes, values = pd.factorize(raw, use_na_sentinel=False)
    text = cells.normalise(pd.Series(values), gaps)
    counts = pd.Series(codes).value_counts().sort_index().groupby(text, sort=False).sum()
    return counts.drop("", errors="ignore")


def _are_numbers_with_words(counts: pd.Series, is_word: pd.Series) -> bool:
    """As against categories. Among a few numbers, one such as "3+" is one more level."""
    words, numbers = counts[is_word], counts[~is_word]
    if len(numbers) > FEW:
        are_few = len(words) <= _MOST_KINDS or words.index.str.match(_BOUND).all()
        return bool(are_few or words.sum() < numbers.sum())
    if len(numbers) > 2 and len(words) <= 2 and not words.index.str.contains(r"\d").any():
        return True
    are_marks = not words.index.str.contains(r"[\w+]").any()
    return bool(len(numbers) > 1 and (are_marks or words.sum() <= 2 < numbers.sum()))


def _about_words(name: str, raw: pd.Series, words: tuple[str, ...]) -> list[Doubt]:
    answers = {"missing_values": "that marks a gap"} if len(words) <= FEW else {}
    if all(word.lower() in cells.NOTHING for word in words):
        finding = f"holds {', '.join(map(repr, words))} among numbers"
        return [Doubt((name,), finding, answers | {"number_columns": "it means 0"}, words)]
    others = f" and {len(words) - 1} other words" if words[1:] else ""
    row, cell = _first(raw, words)
    finding = f"holds {cell!r}{others} among numbers. Correct that if it is a slip"
    answers |= {"text_columns": "all are categories", "ignore_columns": "it is not needed"}
    return [Doubt((name,), finding, answers, words, row=row)]


def _of_amounts(
    name: str, raw: pd.Series, counts: pd.Series, units: pd.Series, gaps: tuple[str, ...]
) -> Read:
    """`units` has that of each cell that has one."""
    values = counts.index.to_series()
    odd = tuple(values[cells.are_words(values)].drop(units.index))
    kinds = tuple(units.unique())
    column = Column(name, 0.0, spelling=Spelling(gaps=gaps + odd, units=kinds))
    if len(units) + len(odd) == len(values) and len(kinds) == 1 and kinds[0] in cells.SIGNS:
        doubts = _about_words(name, raw, odd) if odd else []
        return column, doubts
    row, cell = _first(raw, tuple(units.index))
    finding = f"holds {cell!r}, a number with a unit"
    answers = {"text_columns": "they are categories", "ignore_columns": "it is not needed"}
    if kinds[1:]:
        finding += f". To use them as numbers, write all in one unit, not in {' and '.join(kinds)}"
    elif odd:
        return column, [_about_gaps_beside_a_role(name, finding, odd, answers)]
    else:
        answers = {"number_columns": f"all are amounts in {kinds[0]}"} | answers
    return column, [Doubt((name,), finding, answers, row=row)]


def _of_dates(name: str, raw: pd.Series, values: pd.Series, gaps: tuple[str, ...]) -> Read:
    odd = tuple(values[~values.str.contains(r"\d")])
    can_be_days = bool(dates.format_of(values.drop(list(odd))))
    doubt = _about_dates(name, can_be_days and not odd, repr(values.drop(list(odd)).iloc[0]))
    if odd and can_be_days:
        doubt = _about_gaps_beside_a_role(name, doubt.finding, odd, dict(doubt.answers))
    elif not can_be_days:
        advice = "To use them as numbers, write them like 2024-01-31"
        doubt = doubt._replace(finding=f"{doubt.finding}. {advice}")
    return as_written(name), [doubt]


def _about_dates(name: str, can_be_numbers: bool, example: str = "") -> Doubt:
    answers = {"number_columns": "they are a measure, as a birthday is"} if can_be_numbers else {}
    answers["group_column"] = "rows of one date belong together"
    answers["ignore_columns"] = "it is not needed"
    return Doubt((name,), f"holds dates or times{example and f', such as {example}'}", answers)


def _about_gaps_beside_a_role(
    name: str, finding: str, odd: tuple[str, ...], answers: dict[str, str]
) -> Doubt:
    """For cells that are numbers once they are said to be, but for a few odd ones."""
    case = f"they are a measure, and {', '.join(map(repr, odd))} marks a gap"
    beside = flag("number_columns", [name])
    return Doubt((name,), finding, {"missing_values": case} | answers, odd, beside)


def _about_capitals(name: str, values: pd.Series) -> list[Doubt]:
    names = values.map(cells.without_idle_capitals).drop_duplicates()
    alike = names[names.str.casefold().duplicated(keep=False)]
    if alike.empty or len(names) > len(alike) * 100:  # Among random ids, a few are alike by chance.
        return []
    first = alike[alike.str.casefold() == alike.iloc[0].casefold()]
    finding = (
        f"holds {' and '.join(map(repr, first))}, which differ only in capitals. If they are one "
        "category, spell them alike"
    )
    return [Doubt((name,), finding, {"text_columns": "they are different categories"})]


def _first(raw: pd.Series, among: tuple[str, ...]) -> tuple[int, str]:
    """The row and the text of the first such cell."""
    row = cells.normalise(raw).isin(among).idxmax()
    return row, str(raw[row]).strip()
