"""Text whose cells are separated by commas, semicolons, tabs, bars or white space."""

import codecs
import csv
import gzip
import io
import itertools
import re
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.tables import cells, raw
from jaxdrop.errors import InputError

_CELLS_AT_ONCE = 8_000_000
_WHITE_SPACE = r"\s+"
_STRAY_QUOTE = (
    'opens a quote (") that takes in the rows below it. Remove the quote, or write it twice '
    'within a quoted cell: "12"" pipe".'
)


def read_csv(path: Path, options: raw.ReadOptions) -> raw.RawTable:
    samples = {delimiter: _first_rows(path, delimiter) for delimiter in ",;\t|"}
    delimiter, skip = raw.find_layout(path.name, samples, options)
    return _read(path.name, path, samples[delimiter], delimiter, skip, options)


def read_uci(path: Path, options: raw.ReadOptions) -> raw.RawTable:
    """A `.data` or `.test` file: commas if its first row has one, else white space."""
    with open_bytes(path) as file:
        content = file.read().removeprefix(codecs.BOM_UTF8)
    # A line that starts with a bar is a comment. pandas's own `comment` would also cut cells.
    content = re.sub(rb"\|(?<![^\r\n]\|)[^\r\n]*", b"", content)
    first_row = re.search(rb"\S[^\r\n]*", content)
    has_commas = first_row and b"," in re.sub(rb'"[^"]*"', b"", first_row[0])
    delimiter = "," if has_commas else _WHITE_SPACE
    sample = _first_rows(content, delimiter)
    _, skip = raw.find_layout(path.name, {delimiter: sample}, options, titles=False)
    return _read(path.name, content, sample, delimiter, skip, options)


def open_bytes(source: Path | bytes) -> io.BufferedReader | io.BytesIO | gzip.GzipFile:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return gzip.open(source) if source.suffix.lower() == ".gz" else source.open("rb")


def _first_rows(source: Path | bytes, delimiter: str) -> raw.Rows:
    # Under a delimiter that is not the file's, a whole row is one cell, however wide the table.
    usual_limit = csv.field_size_limit(limits.TABLE_BYTES)
    try:
        with io.TextIOWrapper(open_bytes(source), encoding="utf-8-sig", newline="") as file:
            lines = itertools.islice(file, 100 * raw.SAMPLE_ROWS)  # A quote may never close.
            if delimiter == _WHITE_SPACE:
                spaced = (" ".join(line.split()) + "\n" for line in lines)
                reader = csv.reader(spaced, delimiter=" ")
            else:
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            return [list(map(str.strip, row)) for row in itertools.islice(reader, raw.SAMPLE_ROWS)]
    finally:
        csv.field_size_limit(usual_limit)


def _read(
    name: str,
    source: Path | bytes,
    first_rows: raw.Rows,
    delimiter: str,
    skip: int,
    options: raw.ReadOptions,
) -> raw.RawTable:
    header, rows = first_rows[skip - 1] if skip else None, first_rows[skip:]
    width = max(map(len, [header or [], *rows]))
    if header and _lacks_a_name_for_its_rows(header, [row for row in rows if any(row)]):
        header = ["", *header]
    columns = raw.column_names(header, width)
    sample = pd.Series([cell for row in rows for cell in row], dtype="str")
    numerals = cells.normalise(sample[sample.str.contains(r"\d")].str.strip("".join(cells.SIGNS)))
    seen = {options.decimal} if options.decimal else cells.decimals_in([numerals])
    decimal = "," if seen == {","} else "."
    as_text = raw.positions_of(options.text, columns)
    if len(seen) > 1 or (not seen and delimiter == ";"):  # The separator needs a closer look.
        as_text = list(range(width))
    # Between spaces, only an empty last cell shows that a row is short.
    last = [width - 1] if delimiter == _WHITE_SPACE else []

    # pandas reads a plain file fastest all at once, but that takes 8 bytes a cell.
    bytes_a_cell = max(sample.str.len().mean() + 1, 2)
    path = source.resolve() if isinstance(source, Path) and source.suffix.lower() != ".gz" else None
    at_once = path is not None and path.stat().st_size / bytes_a_cell < 2.5 * _CELLS_AT_ONCE

    def read(as_text: Collection[int], only: list[int] | None = None) -> pd.DataFrame:
        gaps = dict.fromkeys(range(width), cells.GAPS) | {i: [""] for i in (*as_text, *last)}
        with open_bytes(source) as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # It would drop cells.
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Those are read again.
            pieces = pd.read_csv(
                path if at_once else file,
                sep=delimiter,
                decimal=decimal,
                skiprows=skip,
                names=range(width),
                usecols=only,
                index_col=False,
                dtype=dict.fromkeys(as_text, "str"),
                keep_default_na=False,
                na_values=gaps,
                skip_blank_lines=False,
                skipinitialspace=True,
                encoding="utf-8-sig",
                compression=None,
                low_memory=at_once,
                chunksize=None if at_once else _CELLS_AT_ONCE // width + 1,
            )
            return _narrowed(pieces) if at_once else pd.concat(map(_narrowed, pieces))

    try:
        frame = read(as_text)
    except pd.errors.ParserError as error:
        if unclosed := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise InputError(f"{name}: line {int(unclosed[1]) + 1} {_STRAY_QUOTE}") from error
        raise
    if mixed := [i for i, dtype in frame.dtypes.items() if dtype == "object"]:
        frame[mixed] = read(mixed, only=mixed)
    frame = raw.without_blank_rows(frame.set_axis(frame.index + skip + 1))
    _check_quotes(name, frame, header or [], skip, _between_cells(source, delimiter, skip))
    _check_widths(name, frame, header, delimiter)
    _refuse_short_rows(name, frame, columns, source, delimiter)
    fractions = any(c.dtype.kind == "f" and (c > np.floor(c)).any() for _, c in frame.items())
    return raw.RawTable(name, columns, frame, decimal if fractions else "", delimiter)


