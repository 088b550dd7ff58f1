"""What a folder keeps of its data: the fitted preprocessing and the test targets, for each fold."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrop.data.dataset import Dataset
from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.data.tables.encoding import Column, FileFormat
from jaxdrop.store.files import each_array, save_rows, write_atomically

_ARRAYS = ("offset", "divisor", "target_offset", "target_divisor")


def path_for(folder: Path, fold_seed: int | None) -> Path:
    name = "preprocessing" if fold_seed is None else f"folds/{fold_seed}"
    return folder / f"{name}.safetensors"


def save(path: Path, data: Dataset) -> None:
    fitted = data.preprocessing
    path.parent.mkdir(exist_ok=True)
    if fitted.encoding or fitted.origins:
        plain: Any = {"columns": [c._asdict() for c in fitted.encoding], "origins": fitted.origins}
        plain["reading"] = fitted.file_format._asdict()
        write_atomically(path.with_suffix(".json"), json.dumps(plain, indent=1) + "\n")
    arrays = {name: getattr(fitted, name) for name in _ARRAYS}
    arrays["test_targets"] = data.test and fitted.own_units(np.asarray(data.test.labels))
    save_rows(path, {name: [np.asarray(a)] for name, a in arrays.items() if a is not None})


def load(path: Path, about: dict[str, Any]) -> Preprocessing:
    """`about` is the manifest's account of the data."""
    arrays: Any = {name: array[0] for name, array in each_array(path, _ARRAYS.__contains__)}
    if path.with_suffix(".json").exists():
        plain = json.loads(path.with_suffix(".json").read_bytes())
    else:  # Arrays, or a table of format 1, whose gaps can take the mean if that was kept.
        means = arrays["offset"].tolist() if about["center"] else [None] * len(about["columns"])
        named = zip(about["columns"], means, strict=False)
        plain = {"columns": [{"name": name, "fill": mean} for name, mean in named], "origins": []}
    encoding = tuple(
        Column(c["name"], c["fill"], tuple(c["categories"]) if c.get("categories") else None)
        for c in plain["columns"]
    )
    origins = tuple(map(tuple, plain["origins"]))
    options = {name: about[name] for name in ("scale", "center")}
    options["file_format"] = FileFormat(**plain.get("reading", {}))
    return Preprocessing(**arrays, **options, encoding=encoding, origins=origins)


def targets(path: Path) -> np.ndarray | None:
    return next((array[0] for _, array in each_array(path, "test_targets".__eq__)), None)
