"""What a folder keeps of its data: the fitted preprocessing and the test targets, for each fold."""

import json
import zlib
from pathlib import Path

import numpy as np

from jaxdrop.data.dataset import DataInfo, Dataset
from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.data.tables.encoding import Column, FileFormat, Spelling
from jaxdrop.data.usual import Usual
from jaxdrop.errors import InputError
from jaxdrop.store import formats
from jaxdrop.store.files import Arrays, DamagedFile, each_array, save_rows, write_atomically
from jaxdrop.store.manifest import Manifest

_ARRAYS = ("offset", "divisor", "target_offset", "target_divisor")


def path_for(folder: Path, data: DataInfo, seed: int) -> Path:
    return folder / (f"folds/{seed}.safetensors" if data.by_seed else "preprocessing.safetensors")


class DamagedPreprocessing(InputError):
    def __init__(self, path: Path) -> None:
        state = "damaged" if path.exists() else "missing"
        super().__init__(
            f"{path} is {state}. Running its sweep again rebuilds it, and trains nothing."
        )


def save(path: Path, data: Dataset) -> None:
    """The arrays come last, with a checksum of the JSON file that goes with them."""
    fitted, text = data.preprocessing, b""
    path.parent.mkdir(exist_ok=True)
    if any((fitted.encoding, fitted.origins, fitted.alphabet, fitted.usual, fitted.pixel_blocks)):
        plain = {
            "columns": [
                column._asdict() | {"spelling": column.spelling._asdict()}
                for column in fitted.encoding
            ],
            "origins": fitted.origins,
            "usual": fitted.usual,
            "alphabet": fitted.alphabet,
            "pixel_blocks": fitted.pixel_blocks,
            "reading": fitted.file_format._asdict(),
        }
        text = json.dumps(plain).encode() + b"\n"
        write_atomically(path.with_suffix(".json"), text)
    arrays = {name: getattr(fitted, name) for name in _ARRAYS}
    arrays["test_targets"] = data.test and fitted.own_units(np.asarray(data.test.labels))
    arrays["json_crc32"] = np.uint32(zlib.crc32(text))
    save_rows(path, {name: [np.asarray(a)] for name, a in arrays.items() if a is not None})


def load(path: Path, manifest: Manifest) -> Preprocessing:
    arrays, data, beside = _arrays(path), manifest.data, path.with_suffix(".json")
    text = beside.read_bytes() if beside.exists() else b""
    if "json_crc32" in arrays:
        intact = arrays["json_crc32"] == zlib.crc32(text)
    else:
        intact = bool(text) or not formats.had_encoding(manifest)
    try:
        plain = formats.as_fitted_today(json.loads(text) if text else {}, manifest, arrays)
        encoding = tuple(map(_column, plain["columns"]))
        usual = tuple(ends and Usual(*ends) for ends in plain["usual"])
        origins, file_format = plain["origins"], FileFormat(**plain.get("reading", {}))
        if isinstance(file_format.target, list):
            file_format = file_format._replace(target=tuple(file_format.target))
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise DamagedPreprocessing(beside)
    return Preprocessing(
        **{name: arrays[name] for name in _ARRAYS if name in arrays},
        scale=data.scale,
        center=data.center,
        encoding=encoding,
        file_format=file_format,
        origins=tuple(map(tuple, origins)),
        usual=usual,
        pixel_blocks=tuple(plain.get("pixel_blocks", ())),
        alphabet=plain.get("alphabet", ""),
    )


def _column(saved: dict) -> Column:
    spelling: dict = {
        k: tuple(v) if isinstance(v, list) else v for k, v in saved["spelling"].items()
    }
    categories = tuple(saved["categories"]) if saved.get("categories") else None
    return Column(saved["name"], saved["fill"], categories, Spelling(**spelling))


def targets(path: Path) -> np.ndarray | None:
    return _arrays(path).get("test_targets")


def _arrays(path: Path) -> Arrays:
    try:
        return {name: array[0] for name, array in each_array(path)}
    except (DamagedFile, FileNotFoundError) as error:
        raise DamagedPreprocessing(path) from error
