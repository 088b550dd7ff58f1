"""A user's `FILE.py:NAME`: importing it, and showing its errors at the user's own line."""

import functools
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxdrop.errors import InputError, JaxdropWarning, suggest
from jaxdrop.settings import bundled


def path_of(spec: str) -> Path:
    return bundled.model_file(spec.rpartition(":")[0])


def load(spec: str, flag: str) -> object:
    """What `spec` names. `flag`, such as "--model", is where the user gave it."""
    file, _, name = spec.rpartition(":")
    if not (path := path_of(spec)).is_file():
        raise InputError(f"There is no file {file}. Check the path in {flag}={spec}.")
    names = vars(_imported(path, path.read_bytes()))
    if name not in names:
        defined = [k for k, v in names.items() if getattr(v, "__module__", "") == names["__name__"]]
        raise InputError(f"{file} has no function named {name!r}. {suggest(name, defined)}")
    return names[name]


def guarded(path: Path, function: Callable, *arguments: Any) -> Any:
    """Calls `function`. Its error becomes an `InputError` that names the line in `path`."""
    try:
        return function(*arguments)
    except (InputError, JaxdropWarning):
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}," if frames else ""
        raise InputError(f"{path.name}{line} raised {type(error).__name__}: {error}") from error


@functools.lru_cache(maxsize=16)
def _imported(path: Path, source: bytes) -> types.ModuleType:
    """Its neighbours can be imported while it loads, as if it were run as a script."""
    module = types.ModuleType(f"jaxdrop_model_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.parent))
    try:
        with jax.core.eval_context():  # It may be first needed under a trace, but outlives that.
            guarded(path, lambda: exec(compile(source, path, "exec"), vars(module)))
    finally:
        sys.path.remove(str(path.parent))
    return module
