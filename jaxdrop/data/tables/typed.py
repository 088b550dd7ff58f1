"""Tables whose cells have types, which stand: DataFrames, Parquet and workbooks."""

import base64
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from jaxdrop import limits
from jaxdrop.data.tables import cells, raw
from jaxdrop.errors import InputError


def from_frame(name: str, frame: pd.DataFrame, first_row: int = 0) -> raw.RawTable:
    limits.check(frame.size, limits.DATA_VALUES, f"cells in {name}", raw.SMALLER)
    # An index may hold ids or dates. It becomes the last columns, though no features.
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    levels = [v for v in levels if (v.name or v.dtype.kind == "M") and v.name not in frame.columns]
    names = [str(column).strip() for column in frame.columns]
    names += [str(level.name or "the index") for level in levels]
    frame = pd.concat([frame.reset_index(drop=True), *map(pd.Series, levels)], axis=1)
    frame = frame.set_axis(range(len(names)), axis=1)
    frame = frame.set_axis(range(first_row, first_row + len(frame)))
    for i, dtype in frame.dtypes.items():
        if dtype == "object" and not frame[i].map(pd.api.types.is_hashable).all():
            frame[i] = frame[i].map(str)  # Lists and the like are text, and so usually left out.
        elif isinstance(dtype, pd.ArrowDtype) and dtype.name.startswith("dictionary"):
            frame[i] = frame[i].astype(object).astype("category")
    return raw.RawTable(name, names, frame, index_columns=len(levels))


def read_parquet(path: Path, options: raw.ReadOptions) -> raw.RawTable:
    frame, notes = pd.read_parquet(path), parquet.read_metadata(path).metadata or {}
    # Only categories of strings come back as such. The writer's notes name the others.
    written = (parquet.read_schema(path).pandas_metadata or {}).get("columns", [])
    categorical = {column["name"] for column in written if column["pandas_type"] == "categorical"}
    if b"ARROW:schema" in notes:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(notes[b"ARROW:schema"])))
        categorical |= {field.name for field in schema if pa.types.is_dictionary(field.type)}
    dtypes = {name: "category" for name in frame if str(name) in categorical}
    return from_frame(path.name, frame.astype(dtypes) if dtypes else frame)


def read_workbook(path: Path, options: raw.ReadOptions) -> raw.RawTable:
    sheet, rows = _find_sheet(path, options)
    _, skip = raw.find_layout(path.name, {"": rows}, options)
    names = raw.column_names(rows[skip - 1] if skip else None, sheet.shape[1])
    as_text = set(raw.positions_of(options.text, names))
    columns = {}
    for i, column in sheet.iloc[skip:].items():
        column = column.map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
        columns[i] = column.mask(column.isin([""] if i in as_text else cells.GAPS))
    frame = pd.DataFrame(columns)
    return raw.RawTable(path.name, names, raw.without_blank_rows(frame.set_axis(frame.index + 1)))


def _find_sheet(path: Path, options: raw.ReadOptions) -> tuple[pd.DataFrame, raw.Rows]:
    """The sheet that holds the table, and its first rows as text. An error cell is a gap."""
    sheets = pd.read_excel(
        path, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    samples = {
        name: sheet[: raw.SAMPLE_ROWS]
        .fillna("")
        .map(lambda cell: str(cell).strip())
        .values.tolist()
        for name, sheet in sheets.items()
    }
    filled = [name for name, sheet in sheets.items() if (sheet.fillna("") != "").any(axis=None)]
    named = [
        name
        for name in filled
        if any(raw.positions_of(options.wanted, row) for row in samples[name][: raw.HEADER_WITHIN])
    ]
    if len(found := named or filled) != 1:
        raise InputError(
            f"{path} has {len(found)} sheets that could be the table ({', '.join(found)}). "
            "Save that one alone."
        )
    return sheets[found[0]], samples[found[0]]
