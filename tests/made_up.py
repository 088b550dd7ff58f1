"""Results that were never trained, so that their right reading is known."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

import jaxdrop as jd
from jaxdrop.store.formats import load_manifest
from jaxdrop.store.manifest import FORMAT_VERSION, save_manifest
from jaxdrop.store.tidy import cell, metric_columns


def made_up(folder, *rows, validation=True, **fields):
    """Each row is a point, its validation error, and its test error by seed (None: diverged).

    The validation error may be a function of the run's settings and seed.
    """
    manifest = load_manifest(Path(__file__).parent / "fixtures/format_1")
    if not validation:
        del manifest.data.sizes["validation"]
    settings = [{"epochs": 1, **point} for point, _, _ in rows]
    seeds = [list(errors) for _, _, errors in rows]
    fields = {"format_version": FORMAT_VERSION, "former": {}} | fields
    manifest = dataclasses.replace(manifest, settings=settings, seeds=seeds, chunks=[], **fields)
    save_manifest(folder, manifest)
    table = []
    for point, (_, held_out, errors) in zip(settings, rows, strict=True):
        for seed, error in errors.items():
            drawn = manifest.settings_of(point, seed)
            score = held_out(drawn, seed) if callable(held_out) else held_out
            table.append(
                {name: cell(value) for name, value in drawn.items()}
                | dict.fromkeys(metric_columns(manifest.metrics, manifest.step_metrics), 0.5)
                | {
                    "seed": seed,
                    "epoch": point["epochs"],
                    "status": "diverged" if error is None else "ok",
                }
                | {"validation_error": score if validation else np.nan, "test_error": error}
            )
    pd.DataFrame(table, dtype=object).to_csv(folder / "results.csv", index=False)
    return jd.load_results(folder)


def around(error, seeds=5):
    return {seed: error * (1 + 0.01 * seed) for seed in range(1, seeds + 1)}
