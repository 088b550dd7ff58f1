"""The standard methods: arms that need only a name. A name gives its arm default settings."""

import re
from typing import NamedTuple

from jaxdrop.errors import InputError, suggest


class Method(NamedTuple):
    """Settings are as in flags. A range reaches from practically off to too strong.

    Attributes:
        usual, searched: What it sets; and what takes the place of that under `--trials`.
        drops: Whether it includes dropout, whose keeps then have their defaults or ranges.
        is_trick: Whether it is the function of its name in `jaxdrop/tricks.py`.
    """

    usual: tuple[str, ...] = ()
    searched: tuple[str, ...] = ()
    drops: bool = False
    is_trick: bool = False


METHODS = {
    "plain": Method(),
    "dropout": Method(("noise=bernoulli",), drops=True),
    "gaussian": Method(("noise=gaussian",), drops=True),
    "dropconnect": Method(("noise=dropconnect",), drops=True),
    "masked": Method(("mask_per=batch", "update=masked"), drops=True),
    "max_norm": Method(("max_norm=2",), ("max_norm=0.3..10@log",)),
    "label_smoothing": Method(("label_smoothing=0.1",), ("label_smoothing=0.002..0.4@log",)),
    "mixup": Method(("mixup=0.2",), ("mixup=0.005..2@log",)),
    "adversarial": Method(("adversarial=0.5",), ("adversarial=0.005..3@log",)),
    "batch_norm": Method(("batch_norm=true",)),
    "adamw": Method(("optimizer=adamw",)),
    "input_noise": Method(is_trick=True),
    "weight_averaging": Method(is_trick=True),
    "sam": Method(is_trick=True),
    "rdrop": Method(is_trick=True, drops=True),
    "muon": Method(is_trick=True),
}
SHIPPED_TRICKS = [name for name, method in METHODS.items() if method.is_trick]


def methods_in(arm: str, has_settings: bool) -> list[str]:
    """Those that its name stacks, as `sam+mixup` does. `has_settings` means beside the name."""
    parts = [part.strip() for part in arm.split("+")]
    known = [part for part in parts if part in METHODS]
    if len(set(known)) < len(known):
        raise InputError(f"Arm {arm!r} names a method twice. Name each once.")
    if known and not has_settings and (odd := [part for part in parts if part not in METHODS]):
        raise InputError(
            f"In arm {arm!r}, {odd[0]!r} is no standard method, and no setting says what it is. "
            f"{suggest(odd[0], METHODS)} For a trick of yours, add :trick=FILE.py:NAME to the arm."
        )
    return known


def settings_of(names: list[str], search: bool) -> dict[str, str]:
    found: dict[str, tuple[str, str]] = {}
    for name in names:
        method = METHODS[name]
        for text in (search and method.searched) or method.usual:
            setting, _, value = text.partition("=")
            if (earlier := found.setdefault(setting, (name, value)))[1] != value:
                raise InputError(
                    f"{earlier[0]} and {name} cannot be stacked: one has {setting}={earlier[1]}, "
                    f"and the other {text}. Make each an arm of its own."
                )
    return {setting: value for setting, (_, value) in found.items()}


def stack_of(tricks: str | None) -> list[str]:
    """The tricks that `+` joins. A `+` within a file's path is part of that."""
    pattern = rf"\s*((?:{'|'.join(SHIPPED_TRICKS)})|.+?\.py:\w+|.+)\s*(?:\+|$)"
    return re.findall(pattern, tricks or "")


def stacked_tricks(arm: str, own: str | None) -> str | None:
    """Those that its name gives, with its `own` in the place of the name's first other word.

    One's own replaces the standard trick whose function has the same name.
    """
    parts, mine = [part.strip() for part in arm.split("+")], stack_of(own)
    replacing = {spec.rpartition(":")[2]: spec for spec in mine}
    stack = []
    for part in parts:
        if part in SHIPPED_TRICKS:
            stack.append(replacing.get(part, part))
        elif part not in METHODS:
            stack += [spec for spec in mine if spec.rpartition(":")[2] not in {*parts} & {*METHODS}]
    return "+".join(dict.fromkeys([*stack, *mine])) or None
