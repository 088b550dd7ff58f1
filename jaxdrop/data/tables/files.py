"""Which reader a file gets, and why one cannot be read."""

import contextlib
import csv
import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from pyarrow import parquet

from jaxdrop import limits
from jaxdrop.data.tables import arff, delimited, format_of, typed
from jaxdrop.data.tables.raw import SMALLER, RawTable, ReadOptions
from jaxdrop.errors import InputError

TYPED_READERS = {
    ".parquet": typed.read_parquet,
    ".xlsx": typed.read_workbook,
    ".arff": arff.read_arff,
}
_READERS = TYPED_READERS | {".data": delimited.read_uci, ".test": delimited.read_uci}
_LIBSVM_ROW = re.compile(r"[-+\d.,eE]+(\s+qid:\d+)?(\s+\d+:[-+\d.eE]+)*(\s+#.*)?")


def read_raw(source: pd.DataFrame | Path, options: ReadOptions) -> RawTable:
    if isinstance(source, pd.DataFrame):
        return typed.from_frame("the DataFrame", source)
    with explaining_errors(source):
        size = _unpacked_size(source)
        limits.check(size, limits.TABLE_BYTES, f"unpacked bytes in {source}", SMALLER)
        if format_of(source) not in (".parquet", ".xlsx"):
            refuse_other_formats(source)
        return _READERS.get(format_of(source), delimited.read_csv)(source, options)


@contextlib.contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        remedy = "UTF-8" if format_of(path) in _READERS else "CSV UTF-8"
        raise InputError(f"{path} is not UTF-8 text. Save it as {remedy}.") from error
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        raise InputError(
            f"{path} is not a table: {str(error).strip()} Give each row one cell a column, "
            "and quote cells that contain the delimiter."
        ) from error
    except (EOFError, KeyError, ValueError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as e:
        raise InputError(f"{path} is damaged, or not what its name says ({e}).") from e


def refuse_other_formats(path: Path) -> None:
    """Names LIBSVM's format, and ARFF under another suffix, which would be refused for less."""
    with explaining_errors(path), delimited.open_bytes(path) as file:
        start = io.StringIO(file.read(2**20).decode("utf-8-sig", "replace"), newline=None)
    lines = (line.strip() for line in start)
    rows = list(itertools.islice((line for line in lines if line and line[0] not in "%#"), 5))
    if rows and rows[0].lower().startswith("@relation") and format_of(path) != ".arff":
        raise InputError(f"{path} is an ARFF file. Give it the suffix .arff.")
    whole_rows = rows[:-1] or rows  # The last may be cut short.
    if any(":" in row for row in whole_rows) and all(map(_LIBSVM_ROW.fullmatch, whole_rows)):
        raise InputError(
            f"{path} is in LIBSVM's sparse format, which jaxdrop does not read. Load it with "
            "sklearn.datasets.load_svmlight_file, and save x.toarray() and y as x_train and "
            "y_train of an .npz file."
        )


def _unpacked_size(path: Path) -> int:
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            return file.seek(limits.TABLE_BYTES + 1)
    if format_of(path) == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    if format_of(path) == ".parquet":
        about = parquet.read_metadata(path)
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        return max(size, about.num_rows * about.num_columns)  # Repeats pack into less than a byte.
    return path.stat().st_size
