"""Parsers from a flag's text to a value. Each raises ValueError with what it expected."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from jaxdrop.choices import FIXED_SHAPES
from jaxdrop.errors import InputError
from jaxdrop.settings.methods import SHIPPED_TRICKS, stack_of
from jaxdrop.store.points import is_range
from jaxdrop.store.ranges import SCALES, between

Parser = Callable[[str], Any]
BUILT_IN_MODELS = ("mlp", "softmax", "linear", "logistic")
TRANSFORMER = "transformer"  # It comes with jaxdrop, but is a Flax module as a file's is.


def _number(
    kind: type, accept: Callable[[Any], bool], expected: str, scale: str = "linear"
) -> Parser:
    """A float may also be a range, `A..B` or `A..B@SCALE`."""

    def parse(text: str) -> Any:
        if ".." in text:
            if kind is int:
                raise InputError(
                    f"This setting is {expected}, so it takes no range. {FIXED_SHAPES}"
                )
            ends, _, chosen = text.partition("@")
            low, _, high = ends.partition("..")
            if ".." not in high and not high.startswith("."):
                return between(parse(low), parse(high), scale=chosen or scale)
        try:
            value = kind(text)
        except ValueError:
            raise ValueError(expected) from None
        if not (accept(value) and abs(value) < math.inf):
            raise ValueError(expected)
        return value

    return parse


count = _number(int, lambda v: v > 0, "a positive whole number")
whole = _number(int, lambda v: v >= 0, "a whole number that is 0 or more")
integer = _number(
    int, lambda _: True, "a whole number, as its default is one (for a float, write 1.0)"
)
real_on = {scale: _number(float, lambda _: True, "a number", scale) for scale in SCALES}
real = real_on["linear"]
positive = _number(float, lambda v: v > 0, "a number above 0")
non_negative = _number(float, lambda v: v >= 0, "a number that is 0 or more")
rate = _number(float, lambda v: v >= 0, "a number that is 0 or more", "log")
_BELOW_ONE = "a number from 0 up to, but not including, 1"
below_one = _number(float, lambda v: 0 <= v < 1, _BELOW_ONE)
momentum = _number(float, lambda v: 0 <= v < 1, _BELOW_ONE, "log1m")
keep = _number(float, lambda v: 0 < v <= 1, "the probability of staying on: above 0, at most 1")


def one_of(choices: Iterable[str]) -> Parser:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return parse


def per_layer(parse: Parser) -> Parser:
    return lambda text: [parse(part) for part in text.split("/")]


def one_or_per_layer(parse: Parser) -> Parser:
    return lambda text: per_layer(parse)(text) if "/" in text else parse(text)


def or_word(parse: Parser, word: str = "none", meaning: Any = None) -> Parser:
    def either(text: str) -> Any:
        try:
            return meaning if text == word else parse(text)
        except InputError:
            raise
        except ValueError as error:
            raise ValueError(f"{error}, or {word}") from None

    return either


def model(text: str) -> str:
    if text not in (*BUILT_IN_MODELS, TRANSFORMER) and not is_file(text):
        raise ValueError(f"one of {', '.join(BUILT_IN_MODELS)}, {TRANSFORMER}, or FILE.py:NAME")
    return text


def tricks(text: str) -> str:
    if not all(is_file(part) or part in SHIPPED_TRICKS for part in stack_of(text)):
        raise ValueError(f"FILE.py:NAME or one of {', '.join(SHIPPED_TRICKS)}; join several by +")
    if len(set(stack_of(text))) < len(stack_of(text)):
        raise ValueError("each trick once")
    return "+".join(stack_of(text))


def files_in(setting: object) -> list[str]:
    """Each `FILE.py:NAME` that a model, a metric or a stack of tricks names."""
    return list(filter(is_file, stack_of(setting))) if isinstance(setting, str) else []


def is_file(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(r".+\.py:\w+", text) is not None


def truth(text: str) -> bool:
    return one_of(("false", "true"))(text.lower()) == "true"


def window(text: str) -> list[float]:
    expected = "START/END, two rising shares of training from 0 to 1, as in 0/0.2"
    ends = per_layer(_number(float, lambda v: 0 <= v <= 1, expected))(text)
    bounds = [end["between"] if is_range(end) else [end] for end in ends]
    if len(ends) != 2 or max(bounds[0]) >= min(bounds[1]):
        raise ValueError(expected)
    return ends
