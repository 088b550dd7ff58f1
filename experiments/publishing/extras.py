"""Measurements and figures that particular studies need beyond their reports."""

import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import jaxdrop as jd
from experiments.publishing import srivastava, uncertainty
from jaxdrop.analysis import style
from jaxdrop.analysis.figures import draw_curves
from jaxdrop.analysis.study import Study
from jaxdrop.store.points import spell

SAMPLES = (1, 2, 5, 10, 20, 50, 100)


def expected_frozen(point: dict) -> float:
    """The mean of `(1 - keep_in * keep_out) ** batch` over an MNIST MLP's weights and biases."""
    sizes = (784, *point["hidden"], 10)
    keeps = (point["input_keep"], *[point["hidden_keep"]] * len(point["hidden"]), 1)
    counts, chances = [], []
    for (a, keep_in), (b, keep_out) in itertools.pairwise(zip(sizes, keeps, strict=True)):
        counts += [a * b, b]
        chances += [1 - keep_in * keep_out, 1 - keep_out]
    return float(np.average(np.power(chances, point["batch_size"]), weights=counts))


def frozen_fraction(results: jd.Results, _: Path) -> Figure:
    figure, (panel,) = style.panels(1, 2.4)
    sizes = range(1, 101)
    formula = [expected_frozen(results.points[0] | {"batch_size": size}) for size in sizes]
    panel.plot(sizes, formula, color="black", linewidth=1, label="formula")
    table = results.to_dataframe()
    panel.plot(
        table["batch_size"], table["frozen_fraction"], "o", color=style.COLOURS[1], label="measured"
    )
    panel.set(xscale="log", xlabel="batch size, with a mask per example", ylabel="frozen fraction")
    panel.set_xticks(ticks := table["batch_size"].unique(), map(str, ticks))
    panel.legend(frameon=False)
    return figure


def descent(results: jd.Results, folder: Path) -> Figure:
    data, point = jd.load_dataset("mnist"), results.points[0]
    splits = {name: (x.astype(float), labels == 0) for name, (x, labels) in data.splits.items()}
    strength = 1 / (point["weight_decay"] * len(data.train.x))
    best = LogisticRegression(C=strength, tol=1e-8, max_iter=1000).fit(*splits["train"])
    optimum = {
        "train_loss": log_loss(splits["train"][1], best.predict_proba(splits["train"][0])),
        "test_error": 1 - best.score(*splits["test"]),
    }
    (folder / "optimum.json").write_text(json.dumps(optimum) + "\n")

    figure, panels = style.panels(2, 1.9)
    groups = [group for group in Study(results.stored).groups if group.point["model"] == "logistic"]
    titles = {"train_loss": "training loss (nats)", "test_error": "test error (%)"}
    for panel, (metric, title) in zip(panels, titles.items(), strict=True):
        factor = 100 if metric == "test_error" else 1
        lines = draw_curves(panel, groups, metric, factor)
        level = factor * optimum[metric]
        lines["scikit-learn's optimum"] = panel.axhline(level, color="black", linestyle="--")
        panel.set(title=title, xlabel="passes over the data")
        style.log_y_if_wide(panel)
    style.legend(figure, lines)
    return figure


def monte_carlo(results: jd.Results, folder: Path) -> Figure:
    test, rows = jd.load_dataset("mnist").test, []
    assert test
    for run in results.runs:
        model = jd.load_classifier(run)
        one_pass, x = jax.jit(jd.predict), jax.device_put(test.x)
        total = np.zeros((len(x), 10))
        for count, key in enumerate(jax.random.split(jax.random.key(run.seed), SAMPLES[-1]), 1):
            total += one_pass(model.state, model.recipe, x, key=key)
            if count in SAMPLES:
                rows.append((run.seed, count, np.mean(total.argmax(axis=1) != test.labels)))
    table = pd.DataFrame(rows, columns=["seed", "samples", "test_error"])
    table.to_csv(folder / "monte_carlo.csv", index=False)

    figure, (panel,) = style.panels(1, 2.4)
    errors = [jd.summarize(100 * rows["test_error"]) for _, rows in table.groupby("samples")]
    means, halves = [e.mean for e in errors], [e.high - e.mean for e in errors]
    panel.errorbar(SAMPLES, means, halves, label="Monte-Carlo average", **style.look(0))
    level = 100 * np.mean([run.history["test_error"][-1] for run in results.runs])
    panel.axhline(level, color="black", linestyle="--", label="mean mask")
    panel.set(xscale="log", xlabel="noisy passes", ylabel="test error (%)")
    panel.set_xticks(SAMPLES, map(str, SAMPLES))
    panel.legend(frameon=False)
    return figure


def momenta(results: jd.Results, _: Path) -> Figure:
    """A panel for each keep. If the matching is right, `matched` lies on `standard`."""
    groups = Study(results.stored).groups
    keeps = list(dict.fromkeys(spell(group.point["keep"]) for group in groups))
    figure, panels = style.panels(len(keeps), 1.9)
    for panel, keep in zip(panels, keeps, strict=True):
        lines = {}
        for i, arm in enumerate(dict.fromkeys(group.arm for group in groups)):
            own = [g for g in groups if (g.arm, spell(g.point["keep"])) == (arm, keep)]
            errors = [jd.summarize(group.final("test_error")) for group in own]
            memories = np.array([1 / (1 - group.point["momentum"]) for group in own])
            means, halves = (
                [100 * e.mean for e in errors],
                [100 * (e.high - e.mean) for e in errors],
            )
            lines[arm] = panel.errorbar(memories * 1.04 ** (i - 1), means, halves, **style.look(i))
        panel.set(xscale="log", xlabel="momentum", ylabel="test error (%)", title=f"keeps {keep}")
        panel.set_xticks(memories, [str(group.point["momentum"]) for group in own])
        panel.set_xticks([], minor=True)
    style.legend(figure, lines)
    return figure


BY_STUDY = {
    "frozen_fraction": frozen_fraction,
    "linear_mnist": descent,
    "monte_carlo_mnist": monte_carlo,
    "masked_momentum": momenta,
    "keep_plateau": srivastava.keep_figure,
    "train_size_gain": srivastava.size_figure,
    **dict.fromkeys(uncertainty.PUBLISHED, uncertainty.figure),
}
