"""Runs a study with a release's code and with the working tree's, and compares them bit for bit."""

import hashlib
import importlib.metadata
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
STUDIES = Path(__file__).with_name("studies.py")
RELEASE = "0028b7f"
CORRECTED: dict[str, str] = {}

Arrays = dict[str, np.ndarray]


def computed(study: str, code: Path) -> Arrays:
    """In a new process, compiled as for users, with the `jaxdrop` that is in the folder `code`."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"PYTHONPATH": str(code), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        child = subprocess.run(
            [sys.executable, STUDIES, "computed.npz", study],
            cwd=scratch,
            env=inherited | settings | {"XDG_CACHE_HOME": scratch},
            capture_output=True,
            text=True,
        )
        if child.returncode:
            raise RuntimeError(f"{study} failed with the code in {code}:\n{child.stderr}")
        return dict(np.load(Path(scratch, "computed.npz")))


def released(study: str, commit: str, cache: Path) -> Arrays:
    """What a commit computes. It is kept in `cache` until the studies or the libraries change."""
    libraries = sorted(f"{d.name}{d.version}" for d in importlib.metadata.distributions())
    conditions = hashlib.sha256(STUDIES.read_bytes() + repr(libraries).encode()).hexdigest()
    path = cache / f"{commit}-{conditions[:12]}" / f"{study}.npz"
    if not path.exists():
        archive = subprocess.check_output(["git", "archive", commit, "jaxdrop"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(path.parent, filter="data")
        np.savez(path, allow_pickle=False, **computed(study, path.parent))
    return dict(np.load(path))


def differences(expected: Arrays, found: Arrays) -> list[str]:
    """The names of the expected arrays that are missing, or differ in any bit."""

    def bits(array: np.ndarray) -> tuple:
        return array.dtype, array.shape, array.tobytes()

    return [k for k in expected if k not in found or bits(expected[k]) != bits(found[k])]
