"""Files that are whole or absent, and that notice damage."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxdrop.errors import InputError

Arrays = dict[str, np.ndarray]
PARTIAL = ".partial"


class DamagedFile(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged. Running the sweep again redoes its runs.")


def write_atomically(path: Path, content: bytes | str) -> None:
    """After a crash at any moment, `path` holds either its old content or the new."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_rows(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Saves arrays that have one row a run. Each row has a checksum, so it can be read alone."""
    # safetensors ignores strides, and would save a transposed array wrongly.
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    sums = {name: _checksums(array) for name, array in arrays.items()}
    write_atomically(path, safetensors.numpy.save(arrays, {"crc32": json.dumps(sums)}))


def load_rows(
    path: Path, wanted: Callable[[str], bool] = lambda _: True, rows: slice = slice(None)
) -> Arrays:
    """Reads and verifies some rows of the wanted arrays, and nothing else."""
    with _damage_named(path), safetensors.safe_open(path, "numpy") as file:
        sums = json.loads(file.metadata()["crc32"])
        arrays = {name: file.get_slice(name)[rows] for name in sums if wanted(name)}
        whole = set(sums) == set(file.keys())
        if not whole or any(_checksums(arrays[name]) != sums[name][rows] for name in arrays):
            raise DamagedFile(path)
    return arrays


@contextlib.contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise DamagedFile(path) from error


def _checksums(array: np.ndarray) -> list[int]:
    kind = zlib.crc32(f"{array.dtype}{array.shape[1:]}".encode())
    return [zlib.crc32(row.data, kind) for row in array.reshape(len(array), -1).view(np.uint8)]


def flatten(tree: Any) -> dict[str, Any]:
    """A tree's leaves in order, by names like `params/layer_0/kernel`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def unflatten(like: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `flatten`, for a tree of the same structure as `like`."""
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in flatten(like)])
