"""Files of rows and columns, as spreadsheets and pandas save them."""

import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.tables import cells
from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # Lines of title and notes that may come before the header.
_SAMPLE = 300  # Rows from which the width and the decimal mark are judged.
_CELLS_AT_ONCE = 8_000_000
_SMALLER = "Use fewer rows, or save the numbers as .npz."
_GAPS = sorted({f(word) for word in cells.MISSING for f in (str, str.upper, str.title)} | {"NaN"})


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Cells, of which only plain numbers have been read as such.

    Attributes:
        name: For messages.
        names: Of the columns; the frame's own are their positions.
        frame: Indexed by row, as a spreadsheet counts them.
        marks: The decimal mark that the numeric columns were read with, if any has a fraction.
        semicolons: Whether the file is of the kind in which a point often groups thousands.
    """

    name: str
    names: list[str]
    frame: pd.DataFrame
    marks: frozenset[str] = frozenset()
    semicolons: bool = False


def read_sheet(
    source: Any, wanted: Collection[str], text: Collection[str], header: bool | None, mark: str
) -> Sheet:
    """Reads a file or a DataFrame.

    Args:
        wanted: Names by which to recognise the header.
        text: The columns to leave as they were typed.
        header: Whether there is one, or None to refuse one that looks like data.
        mark: The decimal mark, or "" if it is not known.
    """
    if isinstance(source, pd.DataFrame):
        return _from_frame("the DataFrame", source)
    path = Path(source)
    with unreadable_named(path):
        if path.suffix.lower() == ".parquet":
            return _from_frame(path.name, _read_parquet(path))
        opener = _opener(path, wanted)
        return _read_text(path, opener, wanted, text, header, mark)


@contextlib.contextmanager
def unreadable_named(path: Path) -> Iterator[None]:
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


def _from_frame(name: str, frame: pd.DataFrame) -> Sheet:
    limits.check(frame.size, limits.DATA_VALUES, f"cells in {name}", _SMALLER)
    names = [str(column).strip() for column in frame.columns]
    plain = frame.set_axis(range(len(names)), axis=1).set_axis(range(len(frame)))
    for i, column in plain.select_dtypes(exclude=["number", "bool", "category"]).items():
        if column.dtype == object and not column.map(pd.api.types.is_hashable).all():
            plain[i] = column.map(str)  # Lists and the like are text, and so usually left out.
    return Sheet(name, names, plain)


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    about = parquet.read_metadata(path)
    size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    size = max(size, about.num_rows * about.num_columns)  # Repeats pack into less than a byte.
    limits.check(size, limits.TABLE_BYTES, f"unpacked bytes in {path}", _SMALLER)
    return pd.read_parquet(path)


def _opener(path: Path, wanted: Collection[str]) -> Callable[[], IO[bytes]]:
    """Opens the file's rows as CSV."""
    what = f"unpacked bytes in {path}"
    if path.suffix.lower() == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        limits.check(size, limits.TABLE_BYTES, what, _SMALLER)
        content = _worksheet(path, wanted).to_csv(header=False, index=False).encode()
        return lambda: io.BytesIO(content)
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            limits.check(file.seek(limits.TABLE_BYTES + 1), limits.TABLE_BYTES, what, _SMALLER)
        return lambda: gzip.open(path)  # type: ignore[return-value]
    limits.check(path.stat().st_size, limits.TABLE_BYTES, f"bytes in {path}", _SMALLER)
    return lambda: path.open("rb")


