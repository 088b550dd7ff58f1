"""Columns that say which row or which person it is. Each is a Series that has its name."""

import re

import pandas as pd

from jaxdrop.data.tables.encoding import is_categorical

FEW = 10  # Up to so many values are categories, whatever their column is called.

_SAVED_INDEX = re.compile(r"(?i)|unnamed: \d+(\.\d+)?|level_0|index")
_ID = re.compile(r"(?i:(.*[ _.-])?(uu|gu)?id|id[ _.-].*)|.*[a-z]I[dD]|USUBJID")
_PEOPLE = (
    "patient|subj|subject|participant|person|user|customer|client|speaker|author|student|animal"
    "|donor|respondent|employee|specimen|household"
)
_ID_OF_A_PERSON = re.compile(rf"(?i)({_PEOPLE})[ _.-]?(id|no\.?|nr|nbr|number|code|key|#)")
_KINDS = re.compile(
    "(?i)type|class|categor|status|store|shop|product|item|brand|model|depart|post|zip|city|region"
    "|district|state|country|location"
)
# The 3 of S01_3.wav, or the T3 of S01T3.
_LAST_PART = r"(?:[-_./:# ]+[^-_./:# ]+|(?<=\d)[A-Za-z]+\d*)$"
_EXTENSION = r"\.[A-Za-z]\w{1,3}$"


def is_saved_index(column: pd.Series) -> bool:
    """Row names, as pandas and R write them."""
    if not (_SAVED_INDEX.fullmatch(str(column.name)) and column.is_unique and _is_whole(column)):
        return False
    return str(column.name).lower() != "index" or counts_rows(column)


def id_kind(column: pd.Series) -> str | None:
    """What a column that is named as an id identifies: a "row", a "person" or a "category".

    A person stands for anything whose rows belong together. A category, such as a `store_id`, may
    be that, or a feature.
    """
    name = str(column.name)
    of_a_person = _ID_OF_A_PERSON.fullmatch(name)
    if not ((of_a_person or _ID.fullmatch(name)) and _is_whole(column)):
        return None
    known = column[column.notna() & (column != "")]
    if known.is_unique:
        return "row"
    if known.nunique() <= (FEW // 2 if of_a_person else FEW):
        return None
    return "category" if _KINDS.search(name) else "person"


def counts_rows(column: pd.Series) -> bool:
    """Whether it is a run of whole numbers, each once, in any order."""
    if is_categorical(column) or len(column) <= FEW:
        return False
    is_as_long = float(column.max()) - float(column.min()) + 1 == len(column)
    return is_as_long and _is_whole(column) and column.is_unique


def stems(column: pd.Series) -> pd.Series | None:
    """Ids such as `S01_3` less their last part, if they do not recur and what is left does."""
    if not is_categorical(column) or column.nunique() < 0.9 * len(column):
        return None
    found = stem_of(column)
    return found if FEW < found.nunique() < 0.8 * len(column) else None


def stem_of(column: pd.Series) -> pd.Series:
    text = column.astype("str").str.replace(_EXTENSION, "", regex=True)
    return text.astype(object).map(lambda name: re.sub(_LAST_PART, "", name)).astype("category")


def _is_whole(column: pd.Series) -> bool:
    """Text counts as whole. A fraction is a measure, such as an inner diameter named `ID`."""
    return is_categorical(column) or not (column % 1 > 0).any()
