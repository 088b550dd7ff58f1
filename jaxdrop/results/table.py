"""The tidy table of runs and epochs, in memory and as `results.csv`."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdrop.errors import InputError
from jaxdrop.results.files import write_atomically
from jaxdrop.results.manifest import Point, identity
from jaxdrop.results.run import COLUMNS, HISTORY, METRICS, Run

if TYPE_CHECKING:
    import pandas as pd


def setting_names(points: Sequence[Point]) -> list[str]:
    return list(dict.fromkeys(["arm", *(name for point in points for name in point)]))


def varying(points: Sequence[Point]) -> list[str]:
    """The settings that take more than one value."""
    return [
        name
        for name in setting_names(points)
        if any(point.get(name) != points[0].get(name) for point in points)
    ]


def spell(value: Any) -> str:
    """A setting as a flag would give it."""
    if isinstance(value, list):
        return "/".join(map(spell, value))
    if isinstance(value, dict):
        return json.dumps(value)
    return "none" if value is None else str(value)


def cell(value: Any) -> str:
    """A CSV cell. An apostrophe keeps a spreadsheet from running users' text as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return "" if value is None else spell(value)


def to_dataframe(points: Sequence[Point], runs: Sequence[Run]) -> pd.DataFrame:
    import pandas as pd

    settings = pd.DataFrame(
        [{k: spell(v) if isinstance(v, list | dict) else v for k, v in p.items()} for p in points],
        columns=setting_names(points),
    )
    position = {id(point): i for i, point in enumerate(points)}
    lengths = [len(run._history) for run in runs]
    owners = np.repeat(np.array([position[id(run.settings)] for run in runs], int), lengths)
    history = np.concatenate([np.empty((0, len(HISTORY))), *(run._history for run in runs)])
    columns = dict(zip(HISTORY, history.T, strict=True))
    return (
        settings.iloc[owners]
        .reset_index(drop=True)
        .assign(
            seed=np.repeat([run.seed for run in runs], lengths),
            epoch=columns["epoch"].astype(int),
            status=np.where(columns["diverged"] > 0, "diverged", "ok"),
            **{name: columns[name] for name in METRICS},
        )
    )


def write_csv(path: Path, points: Sequence[Point], runs: Sequence[Run]) -> None:
    names = setting_names(points)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(cell, names), *COLUMNS])
    for run in runs:
        start = [*(cell(run.settings.get(name)) for name in names), run.seed]
        for epoch, diverged, *metrics in run._history:
            # The shortest text that reads back as the same float32.
            numbers = ["" if np.isnan(value) else str(np.float32(value)) for value in metrics]
            writer.writerow([*start, int(epoch), "diverged" if diverged else "ok", *numbers])
    write_atomically(path, text.getvalue())


def read_histories(path: Path, points: Sequence[Point]) -> dict[tuple[int, int], np.ndarray]:
    """Each run's history by `(point, seed)`, for a folder that keeps only its table."""
    names = setting_names(points)
    index = {identity([cell(p.get(name)) for name in names]): i for i, p in enumerate(points)}
    histories: dict[tuple[int, int], list] = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        try:
            for row in reader:
                pair = index[identity([row[cell(name)] for name in names])], int(row["seed"])
                metrics = [np.float32(row[name] or "nan") for name in METRICS]
                record = [int(row["epoch"]), row["status"] == "diverged", *metrics]
                histories.setdefault(pair, []).append(record)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Line {reader.line_num} of {path} does not match the manifest beside it. "
                "Restore the file as the sweep wrote it."
            ) from error
    return {pair: np.array(records, float) for pair, records in histories.items()}
