"""The tables between `<!-- table: NAME -->` and `<!-- end -->` in the docs."""

import json
import re
from pathlib import Path

import pandas as pd

import jaxdrop as jd
from experiments.publishing import regularisers, srivastava, uncertainty
from experiments.publishing.extras import expected_frozen
from jaxdrop.analysis.choose import Group
from jaxdrop.analysis.criterion import ERROR
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table, as_markdown, study_table
from jaxdrop.store.points import spell

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments/results"
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))

# The 2015 experiment's three seeds. Errors are fractions.
PUBLISHED = {
    "plain": {
        "train_loss": [0.0],
        "validation_loss": [0.0925, 0.0949, 0.1022],
        "validation_error": [0.0145, 0.0145, 0.0155],
        "test_loss": [0.0857, 0.0834, 0.0882],
        "test_error": [0.0146, 0.0141, 0.0147],
    },
    "dropout": {
        "train_loss": [0.0003],
        "validation_loss": [0.0594, 0.0588, 0.0642],
        "validation_error": [0.0118, 0.0110, 0.0123],
        "test_loss": [0.0513, 0.0507, 0.0471],
        "test_error": [0.0112, 0.0121, 0.0116],
    },
}


def refreshed(page: str) -> str:
    def fill(match: re.Match) -> str:
        table = SPECIAL[match[2]]() if match[2] in SPECIAL else study_table(_study(match[2]))
        return match[1] + as_markdown(table) + match[3]

    return re.sub(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", fill, page, flags=re.S)


def _study(name: str) -> Study:
    return Study(jd.load_results(RESULTS / name))


def _mean(estimate: jd.Estimate | None, metric: str) -> str:
    """The mean, and the half-width of its 95% interval."""
    if estimate is None:
        return ""
    factor, digits = (100, 2) if metric.endswith("error") else (1, 4)
    half = f" ± {factor * (estimate.high - estimate.mean):.{digits}f}" if estimate.n > 1 else ""
    return f"{factor * estimate.mean:.{digits}f}{half.replace(' ± inf', ' (tied)')}"


def _ours(group: Group, metric: str) -> str:
    return _mean(group.estimate(metric), metric)


def _headline() -> Table:
    plain, dropout = _study("dropout_mnist").groups
    (noisy,), (adversarial,), (virtual,) = (
        _study(name).groups for name in ("best_dropout_mnist", "adversarial_mnist", "best_mnist")
    )
    rows = [
        ("no dropout", plain, "1.45 (2015 experiment)"),
        ("dropout", dropout, "1.16 (2015 experiment)"),
        ("Gaussian noise", noisy, "0.95 (Srivastava et al., a million updates)"),
        ("the adversarial step", adversarial, "0.78 (Goodfellow et al., with maxout)"),
        ("the virtual adversarial loss", virtual, "0.64 (Miyato et al., unchecked)"),
    ]
    return [["MNIST", "updates", "seeds", "test error % ± 95% over seeds", "published"]] + [
        [name, f"{_updates(g):,}", str(len(g.runs)), _ours(g, "test_error"), published]
        for name, g, published in rows
    ]


def _updates(group: Group) -> int:
    examples = 50_000 if group.final("validation_error") else 60_000
    return group.point["epochs"] * examples // group.point["batch_size"]


def _reproduction() -> Table:
    metrics = [f"{s}_{m}" for s in ("train", "validation", "test") for m in ("loss", "error")]
    rows = [["", *(m.replace("_loss", " CE").replace("_error", " %") for m in metrics)]]
    for group in _study("dropout_mnist").groups:
        theirs = {metric: jd.summarize(values) for metric, values in PUBLISHED[group.arm].items()}
        rows.append([f"{group.arm}, ours", *(_ours(group, m) for m in metrics)])
        rows.append([f"{group.arm}, published", *(_mean(theirs.get(m), m) for m in metrics)])
    return rows


def _momenta() -> Table:
    study = _study("masked_momentum")
    rows = [["keeps", "momentum", "standard: test % ± 95%", "masked less it", "matched less it"]]
    for base in (group for group in study.groups if group.arm == study.baseline):
        against = [c for c in study.comparisons if c.baseline == base.label]
        rows.append(
            [spell(base.point["keep"]), str(base.point["momentum"]), _ours(base, "test_error")]
        )
        rows[-1] += [
            f"{ERROR.interval(c.difference)}, {c.verdict}" for c in against if c.difference
        ]
    return rows


def _frozen() -> Table:
    groups = _study("frozen_fraction").groups
    measured = [jd.summarize(group.final("frozen_fraction")).mean for group in groups]
    return [
        ["batch size", *(str(group.point["batch_size"]) for group in groups)],
        ["measured", *(f"{value:.3g}" for value in measured)],
        ["formula", *(f"{expected_frozen(group.point):.3g}" for group in groups)],
    ]


def _tuning() -> Table:
    (groups,) = _study("best_mnist_tuning").arms.values()
    rows = [["input keep", "hidden keep", "train CE", "validation CE", "validation %"]]
    for group in sorted(groups, key=lambda group: group.rank()):
        keeps = (str(group.point[name]) for name in ("input_keep", "hidden_keep"))
        losses = (jd.summarize(group.final(f"{split}_loss")) for split in ("train", "validation"))
        rows.append(
            [
                *keeps,
                *(f"{loss.mean:.4f}" for loss in losses),
                f"{100 * group.rank()[1]:.2f}",
            ]
        )
    return rows


def _variants(study: str) -> Table:
    recipe, *variants = _study(study).groups
    baseline = recipe.final("validation_error")

    def row(group: Group, difference: str = "") -> list[str]:
        scores = (_ours(group, metric) for metric in ("validation_loss", "validation_error"))
        return [group.arm, *scores, difference]

    return [
        ["arm", "validation CE", "validation %", "less the recipe's (95% interval)"],
        row(recipe),
        *(
            row(g, ERROR.interval(jd.compare(g.final("validation_error"), baseline)))
            for g in variants
        ),
    ]


def _seeds(study: str) -> Table:
    (group,) = _study(study).groups
    errors = group.final("test_error")
    return [
        ["seed", *map(str, errors), "mean ± 95%"],
        ["test error %", *(f"{100 * e:.2f}" for e in errors.values()), _ours(group, "test_error")],
    ]


def _linear() -> Table:
    *logistic, softmax = _study("linear_mnist").groups
    (fashion,) = _study("linear_fashion").groups
    optimum = json.loads((RESULTS / "linear_mnist/optimum.json").read_text())

    def row(name: str, group: Group, published: str = "") -> list[str]:
        scores = (_ours(group, metric) for metric in ("train_loss", "test_error"))
        return [name, str(group.point["learning_rate"]), *scores, published]

    loss, error = optimum["train_loss"], 100 * optimum["test_error"]
    return [
        ["", "chosen rate", "train CE", "test %", "published test %"],
        *(row(f"logistic, {group.arm.replace('_', ' ')}", group) for group in logistic),
        ["logistic, scikit-learn's optimum", "", f"{loss:.4f}", f"{error:.2f}", ""],
        row("softmax, MNIST", softmax, "7.5 to 7.9"),
        row("softmax, Fashion-MNIST", fashion, "15.8"),
    ]


def _monte_carlo() -> Table:
    mean_mask = _study("monte_carlo_mnist").groups[0].final("test_error")
    table = pd.read_csv(RESULTS / "monte_carlo_mnist/monte_carlo.csv", index_col="seed")
    return [["noisy passes", "test %", "less the mean mask's (95% interval)"]] + [
        [
            str(samples),
            _mean(jd.summarize(errors), "error"),
            ERROR.interval(jd.compare(errors, mean_mask)),
        ]
        for samples, errors in table.groupby("samples")["test_error"]
    ]


def _bfloat16() -> Table:
    full, half = (_study(name).groups[0] for name in ("monte_carlo_mnist", "bfloat16_mnist"))
    difference = jd.compare(half.final("test_error"), full.final("test_error"))
    return [
        ["seeds", "float32 test %", "bfloat16 test %", "paired difference (95% interval)"],
        [
            str(difference.n),
            _ours(full, "test_error"),
            _ours(half, "test_error"),
            ERROR.interval(difference),
        ],
    ]


SPECIAL = {
    "headline": _headline,
    "reproduction": _reproduction,
    "frozen": _frozen,
    "tuning": _tuning,
    "variants": lambda: _variants("best_mnist_variants"),
    "adversarial": lambda: _variants("adversarial_tuning"),
    "virtual": lambda: _variants("virtual_tuning"),
    "adversarial_seeds": lambda: _seeds("adversarial_mnist"),
    "best": lambda: _seeds("best_mnist"),
    "best_dropout": lambda: _seeds("best_dropout_mnist"),
    "linear": _linear,
    "monte_carlo": _monte_carlo,
    "bfloat16": _bfloat16,
    "momenta": _momenta,
    "uncertainty": lambda: uncertainty.table(RESULTS),
    "regularisers": lambda: regularisers.table(RESULTS),
    "regulariser_choices": lambda: regularisers.choices(RESULTS),
    "keep_plateau": lambda: srivastava.keep_table(_study("keep_plateau")),
    "train_size_gain": lambda: srivastava.size_table(_study("train_size_gain")),
}
