"""Weka's ARFF, dense or sparse. SciPy's reader refuses strings, accents and sparse rows."""

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.tables import ADVICE, raw
from jaxdrop.data.tables.delimited import open_bytes
from jaxdrop.errors import InputError

_QUOTED = r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*\""""
_ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)")
_CELL = re.compile(rf"(?:^|,)\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*?)\s*(?=,|$)")
_GAPS = ("?", "", "<null>")


class _Attribute(NamedTuple):
    name: str
    numeric: bool
    values: list[str] | None  # Those that a nominal attribute allows.

    def parse(self, cell: str) -> Any:
        if cell in _GAPS:
            return np.nan if self.numeric else None
        text = _unquoted(cell)
        if self.values is not None and text not in self.values:
            raise ValueError(f"{text} not found among the values of {self.name}")
        return float(text) if self.numeric else text


def read_arff(path: Path, options: raw.ReadOptions) -> raw.RawTable:
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
        lines = {n: line for n, line in enumerate(map(str.strip, file), 1) if line[:1] not in "%"}
    declared = filter(None, map(_ATTRIBUTE.fullmatch, lines.values()))
    attributes = [_attribute(*match.groups()) for match in declared]
    start = next((number for number, line in lines.items() if line.lower() == "@data"), 0)
    rows = {n: line for n, line in lines.items() if n > start and not line.startswith("@")}
    if not (attributes and rows):
        raise InputError(f"{path.name} has no @attribute lines, or no rows. Name it {ADVICE}")
    limits.check(len(rows) * len(attributes), limits.DATA_VALUES, f"cells in {path}", raw.SMALLER)
    # A cell that a sparse row leaves out is 0, or its attribute's first value.
    columns: list[Any] = [
        np.zeros(len(rows)) if a.numeric else [a.values[0] if a.values else None] * len(rows)
        for a in attributes
    ]
    for row, (number, line) in enumerate(rows.items()):
        try:
            for i, cell in _cells(line, len(attributes)):
                columns[i][row] = attributes[i].parse(cell)
        except (ValueError, IndexError) as error:
            raise InputError(
                f"{path} is not valid ARFF: {error}, at line {number}. Correct that line, or give "
                "the file the suffix of its format."
            ) from error
    for i, attribute in enumerate(attributes):
        columns[i] = columns[i] if attribute.numeric else pd.Categorical(columns[i])
    frame = pd.DataFrame(dict(enumerate(columns)), index=range(1, len(rows) + 1), copy=False)
    return raw.RawTable(path.name, [attribute.name for attribute in attributes], frame)


def _attribute(name: str, kind: str) -> _Attribute:
    values = list(map(_unquoted, _CELL.findall(kind.strip("{}")))) if kind[:1] == "{" else None
    numeric = kind.lower().startswith(("integer", "real", "numeric"))
    return _Attribute(_unquoted(name).strip(), numeric, values)


def _cells(line: str, width: int) -> list[tuple[int, str]]:
    """Each with its column. A sparse row is like `{0 1.5, 7 blue}`."""
    if line.startswith("{"):
        pairs = (cell.split(None, 1) for cell in _CELL.findall(line.strip("{}")) if cell)
        return [(int(column), cell) for column, cell in pairs]
    if len(cells := _CELL.findall(line)) != width:
        raise ValueError(f"{len(cells)} cells for {width} attributes")
    return list(enumerate(cells))


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if text[:1] in ("'", '"') else text
