"""Files of rows and columns, as spreadsheets and pandas save them."""

import contextlib
import csv
import gzip
import io
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.tables import cells
from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError

Rows = list[list[str]]

_HEADER_WITHIN = 30  # Lines of title and notes that may come before the header.
_SAMPLE_ROWS = 300  # From which the width and the decimal separator are judged.
_CELLS_AT_ONCE = 8_000_000
_SMALLER = "Use fewer rows, or save the numbers as .npz."
_GAPS = ["NaN", *cells.MISSING, *map(str.upper, cells.MISSING), *map(str.title, cells.MISSING)]


class ReadOptions(NamedTuple):
    wanted: Collection[str] = ()  # Names by which to recognise the header.
    text: Collection[str] = ()  # The columns to leave as they are written.
    header: bool | None = None  # None refuses one that looks like data.
    decimal: str = ""  # The separator, if it is known.


class RawTable(NamedTuple):
    """Cells, of which only plain numbers have been read as such."""

    name: str  # For messages.
    columns: list[str]
    frame: pd.DataFrame  # Its columns are positions; its rows count as a spreadsheet's do.
    decimal: str = ""  # What the numeric columns were read with, if any has a fraction.
    delimiter: str = ""


def read_raw(source: pd.DataFrame | Path, options: ReadOptions) -> RawTable:
    if isinstance(source, pd.DataFrame):
        return _from_frame("the DataFrame", source)
    with explaining_errors(source):
        if source.suffix.lower() == ".parquet":
            return _from_frame(source.name, _read_parquet(source))
        return _read_text(source.name, _as_csv(source, options.wanted), options)


