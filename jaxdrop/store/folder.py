"""Who may write to a run folder, and where its shards are."""

import atexit
import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxdrop.choices import THEN
from jaxdrop.errors import InputError
from jaxdrop.store.files import PARTIAL, write_atomically
from jaxdrop.store.manifest import MANIFEST

_LOCK = ".lock"
_MARGINS = "margins.json"
_SHARD = re.compile(r"shard-(\d+)-of-(\d+)")


def shards_in(root: Path) -> dict[tuple[int, int], Path]:
    matches = ((_SHARD.fullmatch(path.name), path) for path in root.glob("shard-*"))
    return dict(sorted(((int(m[1]), int(m[2])), path) for m, path in matches if m))


def run_folders(root: Path) -> list[Path]:
    """`root` if it is one, and its shards that have begun."""
    return [folder for folder in (root, *shards_in(root).values()) if (folder / MANIFEST).exists()]


def given_or_temporary(folder: str | os.PathLike | None) -> Path:
    """A temporary one is removed when Python exits."""
    if folder is None:
        folder = tempfile.mkdtemp(prefix="jaxdrop-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).expanduser()


def folder_for(root: Path, shard: tuple[int, int] | None) -> Path:
    """Where a sweep or one of its shards may write. It touches nothing."""
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Give a folder as the workdir.")
    counts = {count for _, count in shards_in(root)}
    if counts - {shard and shard[1]}:
        raise InputError(
            f"{root} holds a sweep in {max(counts)} shards. Continue it with "
            f"--shard=I/{max(counts)}, or use another workdir."
        )
    if shard and (root / MANIFEST).exists():
        raise InputError(f"{root} holds a sweep without shards. Drop --shard, or use another.")
    folder = root / "shard-{}-of-{}".format(*shard) if shard else root
    for place in [folder] if counts else [root]:
        files = [p for p in place.glob("*") if p.name != _LOCK and p.suffix != PARTIAL]
        # Another shard may have made its folder since we looked.
        if not (place / MANIFEST).exists() and any(not _SHARD.match(p.name) for p in files):
            raise InputError(
                f"{place} is not empty and has no {MANIFEST}, so it is not a run folder. "
                "Use a new or an empty folder as the workdir."
            )
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"{folder} is busy: another process is writing to it. Wait for it, or use another "
            f"workdir. If none is, as after a crash on a network drive, delete {folder / _LOCK}."
        ) from error
    with lock:
        yield


def write_flags(folder: Path, commands: list[list[str]]) -> None:
    """One flag a line, with quotes around a value that could be misread as a comment or quoted."""

    def quoted(match: re.Match) -> str:
        mark = "'" if re.search(r'"\s', match[1]) else '"'
        return f"={mark}{match[1]}{mark}"

    flags = [flag for command in commands for flag in (THEN, *command)][1:]
    lines = [re.sub(r"""=(.*(?:\s#|["'\\]).*)""", quoted, flag, count=1) for flag in flags]
    write_atomically(folder / "flags.txt", "\n".join(lines) + "\n")


def read_margins(folder: Path) -> dict[str, float]:
    """By metric, the margin that the folder's report was last given."""
    try:
        return json.loads((folder / _MARGINS).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(
            f"{folder / _MARGINS} is damaged. Delete it, and give --margin again."
        ) from error


def remember_margin(folder: Path, metric: str, margin: float) -> None:
    """Beside the manifest, which a running sweep may be writing."""
    write_atomically(
        folder / _MARGINS, json.dumps(read_margins(folder) | {metric: float(margin)}) + "\n"
    )
