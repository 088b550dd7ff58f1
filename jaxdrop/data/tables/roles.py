"""The role that the options give each of a table's columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxdrop.data.doubts import Given
from jaxdrop.data.tables.columns import ColumnParser


class TableOptions(NamedTuple):
    """The options of `load_dataset` that tables have."""

    label_columns: Sequence[str]
    test_file: Any
    feature_columns: Sequence[str]
    ignore_columns: Sequence[str]
    number_columns: Sequence[str]
    text_columns: Sequence[str]
    missing_values: Sequence[str]
    group_column: str | None
    header: bool | None
    decimal: str | None


class Roles(NamedTuple):
    """Positions of columns. Those that are `unused` are ignored, or were not chosen."""

    targets: list[int]
    group: int | None
    features: list[int]
    unused: list[int]
    numbers: list[int]
    text: list[int]


def find_roles(parser: ColumnParser, options: TableOptions) -> tuple[Roles, Given]:
    """Also returns the options that list columns, with the names as the table spells them."""
    names, frame = parser.table.columns, parser.table.frame

    def positions(option: str) -> list[int]:
        return [i for name in getattr(options, option) for i in parser.find_all(name, option)]

    targets = [parser.find(name, "label_column") for name in options.label_columns]
    group = parser.find(options.group_column, "group_column") if options.group_column else None
    lists = ("feature_columns", "ignore_columns", "number_columns", "text_columns")
    named = {option: positions(option) for option in lists}
    chosen, ignored, numbers, text = named.values()
    if min(targets) < 0:
        remedy = "Name the target with --label_column, or several with --label_columns"
        parser.problems.append(f"{remedy}; see also --noheader.")
    elif len(set(targets)) < len(targets):
        parser.problems.append("label_columns names a column twice. List each once.")
    elif leaked := set(chosen) & set(targets):
        label = names[min(leaked)]
        parser.problems.append(f"{label!r} is the target. Take it out of feature_columns.")
    elif both := set(numbers) & set(text) - {-1}:
        name = names[min(both)]
        parser.problems.append(f"{name!r} is in number_columns and text_columns. Choose one.")
    parser.raise_problems()

    # A DataFrame's index is a feature only if it is given a role.
    index = set(range(len(names) - parser.table.index_columns, len(names))) - {*numbers, *text}
    candidates = set(chosen) or set(frame) - {*targets, *ignored, *index}
    features = [i for i in sorted(candidates - {group}) if names[i] or frame[i].notna().any()]
    if group in chosen:
        features = sorted([*features, group])
    unused = [i for i in frame if i not in {*targets, *features, group}]
    given = {k: [names[i] for i in found] for k, found in named.items()}
    given["label_columns"] = [names[i] for i in targets]
    given["missing_values"] = list(options.missing_values)
    return Roles(targets, group, features, unused, numbers, text), given
