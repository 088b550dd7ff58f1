"""What only the owner of the data can decide, and the one refusal that asks all of it."""

import csv
import io
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxdrop.errors import InputError, listed

Given = Mapping[str, Sequence[str]]  # The options that list columns or gaps, as they were given.


class Doubt(NamedTuple):
    """Something that can be read in two ways.

    Attributes:
        columns: Those that it is about, if any.
        finding: What was seen, as in "holds -9999, far from its other values".
        answers: For each option that settles it, the case in which that is the right one.
        gaps: The values of the option `missing_values`. The others take the `columns`.
        beside_gaps: A flag that has to go with `missing_values`.
        row: That of the cell that the finding quotes, if it quotes one.
    """

    columns: tuple[str, ...]
    finding: str
    answers: Mapping[str, str]
    gaps: tuple[str, ...] = ()
    beside_gaps: str = ""
    row: int | None = None

    def for_arrays(self) -> "Doubt":
        """Arrays hold only numbers, and have no gaps and no column of groups."""
        answers, finding = dict(self.answers), self.finding
        if answers.pop("group_column", None):
            finding += ". To keep their rows together, give its values as groups"
        if answers.pop("missing_values", None):
            finding += ". If that marks a gap, fill it in"
        if case := answers.pop("text_columns", None):
            answers["number_columns"] = case
        return self._replace(answers=answers, finding=finding)


def refuse(name: str, doubts: Sequence[Doubt], given: Given) -> None:
    """Raises an error that lists the doubts about the data of this name, if there are any."""
    if doubts:
        raise InputError(questions(name, doubts, given))


def questions(name: str, doubts: Sequence[Doubt], given: Given) -> str:
    lines = [
        f"{name} can be read in more than one way. Add one flag for each question; in Python, "
        "give the argument of the same name."
    ]
    for doubt in _merged(doubts):
        columns = listed(map(repr, doubt.columns))
        subject = f"Each of the columns {columns}" if doubt.columns[1:] else f"Column {columns}"
        if doubt.row is not None:
            subject = f"In row {doubt.row}, column {columns}"
        lines.append(f"  {subject} {doubt.finding}." if columns else f"  {doubt.finding}.")
        for option, case in doubt.answers.items():
            lines.append(f"    If {case}: {_flags(option, doubt, given)}")
    return "\n".join(lines)


def flag(option: str, values: Iterable[str]) -> str:
    """Ready to paste into a shell. absl reads a list as a line of CSV."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(dict.fromkeys(values))
    return f"--{option}={shlex.quote(line.getvalue())}"


def _flags(option: str, doubt: Doubt, given: Given) -> str:
    """A list repeats what was given before, since it may replace a flag file's."""
    if option == "group_column":
        return f"--{option}={shlex.quote(doubt.columns[0])}"
    if option == "missing_values":
        return f"{flag(option, [*given.get(option, ()), *doubt.gaps])} {doubt.beside_gaps}".strip()
    if option.endswith("_columns"):
        return flag(option, [*given.get(option, ()), *doubt.columns])
    return f"--{option}"


def _merged(doubts: Sequence[Doubt]) -> list[Doubt]:
    """One for all the columns of which the same is asked. Only one column can make the groups."""
    merged: dict[tuple, Doubt] = {}
    offered = [doubt for doubt in doubts if "group_column" in doubt.answers]
    for doubt in doubts:
        if "group_column" in doubt.answers and doubt is not offered[0]:
            answers = {k: case for k, case in doubt.answers.items() if k != "group_column"}
            doubt = doubt._replace(answers=answers)
        key = doubt.finding, *doubt.answers.items(), doubt.gaps, doubt.row
        earlier = merged[key].columns if key in merged else ()
        merged[key] = doubt._replace(columns=(*earlier, *doubt.columns))
    return list(merged.values())
