"""Which code made a folder's runs: copies of the user's files, digests, and the git commit."""

import ast
import functools
import hashlib
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from jaxdrop.store.files import write_atomically
from jaxdrop.store.manifest import Commit
from jaxdrop.store.points import Point, digest

Files = Mapping[str, bytes]  # The content of each, by its name in the flags.
_FOLDER = "source"


def version_of(file: str, content: bytes) -> str:
    """The name of one version of a file, such as `mine-1a2b3c4d.py`."""
    path = Path(file)
    return f"{path.stem}-{hashlib.sha256(content).hexdigest()[:8]}{path.suffix}"


def keep(folder: Path, files: Files) -> None:
    """A new version of a file takes its plain name. The one before it keeps its `version_of`."""
    for file, content in files.items():
        copy = folder / _FOLDER / Path(file).name
        copy.parent.mkdir(exist_ok=True)
        if copy.with_name(version_of(file, content)).exists():
            continue
        earlier = copy.read_bytes() if copy.exists() else None
        if earlier is not None and earlier != content:
            write_atomically(copy.with_name(version_of(file, earlier)), earlier)
        if earlier != content:
            write_atomically(copy, content)


def find(folder: Path, version: str) -> Path | None:
    """The copy of a version. A data set's folder, or a shard of it, also looks in its suite's."""
    places = [folder, *folder.resolve().parents[:2]]
    if (named := folder / _FOLDER / version).is_file():
        return named
    plain = re.sub(r"-\w{8}(?=(\.\w+)?$)", "", version)
    copies = (place / _FOLDER / name for place in places for name in (plain, version))
    return next((copy for copy in copies if is_version(copy, plain, version)), None)


def is_version(path: Path, file: str, version: str) -> bool:
    return path.is_file() and version_of(file, path.read_bytes()) == version


def code_by_arm(
    points: Iterable[Point], files: Files, shared: Collection[object]
) -> dict[str, dict[str, str]]:
    """Digests of the functions that each arm names as `FILE.py:NAME`, and of the `shared` ones."""
    found: dict[str, dict[str, str]] = {}
    scripts = {file: content for file, content in files.items() if file.endswith(".py")}
    for point in points:
        words = " ".join(value for value in point.values() if isinstance(value, str))
        for file, content in scripts.items():
            named = re.findall(rf"(?<![^ +]){re.escape(file)}:(\w+)", words)
            for name in (name for name in (*named, *shared) if isinstance(name, str)):
                if code := _definition(content, name):
                    found.setdefault(point["arm"], {})[f"{Path(file).name}:{name}"] = code
    return found


@functools.lru_cache(maxsize=64)
def _definition(content: bytes, name: str) -> str | None:
    """A digest of a name's statements, and of those that they use. Other edits leave it alone."""
    try:
        statements = ast.parse(content).body
    except SyntaxError:
        return None
    needed, used = {name}, set[ast.stmt]()
    while new := [s for s in statements if s not in used and _names_set(s) & needed]:
        used.update(new)
        needed.update(*map(_names_read, new))
    return digest([ast.unparse(s) for s in statements if s in used]) if used else None


def _names_set(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    stores = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {n.id for store in stores for n in ast.walk(store) if isinstance(n, ast.Name)}


def _names_read(statement: ast.stmt) -> set[str]:
    """Less its own arguments and variables."""
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    own = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
    return {n.id for n in names} - own - {n.id for n in names if isinstance(n.ctx, ast.Store)}


def current_commit(files: Collection[str]) -> Commit | None:
    """Of the working directory. A file of these that git does not track counts as a change."""

    def git(*arguments: str) -> str:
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
