"""The settings of a user's model: its function's arguments that have defaults, as with a trick."""

import inspect
from collections.abc import Collection

from jaxdrop.errors import InputError
from jaxdrop.settings import tricks, user_files
from jaxdrop.settings.values import is_file
from jaxdrop.store.points import Point, is_range

_OF_THE_MLP = ("hidden", "activation")  # These settings do nothing to a user's model.


def settings_of(model: str, given: Collection[str] = ()) -> Point:
    """With their defaults, which may be ranges. `given` names the settings that flags give."""
    function = user_files.load(model) if is_file(model) else None
    if not inspect.isfunction(function):
        return {}
    settings = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        default = parameter.default
        is_searched = is_range(default) and name not in tricks.OF_AN_OPTIMISER
        if (name in tricks.TAKEN and is_searched) or (name in _OF_THE_MLP and name in given):
            raise InputError(
                f"{model} has an argument {name!r}, but that name is taken by a built-in setting, "
                "so the function would not get its value. Rename it."
            )
        # Under a name that is taken, a plain default is only the function's own.
        if tricks.parser_for(default) and (
            name not in (*tricks.TAKEN, "rngs") or is_range(default)
        ):
            settings[name] = list(default) if isinstance(default, tuple) else default
    return settings
