"""MNIST's file format."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from jaxdrop import limits
from jaxdrop.errors import InputError

FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def find(folder: Path) -> dict[str, Path]:
    """Whichever of the four files the folder has, gzipped or not."""
    found: dict[str, Path] = {}
    for part, name in FILES.items():
        # Some unpackers restore the dot that the original archives have in their names.
        for spelling in (name, name.replace("-idx", ".idx"), f"{name}.gz"):
            if (folder / spelling).is_file():
                found.setdefault(part, folder / spelling)
    return found


def read_folder(folder: Path) -> dict[str, np.ndarray]:
    paths = find(folder)
    if missing := [name for part, name in FILES.items() if part not in paths]:
        raise InputError(f"{folder} lacks {', '.join(missing)}. Add each, gzipped or not.")
    return {part: read(path) for part, path in paths.items()}


def read(path: Path) -> np.ndarray:
    """An IDX file of unsigned bytes: a magic number, one size a dimension, then the values."""
    remedy = "Replace it with a whole copy, or delete it."
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise InputError(f"{path} is not an IDX file of bytes. {remedy}")
            shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
            size = math.prod(shape)
            limits.check(size, limits.DATA_VALUES, f"values in {path}", "Use fewer examples.")
            values = file.read(size + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). {remedy}") from error
    if len(values) != size or not size:
        cause = f"it promises {size:,} values, not {len(values):,}"
        raise InputError(f"{path} is cut short or damaged: {cause}. {remedy}")
    return np.frombuffer(values, np.uint8).reshape(shape)
