"""CSV files, as spreadsheets and pandas save them."""

import csv
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.data.labels import class_name
from jaxdrop.errors import InputError, suggest, warn

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # Lines of title and notes that may come before the header.
_MISSING = {"", "na", "n/a", "#n/a", "null", "?"}
_ROW_NUMBER = re.compile(
    r"(?i:|unnamed: \d+(\.\d+)?|level_0|index|id|row|#|no\.?|.*[ _]id)|.*[a-z]I[dD]"
)


def read_table(path: Path, label_column: str) -> dict[str, Any]:
    """The file's features and labels. Messages count rows as a spreadsheet does."""
    limits.check(path.stat().st_size, limits.CSV_BYTES, f"bytes in {path}", "Save it as .npz.")
    try:
        skip, delimiter, names = _find_header(path, label_column)
        cells = pd.read_csv(
            path,
            sep=delimiter,
            skiprows=skip,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            encoding="utf-8-sig",
        )
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(
            f"{path} is not a table: {str(error).strip()}. Give each row one cell a column, "
            "and quote cells that contain the delimiter."
        ) from error
    cells = cells.set_axis(cells.index + skip + 1)[1:].apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise InputError(f"{path} has a header but no rows. Add one row an example.")

    target = _label_position(path, names, label_column)
    labels = _labels(path, cells[target], names[target])
    features = {}
    for i, name in enumerate(names):
        if i == target or (not name and (cells[i] == "").all()):
            continue
        if _numbers_rows(name, cells[i]):
            warn(f"Column {i + 1} ({name!r}) of {path.name} numbers the rows, so it is left out.")
        else:
            features[i] = _numbers(path, cells[i], name or str(i + 1))
    if not features:
        raise InputError(f"{path} has no features. Add columns of numbers beside the labels.")
    if any(cells[i].str.contains(",", regex=False).any() for i in features):
        for i in features:
            why = "Other cells have decimal commas, so its point may group thousands. Use one mark."
            _refuse_cell(path, cells[i], cells[i].str.contains(".", regex=False), names[i], why)
    x = np.column_stack(list(features.values()))
    return {"x_train": x, "y_train": labels, "columns": [names[i] for i in features]}


def _find_header(path: Path, label_column: str) -> tuple[int, str, list[str]]:
    """The first row that names the label column: its position, delimiter and cells."""
    candidates = []
    for delimiter in _DELIMITERS:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for skip, row in enumerate(itertools.islice(rows, _HEADER_WITHIN)):
                candidates.append((skip, delimiter, [cell.strip() for cell in row]))
    named = [c for c in candidates if label_column.casefold() in map(str.casefold, c[2])]
    if named:
        return min(named, key=lambda c: (len(c[2]) == 1, c[0]))
    widest = max((c[2] for c in candidates), key=len, default=[])
    if not widest:
        raise InputError(f"{path} is empty. Give it a header, and one row an example.")
    raise InputError(
        f"{path} has no column named {label_column!r}. Name the column of classes in a header "
        f"row, and with --label_column. {suggest(label_column, widest)}"
    )


def _label_position(path: Path, names: list[str], label_column: str) -> int:
    matches = [i for i, name in enumerate(names) if name.casefold() == label_column.casefold()]
    if len(matches) > 1:
        raise InputError(f"{path} has {len(matches)} columns named {label_column!r}. Keep one.")
    return matches[0]


def _refuse_cell(path: Path, cells: pd.Series, bad: pd.Series, column: str, why: str) -> None:
    if bad.any():
        row = bad.idxmax()
        content = f"holds {cells[row]!r}" if cells[row] else "is empty"
        raise InputError(f"{path}: row {row}, column {column!r} {content}. {why}")


def _labels(path: Path, cells: pd.Series, column: str) -> np.ndarray:
    labels = cells.map(class_name)
    folded = labels.str.casefold()
    _refuse_cell(
        path,
        cells,
        folded.isin(_MISSING),
        column,
        "That reads as a missing label. Fill it in, remove the row, or rename the class.",
    )
    _refuse_cell(
        path,
        cells,
        (labels != labels.groupby(folded).transform("first")) & (labels.str.len() > 1),
        column,
        "An earlier label differs from it only in capitals. Spell each class one way.",
    )
    if labels.nunique() == 1:
        raise InputError(
            f"{path}: column {column!r} holds the single class {labels.iloc[0]!r} in every row. "
            "Name the column of classes with --label_column."
        )
    return labels.to_numpy(str)


def _numbers_rows(name: str, cells: pd.Series) -> bool:
    """Whether a column counts 1, 2, 3..., or is named like an index and tells rows apart."""
    if _ROW_NUMBER.fullmatch(name) and cells.is_unique:
        return not cells.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()
    if not cells[:10].str.fullmatch(r"\d+(\.0+)?").all():
        return False
    return bool((np.diff(pd.to_numeric(cells, errors="coerce")) == 1).all())


def _numbers(path: Path, cells: pd.Series, column: str) -> np.ndarray:
    text = cells.str.casefold().replace({"true": "1", "false": "0"})
    text = text.str.replace("\N{MINUS SIGN}", "-")
    commas = text.str.contains(",", regex=False)
    if commas.any():
        grouped = text.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
        if grouped[commas].all() or text.str.contains(".", regex=False).any():
            why = "Its comma may or may not be a decimal mark. Save plain numbers, such as 1234.5."
            _refuse_cell(path, cells, commas, column, why)
        text = text.str.replace(",", ".")
    values = pd.to_numeric(text, errors="coerce").astype(float)
    _refuse_cell(
        path,
        cells,
        ~np.isfinite(values),
        column,
        "A feature must be a plain, finite number. Fill it in or encode it, or remove the row "
        "or the column.",
    )
    return values.to_numpy()
