"""Finished runs as one model for new, raw examples: an arm's seeds, or a single run."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdrop import limits
from jaxdrop.analysis.results import Results, load_results
from jaxdrop.analysis.study import Study
from jaxdrop.core.noise import own_dropout
from jaxdrop.core.tasks import named
from jaxdrop.data import text
from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.data.tables.encoding import encode
from jaxdrop.data.targets import check_ids
from jaxdrop.errors import InputError, check_choice, listed, warn
from jaxdrop.inference.prediction import Prediction, averaged, joined
from jaxdrop.inference.rebuilding import Rebuilt, rebuild
from jaxdrop.settings.values import files_in
from jaxdrop.store.points import describe, identity
from jaxdrop.store.run import Run
from jaxdrop.sweeps.spec import Build

_HELD_OUTPUTS = 2**23  # Of a block of examples, where all their outputs would be too many.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ensemble(Rebuilt):
    """Runs whose answers are averaged. `load_ensemble` and `load_classifier` make it.

    The attributes of `Rebuilt` are those of the first run.

    Attributes:
        label: The arm and its settings, for people.
        runs: Their weights are read one run at a time.
        models: A rebuilt run for each of their different settings.
    """

    label: str
    runs: list[Run]
    models: dict[str, Rebuilt]

    def predict(
        self,
        x: Any,
        *,
        samples: int | None = None,
        key: jax.Array | None = None,
        header: bool | None = None,
        decimal: str | None = None,
        missing_values: Sequence[str] = (),
        number_columns: Sequence[str] = (),
    ) -> Prediction:
        """Answers for a DataFrame, an array of raw examples, or the path of a table or `.npy` file.

        Each run passes once with its mean mask, or `samples` times with noise. With a `key` alone
        it passes 50 times. A model of a text takes a text file too, and answers for each of its
        windows. New rows are read as the training rows were. The other options are as in
        `load_dataset`, for what only the new rows leave in doubt.
        """
        fitted, data = self.preprocessing, self.runs[0].manifest.data
        if fitted.alphabet and text.is_text(x):
            ids = text.ids_of(text.read_text(Path(x).expanduser()), fitted.alphabet, Path(x).name)
            x = text.windows(ids, self.features, len(fitted.alphabet))
        x = fitted.read(
            x,
            header=header,
            decimal=decimal,
            missing_values=missing_values,
            number_columns=number_columns,
        )
        key = jax.random.key(0) if key is None and samples is not None else key
        if key is not None and not (self.recipe.noise or own_dropout(self.recipe.model.sites)):
            warn(f"{self.label} has no noise, so samples add no uncertainty.")
        if (task := named(data.task)).large_outputs:
            return self._in_blocks(fitted(x), key, samples)
        return averaged(self._passes(x, key, samples), self.classes, task, (*data.target_names,))

    def _passes(self, x: Any, key: jax.Array | None, samples: int | None) -> Iterator[np.ndarray]:
        seen = None
        for run in self.runs:
            model = self.models[identity(run.settings)].with_run(run)
            if run.fitted_path != seen:  # Each fold has its own.
                rows, seen = _rows(model.preprocessing, x), run.fitted_path
            own_key = None if key is None else jax.random.fold_in(key, run.seed)
            yield from model.passes(rows, own_key, samples)

    def _in_blocks(self, x: np.ndarray, key: jax.Array | None, samples: int | None) -> Prediction:
        data, blocks = self.runs[0].manifest.data, []
        if data.vocabulary:
            check_ids(x, "x")
        size = max(_HELD_OUTPUTS // (x.shape[1] * len(self.classes)), 1)
        for start in range(0, len(x), size):
            own_key = None if key is None else jax.random.fold_in(key, start)
            passes = self._passes(x[start : start + size], own_key, samples)
            blocks.append(averaged(passes, self.classes, named(data.task)))
        found = joined(blocks)
        if (lost := np.isnan(found.probabilities).any(axis=1)).any():
            raise InputError(
                f"The model has no answer for row {lost.argmax()} (counted from 0), which holds "
                f"ids up to {x[lost.argmax()].max():.0f}. Give only ids that it has embeddings for."
            )
        return found


def load_classifier(
    run: Run, build: Build | None = None, *, model: str | None = None, trick: str | None = None
) -> Ensemble:
    """One run's model, for classes or for regression, around its saved weights.

    Give the sweep's `build` if it was yours, or the `model` and `trick` (`"FILE.py:NAME"`) if the
    command had them: a folder alone never makes jaxdrop import code.
    """
    if not isinstance(run, Run):
        raise InputError(f"{run!r} is not a run. Pick one: load_results(workdir).run(seed=1).")
    return _ensemble(run.settings["arm"], [run], build, model, trick)


def load_ensemble(
    results: Results | str | os.PathLike,
    build: Build | None = None,
    *,
    arm: str | None = None,
    seed: int | None = None,
    model: str | None = None,
    trick: str | None = None,
) -> Ensemble:
    """An arm's finished seeds, or one of them, at the settings that are best on validation data.

    Without `arm`, that is chosen on validation data too. `build`, `model` and `trick` are as in
    `load_classifier`.
    """
    results = results if isinstance(results, Results) else load_results(results)
    study = Study(results.stored)
    best, *others = study.contenders(arm and check_choice("arm", arm, study.arms))
    if others and not study.can_choose:
        rivals = listed(group.label for group in (best, *others))
        raise InputError(
            f"Without validation data, nothing chooses among {rivals}. "
            "Name an arm without axes, or pick a run and use load_classifier."
        )
    group = best.at_budget(limits.TRIALS)  # A verdict may have left out its later trials.
    asked = [run for run in group.runs if seed in (None, run.seed)]
    if not (runs := [run for run in asked if run.status == "ok"]):
        finished = listed(run.seed for run in group.runs if run.status == "ok") or "none"
        which = "no finished run" if seed is None else f"no finished run of seed {seed}"
        raise InputError(f"{group.label} has {which}. Its finished seeds: {finished}.")
    runs = [run for run in runs if run.saved] or runs
    why = {"ok": "its chunk was deleted"}
    if lost := [f"{r.seed} ({why.get(r.status, r.status)})" for r in asked if r not in runs]:
        warn(f"Seeds that are left out of the average: {listed(lost)}.")
    with_files = [group for group in study.groups if files_in(group.point.get("trick"))]
    if with_files and best not in with_files and not arm:
        trick = None  # It was named in case its arm was the best.
    return _ensemble(f"{group.label} {describe(group.tuned)}".strip(), runs, build, model, trick)


def _ensemble(
    label: str, runs: list[Run], build: Build | None, model: str | None, trick: str | None
) -> Ensemble:
    one_each = {identity(run.settings): run for run in reversed(runs)}
    models = {point: rebuild(run, build, model, trick) for point, run in one_each.items()}
    first = models[identity(runs[0].settings)]
    return Ensemble(label=label, runs=runs, models=models, **vars(first))


def _rows(fitted: Preprocessing, x: Any) -> np.ndarray:
    """`x` has been read already."""
    return fitted(encode(fitted.encoding, x) if fitted.encoding and hasattr(x, "columns") else x)
