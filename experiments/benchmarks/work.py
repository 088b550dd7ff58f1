"""What is raced, and what a contender must provide."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[2]
BATCH = 100
MOMENTUM = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """Seeds by rates of one MNIST model. MLPs have dropout with keep 0.8, then 0.5."""

    name: str
    hidden: tuple[int, ...]
    seeds: int
    rates: tuple[float, ...]
    steps: int  # In one timed turn.

    @property
    def runs(self) -> int:
        return self.seeds * len(self.rates)

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise((784, *self.hidden, 10)))

    @property
    def drop_rates(self) -> list[float]:
        return [0.2, *[0.5] * len(self.hidden)] if self.hidden else [0.0]

    @property
    def weights(self) -> int:
        return sum(a * b for a, b in self.layers)

    @property
    def flops_a_step(self) -> int:
        """Three products a layer, but the inputs need no gradient."""
        return 2 * BATCH * (3 * self.weights - 784 * self.layers[0][1])


@dataclasses.dataclass(frozen=True)
class Contender:
    """`turn` trains every run for `Work.steps` and waits; `error` is the worst run's, validated."""

    turn: Callable[[], object]
    error: Callable[[], float]
    stop: Callable[[], object] = lambda: None
