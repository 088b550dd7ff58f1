"""From a name or a path to a Dataset."""

import dataclasses
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrop import limits
from jaxdrop.core.tasks import TASKS, named
from jaxdrop.data import catalogue, collection, idx, tables, text
from jaxdrop.data.dataset import SPLITS, Dataset, make_dataset
from jaxdrop.data.examples import Examples, with_targets
from jaxdrop.data.inspection import inspected
from jaxdrop.data.tables.encoding import warn_of_gaps
from jaxdrop.data.tables.files import refuse_other_formats
from jaxdrop.data.tables.roles import TableOptions
from jaxdrop.data.tables.table import read_table
from jaxdrop.errors import InputError, check_choice, suggest, warn

Arrays = dict[str, Any]  # The x and y arguments of Dataset.from_arrays.
Options = dict[str, Any]
_SMALL = ("digits", "iris", "wine", "breast_cancer", "diabetes")  # They come with scikit-learn.


def load_dataset(
    source: Any,
    *,
    data_dir: str | os.PathLike | None = None,
    label_column: str = "label",
    validation: bool = True,
    validation_share: float | None = None,
    scale: str = "auto",
    center: bool = True,
    task: str | None = None,
    folds: int | None = None,
    feature_columns: Sequence[str] | None = None,
    ignore_columns: Sequence[str] = (),
    number_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    missing_values: Sequence[str] = (),
    group_column: str | None = None,
    group_copies: bool | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    label_columns: Sequence[str] | None = None,
    test_file: Any = None,
    context: int | None = None,
    characters: int | None = None,
    shrink: int | None = None,
) -> Dataset:
    """Loads a data set by name or path, or from a DataFrame.

    Data is used as it is written. Where that could be wrong, one error lists every doubt, with
    the options that settle it. A column that has been given a role is never questioned.

    Args:
        source: "digits", "iris", "wine", "breast_cancer", "diabetes",
            "mnist", "fashion_mnist", "kmnist", "shakespeare", "table:NAME", "tfds:NAME", a
            DataFrame, or the path of a table (CSV, UCI's `.data` and `.test`, or ARFF, also
            gzipped; Parquet; xlsx), an `.npz` file or IDX files. With `task="tokens"`, a `.txt`
            file is plain text.
        data_dir: Where named sets are kept. The default is `$JAXDROP_DATA_DIR`, else
            `~/.cache/jaxdrop`; for "tfds:NAME", else TFDS's own folder.
        label_column: The column of a table that holds the target.
        validation, validation_share, scale, center, task, folds, group_copies, shrink: As in
            `Dataset.from_arrays`.
        feature_columns, ignore_columns: Use these and no others; or leave these out.
        number_columns: These are numbers, whatever they look like. A date is a number of days.
        text_columns: These are categories, exactly as written.
        missing_values: The spellings of a gap, beside the empty cell, NA, NaN and ?.
        group_column: No feature: rows that share a value here stay on one side of every split.
        header: False if the first row is data; True if names that look like data are names.
        decimal: "point" or "comma", where the file leaves that open.
        label_columns: The columns that hold several numbers or labels, in place of `label_column`.
        test_file: The path or DataFrame of a table's official test rows.
        context: The characters in a window of a text; 64 by default.
        characters: Use only so many of a text, from its start.

    >>> data = load_dataset("digits")
    >>> data.train.x.shape, data.num_classes
    ((1293, 64), 10)
    """
    task, data_dir = task or usual_task(source), data_dir or os.environ.get("JAXDROP_DATA_DIR")
    common: Options = {"task": task, "validation": validation, "scale": scale, "center": center}
    common["validation_share"] = validation_share
    for_tables: Options = {
        "feature_columns": _names(feature_columns),
        "ignore_columns": _names(ignore_columns),
        "number_columns": _names(number_columns),
        "text_columns": _names(text_columns),
        "missing_values": [gap.strip() for gap in _names(missing_values)],
        "group_column": None if group_column is None else str(group_column),
        "header": header,
        "decimal": decimal,
        "label_columns": _names(label_columns),
    }
    if for_tables["label_columns"] and label_column != "label":
        raise InputError("Both label_column and label_columns are set. Use one or the other.")
    takes_ids = named(task and check_choice("task", task, TASKS)).takes_ids
    name = "table"
    if isinstance(source, str) and source.startswith(collection.PREFIX):
        name = source.removeprefix(collection.PREFIX)
        bundled = collection.load(name)
        source = bundled.frame
        if not feature_columns:  # Its columns have been checked, so they are not in question.
            for column in for_tables["ignore_columns"]:
                check_choice("column to ignore", column, list(source.columns))
            unused = {*bundled.left_out, *for_tables["ignore_columns"], "label", group_column}
            for_tables["feature_columns"] = [k for k in source.columns if k not in unused]
            for_tables["ignore_columns"] = []
        group_copies = bundled.group_copies if group_copies is None else group_copies
    is_frame = hasattr(source, "columns")
    if not is_frame and not isinstance(source, str | os.PathLike):
        remedy = "For arrays, use Dataset.from_arrays."
        raise InputError(f"A {type(source).__name__} is no name, path or DataFrame. {remedy}")
    path = Path() if is_frame else Path(source).expanduser()
    if isinstance(source, str) and source == catalogue.TEXT:
        if not takes_ids:
            raise InputError(f"{source} is a text, whose task is tokens. Leave the task out.")
        name, path = source, catalogue.text_file(_home(data_dir))
    is_text = takes_ids and text.is_text(path)
    if (context, characters) != (None, None) and not is_text:
        option = "characters" if context is None else "context"
        raise InputError(f"{option} is for a .txt file with --task=tokens. Leave it out.")
    is_table = is_frame or (path.name.lower().endswith(tables.SUFFIXES) and path.is_file())
    if shrink is not None and (is_table or is_text):
        raise InputError("shrink is for images, as in an .npz file or MNIST. Leave it out.")
    if is_table and not is_text:
        if takes_ids:
            raise InputError(f"A table holds no {task}. Give a .txt file, or ids in an .npz file.")
        for_tables["label_columns"] = for_tables["label_columns"] or [str(label_column)]
        source, name = (source, name) if is_frame else (path, path.resolve().name)
        options = TableOptions(test_file=test_file, **for_tables)
        examples, reading = read_table(source, options, name=name, **common)
        data = make_dataset(inspected(examples, reading, group_copies), folds)
        if "test" in examples.xs:
            warn_of_gaps(data.preprocessing.encoding, examples.xs["test"])
        return data
    for_tables["test_file"] = test_file is not None
    if is_text:
        _refuse_table_options(for_tables, path.name)
        context = text.CONTEXT if context is None else context
        name = name if name == catalogue.TEXT else path.resolve().name
        return make_dataset(_read_text(path, name, context, characters, **common), folds)
    name, arrays = _arrays(os.fspath(source), data_dir)
    for option in ("feature_columns", "ignore_columns", "number_columns"):
        common[option] = for_tables.pop(option)
    common["group_copies"] = group_copies
    _refuse_table_options(for_tables, name)
    if name in _SMALL and scale == "auto":
        common["scale"] = "unit" if name == "digits" else "standard"
    if name in catalogue.NAMES or name.startswith("tfds:"):  # Their tasks and splits are official.
        common |= {"task": task or "classification", "group_copies": bool(group_copies)}
    return Dataset.from_arrays(**arrays, name=name, folds=folds, shrink=shrink, **common)


