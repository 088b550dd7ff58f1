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


def read(path: Path) -> np.ndarray:
    """An IDX file of unsigned bytes: a magic number, one size a dimension, then the values."""

    def refusal(cause: str) -> InputError:
        return InputError(f"{path} {cause}. Replace it with a whole copy, or delete it.")

    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise refusal("is not an IDX file of bytes")
            shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
            size = math.prod(shape)
            limits.check(size, limits.DATA_VALUES, f"values in {path}", "Use fewer examples.")
            values = file.read(size + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise refusal(f"is cut short or damaged ({error})") from error
    if len(values) != size or not size:
        raise refusal(f"is cut short or damaged: it promises {size:,} values, not {len(values):,}")
    return np.frombuffer(values, np.uint8).reshape(shape)
