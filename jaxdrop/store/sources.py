"""Which code made a folder's runs: copies of the user's files, and the git commit."""

import hashlib
import itertools
import shutil
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path

from jaxdrop.store.files import write_atomically
from jaxdrop.store.manifest import Commit, Manifest


def copy_of(folder: Path, manifest: Manifest, file: str) -> Path | None:
    return folder / "source" / manifest.sources[file] if file in manifest.sources else None


def keep(folder: Path, manifest: Manifest, files: Mapping[str, Path], command: list[str]) -> None:
    """Copies the files that a command names.

    An earlier version stays, with a digest in its name, and earlier commands are pinned to it.
    """
    for file, path in files.items():
        names = (f"{path.stem}_{n}.py" if n > 1 else path.name for n in itertools.count(1))
        unused = next(name for name in names if name not in manifest.sources.values())
        copy = folder / "source" / manifest.sources.setdefault(file, unused)
        content = path.read_bytes()
        copy.parent.mkdir(exist_ok=True)
        if copy.exists() and (earlier := copy.read_bytes()) != content:
            archived = copy.with_stem(f"{copy.stem}-{hashlib.sha256(earlier).hexdigest()[:8]}")
            write_atomically(archived, earlier)
            pin = f"--source={file}="
            for flags in manifest.commands:
                if flags is not command and not any(flag.startswith(pin) for flag in flags):
                    flags.append(pin + archived.name)
        write_atomically(copy, content)


def current_commit(files: Collection[Path]) -> Commit | None:
    """Of the working directory. A file of these that git does not track counts as a change."""

    def git(*arguments: str | Path) -> str:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], capture_output=True, check=False
        )
        return "" if done.returncode else done.stdout.decode(errors="replace").strip()

    if not (shutil.which("git") and (commit := git("rev-parse", "HEAD"))):
        return None
    changes = git("status", "--porcelain", "--untracked-files=no")
    return Commit(
        commit=commit,
        changed=bool(changes or any(git("status", "--porcelain", "--", f) for f in files)),
    )
