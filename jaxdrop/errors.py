"""How jaxdrop tells its user that something is wrong."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class JaxdropWarning(UserWarning):
    """Work goes on, but perhaps not as the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, JaxdropWarning, stacklevel=3)


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for an unknown word: its nearest neighbour, or else every choice."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from {', '.join(known[:30])}{', ...' if known[30:] else '.'}"


def check_choice(name: str, value: str, choices: Iterable[str]) -> str:
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")
    return value
