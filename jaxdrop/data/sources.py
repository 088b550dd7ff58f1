"""From a name or a path to a Dataset."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrop import limits
from jaxdrop.data import catalogue, idx
from jaxdrop.data.dataset import SPLITS, Dataset
from jaxdrop.errors import InputError, suggest

Arrays = dict[str, Any]  # Arguments of Dataset.from_arrays.


def load_dataset(
    source: str | os.PathLike,
    *,
    data_dir: str | os.PathLike | None = None,
    label_column: str = "label",
    validation: bool = True,
    scale: str = "auto",
    center: bool = True,
) -> Dataset:
    """Loads a data set by name or path. The last three options are `Dataset.from_arrays`'s.

    Args:
        source: "digits", "mnist", "fashion_mnist", "kmnist", "tfds:NAME", or the path of a
            `.csv` file, an `.npz` file or a folder of IDX files.
        data_dir: Where named sets are kept. The default is `$JAXDROP_DATA_DIR`, else
            `~/.cache/jaxdrop`; for "tfds:NAME", else TFDS's own folder.
        label_column: The column of a CSV file that holds the classes.

    >>> data = load_dataset("digits")
    >>> data.train.x.shape, data.num_classes
    ((1293, 64), 10)
    """
    name, path = os.fspath(source), Path(source).expanduser()
    chosen = data_dir or os.environ.get("JAXDROP_DATA_DIR")
    folder = Path(chosen or "~/.cache/jaxdrop").expanduser()
    if name == "digits":
        arrays, scale = _digits(), "unit" if scale == "auto" else scale
    elif name in catalogue.NAMES:
        arrays = _split_like_mnist(catalogue.load(name, folder))
    elif name.startswith("tfds:"):
        from jaxdrop.data.prepared import read_tfds

        arrays = read_tfds(name.removeprefix("tfds:"), folder if chosen else None)
    elif path.exists():
        arrays, name = _read_path(path, label_column), path.resolve().name
    elif path.suffix or os.sep in name:
        raise InputError(f"There is no file {path}. Check the path of the data set.")
    else:
        known = ("digits", *catalogue.NAMES, "tfds:NAME", "a path")
        raise InputError(f"Unknown data set {name!r}. {suggest(name, known)}")
    return Dataset.from_arrays(
        **arrays, name=name, validation=validation, scale=scale, center=center
    )


def _digits() -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return {"x_train": digits.images, "y_train": digits.target}


def _split_like_mnist(arrays: Arrays) -> Arrays:
    """Of 60,000 training images, the last 10,000 validate: the split that the literature uses."""
    if len(arrays["x_train"]) == 60_000:
        for part in "xy":
            whole = arrays[f"{part}_train"]
            arrays[f"{part}_train"], arrays[f"{part}_validation"] = np.split(whole, [50_000])
    return arrays


def _read_path(path: Path, label_column: str) -> Arrays:
    if path.is_dir():
        paths = idx.find(path)
        if missing := [name for part, name in idx.FILES.items() if part not in paths]:
            raise InputError(f"{path} lacks {', '.join(missing)}. Add each, gzipped or not.")
        return _split_like_mnist({part: idx.read(file) for part, file in paths.items()})
    if path.suffix.lower() == ".npz":
        return _read_npz(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        from jaxdrop.data.table import read_table

        return read_table(path, label_column)
    raise InputError(f"{path} is of a kind that jaxdrop cannot read. Save it as .csv or .npz.")


def _read_npz(path: Path) -> Arrays:
    known = {f"{part}_{split}": f"{part}_{split}" for part in "xy" for split in SPLITS}
    known |= {
        f"{part}_{short}": f"{part}_validation" for part in "xy" for short in ("val", "valid")
    }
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
    return arrays
