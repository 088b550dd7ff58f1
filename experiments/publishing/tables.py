"""The tables between `<!-- table: NAME -->` and `<!-- end -->` in the docs."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import jaxdrop as jd
from experiments.publishing import ERROR, profile, srivastava, uncertainty
from jaxdrop.analysis.compare import judge, paired
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table, as_markdown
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
        made = TABLES[match[2]]()
        return match[1] + (made if isinstance(made, str) else as_markdown(made)) + match[3]

    return re.sub(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", fill, page, flags=re.S)


@functools.cache
def _study(name: str) -> Study:
    return Study(jd.load_results(RESULTS / name).stored)


def _mean(estimate: jd.Estimate | None, metric: str) -> str:
    """The mean, and the half-width of its 95% interval."""
    if estimate is None:
        return ""
    factor, digits = (100, 2) if metric.endswith("error") else (1, 4)
    half = f" ± {factor * (estimate.high - estimate.mean):.{digits}f}" if estimate.n > 1 else ""
    return f"{factor * estimate.mean:.{digits}f}{half.replace(' ± inf', ' (tied)')}"


def _ours(group: Group, metric: str) -> str:
    return _mean(group.estimate(metric), metric)


def _races() -> Table:
    """`races.csv` has the seconds that the benchmarks printed."""
    races = pd.read_csv(RESULTS / "races.csv", dtype=str, na_filter=False)
    return [list(races.columns), *races.to_numpy().tolist()]


def _headline() -> Table:
    return [["784-1000-1000-10 on MNIST", "test error % ± 95%", "in 2015"]] + [
        [g.arm, _ours(g, "test_error"), f"{100 * np.mean(PUBLISHED[g.arm]['test_error']):.2f}"]
        for g in _study("dropout_mnist").groups
    ]


def _best() -> Table:
    published = {
        "best_mnist": "0.64 (Miyato et al.)",
        "adversarial_mnist": "0.78 (Goodfellow et al. 2015, with maxout)",
        "best_dropout_mnist": "0.95 (Srivastava et al., a million updates)",
    }
    rows = [["study", "updates", "each seed's test error %", "mean ± 95%", "published"]]
    for name, theirs in published.items():
        (group,) = _study(name).groups
        ours = [_each_seed(group), _ours(group, "test_error")]
        rows.append([name, f"{_updates(group):,}", *ours, theirs])
    return rows


def _each_seed(group: Group) -> str:
    errors = group.final("test_error")
    return " ".join(
        f"{100 * errors[run.seed]:.2f}" if run.seed in errors else run.status for run in group.runs
    )


def _searched_arms() -> Table:
    rows = [["arm", "each seed's test error %", "mean ± 95%", "diverged trials"]]
    for group in _study("searched_2015").groups:
        diverged = (group.tried["status"] == "diverged").sum()
        scores = [_each_seed(group), _ours(group, "test_error")]
        rows.append([group.arm, *scores, f"{diverged} of {len(group.tried)}"])
    return rows


def _two_questions() -> Table:
    """Each was asked in advance as a comparison of its own, so neither is adjusted."""
    study = _study("searched_2015")
    groups = {group.arm: group for group in study.groups}
    rows = [["question", "points of test error (95% interval)", "verdict"]]
    for arm, baseline in (("dropout", "plain"), ("masked", "standard")):
        pair = paired(groups[arm], groups[baseline], study.covers)
        (judged,) = judge([pair], study.margin and study.margin / ERROR.factor)
        assert judged.difference and judged.covers == "examples"
        rows.append([f"{arm} minus {baseline}", ERROR.interval(judged.difference), judged.verdict])
    return rows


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
    rows = [
        [
            "keeps",
            "momentum",
            "standard: test % ± 95%",
            "masked minus standard",
            "matched minus standard",
        ]
    ]
    for base in (group for group in study.groups if group.arm == study.baseline):
        against = [c for c in study.comparisons if c.baseline == base.label]
        rows.append(
            [spell(base.point["keep"]), str(base.point["momentum"]), _ours(base, "test_error")]
        )
        rows[-1] += [
            f"{ERROR.interval(c.difference)}, {c.verdict}" for c in against if c.difference
        ]
    return rows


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


def _leaderboard() -> str:
    as_printed = (RESULTS / "leaderboard/report.txt").read_text().split("\n\n")[0]
    return f"```text\n{as_printed}\n```\n"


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


TABLES: dict[str, Callable[[], Table | str]] = {
    "expected": lambda: profile.expected(RESULTS / "own_trick"),
    "masked_profile": lambda: profile.masked_update(RESULTS / "own_trick"),
    "profile_precision": lambda: profile.precision(RESULTS / "own_trick"),
    "races": _races,
    "leaderboard": _leaderboard,
    "headline": _headline,
    "reproduction": _reproduction,
    "searched_arms": _searched_arms,
    "two_questions": _two_questions,
    "best": _best,
    "linear": _linear,
    "bfloat16": _bfloat16,
    "momenta": _momenta,
    "uncertainty": lambda: uncertainty.table(RESULTS),
    "keep_plateau": lambda: srivastava.keep_table(_study("keep_plateau")),
    "train_size_gain": lambda: srivastava.size_table(_study("train_size_gain")),
}
