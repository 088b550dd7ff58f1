"""The tidy table of runs and epochs, in memory and as `results.csv`."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxdrop.data.dataset import SPLITS
from jaxdrop.errors import InputError
from jaxdrop.store.chunk import RunId
from jaxdrop.store.files import Arrays, write_atomically
from jaxdrop.store.manifest import Manifest
from jaxdrop.store.points import identity, setting_names, spell
from jaxdrop.store.run import Run

RESULTS = "results.csv"


def metric_columns(metrics: Iterable[str], step_metrics: Iterable[str]) -> list[str]:
    return [*(f"{split}_{name}" for split in SPLITS for name in metrics), *step_metrics]


def cell(value: object) -> str:
    """A CSV cell. An apostrophe keeps a spreadsheet from running users' text as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return "" if value is None else spell(value)


def to_dataframe(
    names: list[str], runs: Sequence[Run], columns: list[str], *, as_cells: bool = False
) -> pd.DataFrame:
    """A row for each run and evaluated epoch. `as_cells` spells every setting, as a file does."""

    def joined(name: str) -> np.ndarray:
        return np.concatenate([np.empty(0), *(run.history[name] for run in runs)])

    def shown(value: object) -> object:
        return cell(value) if as_cells or isinstance(value, list | dict) else value

    settings = [[shown(run.settings.get(name)) for name in names] for run in runs]
    lengths = [len(run.history["epoch"]) for run in runs]
    return (
        pd.DataFrame(settings, columns=names)
        .iloc[np.repeat(np.arange(len(runs)), lengths)]
        .reset_index(drop=True)
        .assign(
            seed=np.repeat([run.seed for run in runs], lengths),
            epoch=joined("epoch").astype(int),
            status=np.where(joined("diverged"), "diverged", "ok"),
            **{name: joined(name) for name in columns},
        )
    )


def write_csv(path: Path, names: list[str], runs: Sequence[Run], columns: list[str]) -> None:
    table = to_dataframe(names, runs, columns, as_cells=True)
    table = table.astype(dict.fromkeys(columns, np.float32)).rename(columns=cell)
    write_atomically(path, table.to_csv(index=False))


def read_histories(path: Path, manifest: Manifest) -> dict[RunId, Arrays]:
    """Each run's history, from a table that may have been sorted or saved by a spreadsheet."""
    columns = metric_columns(manifest.metrics, manifest.step_metrics)
    try:
        text = path.read_bytes().decode("utf-8-sig")
        if not text.endswith("\n") and "\r" not in text:  # Only spreadsheets end like that.
            raise ValueError("its last line is cut short")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        table = pd.read_csv(io.StringIO(text), sep=delimiter, dtype="str", na_filter=False)
        table = table[(table != "").any(axis=1)]
        numbers = table.reindex(columns=map(cell, columns), fill_value="").set_axis(columns, axis=1)
        rows = numbers.replace(",", ".", regex=True).replace("", "nan").astype(np.float32)
        rows = rows.assign(
            point=_points_of(table, manifest),
            seed=table["seed"].astype(int),
            epoch=table["epoch"].astype(int),
            diverged=table["status"] == "diverged",
        ).drop_duplicates()
        if (repeated := rows.duplicated(["point", "seed", "epoch"])).any():
            raise ValueError(f"line {repeated.idxmax() + 2} contradicts an earlier one")
    except (KeyError, ValueError) as error:
        raise not_whole(path, str(error).strip()) from error
    rows = rows.sort_values("epoch", ignore_index=True)
    series = {name: rows[name].to_numpy(float) for name in ("epoch", "diverged", *columns)}
    return {
        (int(point), int(seed)): {name: values[at] for name, values in series.items()}
        for (point, seed), at in rows.groupby(["point", "seed"]).indices.items()
    }


def _points_of(table: pd.DataFrame, manifest: Manifest) -> list[int]:
    """Each row's position among the manifest's points."""
    names = [name for name in setting_names(manifest.settings) if cell(name) in table]
    spelt = {
        tuple(cell(settings.get(name)) for name in names): i
        for i, (point, seeds) in enumerate(zip(manifest.settings, manifest.seeds, strict=True))
        for settings in (manifest.settings_of(point, seed) for seed in seeds)
    }
    rows = list(table[list(map(cell, names))].itertuples(index=False, name=None))
    if respelt := set(rows) - spelt.keys():
        meant = {tuple(map(_meaning, cells)): i for cells, i in spelt.items()}
        for cells in respelt:
            if (meaning := tuple(map(_meaning, cells))) not in meant:
                raise ValueError(f"line {rows.index(cells) + 2} has the settings of no point")
            spelt[cells] = meant[meaning]
    return [spelt[cells] for cells in rows]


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