def usual_task(source: Any) -> str | None:
    """That of a named data set that has one of its own."""
    if not isinstance(source, str):
        return None
    if source.startswith(collection.PREFIX):
        return collection.entries().get(source.removeprefix(collection.PREFIX), {}).get("task")
    return "tokens" if source == catalogue.TEXT else None


def _home(data_dir: str | os.PathLike | None) -> Path:
    return Path(data_dir or "~/.cache/jaxdrop").expanduser()


def _refuse_table_options(options: Options, name: str) -> None:
    if unused := [k for k, value in options.items() if value or (k, value) == ("header", False)]:
        raise InputError(f"{unused[0]} is for tables, and {name} is not one. Leave it out.")


def _read_text(
    path: Path, name: str, context: int, characters: int | None, **common: Any
) -> Examples:
    whole = text.read_text(path)
    if characters is not None and not 0 < characters <= len(whole):
        raise InputError(f"characters is {characters}. Give a number from 1 to {len(whole):,}.")
    parts = text.cut(whole[:characters], context)
    trained = parts["train"] + ("" if common["validation"] else parts["validation"])
    alphabet = "".join(sorted(set(trained)))
    xs, ys, passages = text.next_characters(parts, alphabet, context)
    account = {"text": f"{sum(map(len, parts.values())):,} characters, in windows of {context}"}
    examples = with_targets(
        xs, ys, groups=passages, name=name, columns=(), account=account, **common
    )
    classes = (*alphabet, text.UNKNOWN)
    return dataclasses.replace(
        examples, classes=classes, vocabulary=len(classes), alphabet=alphabet
    )


