"""A table's columns of targets and groups."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from jaxdrop.data.doubts import flag
from jaxdrop.data.tables import cells
from jaxdrop.data.tables.columns import ColumnParser
from jaxdrop.data.tables.encoding import Column
from jaxdrop.data.targets import class_name
from jaxdrop.errors import listed, warn


def numbers(
    parser: ColumnParser,
    columns: Mapping[int, Column],
    parsed: Mapping[int, pd.Series],
    binary: bool,
) -> pd.DataFrame:
    for i, column in columns.items():
        gaps = column.spelling.gaps
        raw, empty = parser.table.frame[i], parsed[i].isna()
        if raw.dtype.kind not in "biuf":  # The parser has already refused words.
            empty &= ~cells.are_words(cells.normalise(raw, gaps))
        parser.reject(i, empty, "Every row needs a target. Fill it in, or remove the row.")
        if binary:
            why = "A label is 0 or 1, or false or true."
            parser.reject(i, ~empty & ~parsed[i].isin([0, 1]), why)
    return pd.concat([parsed[i] for i in columns], axis=1)


def classes(parser: ColumnParser, i: int, is_text: bool, gaps: Collection[str]) -> np.ndarray:
    """A column that `is_text` is taken exactly as written."""
    labels = _present_classes(parser, i, () if is_text else gaps)
    spellings = pd.Series(labels.unique().astype(str))
    folded = spellings.str.casefold()
    respelt = labels.isin(spellings[folded.duplicated() & (spellings.str.len() > 1)])
    why = "An earlier label differs from it only in capitals. Spell each class one way, or if they "
    why += f"are different classes, give {flag('text_columns', [parser.table.columns[i]])}"
    parser.reject(i, respelt & (not is_text), why)
    if len(spellings) == 1:
        name, remedy = parser.table.columns[i], "Name the column of classes with --label_column."
        found = f"Column {name!r} holds the single class {spellings[0]!r} in every row."
        parser.problems.append(f"{found} {remedy}")
    if is_text:
        _reject_merged_classes(parser, i)
    return labels.to_numpy(object)


def known_classes(parser: ColumnParser, i: int, known: set[str]) -> np.ndarray:
    """Those of a test file. UCI's often end each row, and so its label, with a full stop."""
    labels = _present_classes(parser, i).astype(str)
    if labels.str.endswith(".").all() and not labels.isin(known).any():
        bare = labels.str.removesuffix(".").map(class_name)
        if bare.isin(known).all():
            warn(
                f"Every label of {parser.table.name} ends in a full stop, which the training "
                "labels lack. They are read without it."
            )
            labels = bare
    why = f"The training rows have no such class, only {listed(map(repr, sorted(known)))}."
    if labels[~labels.isin(known)].str.endswith(".").any():
        why += " Some labels here end in a full stop."
    parser.reject(i, ~labels.isin([*known, ""]), f"{why} Spell it as they do, or remove the row.")
    return labels.to_numpy(object)


def groups(parser: ColumnParser, i: int, is_text: bool) -> pd.Series:
    """A row without a group is "", and belongs with no other."""
    name_of = cells.written_name if is_text else class_name
    return cells.as_categories(parser.table.frame[i], name_of).rename(parser.table.columns[i])


def _present_classes(parser: ColumnParser, i: int, gaps: Collection[str] = ()) -> pd.Series:
    labels = cells.as_categories(parser.table.frame[i], class_name)
    spellings = pd.Series(labels.unique().astype(str))
    missing = labels.isin(
        spellings[spellings.str.casefold().isin([*cells.MISSING, *map(str.lower, gaps)])]
    )
    why = "That reads as a missing label. Fill it in, remove the row, or rename the class."
    parser.reject(i, missing, why)
    return labels


def _reject_merged_classes(parser: ColumnParser, i: int) -> None:
    """Classes are named alike wherever they come from, so two such codes cannot both be one."""
    labels = cells.as_categories(parser.table.frame[i], cells.written_name)
    spellings = pd.Series(labels.unique().astype(str))
    merged = labels.isin(spellings[spellings.map(class_name).duplicated()])
    why = "An earlier label is the same number. Spell it one way, or put a letter before each code."
    parser.reject(i, merged, why)
