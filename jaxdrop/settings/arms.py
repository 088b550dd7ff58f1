"""From flags' text to arms and their axes."""

import re
from collections.abc import Mapping
from typing import Any

from jaxdrop.choices import SPLIT_KEEP
from jaxdrop.errors import InputError, suggest
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.settings.values import Parser

Axes = dict[str, list[Any]]
Texts = Mapping[str, str]  # Settings' values as they were typed.
_WHOLE_SWEEP = {"dataset", "scale", "center", "validation", "precision", "seeds", "num_seeds"}
_WHOLE_SWEEP |= {"task", "folds", "metric", "select", "trials"}
_WHOLE_SWEEP |= {"context", "label_columns", "test_file", "track"}


def parse_axis(name: str, text: str, parse: Parser) -> list[Any]:
    if ".." in text and re.search(r"(^|[,/]|\.\.)-?\d+,\d", text):
        raise InputError(
            f"{name}={text} seems to have a decimal comma, but a comma lists different values. "
            "Write each number with a point, as in 0.1..2.0."
        )
    try:
        values = [parse(part.strip()) for part in text.split(",")]
    except InputError as error:
        raise InputError(f"{name}={text} is not valid. {error}") from None
    except ValueError as error:
        raise InputError(f"{name}={text} is not valid. Give {error}.") from None
    lists = [value for value in values if isinstance(value, list)]
    ragged = name == "keep" and lists and any(type(v) is float and v != 1 for v in values)
    if ragged or len(set(map(repr, values))) < len(values):
        remedy = "List each once."
        if name in ("hidden", "keep", "max_norm"):
            remedy = f"For one value a layer, write {text.replace(',', '/')}."
        raise InputError(
            f"{name}={text} is probably a slip: a comma lists different values to sweep over. "
            f"{remedy}"
        )
    return values


def parse_level(texts: Texts, where: str) -> Axes:
    """The built-in settings among those given at one level: globally, or in one arm."""
    if "keep" in texts and (other := [name for name in SPLIT_KEEP if name in texts]):
        raise InputError(f"Both keep and {other[0]} are set {where}. Use one form or the other.")
    return {k: parse_axis(k, text, SETTINGS[k].parse) for k, text in texts.items() if k in SETTINGS}


def split_arm(text: str) -> tuple[str, Texts]:
    name, *parts = (part.strip() for part in text.split(":"))
    overrides: list[str] = []
    for part in parts:
        if overrides and "=" not in part:  # It belongs to the value, as in model=net.py:Net.
            overrides[-1] += f":{part}"
        else:
            overrides.append(part)
    if " --" in name:
        raise InputError(f"--arm={text} holds another flag. Write it as --arm=NAME:setting=value.")
    if not name or (name.partition("=")[0] in SETTINGS and "=" in name):
        raise InputError(f"--arm={text} has no name. Write it as --arm=NAME:setting=value.")
    texts = {}
    for override in overrides:
        setting, equals, value = (part.strip() for part in override.partition("="))
        if not equals or setting in texts or "=" in value:
            raise InputError(
                f"In --arm={text}, {override!r} is malformed or repeated. "
                "Write each setting once, after a colon: --arm=plain:keep=1:epochs=50."
            )
        texts[setting] = value
    return name, texts


def check_names(arm: str, texts: Texts, of_tricks: list[str]) -> None:
    for name in (name for name in texts if name not in (*SETTINGS, *of_tricks)):
        remedy = suggest(name, [*of_tricks, *SETTINGS])
        if name in _WHOLE_SWEEP:
            remedy = "It cannot differ within a sweep. Give it as a flag."
        elif name == "dropout":
            remedy = "Use keep, which is 1 less the dropout rate: keep=1 has no dropout."
        elif of_tricks and not remedy.endswith("?"):
            remedy = f"Its own code has {', '.join(of_tricks)}. --help lists the other settings."
        raise InputError(f"Arm {arm!r} sets {name!r}, which is no setting of an arm. {remedy}")
