"""A user's `FILE.py:NAME`: importing it, and showing its errors at the user's own line."""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxdrop.errors import InputError, JaxdropWarning, suggest
from jaxdrop.settings import bundled

_COPIES: contextvars.ContextVar[Mapping[str, Path]] = contextvars.ContextVar("copies")
_TRACED = (
    "A float setting or an array is traced here, so Python and NumPy cannot read its value. Use "
    "jax.numpy, and jnp.where in place of if. A setting with a whole-number default is not traced."
)


class _Located(InputError):
    """Its message already names the user's line."""


def file_of(spec: str) -> str:
    return spec.rpartition(":")[0]


def path_of(spec: str) -> Path:
    return _COPIES.get({}).get(file_of(spec)) or bundled.model_file(file_of(spec))


@contextlib.contextmanager
def replaying(copies: Mapping[str, Path]) -> Iterator[None]:
    """Meanwhile these files, as flags name them, are read from a run folder's copies."""
    token = _COPIES.set(copies)
    try:
        yield
    finally:
        _COPIES.reset(token)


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
        raise _located(error, [path]) or _Located(f"{path.name} raised {_cause(error)}") from error


@contextlib.contextmanager
def explaining(paths: Collection[Path]) -> Iterator[None]:
    """As `guarded`, for functions of these files that are called later, as a noise's are."""
    try:
        yield
    except (_Located, JaxdropWarning, OSError):
        raise
    except Exception as error:
        # An error about a traced value is reworded on its way here, for those who wrote a build.
        first = error.__cause__ if isinstance(error.__cause__, jax.errors.JAXTypeError) else error
        if located := _located(first, paths):
            raise located from error
        if isinstance(error, InputError) or not paths:
            raise
        names = " or ".join(path.name for path in paths)
        raise InputError(
            f"Something that {names} returned cannot be used: {_cause(error)}"
        ) from error


def _located(error: BaseException, paths: Collection[Path]) -> InputError | None:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) in paths]
    if not frames:
        return None
    where = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno},"
    return _Located(f"{where} raised {_cause(error)}\n    {frames[-1].line}")


def _cause(error: BaseException) -> str:
    if isinstance(error, jax.errors.JAXTypeError):
        return f"{type(error).__name__}: {_TRACED}"
    if isinstance(error, dataclasses.FrozenInstanceError):
        return f"FrozenInstanceError: {error}. Return dataclasses.replace(recipe, name=value)."
    return f"{type(error).__name__}: {error}"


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
