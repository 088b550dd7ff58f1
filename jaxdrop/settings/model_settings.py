"""The settings of a user's model: its function's arguments that have defaults, as with a trick."""

import inspect

from jaxdrop.errors import InputError
from jaxdrop.settings import tricks, user_files
from jaxdrop.settings.values import is_file
from jaxdrop.store.points import Point, is_range


def settings_of(model: str) -> Point:
    """With their defaults, which may be ranges. A built-in model has none."""
    function = user_files.load(model) if is_file(model) else None
    if not inspect.isfunction(function):
        return {}
    settings = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        default = parameter.default
        if name in tricks.TAKEN and is_range(default) and name not in tricks.OF_AN_OPTIMISER:
            raise InputError(
                f"{model} has an argument {name!r}, but that name is taken. Rename it."
            )
        # Under a name that is taken, a plain default is only the function's own.
        if tricks.parser_for(default) and (
            name not in (*tricks.TAKEN, "rngs") or is_range(default)
        ):
            settings[name] = list(default) if isinstance(default, tuple) else default
    return settings