def _worksheet(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    named = {k: v for k, v in filled.items() if _matches(v[:_HEADER_WITHIN].values.flat, wanted)}
    if len(found := named or filled) != 1:
        raise InputError(
            f"{path} has {len(found)} sheets that could be the table ({', '.join(found)}). "
            "Save that one alone."
        )
    return next(iter(found.values()))


def _matches(row: Any, wanted: Collection[str]) -> int:
    return len({cell.strip().casefold() for cell in row} & {name.casefold() for name in wanted})


def _read_text(
    path: Path,
    opener: Callable[[], IO[bytes]],
    wanted: Collection[str],
    text: Collection[str],
    header: bool | None,
    mark: str,
) -> Sheet:
    name = path.name
    delimiter, rows, skip = _layout(name, opener, wanted, header)
    width = max(map(len, rows[skip - (header is not False) :]))
    names = [str(i + 1) for i in range(width)]
    if header is not False:
        names = rows[skip - 1] + [""] * (width - len(rows[skip - 1]))
    sample = pd.Series(list(itertools.chain.from_iterable(rows[skip:])), dtype="str")
    shown = {mark} if mark else cells.marks_shown([cells.tidy(sample[sample.str.contains(r"\d")])])
    decimal = "," if shown == {","} else "."
    typed = {i for i in range(width) if _matches([names[i]], text)}
    if len(shown) > 1 or (not shown and delimiter == ";"):  # The marks need a closer look.
        typed = set(range(width))

    # pandas reads a plain file on all cores, but only all at once, at 8 bytes a cell.
    count = path.stat().st_size / max(sample.str.len().mean() + 1, 2) if len(sample) else 0
    at_once = path.suffix.lower() not in (".gz", ".xlsx") and count < 2.5 * _CELLS_AT_ONCE

    def read(typed: Collection[int], **options: Any) -> pd.DataFrame:
        with opener() as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # It would drop cells.
            # Columns of mixed types are read again, as text.
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            pieces = pd.read_csv(
                path.resolve() if at_once else file,
                sep=delimiter,
                decimal=decimal,
                skiprows=skip,
                names=range(width),
                index_col=False,
                dtype=dict.fromkeys(typed, "str"),
                keep_default_na=False,
                na_values={i: [""] if i in typed else _GAPS for i in range(width)},
                skip_blank_lines=False,
                skipinitialspace=True,
                encoding="utf-8-sig",
                compression=None,
                low_memory=at_once,
                chunksize=None if at_once else _CELLS_AT_ONCE // width + 1,
                **options,
            )
            return _narrowed(pieces) if at_once else pd.concat(map(_narrowed, pieces))

    if not any(map(any, rows[skip:])):
        raise InputError(f"{name} has a header but no rows. Add one row an example.")
    frame = read(typed)
    if mixed := [i for i in frame if frame[i].dtype == object]:
        frame[mixed] = read(mixed, usecols=mixed)
    blank = np.ones(len(frame), bool)
    for _, column in frame.items():
        rest = column[blank]
        blank[blank] = rest.isna() | (rest.str.isspace() if rest.dtype == "str" else False)
    frame = frame.set_axis(frame.index + skip + 1)
    frame = frame[~blank] if blank.any() else frame
    if header is not False:
        overlong = frame.iloc[:, len(rows[skip - 1]) :].notna().any(axis=1)
        if overlong.any():
            raise csv.Error(f"row {overlong.idxmax()} has more cells than the header.")
    fractions = any(c.dtype.kind == "f" and (c > np.floor(c)).any() for _, c in frame.items())
    return Sheet(name, names, frame, frozenset([decimal] if fractions else []), delimiter == ";")


def _narrowed(piece: pd.DataFrame) -> pd.DataFrame:
    """Whole numbers in the least memory that holds them exactly."""
    whole = piece.select_dtypes("int64")
    values = whole.to_numpy(np.int64)
    small = (values >> 8 == 0).all(axis=0)
    narrow = pd.DataFrame(values.astype(np.uint8)[:, small], piece.index, whole.columns[small])
    return pd.concat([piece.drop(columns=narrow.columns), narrow], axis=1)[piece.columns]


def _layout(
    name: str, opener: Callable[[], IO[bytes]], wanted: Collection[str], header: bool | None
) -> tuple[str, list[list[str]], int]:
    """The delimiter, the first rows, and how many of them come before the examples."""
    rows = {}
    for delimiter in _DELIMITERS:
        with io.TextIOWrapper(opener(), encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            rows[delimiter] = [list(map(str.strip, r)) for r in itertools.islice(reader, _SAMPLE)]
    if not any(map(any, rows[","])):
        raise InputError(f"{name} is empty. Give it a header, and one row an example.")
    # Where commas are decimal marks they split rows too, but another delimiter splits all alike.
    widths = {d: {len(row) for row in own if any(row)} for d, own in rows.items()}
    if header is False:
        delimiter = max(rows, key=lambda d: (min(widths[d]) > 1, -len(widths[d]), d != ","))
        return delimiter, rows[delimiter], 0

    def likelihood(place: tuple[str, int]) -> tuple:
        row = rows[place[0]][place[1]]
        found = _matches(row, wanted)
        return found, len(row) > 1 if found else sum(map(bool, row)), -place[1]

    places = [(d, i) for d, own in rows.items() for i in range(min(len(own), _HEADER_WITHIN))]
    delimiter, line = max(places, key=likelihood)
    if header is None and _looks_like_data(rows[delimiter], line, wanted):
        raise InputError(
            f"{name} seems to have no header: row {line + 1} holds numbers where names would be. "
            "Use --noheader (header=False), which names the columns 1, 2, ..., or --header if "
            "those are their names."
        )
    return delimiter, rows[delimiter], line + 1


def _looks_like_data(rows: list[list[str]], line: int, wanted: Collection[str]) -> bool:
    names = [cell.replace(",", ".") for cell in rows[line] if cell]
    numbers = [name for name in names if is_number(name)]
    if line == 0 and names == list(map(str, range(len(names)))):  # As pandas numbers columns.
        return False
    fractions = any("." in number for number in numbers)
    return numbers == names or (fractions and all(map(is_number, wanted)))
