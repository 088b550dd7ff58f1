"""A user's `FILE.py:NAME`: importing it, and showing its errors at the user's own line."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import sys
import textwrap
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxdrop.errors import InputError, JaxdropWarning, suggest
from jaxdrop.settings import bundled

_COPIES: contextvars.ContextVar[Mapping[str, Path]] = contextvars.ContextVar("copies")
_CONTENTS: contextvars.ContextVar[dict[Path, bytes]] = contextvars.ContextVar("contents")
_FUNCTIONS: contextvars.ContextVar[Mapping[str, Callable]] = contextvars.ContextVar("functions")
_NEIGHBOURS: dict[str, Path] = {}  # The modules that users' files imported from their own folders.
_TRACING = ("jaxdrop/sweeps/family.py", "jaxdrop/settings/discarding.py")  # These call a recipe.
_TRACED = (
    "A float setting or an array is traced here, so Python and NumPy cannot read its value. Use "
    "jax.numpy, and jnp.where in place of if. A setting with a whole-number default is not traced."
)


class _Located(InputError):
    """Its message already names the user's line."""


def file_of(spec: str) -> str:
    return spec.rpartition(":")[0]


def copy_of(file: str) -> Path | None:
    """The one that a replay reads in its place."""
    return _COPIES.get({}).get(file)


def path_of(spec: str) -> Path:
    return copy_of(file_of(spec)) or bundled.model_file(file_of(spec))


def content_of(path: Path) -> bytes:
    contents = _CONTENTS.get({})
    if path not in contents:
        contents[path] = path.read_bytes()
    return contents[path]


def contents(specs: Iterable[str]) -> dict[str, bytes]:
    """Of the files that these name, by those names. One that is missing is refused."""
    found = {}
    for spec in dict.fromkeys(specs):
        if function := _FUNCTIONS.get({}).get(spec):
            found[file_of(spec)] = _source_of(function)
            continue
        if (path := path_of(spec)) not in paths_read() and not path.is_file():
            raise InputError(f"There is no file {file_of(spec)}. Check the path in {spec}.")
        found[file_of(spec)] = content_of(path)
    return found


def _source_of(function: Callable) -> bytes:
    try:
        return textwrap.dedent(inspect.getsource(getattr(function, "func", function))).encode()
    except (OSError, TypeError):
        return b"# Python did not keep the source of this function.\n"


def paths_read() -> Collection[Path]:
    return _CONTENTS.get({}).keys()


@contextlib.contextmanager
def frozen(
    copies: Mapping[str, Path], functions: Mapping[str, Callable] | None = None
) -> Iterator[None]:
    """Meanwhile each file is read only once, so that an edit changes nothing that is running.

    In a replay, `copies` are read in place of the files that the flags name. `functions` stand for
    a `FILE.py:NAME` that is no file, as those of a notebook do.
    """
    tokens = _COPIES.set(copies), _CONTENTS.set({}), _FUNCTIONS.set(functions or {})
    try:
        yield
    finally:
        _COPIES.reset(tokens[0])
        _CONTENTS.reset(tokens[1])
        _FUNCTIONS.reset(tokens[2])


def load(spec: str) -> object:
    """What `FILE.py:NAME` names."""
    if spec in _FUNCTIONS.get({}):
        return _FUNCTIONS.get()[spec]
    file, _, name = spec.rpartition(":")
    names = vars(_imported(path_of(spec), contents([spec])[file]))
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
        frames = traceback.extract_tb(error.__traceback__)
        in_recipe = any(Path(f.filename).match(file) for f in frames for file in _TRACING)
        if isinstance(error, InputError) or not (paths and in_recipe):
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
    for name in [name for name, folder in _NEIGHBOURS.items() if folder != path.parent]:
        sys.modules.pop(name, None)  # Another file's `helper` is not this one's.
        del _NEIGHBOURS[name]
    known = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    try:
        with jax.core.eval_context():  # It may be first needed under a trace, but outlives that.
            guarded(path, lambda: exec(compile(source, path, "exec"), vars(module)))
    finally:
        sys.path.remove(str(path.parent))
        for name in sys.modules.keys() - known:
            top = path.parent / name.partition(".")[0]
            own = Path(getattr(sys.modules[name], "__file__", None) or top)
            if top.name != "jaxdrop" and own.exists() and own.with_suffix("").is_relative_to(top):
                _NEIGHBOURS[name] = path.parent
    return module