def _lacks_a_name_for_its_rows(header: list[str], rows: raw.Rows) -> bool:
    """As R writes a table, or as white space leaves one whose first column has no name."""
    longer = all(len(row) == len(header) + 1 for row in rows) and any(row[-1] for row in rows)
    return longer and len({row[0] for row in rows}) == len(rows) > 1


def _narrowed(piece: pd.DataFrame) -> pd.DataFrame:
    """Whole numbers from 0 to 255, such as pixels, in one byte each."""
    whole = piece.select_dtypes("int64")
    values = whole.to_numpy(np.int64)
    small = ((values >= 0) & (values <= 255)).all(axis=0)
    narrow = pd.DataFrame(values.astype(np.uint8)[:, small], piece.index, whole.columns[small])
    return pd.concat([piece.drop(columns=narrow.columns), narrow], axis=1)[piece.columns]


def _between_cells(source: Path | bytes, delimiter: str, skip: int) -> str:
    """A pattern for the file's delimiter that does not match the commas of prose, if it can be."""
    if delimiter not in (",", ";"):
        return delimiter if delimiter == _WHITE_SPACE else re.escape(delimiter)
    with io.TextIOWrapper(open_bytes(source), encoding="utf-8-sig") as file:
        lines = "".join(itertools.islice(file, skip, skip + 10))
    is_spaced = not re.search(rf"{delimiter}[^\s{delimiter}]", lines)
    return delimiter if is_spaced else rf"{delimiter}\S"


def _check_quotes(
    name: str, frame: pd.DataFrame, header: list[str], skip: int, between: str
) -> None:
    """Refuses a cell of several lines that holds rows, not prose: two stray quotes make one."""
    texts = [pd.Series(header, index=[skip] * len(header), dtype="str")]
    texts += [frame[i] for i, dtype in frame.dtypes.items() if dtype == "str"]
    broken = pd.concat([text[text.str.contains("[\r\n]")] for text in texts])
    if broken.empty:
        return
    lines = broken.str.count(r"[\r\n]+")
    delimiters = broken.str.count(between)
    # Half a row's worth a line will do, since cells may be empty.
    holds_rows = (delimiters > 0) & (delimiters >= lines * (frame.shape[1] - 1) / 2)
    if holds_rows.any():
        row = broken.index[holds_rows].min()
        line = row + broken[broken.index < row].str.count(r"\r\n|\r|\n").sum()
        raise InputError(f"{name}: line {line} {_STRAY_QUOTE}")


def _check_widths(name: str, frame: pd.DataFrame, header: list[str] | None, delimiter: str) -> None:
    if header and (overlong := frame.iloc[:, len(header) :].notna().any(axis=1)).any():
        raise csv.Error(f"row {overlong.idxmax()} has more cells than the header.")
    if delimiter == _WHITE_SPACE and (short := frame.iloc[:, -1].isna()).any():
        raise InputError(
            f"{name}: row {short.idxmax()} has fewer than {frame.shape[1]} cells, and white space "
            "cannot show which is missing. Write ? in each gap, and quote cells that hold spaces."
        )


def _refuse_short_rows(
    name: str, frame: pd.DataFrame, columns: list[str], source: Path | bytes, delimiter: str
) -> None:
    """pandas would fill one up at its end, wherever its cell is missing."""
    width = max((i + 1 for i, column in enumerate(columns) if column), default=1)
    if delimiter == _WHITE_SPACE or not (suspects := {*frame.index[frame[width - 1].isna()]}):
        return
    with io.TextIOWrapper(open_bytes(source), encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for number, row in enumerate(itertools.islice(rows, max(suspects)), start=1):
            if number in suspects and len(row) < width:
                raise InputError(
                    f"{name}: row {number} has {len(row)} cells for {width} columns, and nothing "
                    f"shows which is missing. Give it every {delimiter!r}, also around empty cells."
                )
