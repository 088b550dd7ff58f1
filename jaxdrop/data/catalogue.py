"""The named data sets: found on disk if they are there, else downloaded from TFDS's addresses."""

import hashlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from jaxdrop.data import idx
from jaxdrop.errors import InputError, warn

NAMES = ("mnist", "fashion_mnist", "kmnist")
TEXT = "shakespeare"
STALL_SECONDS = 20

# SHA-256 of the four arrays' values. TFDS pins the gzipped files, but the same content is also
# found unpacked or recompressed.
_CONTENT = {
    "06b0d1f124c4e5fa796686ade41a9b778edacc8622f2195a352ef479ad44fc16": "mnist",
    "ca3ab2a37f845e1b8ae23cab1b51749a3011ba3bf1d9016176d75cbaabac376f": "fashion_mnist",
}
_TEXT_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def load(name: str, data_dir: Path) -> dict[str, np.ndarray]:
    """Reads `data_dir/name/`, or else `data_dir` itself, or else downloads."""
    home = data_dir / name
    for folder in (home, data_dir):
        paths = idx.find(folder)
        if len(paths) < len(idx.FILES):
            continue
        arrays = idx.read_folder(folder)
        found = _identify(arrays, paths)
        if found == name:
            return arrays
        if folder != home:
            continue
        gzipped = all(path.suffix == ".gz" for path in paths.values())
        if found is None and name not in _CONTENT.values() and not gzipped:
            warn(f"Unpacked {name} files have no published checksum. Using {home} unchecked.")
            return arrays
        raise InputError(
            f"The files in {home} hold {found or 'other data'}, not {name}. Remove them to "
            f"download {name}, or train on them as they are with --dataset={home}."
        )
    _download(name, home)
    return idx.read_folder(home)


def text_file(data_dir: Path) -> Path:
    """Andrej Karpathy's selection from Shakespeare's plays. It is downloaded if it is not there."""
    if not (path := data_dir / TEXT / "input.txt").is_file():
        _download(TEXT, path.parent)
    if hashlib.sha256(path.read_bytes()).hexdigest() != _TEXT_SHA256:
        raise InputError(
            f"{path} is not the text of {TEXT}. Remove it to download that, or train on it as it "
            f"is with --dataset={path} --task=tokens."
        )
    return path


def require_tfds(purpose: str, alternative: str) -> None:
    if not importlib.util.find_spec("tensorflow_datasets"):
        raise InputError(f"{purpose} needs tensorflow-datasets. {alternative}, or install that.")


def _identify(arrays: dict[str, np.ndarray], paths: dict[str, Path]) -> str | None:
    content = hashlib.sha256()
    for array in arrays.values():
        content.update(array.data)
    if content.hexdigest() in _CONTENT:
        return _CONTENT[content.hexdigest()]
    sums = {hashlib.sha256(path.read_bytes()).hexdigest() for path in paths.values()}
    return next((name for name in NAMES if sums == {row[2] for row in _pinned(name)}), None)


def _pinned(name: str) -> list[list[str]]:
    """TFDS's address, size, SHA-256 and name for each file, read without the slow import."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    if not (spec and spec.origin):
        return []
    table = Path(spec.origin).parent / "url_checksums" / f"{name}.txt"
    if name == TEXT:
        table = Path(spec.origin).parent / "datasets" / "tiny_shakespeare" / "checksums.tsv"
    return [line.split("\t") for line in table.read_text().splitlines()]


def _download(name: str, home: Path) -> None:
    """The folder gets all its files or none."""
    import pooch

    require_tfds(f"Downloading {name}", f"Put its files in {home}")
    files = _pinned(name)
    if mirror := os.environ.get("JAXDROP_MIRROR"):
        files = [[f"{mirror.rstrip('/')}/{row[3]}", *row[1:]] for row in files]
    home.parent.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel("WARNING")
    print(f"Downloading {name} to {home}", file=sys.stderr)
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=STALL_SECONDS)
    with tempfile.TemporaryDirectory(dir=home.parent, prefix=".download-") as scratch:
        try:
            for url, _, sha256, filename in files:
                pooch.retrieve(url, sha256, filename, scratch, downloader=downloader)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not download {name}: {error}\nPut these files in {home}, or set "
                "--data_dir to a folder that has them:\n" + "\n".join(row[0] for row in files)
            ) from error
        home.mkdir(exist_ok=True)
        for *_, filename in files:
            Path(scratch, filename).replace(home / filename)
