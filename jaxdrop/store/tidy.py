"""The tidy table of runs and epochs, in memory and as `results.csv`."""

from __future__ import annotations

import contextlib
import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxdrop.data.dataset import SPLITS
from jaxdrop.errors import InputError
from jaxdrop.store.chunk import RunId
from jaxdrop.store.files import Arrays, write_atomically
from jaxdrop.store.manifest import Manifest
from jaxdrop.store.points import Point, identity, setting_names, spell
from jaxdrop.store.run import Run

if TYPE_CHECKING:
    import pandas as pd

RESULTS = "results.csv"


def metric_columns(metrics: Iterable[str], step_metrics: Iterable[str]) -> list[str]:
    return [*(f"{split}_{name}" for split in SPLITS for name in metrics), *step_metrics]


def cell(value: object) -> str:
    """A CSV cell. An apostrophe keeps a spreadsheet from running users' text as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return "" if value is None else spell(value)


def to_dataframe(names: list[str], runs: Sequence[Run], columns: list[str]) -> pd.DataFrame:
    import pandas as pd

    def joined(name: str) -> np.ndarray:
        return np.concatenate([np.empty(0), *(run.history[name] for run in runs)])

    def spelt(point: Point) -> Point:
        return {k: spell(v) if isinstance(v, list | dict) else v for k, v in point.items()}

    settings = pd.DataFrame([spelt(run.settings) for run in runs], columns=names)
    lengths = [len(run.history["epoch"]) for run in runs]
    return (
        settings.iloc[np.repeat(np.arange(len(runs)), lengths)]
        .reset_index(drop=True)
        .assign(
            seed=np.repeat([run.seed for run in runs], lengths),
            epoch=joined("epoch").astype(int),
            status=np.where(joined("diverged"), "diverged", "ok"),
            **{name: joined(name) for name in columns},
        )
    )


def write_csv(path: Path, names: list[str], runs: Sequence[Run], columns: list[str]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(cell, names), "seed", "epoch", "status", *map(cell, columns)])
    for run in runs:
        start = [*(cell(run.settings.get(name)) for name in names), run.seed]
        series = (run.history[name] for name in ("epoch", "diverged", *columns))
        for epoch, diverged, *metrics in zip(*series, strict=True):
            # The shortest text that reads back as the same float32.
            numbers = ["" if np.isnan(value) else str(np.float32(value)) for value in metrics]
            writer.writerow([*start, epoch, "diverged" if diverged else "ok", *numbers])
    write_atomically(path, text.getvalue())


def read_histories(path: Path, manifest: Manifest) -> dict[RunId, Arrays]:
    """Each run's history, from a table that may have been sorted or saved by a spreadsheet."""
    names = setting_names(manifest.settings)
    spelt = [
        (i, tuple(cell(manifest.settings_of(point, seed).get(name)) for name in names))
        for i, (point, seeds) in enumerate(zip(manifest.settings, manifest.seeds, strict=True))
        for seed in (seeds if manifest.searched else [1])
    ]
    index = {tuple(map(_meaning, cells)): i for i, cells in spelt} | {
        cells: i for i, cells in spelt
    }
    columns = metric_columns(manifest.metrics, manifest.step_metrics)
    older = manifest.implied | ({"trial": 1} if manifest.searched else {})
    records: dict[RunId, dict[int, list]] = {}
    try:
        text = path.read_bytes().decode("utf-8-sig")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        if not text.endswith("\n") and "\r" not in text:  # Only spreadsheets end like that.
            raise ValueError("its last line is cut short")
        reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter)
        for row in (row for row in reader if any(row.values())):
            if None in row or None in row.values():
                raise ValueError(f"line {reader.line_num} has too few or too many cells")
            # A table may be older than a setting or a metric.
            cells = tuple(row.get(cell(k), cell(older.get(k))) for k in names)
            if cells not in index and (meant := tuple(map(_meaning, cells))) in index:
                index[cells] = index[meant]
            if cells not in index:
                raise ValueError(f"line {reader.line_num} has the settings of no point")
            values = [np.float32(row.get(cell(k), "").replace(",", ".") or "nan") for k in columns]
            record: list = [row["status"] == "diverged", *values]
            by_epoch = records.setdefault((index[cells], int(row["seed"])), {})
            if not np.array_equal(by_epoch.setdefault(int(row["epoch"]), record), record, True):
                raise ValueError(f"line {reader.line_num} contradicts an earlier one")
    except (KeyError, ValueError, csv.Error) as error:
        raise not_whole(path, str(error)) from error
    histories = {}
    for run, by_epoch in records.items():
        table = np.array([[epoch, *by_epoch[epoch]] for epoch in sorted(by_epoch)], float)
        histories[run] = dict(zip(["epoch", "diverged", *columns], table.T, strict=True))
    return histories


def not_whole(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} does not match the manifest beside it: {cause}. Restore the file; or delete it, "
        "and the runs that chunks/ lacks count as not done."
    )


def _meaning(text: str) -> str:
    """What a spreadsheet keeps of a cell: a number's value, and a word without its apostrophe."""
    text = text.strip().removeprefix("'")
    with contextlib.suppress(ValueError):
        return f"number {identity(float(text.replace(',', '.')))}"
    return f"word {text.title() if text.lower() in ('true', 'false') else text}"