@contextlib.contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        raise InputError(
            f"{path} is not a table: {str(error).strip()} Give each row one cell a column, "
            "and quote cells that contain the delimiter."
        ) from error
    except (EOFError, KeyError, ValueError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as e:
        raise InputError(f"{path} is damaged, or not what its name says ({e}).") from e


def _from_frame(name: str, frame: pd.DataFrame) -> RawTable:
    limits.check(frame.size, limits.DATA_VALUES, f"cells in {name}", _SMALLER)
    names = [str(column).strip() for column in frame.columns]
    frame = frame.set_axis(range(len(names)), axis=1).set_axis(range(len(frame)))
    for i, column in frame.select_dtypes(exclude=["number", "bool", "category"]).items():
        if column.dtype == object and not column.map(pd.api.types.is_hashable).all():
            frame[i] = column.map(str)  # Lists and the like are text, and so usually left out.
    return RawTable(name, names, frame)


def _check_size(path: Path, size: int, what: str = "unpacked bytes") -> None:
    limits.check(size, limits.TABLE_BYTES, f"{what} in {path}", _SMALLER)


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    about = parquet.read_metadata(path)
    size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    _check_size(path, max(size, about.num_rows * about.num_columns))  # Repeats pack into bits.
    return pd.read_parquet(path)


def _as_csv(path: Path, wanted: Collection[str]) -> Path | bytes:
    if path.suffix.lower() == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        return _worksheet(path, wanted).to_csv(header=False, index=False).encode()
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            _check_size(path, file.seek(limits.TABLE_BYTES + 1))
    else:
        _check_size(path, path.stat().st_size, "bytes")
    return path


def _open(source: Path | bytes) -> io.BufferedReader | io.BytesIO | gzip.GzipFile:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return gzip.open(source) if source.suffix.lower() == ".gz" else source.open("rb")


def _worksheet(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    filled = [name for name, sheet in sheets.items() if not sheet.empty]
    named = [name for name in filled if _matches(sheets[name][:_HEADER_WITHIN].values.flat, wanted)]
    if len(found := named or filled) != 1:
        raise InputError(
            f"{path} has {len(found)} sheets that could be the table ({', '.join(found)}). "
            "Save that one alone."
        )
    return sheets[found[0]]


def _matches(row: Iterable[str], wanted: Collection[str]) -> int:
    return len({cell.strip().casefold() for cell in row} & {name.casefold() for name in wanted})


def _read_text(name: str, source: Path | bytes, options: ReadOptions) -> RawTable:
    samples = {delimiter: _first_rows(source, delimiter) for delimiter in ",;\t|"}
    delimiter, skip = _find_layout(name, samples, options)
    rows, names = samples[delimiter][skip:], samples[delimiter][skip - 1] if skip else []
    width = max(map(len, [names, *rows]))
    columns = names + [""] * (width - len(names)) if skip else [str(i + 1) for i in range(width)]
    sample = pd.Series([cell for row in rows for cell in row], dtype="str")
    numerals = cells.normalise(sample[sample.str.contains(r"\d")])
    seen = {options.decimal} if options.decimal else cells.decimals_in([numerals])
    decimal = "," if seen == {","} else "."
    as_text = [i for i in range(width) if _matches([columns[i]], options.text)]
    if len(seen) > 1 or (not seen and delimiter == ";"):  # The separator needs a closer look.
        as_text = list(range(width))

    # pandas reads a plain file fastest all at once, but that takes 8 bytes a cell.
    bytes_a_cell = max(sample.str.len().mean() + 1, 2)
    path = source.resolve() if isinstance(source, Path) and source.suffix.lower() != ".gz" else None
    at_once = path is not None and path.stat().st_size / bytes_a_cell < 2.5 * _CELLS_AT_ONCE

    def read(as_text: Collection[int], only: list[int] | None = None) -> pd.DataFrame:
        with _open(source) as file, warnings.catch_warnings():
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
                na_values=dict.fromkeys(range(width), _GAPS) | {i: [""] for i in as_text},
                skip_blank_lines=False,
                skipinitialspace=True,
                encoding="utf-8-sig",
                compression=None,
                low_memory=at_once,
                chunksize=None if at_once else _CELLS_AT_ONCE // width + 1,
            )
            return _narrowed(pieces) if at_once else pd.concat(map(_narrowed, pieces))

    frame = read(as_text)
    if mixed := [i for i in frame if frame[i].dtype == object]:
        frame[mixed] = read(mixed, only=mixed)
    frame = _without_blank_rows(frame.set_axis(frame.index + skip + 1))
    if skip and (overlong := frame.iloc[:, len(names) :].notna().any(axis=1)).any():
        raise csv.Error(f"row {overlong.idxmax()} has more cells than the header.")
    fractions = any(c.dtype.kind == "f" and (c > np.floor(c)).any() for _, c in frame.items())
    return RawTable(name, columns, frame, decimal if fractions else "", delimiter)


def _without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    blank = np.ones(len(frame), bool)
    for _, column in frame.items():
        rest = column[blank]
        blank[blank] = rest.isna() | (rest.str.isspace() if rest.dtype == "str" else False)
    return frame[~blank] if blank.any() else frame


def _narrowed(piece: pd.DataFrame) -> pd.DataFrame:
    """Whole numbers from 0 to 255, such as pixels, in one byte each."""
    whole = piece.select_dtypes("int64")
    values = whole.to_numpy(np.int64)
    small = ((values >= 0) & (values <= 255)).all(axis=0)
    narrow = pd.DataFrame(values.astype(np.uint8)[:, small], piece.index, whole.columns[small])
    return pd.concat([piece.drop(columns=narrow.columns), narrow], axis=1)[piece.columns]


def _first_rows(source: Path | bytes, delimiter: str) -> Rows:
    with io.TextIOWrapper(_open(source), encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        return [list(map(str.strip, row)) for row in itertools.islice(reader, _SAMPLE_ROWS)]


def _find_layout(name: str, samples: dict[str, Rows], options: ReadOptions) -> tuple[str, int]:
    """Which of the samples' delimiters is the file's, and how many rows precede the examples."""
    if not any(map(any, samples[","])):
        raise InputError(f"{name} is empty. Give it a header, and one row an example.")

    def evenness(delimiter: str) -> tuple[bool, int, bool]:
        # Decimal commas split rows too, but the true delimiter splits all alike.
        widths = {len(row) for row in samples[delimiter] if any(row)}
        return min(widths) > 1, -len(widths), delimiter != ","

    def likeness_to_a_header(candidate: tuple[str, int]) -> tuple[int, int, int]:
        delimiter, line = candidate
        row = samples[delimiter][line]
        found = _matches(row, options.wanted)
        return found, len(row) > 1 if found else sum(map(bool, row)), -line

    if options.header is False:
        return max(samples, key=evenness), 0
    candidates = [(d, i) for d, rows in samples.items() for i in range(len(rows[:_HEADER_WITHIN]))]
    delimiter, line = max(candidates, key=likeness_to_a_header)
    if options.header is None and _looks_like_data(samples[delimiter], line, options.wanted):
        raise InputError(
            f"{name} seems to have no header: row {line + 1} holds numbers where names would be. "
            "Use --noheader (header=False), which names the columns 1, 2, ..., or --header if "
            "those are their names."
        )
    if not any(map(any, samples[delimiter][line + 1 :])):
        raise InputError(f"{name} has a header but no rows. Add one row an example.")
    return delimiter, line + 1


def _looks_like_data(rows: Rows, line: int, wanted: Collection[str]) -> bool:
    names = [cell.replace(",", ".") for cell in rows[line] if cell]
    numbers = [name for name in names if is_number(name)]
    if line == 0 and names == list(map(str, range(len(names)))):  # As pandas numbers columns.
        return False
    fractions = any("." in number for number in numbers)
    return numbers == names or (fractions and all(map(is_number, wanted)))
