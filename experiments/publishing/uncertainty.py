"""Dropout as uncertainty: what the `uci_*` studies measure on each split, beyond their reports."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

import jaxdrop as jd
from jaxdrop.analysis import style
from jaxdrop.analysis.tables import Table
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse
from jaxdrop.core.tasks import NUMBERS
from jaxdrop.data.splits import splits_of
from jaxdrop.inference.prediction import Prediction, averaged
from jaxdrop.inference.rebuilding import rebuild
from jaxdrop.settings.build import build
from jaxdrop.sweeps.spec import settings_for

SAMPLES, MEMBERS = 1000, 5
LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
WIDE = tuple(2.0**n for n in range(-9, 7))  # Precisions for a noise's sd from 23 down to 0.125.
Passes = Callable[[np.ndarray], Any]  # From preprocessed rows to standardised `[passes, rows]`.


class Published(NamedTuple):
    """Gal and Ghahramani's grid, and their means with standard errors."""

    precisions: tuple[float, ...]
    rmse: str
    log_likelihood: str


PUBLISHED = {
    "uci_yacht": Published((0.25, 0.5, 0.75), "0.67 ± 0.05", "-1.25 ± 0.01"),
    "uci_energy": Published((0.25, 0.5, 0.75), "0.54 ± 0.01", "-1.21 ± 0.01"),
    "uci_concrete": Published((0.025, 0.05, 0.075), "4.82 ± 0.16", "-2.93 ± 0.02"),
}


def scores(
    candidates: Sequence[Passes], precisions: Sequence[float], data: jd.Dataset
) -> dict[str, float]:
    """On the test rows, of the candidate and precision that do best on the validation rows."""
    units = data.preprocessing.own_units

    def answer(passes: Passes, split: str) -> tuple[Prediction, np.ndarray]:
        x, targets = data.splits[split]
        return averaged(units(np.asarray(passes(x))), (), NUMBERS), units(targets)

    held_out = [answer(passes, "validation") for passes in candidates]
    _, best, precision = max(
        (prediction.log_likelihood(targets, precision).mean(), i, precision)
        for i, (prediction, targets) in enumerate(held_out)
        for precision in precisions
    )
    prediction, targets = answer(candidates[best], "test")
    quantiles = stats.norm.cdf(targets, prediction.passes, precision**-0.5).mean(axis=0)
    return {
        "precision": precision,
        "rmse": np.sqrt(np.mean((prediction.labels - targets) ** 2)),
        "log_likelihood": prediction.log_likelihood(targets, precision).mean(),
        **{f"held_{level}": np.mean(np.abs(quantiles - 0.5) < level / 2) for level in LEVELS},
    }


@functools.partial(jax.jit, static_argnames="samples")
def _noisy_passes(state: jd.TrainState, recipe: jd.Recipe, x: Any, samples: int) -> jax.Array:
    keys = jax.random.split(jax.random.key(0), samples)
    return jax.vmap(lambda key: jd.predict(state, recipe, x, key=key))(keys)


@functools.partial(jax.jit, static_argnames="epochs")
def _trained(keys: jax.Array, recipe: jd.Recipe, data: jd.Dataset, epochs: int) -> jd.TrainState:
    def run(key: jax.Array) -> jd.TrainState:
        return jd.train(jd.init_state(key, recipe), recipe, data, epochs=epochs)[0]

    return jax.vmap(run)(keys)


def _least_squares(data: jd.Dataset) -> Passes:
    # Energy's features are collinear, but for float32's rounding. They are centred, as are targets.
    weights = np.linalg.lstsq(data.train.x, data.train.labels, rcond=1e-5)[0]
    return lambda x: [x @ weights]


def _measure(results: jd.Results, arguments: dict[str, Any], published: Published) -> pd.DataFrame:
    models = {run.point: rebuild(run, None, None, None) for run in results.runs if run.seed == 1}
    plain, splits, rows = arguments["points"][0], splits_of(arguments["data"]), []
    recipe = build(splits.data, **settings_for(build, plain))
    for seed in arguments["seeds"]:
        data = splits.for_seed(seed)
        methods: dict[str, list[Passes]] = {"least squares": [_least_squares(data)]}
        for run in (run for run in results.runs if run.seed == seed):
            model, arm = models[run.point].with_run(run), run.settings["arm"]
            samples = 1 if arm == "plain" else SAMPLES
            passes = functools.partial(_noisy_passes, model.state, model.recipe, samples=samples)
            methods.setdefault(arm, []).append(passes)
        keys = jax.random.split(jax.random.key(seed), MEMBERS)
        members = _trained(keys, recipe, splits.for_training(seed, None), plain["epochs"])
        each_member = jax.vmap(jd.predict, (0, None, None))
        methods["ensemble"] = [functools.partial(each_member, members, recipe)]
        rows += [
            {"method": method, "grid": grid, "seed": seed, **scores(candidates, precisions, data)}
            for method, candidates in methods.items()
            for grid, precisions in {"theirs": published.precisions, "wide": WIDE}.items()
        ]
    return pd.DataFrame(rows)


def figure(results: jd.Results, folder: Path) -> Figure:
    """Keeps every split's scores, and draws how often the intervals hold the truth."""
    arguments = sweep_arguments(parse("run", [f"--experiment={folder.name}"]))
    found = _measure(results, arguments, PUBLISHED[folder.name])
    found.to_csv(folder / "uncertainty.csv", index=False, float_format="%.5g")
    drawing, panels = style.panels(2, 1.9)
    titles = {"theirs": "the published precisions", "wide": "a wide grid of precisions"}
    for panel, (grid, title) in zip(panels, titles.items(), strict=True):
        panel.plot([50, 100], [50, 100], color="black", linestyle="--")
        lines = {}
        for i, (method, rows) in enumerate(found[found.grid == grid].groupby("method", sort=False)):
            held = 100 * rows.filter(like="held").mean()
            lines[method] = panel.plot(100 * np.array(LEVELS), held, **style.look(i))[0]
        panel.set(xlabel="predictive interval (%)", ylabel="targets within it (%)")
        panel.set_title(f"{folder.name.removeprefix('uci_')}, {title}")
    style.legend(drawing, lines)
    return drawing


def table(results: Path) -> Table:
    def mean(values: pd.Series) -> str:
        return f"{values.mean():.2f} ± {values.sem():.2f}"

    def fit(splits: pd.DataFrame) -> list[str]:
        return [mean(splits["log_likelihood"]), f"{splits['held_0.95'].mean():.1%}"]

    header = ["data", "method", "RMSE", "log-likelihood", "held"]
    rows = [[*header, "log-likelihood, wide grid", "held, wide grid"]]
    for study, published in PUBLISHED.items():
        name, found = study.removeprefix("uci_"), pd.read_csv(results / study / "uncertainty.csv")
        for method, own in found.groupby("method", sort=False):
            theirs, wide = (own[own.grid == grid] for grid in ("theirs", "wide"))
            rows.append([name, method, mean(theirs["rmse"]), *fit(theirs), *fit(wide)])
        rows.append([name, "dropout, published", *published[1:], "", "", ""])
    return rows
