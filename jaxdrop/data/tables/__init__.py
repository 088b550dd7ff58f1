"""Reading people's tables: from a file to cells, to columns, to features."""

from pathlib import Path

_TEXT = (".csv", ".tsv", ".txt", ".data", ".test", ".arff", ".dat")
SUFFIXES = (*_TEXT, *(f"{suffix}.gz" for suffix in _TEXT), ".parquet", ".xlsx")
ADVICE = (
    "as a table: .csv, .parquet, .xlsx, .arff, or .data for columns that are separated by spaces."
)


def format_of(path: Path) -> str:
    """The file's suffix, apart from `.gz`. KEEL's `.dat` is ARFF."""
    suffix = "." + path.name.lower().removesuffix(".gz").rpartition(".")[2]
    return ".arff" if suffix == ".dat" else suffix
