"""Files that are whole or absent, and that notice damage."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from jaxdrop.errors import InputError

Arrays = dict[str, np.ndarray]
PARTIAL = ".partial"


class DamagedFile(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged. The sweep that made its runs redoes them, if it is run again."
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """After a crash at any moment, `path` holds either its old content or the new."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def save_rows(path: Path, arrays: Mapping[str, Any]) -> None:
    """Saves arrays, each given as one row a run, as safetensors. Each row has a checksum.

    Rows are written from where they lie. The library's writer would need them copied into one
    array first, and that doubles the memory that a checkpoint needs.
    """
    header: dict[str, Any] = {}
    sums, end = {}, 0
    for name, rows in sorted(arrays.items()):
        first, sums[name] = np.asarray(rows[0]), list(map(_checksum, rows))
        start, end = end, end + len(rows) * first.nbytes
        kind = first.dtype.name.upper().replace("FLOAT", "F").replace("INT", "I").replace("UI", "U")
        shape = [len(rows), *first.shape]
        header[name] = {"dtype": kind.replace("COMPLEX", "C"), "shape": shape}
        header[name]["data_offsets"] = [start, end]
    text = json.dumps({"__metadata__": {"crc32": json.dumps(sums)}} | header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            file.writelines(map(_bytes, arrays[name]))


def each_array(
    path: Path, wanted: Callable[[str], bool] = lambda _: True, rows: Sequence[int] | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Reads and verifies some rows of the wanted arrays, one array at a time."""
    for name, sums in _checksums(path).items():
        if wanted(name):
            # Opened anew, since what has been read stays mapped in memory until it is closed.
            with _opened(path) as file:
                stored = file.get_slice(name)
                parts = [slice(None)] if rows is None else [slice(row, row + 1) for row in rows]
                array = (
                    np.concatenate([stored[p] for p in parts]) if parts[1:] else stored[parts[0]]
                )
            if list(map(_checksum, array)) != [sum_ for part in parts for sum_ in sums[part]]:
                raise DamagedFile(path)
            yield name, array


def row_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with _opened(path) as file:
        return {name: tuple(file.get_slice(name).get_shape()[1:]) for name in file.keys()}  # noqa: SIM118


def _checksums(path: Path) -> dict[str, list[int]]:
    with _opened(path) as file:
        sums = json.loads(file.metadata()["crc32"])
        if set(sums) != set(file.keys()):
            raise DamagedFile(path)
    return sums


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise DamagedFile(path) from error


def _bytes(row: Any) -> Any:
    return np.ascontiguousarray(row).reshape(-1).view(np.uint8).data


def _checksum(row: Any) -> int:
    return zlib.crc32(_bytes(row), zlib.crc32(f"{row.dtype}{row.shape}".encode()))
