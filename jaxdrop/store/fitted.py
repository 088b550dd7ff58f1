"""What a folder keeps of its data: the fitted preprocessing and the test targets, for each fold."""

import json
from pathlib import Path

import numpy as np

from jaxdrop.data.dataset import DataInfo, Dataset
from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.data.tables.encoding import Column, FileFormat
from jaxdrop.store import formats
from jaxdrop.store.files import each_array, save_rows, write_atomically

_ARRAYS = ("offset", "divisor", "target_offset", "target_divisor")


def path_for(folder: Path, data: DataInfo, seed: int) -> Path:
    return folder / (f"folds/{seed}.safetensors" if data.by_seed else "preprocessing.safetensors")


def save(path: Path, data: Dataset) -> None:
    fitted = data.preprocessing
    path.parent.mkdir(exist_ok=True)
    if fitted.encoding or fitted.origins:
        columns = [column._asdict() for column in fitted.encoding]
        plain = {
            "columns": columns,
            "origins": fitted.origins,
            "reading": fitted.file_format._asdict(),
        }
        write_atomically(path.with_suffix(".json"), json.dumps(plain, indent=1) + "\n")
    arrays = {name: getattr(fitted, name) for name in _ARRAYS}
    arrays["test_targets"] = data.test and fitted.own_units(np.asarray(data.test.labels))
    save_rows(path, {name: [np.asarray(a)] for name, a in arrays.items() if a is not None})


def load(path: Path, data: DataInfo) -> Preprocessing:
    arrays = {name: array[0] for name, array in each_array(path, _ARRAYS.__contains__)}
    if path.with_suffix(".json").exists():
        plain = json.loads(path.with_suffix(".json").read_bytes())
    else:
        plain = formats.numeric_columns(data, arrays)
    encoding = tuple(
        Column(c["name"], c["fill"], tuple(c["categories"]) if c.get("categories") else None)
        for c in plain["columns"]
    )
    return Preprocessing(
        **arrays,
        scale=data.scale,
        center=data.center,
        encoding=encoding,
        file_format=FileFormat(**plain.get("reading", {})),
        origins=tuple(map(tuple, plain["origins"])),
    )


def targets(path: Path) -> np.ndarray | None:
    return next((array[0] for _, array in each_array(path, "test_targets".__eq__)), None)
