"""`trick=FILE.py:NAME`: a user's function from the built-in recipe to a changed one."""

import inspect
from collections.abc import Callable, Mapping

from jaxdrop.errors import InputError
from jaxdrop.settings import user_files, values
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.store.points import Point
from jaxdrop.training.step import Recipe

SUPPLIED = (*SETTINGS, "data", "steps")  # What a trick gets by naming it, with no default.
_COLUMNS = ("arm", "seed", "epoch", "status", "trial")


def settings_of(spec: str) -> Point:
    """The trick's own settings, with their defaults."""
    found = {}
    for name, default in _arguments(spec).items():
        if name in SUPPLIED and default is inspect.Parameter.empty:
            continue
        if name in (*SUPPLIED, *_COLUMNS):
            remedy = (
                " or remove its default to be given jaxdrop's value" if name in SUPPLIED else ""
            )
            raise _mistake(
                spec, f"has an argument {name!r}, but that name is taken. Rename it{remedy}."
            )
        if default is inspect.Parameter.empty:
            raise _mistake(spec, f"gives {name!r} no default. Give it one, as in {name}=0.5.")
        if parser_for(default):
            found[name] = list(default) if isinstance(default, tuple) else default
    return found


def parser_for(default: object) -> values.Parser | None:
    """A default gives its setting's type. One such as a function makes no setting."""
    if isinstance(default, list | tuple):
        parser = parser_for(default[0]) if default else None
        return parser and values.per_layer(parser)
    parsers: dict[type, values.Parser] = {
        bool: values.truth,
        int: values.integer,
        float: values.real,
        str: str,
        type(None): values.or_word(values.real),
    }
    return parsers.get(type(default))


def apply(spec: str, recipe: Recipe, available: Mapping[str, object]) -> Recipe:
    """`available` has the point's settings, and all else that is `SUPPLIED`."""
    given = {name: available[name] for name in _arguments(spec) if name in available}
    changed = _function(spec)(recipe, **given)
    if not isinstance(changed, Recipe):
        raise _mistake(
            spec,
            f"returned {'nothing' if changed is None else f'a {type(changed).__name__}'}. Return a "
            "Recipe, as in: return dataclasses.replace(recipe, noise=...)",
        )
    return changed


def _function(spec: str) -> Callable:
    if not callable(function := user_files.load(spec)):
        raise InputError(f"{spec} is not a function. Name one like: def mine(recipe, *, size=0.5)")
    return function


def _arguments(spec: str) -> dict[str, object]:
    """Those after the recipe, with their defaults."""
    parameters = list(inspect.signature(_function(spec)).parameters.values())
    if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
        raise _mistake(spec, "takes no recipe. Write it like: def mine(recipe, *, size=0.5)")
    named = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return {p.name: p.default for p in parameters[1:] if p.kind in named}


def _mistake(spec: str, problem: str) -> InputError:
    code = getattr(_function(spec), "__code__", None)
    line = f", line {code.co_firstlineno}" if code else ""
    return InputError(f"{user_files.path_of(spec).name}{line}: {spec.rpartition(':')[2]} {problem}")
