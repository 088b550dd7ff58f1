"""A chunk and its file, whose arrays have one row a run:

finished, initial_loss, history/NAME    always; a history's epoch 0 marks an unused column
params/, buffers/, opt_state/, key, step, sums/    a checkpoint, or the final state
predictions, scores/METRIC, examples/row, examples/group    by test example, once finished
scored/params/, scored/buffers/    what was scored, if not the trained weights
best/    the best epoch's weights, predictions and scores

A regression's predictions are standardised.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdrop.store.files import Arrays, each_array, row_shapes, save_rows
from jaxdrop.store.points import digest

RunId = tuple[int, int]  # A point's position in the manifest, and a seed.
RunArrays = dict[str, Any]  # By name, an array or a list of arrays, with one row a run.
_NAMING_FIELDS = ("rows", "height", "width", "static", "varying")
_WEIGHTS = ("params/", "buffers/")
_STATE = (*_WEIGHTS, "scored_buffers/", "opt_state", "key", "step", "sums/")
_HEAVY = re.compile("(best/|scored[/_])?(params|buffers)/|opt_state|key$")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """Runs that train together. Other shapes round differently, so a resume reuses this one.

    Attributes:
        rows: Seeds, each with the points that train on its batches. Its file has this order.
        height, width: The padded rectangle of rows and points that is compiled.
        static: The float settings that are compiled in.
        varying: The traced settings that may differ along a row.
        after: The epochs of the shorter runs that these continue, or 0.
    """

    rows: list[tuple[int, list[int]]]
    height: int
    width: int
    static: list[str]
    varying: list[str]
    after: int = 0

    @property
    def runs(self) -> list[RunId]:
        return [(point, seed) for seed, points in self.rows for point in points]

    @property
    def seeds(self) -> list[int]:
        """Of each run."""
        return [seed for _, seed in self.runs]

    @property
    def slots(self) -> int:
        return self.height * self.width

    def path(self, folder: Path) -> Path:
        name = digest({field: getattr(self, field) for field in _NAMING_FIELDS})
        return folder / "chunks" / f"{name}.safetensors"


class SavedRun(NamedTuple):
    """Where one run is saved."""

    path: Path
    row: int

    @property
    def own_file(self) -> Path:
        """A search's chunks hold no weights. A trial that keeps them is also saved here."""
        return self.path.parents[1] / "chosen" / f"{self.path.stem}-{self.row}.safetensors"

    def with_weights(self) -> "SavedRun":
        return SavedRun(self.own_file, 0) if self.own_file.exists() else self

    def read(self, prefix: str) -> Arrays:
        found = each_array(self.path, lambda name: name.startswith(prefix), [self.row])
        return {name.removeprefix(prefix): array[0] for name, array in found}

    def outcome(self, part: str, *, best: bool) -> Arrays:
        """Its `params/`, `buffers/`, `step`, `predictions`, `scores/NAME` or `examples/NAME`."""
        if best and not part.startswith("examples/"):
            return self.read(f"best/{part}")
        return (part in _WEIGHTS and self.read(f"scored/{part}")) or self.read(part)


def save(
    path: Path,
    *,
    finished: bool,
    history: RunArrays,
    initial_loss: np.ndarray,
    state: RunArrays,
    last: RunArrays,
    best: RunArrays,
    with_weights: Sequence[int] | None = None,
) -> None:
    """`last` and `best` are outcomes: what was scored at those epochs, and its scores.

    If only some rows are saved `with_weights`, those get their own files.
    """
    arrays: RunArrays = {
        "finished": np.full(len(initial_loss), finished),
        "initial_loss": initial_loss,
    }
    groups = {"history/": history, "": state, "best/": best}
    named = {
        prefix + name: rows for prefix, group in groups.items() for name, rows in group.items()
    }
    for name, rows in last.items():
        named[f"scored/{name}" if name.startswith(_WEIGHTS) else name] = rows
    arrays |= named
    if with_weights is not None:
        for row in with_weights:
            SavedRun(path, row).own_file.parent.mkdir(exist_ok=True)
            save_rows(SavedRun(path, row).own_file, {k: [rows[row]] for k, rows in arrays.items()})
        arrays = {name: rows for name, rows in arrays.items() if not _HEAVY.match(name)}
    save_rows(path, arrays)


def step_reached(path: Path) -> int | None:
    """Verifies the whole file. None if the chunk is finished."""
    small = {name: array[0] for name, array in each_array(path) if array.ndim == 1}
    return None if small["finished"] else int(small["step"])


def histories(path: Path) -> list[Arrays]:
    found = each_array(path, lambda name: name.startswith("history/"))
    return by_run({name.removeprefix("history/"): array for name, array in found})


def by_run(series: Arrays) -> list[Arrays]:
    """Each run's series, at the epochs that were recorded for it."""
    return [
        {name: values[row][epochs > 0] for name, values in series.items()}
        for row, epochs in enumerate(series["epoch"])
    ]


def weight_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in row_shapes(path).items() if name.startswith(_WEIGHTS)}


def checkpoint(runs: Sequence[SavedRun]) -> Iterator[tuple[str, str, np.ndarray]]:
    """What runs need to go on, an array at a time: `("history", name, array)` and so on.

    The other groups are "state", "best" and "initial_loss". Runs may come from several files.
    """
    by_file: dict[Path, list[int]] = {}
    for position, run in enumerate(runs):
        by_file.setdefault(run.path, []).append(position)
    order = np.argsort(np.concatenate(list(by_file.values())))
    shapes = [row_shapes(path) for path in by_file]
    for name in sorted(set(shapes[0]).intersection(*shapes)):
        group = "state" if name.startswith(_STATE) else name.partition("/")[0]
        if group not in ("state", "history", "best", "initial_loss"):
            continue
        parts = [
            dict(each_array(path, name.__eq__, [runs[i].row for i in positions]))[name]
            for path, positions in by_file.items()
        ]
        if group == "history":  # Epoch 0 marks a column that a run does not have.
            longest = max(part.shape[1] for part in parts)
            parts = [np.pad(part, ((0, 0), (0, longest - part.shape[1]))) for part in parts]
        array = np.concatenate(parts)[order] if parts[1:] else parts[0]
        yield group, name.removeprefix(f"{group}/"), array
