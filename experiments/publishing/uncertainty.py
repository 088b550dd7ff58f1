"""Dropout as uncertainty: what the `uci_*` studies measure on each split, beyond their reports."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

import jaxdrop as jd
from jaxdrop.analysis import style
from jaxdrop.analysis.tables import Table
from jaxdrop.cli.commands import make_request
from jaxdrop.cli.flags import parse
from jaxdrop.sweeps.family import settings_for
from jaxdrop.sweeps.request import Request, raw_examples
from jaxdrop.trained.prediction import averaged

SAMPLES, MEMBERS = 1000, 5
LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
# Gal and Ghahramani's precisions, then their RMSE and log-likelihood with standard errors.
PUBLISHED = {
    "uci_yacht": ((0.25, 0.5, 0.75), "0.67 ± 0.05", "-1.25 ± 0.01"),
    "uci_energy": ((0.25, 0.5, 0.75), "0.54 ± 0.06", "-1.21 ± 0.01"),
    "uci_concrete": ((0.025, 0.05, 0.075), "4.82 ± 0.16", "-2.93 ± 0.02"),
}
Passes = Callable[[np.ndarray], Any]  # From preprocessed rows to standardised `[passes, rows]`.


@functools.partial(jax.jit, static_argnames="samples")
def _sampled(state: jd.TrainState, recipe: jd.Recipe, x: Any, samples: int) -> jax.Array:
    keys = jax.random.split(jax.random.key(0), samples)
    return jax.lax.map(lambda key: jd.predict(state, recipe, x, key=key), keys)


@functools.partial(jax.jit, static_argnames="epochs")
def _members(keys: jax.Array, recipe: jd.Recipe, data: jd.Dataset, epochs: int) -> jd.TrainState:
    return jax.vmap(
        lambda key: jd.train(jd.init_state(key, recipe), recipe, data, epochs=epochs)[0]
    )(keys)


def _scores(candidates: list[Passes], precisions: Any, data: jd.Dataset) -> dict[str, float]:
    """On the test rows, of the candidate and precision that do best on the validation rows."""
    units = data.preprocessing.own_units

    def answers(passes: Passes, split: str) -> tuple[Any, np.ndarray]:
        x, targets = data.splits[split]
        return averaged(units(np.asarray(passes(x))), ()), units(targets)

    held_out = [answers(passes, "validation") for passes in candidates]
    _, best, tau = max(
        (answer.log_likelihood(targets, tau).mean(), i, tau)
        for i, (answer, targets) in enumerate(held_out)
        for tau in precisions
    )
    answer, targets = answers(candidates[best], "test")
    quantiles = stats.norm.cdf(targets, answer.passes, tau**-0.5).mean(axis=0)
    return {
        "rmse": np.sqrt(np.mean((answer.labels - targets) ** 2)),
        "log_likelihood": answer.log_likelihood(targets, tau).mean(),
        **{f"held_{level}": np.mean(np.abs(quantiles - 0.5) < level / 2) for level in LEVELS},
    }


def _least_squares(data: jd.Dataset) -> dict[str, float]:
    """Its precision is that of its training residuals."""

    def with_bias(x: np.ndarray) -> np.ndarray:
        return np.column_stack([x, np.ones(len(x))])

    w = np.linalg.lstsq(with_bias(data.train.x), data.train.labels, rcond=1e-6)[0]
    residuals = (
        with_bias(data.train.x) @ w - data.train.labels
    ) * data.preprocessing.target_divisor
    return _scores([lambda x: [with_bias(x) @ w]], [1 / residuals.var()], data)


def _measure(results: jd.Results, request: Request, precisions: Any) -> pd.DataFrame:
    models = {run.point: jd.load_classifier(run) for run in results.runs if run.seed == 1}
    plain, rows = request.points[0], []
    recipe = request.build(request.data, **settings_for(request.build, plain))
    for seed in request.seeds:
        data = raw_examples(request.data).fold(request.data.folds or 0, seed)
        methods: dict[str, list[Passes]] = {}
        for run in (run for run in results.runs if run.seed == seed):
            model, arm = models[run.point].with_run(run), run.settings["arm"]
            samples = 1 if arm == "plain" else SAMPLES
            passes = functools.partial(_sampled, model.state, model.recipe, samples=samples)
            methods.setdefault(arm, []).append(passes)
        keys = jax.random.split(jax.random.key(seed), MEMBERS)
        states = _members(keys, recipe, request.data_for(plain, seed), plain["epochs"])
        methods["ensemble"] = [
            functools.partial(jax.vmap(jd.predict, (0, None, None)), states, recipe)
        ]
        found = {name: _scores(own, precisions, data) for name, own in methods.items()}
        found["least squares"] = _least_squares(data)
        rows += [{"method": name, "seed": seed, **scores} for name, scores in found.items()]
    return pd.DataFrame(rows)


def figure(results: jd.Results, folder: Path) -> Figure:
    request = make_request(parse("run", [f"--experiment={folder.name}"]))
    table = _measure(results, request, PUBLISHED[folder.name][0])
    table.to_csv(folder / "uncertainty.csv", index=False, float_format="%.5g")
    drawing, (panel,) = style.panels(1, 2.3)
    levels, lines = 100 * np.array(LEVELS), {}
    panel.plot([50, 100], [50, 100], color="black", linestyle="--")
    for i, (method, rows) in enumerate(table.groupby("method", sort=False)):
        lines[method] = panel.plot(levels, 100 * rows.filter(like="held").mean(), **style.look(i))[
            0
        ]
    panel.set(xlabel="predictive interval (%)", ylabel="test targets within it (%)")
    panel.set_title(folder.name.removeprefix("uci_"))
    style.legend(drawing, lines)
    return drawing


def table(results: Path) -> Table:
    rows = [["data", "method", "RMSE", "log-likelihood", "within the 95% interval"]]
    for study, (_, *published) in PUBLISHED.items():
        name = study.removeprefix("uci_")
        for method, own in pd.read_csv(results / study / "uncertainty.csv").groupby(
            "method", sort=False
        ):
            means = (
                f"{own[c].mean():.2f} ± {own[c].sem():.2f}" for c in ("rmse", "log_likelihood")
            )
            rows.append([name, method, *means, f"{own['held_0.95'].mean():.1%}"])
        rows.append([name, "dropout, published", *published, ""])
    return rows
