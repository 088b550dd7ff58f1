"""How jaxdrop tells its user that something is wrong."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class NoMeaning(InputError):
    """A method that has no meaning on this kind of data. A suite skips its arm there."""


class Conflict(InputError):
    """Runs that cannot join those of their folder. It stops a whole suite, not one data set."""


class JaxdropWarning(UserWarning):
    """Work goes on, but perhaps not as the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, JaxdropWarning, stacklevel=3)


def cause_of(error: BaseException) -> str:
    """For people. JAX puts a whole traceback into an error of a callback, with the cause last."""
    if isinstance(error, InputError):
        return str(error)
    if "Traceback" in str(error):
        return str(error).strip().splitlines()[-1]
    return f"{type(error).__name__}: {error}"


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


def listed(items: Iterable[object], most: int = 12) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts if len(texts) <= most else [*texts[:5], "...", texts[-1]])


def size(count: float) -> str:
    """Bytes, for people."""
    power = min((len(str(int(count * 1.0005))) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
