"""Counting what a training step launches and moves, from the text of XLA's compiled program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)+)", re.M)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (.*?[)}\]]) ([a-z-]+)\((.*?)\)(.*)$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")


class Step(NamedTuple):
    """`bytes` are each kernel's operands and results; of one that it only slices, the slices.

    The host waits once in `between_waits` steps.
    """

    launches: int
    bytes: int
    between_waits: int


class _Loop(NamedTuple):
    body: str
    turns: int | None  # If the compiler knows them.


def training_step(program: str, steps: int) -> Step:
    """The body of the loop that moves most bytes itself, in a program of `steps` an epoch.

    If the step has several copies, this is the one that takes most turns without a wait.
    """
    bodies = {name: text for _, name, text in _COMPUTATION.findall(program)}
    loops = [loop for text in bodies.values() for loop in _loops(text)]
    moved = {loop: sum(_kernels(bodies, loop.body)) for loop in loops}
    copies = [loop for loop in loops if moved[loop] > 0.8 * max(moved.values())]
    step = max(copies, key=lambda loop: loop.turns or 1)

    def launched(body: str) -> list[int]:
        inner = [launched(loop.body) * (loop.turns or 1) for loop in _loops(bodies[body])]
        return [*_kernels(bodies, body), *(size for sizes in inner for size in sizes)]

    sizes, unknown = launched(step.body), any(not loop.turns for loop in _loops(bodies[step.body]))
    return Step(len(sizes), sum(sizes), 1 if unknown else min(step.turns or 1, steps))


def _loops(body: str) -> Iterator[_Loop]:
    for *_, kind, _, rest in _INSTRUCTION.findall(body):
        if kind == "while":
            known = re.findall(r'"known_trip_count":\{"n":"(\d+)"', rest)
            yield _Loop(re.findall(r"body=%([^\s,]+)", rest)[0], int(known[0]) if known else None)


def _kernels(bodies: dict[str, str], body: str) -> Iterator[int]:
    instructions = _INSTRUCTION.findall(bodies[body])
    sizes = {name: _bytes(shape) for name, shape, *_ in instructions}
    for name, shape, kind, operands, rest in instructions:
        if kind == "fusion":
            yield sizes[name] + _read(bodies[re.findall(r"calls=%([^\s,]+)", rest)[0]])
        elif kind not in (*_FREE, "while"):
            # A library call's last result is its workspace, which is no traffic.
            own = _bytes(re.sub(r"s8\[\d+\]\S*\)$", "", shape)) if "call" in kind else sizes[name]
            yield own + sum(sizes[operand] for operand in set(_names(operands)))


def _read(fusion: str) -> int:
    instructions = _INSTRUCTION.findall(fusion)

    def used(name: str, whole: int) -> int:
        total = 0
        for user, shape, kind, operands, _ in instructions:
            if name in _names(operands):
                sliced = kind in ("gather", "dynamic-slice") and _names(operands)[0] == name
                total += (
                    used(user, whole) if kind == "bitcast" else _bytes(shape) if sliced else whole
                )
        return min(total, whole)

    return sum(used(n, _bytes(shape)) for n, shape, kind, *_ in instructions if kind == "parameter")


def _names(operands: str) -> list[str]:
    return re.findall(r"%([^\s,]+)", operands)


def _bytes(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in _ARRAY.findall(shape)
    )
