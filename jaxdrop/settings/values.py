"""Parsers from a flag's text to a value. Each raises ValueError with what it expected."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

Parser = Callable[[str], Any]
BUILT_IN_MODELS = ("mlp", "softmax", "linear", "logistic")


def _number(kind: type, accept: Callable[[Any], bool], expected: str) -> Parser:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            raise ValueError(expected) from None
        if not (accept(value) and value < math.inf):
            raise ValueError(expected)
        return value

    return parse


count = _number(int, lambda v: v > 0, "a positive whole number")
whole = _number(int, lambda v: v >= 0, "a whole number that is 0 or more")
positive = _number(float, lambda v: v > 0, "a number above 0")
non_negative = _number(float, lambda v: v >= 0, "a number that is 0 or more")
below_one = _number(float, lambda v: 0 <= v < 1, "a number from 0 up to, but not including, 1")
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
        except ValueError as error:
            raise ValueError(f"{error}, or {word}") from None

    return either


def model(text: str) -> str:
    if text not in BUILT_IN_MODELS and not re.fullmatch(r".+\.py:\w+", text):
        raise ValueError(f"one of {', '.join(BUILT_IN_MODELS)}, or FILE.py:NAME")
    return text


def truth(text: str) -> bool:
    return one_of(("false", "true"))(text.lower()) == "true"


def window(text: str) -> list[float]:
    expected = "START/END, two rising shares of training from 0 to 1, as in 0/0.2"
    ends = per_layer(_number(float, lambda v: 0 <= v <= 1, expected))(text)
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(expected)
    return ends
