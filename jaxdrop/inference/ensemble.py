"""An arm's seeds, at its tuned settings, as one model for new examples."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdrop import limits
from jaxdrop.analysis.choose import at_budget, describe
from jaxdrop.analysis.study import Study
from jaxdrop.core.noise import own_dropout
from jaxdrop.data.tables.encoding import encode, warn_of_gaps
from jaxdrop.data.text import is_text
from jaxdrop.errors import InputError, check_choice, listed, warn
from jaxdrop.inference.classifier import Classifier, load_classifier
from jaxdrop.inference.prediction import Prediction
from jaxdrop.store.points import identity
from jaxdrop.store.results import Results, load_results
from jaxdrop.store.run import Run
from jaxdrop.sweeps.spec import Build


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ensemble:
    """Runs whose answers are averaged. `load_ensemble` makes it.

    Attributes:
        label: The arm and its settings, for people.
        runs: Their weights are read one run at a time.
        recipes: A loaded run for each of their different settings.
    """

    label: str
    runs: list[Run]
    recipes: dict[str, Classifier]

    def predict(
        self,
        x: Any,
        *,
        samples: int | None = None,
        key: jax.Array | None = None,
        header: bool | None = None,
        decimal: str | None = None,
    ) -> Prediction:
        """Answers for a DataFrame, an array of raw examples, or the path of a table or `.npy` file.

        Each run passes once with its mean mask, or `samples` times with noise. `key` has a fixed
        default. `header` and `decimal` are as in `load_dataset`. A model of a text takes a text
        file too, and answers for each of its windows.
        """
        from jaxdrop.data.tables.new_rows import read_examples  # It imports pandas.

        first = next(iter(self.recipes.values()))
        fitted = first.preprocessing
        if fitted.alphabet and is_text(x):
            x = first.windows(Path(x).expanduser())
        x = read_examples(x, fitted.encoding, fitted.file_format, header, decimal)
        key = jax.random.key(0) if key is None and samples is not None else key
        if key is not None and not (first.recipe.noise or own_dropout(first.recipe.model.sites)):
            warn(f"{self.label} has no noise, so samples add no uncertainty.")

        def passes(x: Any, key: jax.Array | None) -> Iterator[np.ndarray]:
            rows = seen = None
            for run in self.runs:
                member = self.recipes[identity(run.settings)].with_run(run)
                if run.fitted_path != seen:  # Each fold has its own; the first speaks for all.
                    rows, seen = _rows(member, x, quietly=seen is not None), run.fitted_path
                run_key = None if key is None else jax.random.fold_in(key, run.seed)
                yield from member.passes(rows, run_key, samples)  # type: ignore[arg-type]

        return first.averaged(passes, x, key)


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
    study = Study(
        results if isinstance(results, Results) else load_results(results), covers="seeds"
    )
    best, *others = study.contenders(arm and check_choice("arm", arm, study.arms))
    if others and not study.can_choose:
        rivals = listed(group.label for group in (best, *others))
        raise InputError(
            f"Without validation data, nothing chooses among {rivals}. "
            "Name an arm without axes, or pick a run and use load_classifier."
        )
    group = at_budget(best, limits.TRIALS)  # A verdict may have left out its later trials.
    asked = [run for run in group.runs if seed in (None, run.seed)]
    if not (runs := [run for run in asked if run.status == "ok"]):
        finished = listed(run.seed for run in group.runs if run.status == "ok") or "none"
        which = "no finished run" if seed is None else f"no finished run of seed {seed}"
        raise InputError(f"{group.label} has {which}. Its finished seeds: {finished}.")
    runs = [run for run in runs if run.saved] or runs
    why = {"ok": "its chunk was deleted"}
    if lost := [f"{r.seed} ({why.get(r.status, r.status)})" for r in asked if r not in runs]:
        warn(f"Seeds that are left out of the average: {listed(lost)}.")
    if any(g.point.get("trick") for g in study.groups) and not best.point.get("trick") and not arm:
        trick = None  # It was named in case its arm was the best.
    one_each = {identity(run.settings): run for run in runs}
    return Ensemble(
        label=f"{group.label} {describe(group.tuned)}".strip(),
        runs=runs,
        recipes={
            point: load_classifier(run, build, model=model, trick=trick)
            for point, run in one_each.items()
        },
    )


def _rows(member: Classifier, x: Any, *, quietly: bool) -> np.ndarray:
    fitted = member.preprocessing
    if fitted.encoding and hasattr(x, "columns"):
        if not quietly:
            warn_of_gaps(fitted.encoding, x)
        x = encode(fitted.encoding, x)
    return fitted(x)
