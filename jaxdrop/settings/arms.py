"""From flags' text to arms and their axes."""

from collections.abc import Mapping
from typing import Any

from jaxdrop.errors import InputError, suggest
from jaxdrop.settings.declarations import SETTINGS

Axes = dict[str, list[Any]]
SPLIT_KEEP = ("input_keep", "hidden_keep")
_WHOLE_SWEEP = {"dataset", "scale", "center", "validation", "precision", "seeds", "num_seeds"}
_WHOLE_SWEEP |= {"task", "folds", "metric", "select"}


def parse_axis(name: str, text: str) -> list[Any]:
    values = []
    for part in text.split(","):
        try:
            values.append(SETTINGS[name].parse(part.strip()))
        except InputError as error:
            raise InputError(f"{name}={text} is not valid. {error}") from None
        except ValueError as error:
            raise InputError(f"{name}={text} is not valid. Give {error}.") from None
    lists = [value for value in values if isinstance(value, list)]
    ragged = name == "keep" and lists and any(type(v) is float and v != 1 for v in values)
    if ragged or len(set(map(repr, values))) < len(values):
        layered = name in ("hidden", "keep", "max_norm")
        raise InputError(
            f"{name}={text} is probably a slip: a comma lists different values to sweep over. "
            + (
                f"For one value a layer, write {text.replace(',', '/')}."
                if layered
                else "List each once."
            )
        )
    return values


def parse_level(texts: Mapping[str, str], where: str) -> Axes:
    """The settings given at one level: globally, or in one arm."""
    if "keep" in texts and (other := [name for name in SPLIT_KEEP if name in texts]):
        raise InputError(f"Both keep and {other[0]} are set {where}. Use one form or the other.")
    return {name: parse_axis(name, text) for name, text in texts.items()}


def parse_arm(text: str) -> tuple[str, Axes]:
    name, *parts = (part.strip() for part in text.split(":"))
    overrides: list[str] = []
    for part in parts:  # One with no "=" belongs to the value before it, as in model=net.py:Net.
        overrides += [f"{overrides.pop()}:{part}" if overrides and "=" not in part else part]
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
        if setting not in SETTINGS:
            remedy = "Give it as a flag." if setting in _WHOLE_SWEEP else suggest(setting, SETTINGS)
            raise InputError(
                f"Arm {name!r} sets {setting!r}, which is not a setting that can differ within a "
                f"sweep. {remedy}"
            )
        texts[setting] = value
    return name, parse_level(texts, f"in arm {name!r}")
