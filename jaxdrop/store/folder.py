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
from jaxdrop.errors import Conflict, InputError
from jaxdrop.store import formats
from jaxdrop.store.files import PARTIAL, write_atomically
from jaxdrop.store.manifest import FORMAT_VERSION, MANIFEST, Manifest, SuiteManifest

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


def check_writable(folder: Path, kind: type[Manifest | SuiteManifest]) -> None:
    """Refuses a folder that holds anything but today's format of that kind. It touches nothing."""
    if folder.exists() and not folder.is_dir():
        raise Conflict(f"{folder} is a file. Give a folder as the workdir.")
    # Listed first, since another shard may be making the folder at this moment.
    files = [path.name for path in folder.glob("*") if not path.name.endswith((_LOCK, PARTIAL))]
    if (found := formats.load(folder)) is None:
        if any(kind is SuiteManifest or not _SHARD.fullmatch(name) for name in files):
            raise Conflict(
                f"{folder} is not empty and has no {MANIFEST}, so it is not a run folder. "
                "Use a new or an empty folder as the workdir."
            )
    elif found.format_version < FORMAT_VERSION:
        raise Conflict(
            f"{folder} is from an earlier jaxdrop, whose defaults differed, so no runs can join "
            "it. It still opens for reports and predictions. To train, use a new --workdir."
        )
    elif not isinstance(found, kind):
        held = "a suite" if kind is Manifest else "the study of one data set"
        raise Conflict(f"{folder} holds {held}. Use another workdir.")


def folder_for(root: Path, shard: tuple[int, int] | None) -> Path:
    """Where the runs of one data set, or a shard of them, may be written."""
    counts = {count for _, count in shards_in(root)}
    if counts - {shard and shard[1]}:
        raise Conflict(
            f"{root} holds a sweep in {max(counts)} shards. Continue it with "
            f"--shard=I/{max(counts)}, or use another workdir."
        )
    folder = root / "shard-{}-of-{}".format(*shard) if shard else root
    for place in {folder, *(shards_in(root).values() if counts else [root])}:
        check_writable(place, Manifest)
    if shard and (root / MANIFEST).exists():
        raise Conflict(f"{root} holds a sweep without shards. Drop --shard, or use another.")
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise Conflict(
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
    if lines:
        write_atomically(folder / "flags.txt", "\n".join(lines) + "\n")


def read_margins(folder: Path) -> dict[str, float]:
    """By metric, the margin that the folder's report was last given."""
    try:
        return {k: float(v) for k, v in json.loads((folder / _MARGINS).read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / _MARGINS} is damaged. Delete it, and give --margin again."
        ) from error


def remember_margin(folder: Path, metric: str, margin: float) -> None:
    """Beside the manifest, which a running sweep may be writing."""
    write_atomically(
        folder / _MARGINS, json.dumps(read_margins(folder) | {metric: float(margin)}) + "\n"
    )
