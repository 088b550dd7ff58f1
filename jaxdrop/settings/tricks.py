"""`trick=FILE.py:NAME`: functions from the built-in recipe to a changed one, applied in turn."""

import contextlib
import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping

import jax

from jaxdrop.core.model import Batch
from jaxdrop.core.transforms import Chain
from jaxdrop.errors import InputError
from jaxdrop.settings import user_files, values
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.settings.methods import SHIPPED_TRICKS, stack_of
from jaxdrop.store.points import Point, is_range
from jaxdrop.training.step import Recipe

SUPPLIED = (*SETTINGS, "data", "steps", "rate_at")  # What a trick gets by naming it.
OF_AN_OPTIMISER = ("learning_rate", "weight_decay")  # A trick may give these a range of its own.
MIXUP, _OF_TRICKS = 1, 3  # The numbers of transforms in a `Chain`. The shift's is 0.
TAKEN = (*SUPPLIED, "arm", "seed", "epoch", "status", "trial")  # No setting of a user's has these.


def settings_of(stack: str | None) -> Point:
    """The tricks' own settings, with their defaults, which may be ranges."""
    found: Point = {}
    owners: dict[str, str] = {}
    for spec in stack_of(stack):
        for name, default in _own_settings(spec).items():
            if (other := owners.setdefault(name, spec)) != spec:
                raise InputError(f"Both {other} and {spec} have a setting {name!r}. Rename one.")
            found[name] = default
    return found


def _own_settings(spec: str) -> Point:
    found = {}
    for name, default in arguments_of(spec).items():
        if name in SUPPLIED and default is inspect.Parameter.empty:
            continue
        if name in TAKEN and not (name in OF_AN_OPTIMISER and is_range(default)):
            remedy = " or remove its default to be given jaxdrop's value" * (name in SUPPLIED)
            raise _mistake(
                spec, f"has an argument {name!r}, but that name is taken. Rename it{remedy}."
            )
        if default is inspect.Parameter.empty:
            raise _mistake(spec, f"gives {name!r} no default. Give it one, as in {name}=0.5.")
        if parser_for(default):
            found[name] = list(default) if isinstance(default, tuple) else default
    return found


def parser_for(default: object) -> values.Parser | None:
    """A default gives its setting's type and scale. One such as a function makes no setting."""
    if isinstance(default, dict):
        return values.real_on[default["scale"]] if is_range(default) else None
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


def apply(stack: str | None, recipe: Recipe, available: Mapping[str, object]) -> Recipe:
    """`available` has the point's settings, and all else that is `SUPPLIED`."""
    for position, spec in enumerate(stack_of(stack)):
        recipe = _keeping_the_transform(spec, recipe, available, position)
    return recipe


def apply_one(spec: str, recipe: Recipe, available: Mapping[str, object]) -> Recipe:
    given = {name: available[name] for name in arguments_of(spec) if name in available}
    changed = _function(spec)(recipe, **given)
    if not isinstance(changed, Recipe):
        raise _mistake(
            spec,
            f"returned {'nothing' if changed is None else f'a {type(changed).__name__}'}. Return a "
            "Recipe, as in: return dataclasses.replace(recipe, noise=...)",
        )
    return changed


def _keeping_the_transform(
    spec: str, recipe: Recipe, available: Mapping[str, object], position: int
) -> Recipe:
    """If the trick's transform does not call the one that it replaces, both apply."""
    if (old := recipe.transform) is None:
        return apply_one(spec, recipe, available)
    calls = []

    def noted(key: jax.Array, batch: Batch) -> Batch:
        calls.append(spec)
        return old(key, batch)

    changed = apply_one(spec, dataclasses.replace(recipe, transform=noted), available)
    if (new := changed.transform) is None:
        return changed  # `discarding.py` refuses that.
    if new is noted:
        return dataclasses.replace(changed, transform=old)

    batch = jax.tree.map(lambda rows: rows[: _rows_of(changed)], available["data"].train)  # type: ignore[attr-defined]
    with contextlib.suppress(TypeError):  # It cannot take mixed targets; the step will say so.
        jax.eval_shape(new, jax.random.key(0), batch)
    if calls:
        return changed
    # Mixup comes last, so that a trick never has to read mixed targets.
    earlier = old.numbered if isinstance(old, Chain) else ((_OF_TRICKS - 1, old),)
    mixing = [pair for pair in earlier if pair[0] == MIXUP]
    others = [pair for pair in earlier if pair[0] != MIXUP]
    own = _OF_TRICKS + position, new
    return dataclasses.replace(changed, transform=Chain((*others, own, *mixing)))


def _rows_of(recipe: Recipe) -> int | None:
    return None if recipe.batch_size == "full" else int(recipe.batch_size)


def _function(spec: str) -> Callable:
    if spec in SHIPPED_TRICKS:  # Imported by name, as a user's is: it builds on the public names.
        return getattr(importlib.import_module("jaxdrop.tricks"), spec)
    if not callable(function := user_files.load(spec)):
        raise InputError(f"{spec} is not a function. Name one like: def mine(recipe, *, size=0.5)")
    return function


def arguments_of(spec: str) -> dict[str, object]:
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