def _names(columns: Sequence[str] | None) -> list[str]:
    if columns is None:
        return []
    return (
        [str(columns)]
        if isinstance(columns, str | int | float)
        else [str(name) for name in columns]
    )


def _arrays(name: str, data_dir: str | os.PathLike | None) -> tuple[str, Arrays]:
    path, folder = Path(name).expanduser(), _home(data_dir)
    if name in _SMALL:
        from sklearn import datasets

        found = getattr(datasets, f"load_{name}")()
        return name, {"x_train": found.get("images", found.data), "y_train": found.target}
    if name in catalogue.NAMES:
        return name, _split_like_mnist(catalogue.load(name, folder))
    if name.startswith("tfds:"):
        catalogue.require_tfds(f"Reading {name}", "Export the set to an .npz file")
        from jaxdrop.data.tfds import read_tfds

        return name, read_tfds(name.removeprefix("tfds:"), folder if data_dir else None)
    if path.is_dir():
        return path.resolve().name, _split_like_mnist(idx.read_folder(path))
    if path.exists() and path.suffix.lower() == ".npz":
        return path.resolve().name, _read_npz(path)
    if path.exists():
        refuse_other_formats(path)
        remedy = f"Save it as .npz, or {tables.ADVICE}"
        raise InputError(f"{path} is of a kind that jaxdrop cannot read. {remedy}")
    if path.suffix or os.sep in name:
        raise InputError(f"There is no file {path}. Check the path of the data set.")
    known = (*_SMALL, *catalogue.NAMES, catalogue.TEXT, "table:NAME", "tfds:NAME", "a path")
    raise InputError(f"Unknown data set {name!r}. {suggest(name, known)}")


def _split_like_mnist(arrays: Arrays) -> Arrays:
    """Of 60,000 training images, the last 10,000 validate: the split that the literature uses."""
    if len(arrays["x_train"]) == 60_000:
        for part in "xy":
            whole = arrays[f"{part}_train"]
            arrays[f"{part}_train"], arrays[f"{part}_validation"] = np.split(whole, [50_000])
    return arrays


def _read_npz(path: Path) -> Arrays:
    known = {f"{part}_{split}": f"{part}_{split}" for part in "xy" for split in SPLITS}
    for part in "xy":
        known[f"{part}_val"] = known[f"{part}_valid"] = f"{part}_validation"
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        limits.check(size, 4 * limits.DATA_VALUES, f"bytes in {path}", "Use fewer examples.")
        with np.load(path) as file:
            found = list(file)
            arrays = {known[key.lower()]: file[key] for key in found if key.lower() in known}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Save it with numpy.savez, from arrays of numbers "
            "or strings; object arrays need astype(str)."
        ) from error
    if "x_train" not in arrays or "y_train" not in arrays:
        raise InputError(
            f"{path} holds {', '.join(found) or 'nothing'}. Name the arrays x_train and y_train, "
            "and optionally x_test, y_test, x_validation and y_validation."
        )
    if unused := [key for key in found if key.lower() not in known]:
        warn(
            f"{path.name} also holds {', '.join(unused)}, which are not used. A test set is named "
            "x_test and y_test; without one, a fifth of x_train is held out."
        )
    return arrays
