"""How often a verdict's interval holds the truth, where an example has several targets.

Each draw is a whole study of dropout against none, on fresh data and new seeds. The truth is the
difference that the draw's own models have on a large unseen set, scored in NumPy.
"""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxdrop as jd
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table
from jaxdrop.store import fitted
from jaxdrop.store.run import Run

DRAWS, SEEDS, EPOCHS = 100, 5, 10
FEATURES, WIDTH, LETTERS, LENGTH = 8, 16, 6, 16
SUBJECT = 100  # The mean length, in characters, for which a text keeps to one chain.
# Two Markov chains, each `[previous letter, next letter]`.
CHAINS = np.random.default_rng(0).dirichlet(np.full(LETTERS, 0.5), (2, LETTERS))

Pair = tuple[np.ndarray, np.ndarray]


def numbers(rng: np.random.Generator, rows: int) -> Pair:
    """Three targets in different units, which share a part of their noise."""
    x = rng.normal(size=(rows, FEATURES))
    noise = rng.normal(size=(rows, 3)) + rng.normal(size=(rows, 1))
    return x, (x[:, :3] + x[:, 3:4] * x[:, 4:7] / 2 + noise / 2) * [1, 10, 0.1]


def labels(rng: np.random.Generator, rows: int) -> Pair:
    x, y = numbers(rng, rows)
    return x, (y > [0, 5, -0.1]).astype(int)


def sentences(rng: np.random.Generator, rows: int) -> Pair:
    """Short and long ones, of which the long mostly follow the second chain."""
    lengths = rng.integers(1, LENGTH + 1, rows)
    chain = (rng.random(rows) < lengths / LENGTH).astype(int)
    ids = np.zeros((rows, LENGTH + 1), int)
    for i in range(LENGTH):
        ids[:, i + 1] = (CHAINS[chain, ids[:, i]].cumsum(1)[:, :-1] < rng.random((rows, 1))).sum(1)
    return ids[:, :-1], np.where(np.arange(LENGTH) < lengths[:, None], ids[:, 1:], -1)


def text(rng: np.random.Generator, characters: int) -> Pair:
    """One row. Its subject outlasts a window, so neighbouring windows are not independent."""
    chains = np.cumsum(rng.random(characters) < 1 / SUBJECT) % 2
    ends, ids = CHAINS.cumsum(2)[..., :-1], [0]
    for chain, draw in zip(chains, rng.random(characters), strict=True):
        ids.append(int(ends[chain, ids[-1]].searchsorted(draw)))
    return np.array([ids[:-1]]), np.array([ids[1:]])


def from_text(x: np.ndarray, _: np.ndarray, task: str, folder: Path) -> jd.Dataset:
    (folder / "text.txt").write_text("".join(map(str, x[0])))
    return jd.load_dataset(folder / "text.txt", task=task, context=LENGTH)


def from_arrays(x: np.ndarray, y: np.ndarray, task: str, _: Path) -> jd.Dataset:
    return jd.Dataset.from_arrays(x, y, task=task)


def perceptron(data: jd.Dataset) -> jd.Model:
    return jd.mlp((data.features, WIDTH, data.num_classes))


def bigram(data: jd.Dataset) -> jd.Model:
    def init(key: jax.Array) -> dict[str, jax.Array]:
        tables = jax.random.normal(key, (2, data.num_classes, WIDTH)) / 2
        return {"embedding": tables[0], "kernel": tables[1].T}

    def apply(params: Any, x: jax.Array, masks: Any = None) -> jax.Array:
        hidden = jax.nn.one_hot(x.astype(jnp.int32), data.num_classes) @ params["embedding"]
        return (hidden if masks is None else hidden * masks[0]) @ params["kernel"]

    return jd.Model(init=init, apply=apply, sites=(jd.Site(name="hidden", shape=(1, WIDTH)),))


def _outputs(run: Run, x: np.ndarray) -> tuple[np.ndarray, Any]:
    preprocessing = fitted.load(run.fitted_path, run.manifest)
    first, second = run.params.values()
    hidden = np.maximum(preprocessing(x) @ first["kernel"] + first["bias"], 0)
    return hidden @ second["kernel"] + second["bias"], preprocessing


def rmse(run: Run, x: np.ndarray, y: np.ndarray) -> float:
    outputs, preprocessing = _outputs(run, x)
    return np.sqrt(np.mean((outputs - preprocessing.standardised(y)) ** 2))


def error(run: Run, x: np.ndarray, y: np.ndarray) -> float:
    return np.mean((_outputs(run, x)[0] > 0) != y)


def loss(run: Run, x: np.ndarray, y: np.ndarray) -> float:
    params = run.params
    log_p = special.log_softmax(params["embedding"] @ params["kernel"].astype(float), axis=1)
    return -log_p[x, y][y >= 0].mean()


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    task: str
    draw: Callable[[np.random.Generator, int], Pair]
    size: int
    unseen: int
    model: Callable[[jd.Dataset], jd.Model]
    score: Callable[[Run, np.ndarray, np.ndarray], float]
    load: Callable[[np.ndarray, np.ndarray, str, Path], jd.Dataset] = from_arrays


CASES = (
    Case("3 numbers, 400 rows", "regression", numbers, 400, 30_000, perceptron, rmse),
    Case("3 labels, 400 rows", "multilabel", labels, 400, 30_000, perceptron, error),
    Case("tokens, 400 rows of 1 to 16", "tokens", sentences, 400, 20_000, bigram, loss),
    Case("a text of 12,000 characters", "tokens", text, 12_000, 400_000, bigram, loss, from_text),
)


def measure(case: Case, scratch: Path, draws: int = DRAWS) -> np.ndarray:
    """For each draw: the truth, the interval's ends, and the ends of that over seeds alone."""

    def build(data: jd.Dataset, keep: float) -> jd.Recipe:
        noise = jd.bernoulli(keep, scaling="train")
        return jd.Recipe(
            model=case.model(data), noise=noise, optimizer=jd.momentum(0.1), batch_size=96
        )

    unseen, rows = case.draw(np.random.default_rng(1234), case.unseen), []
    points = [{"arm": "plain", "keep": 1.0}, {"arm": "dropout", "keep": 0.7}]
    options: Any = {"epochs": EPOCHS, "eval_every": EPOCHS, "save_predictions": False}
    for number in range(draws):
        (folder := scratch / f"{CASES.index(case)}-{number}").mkdir(parents=True, exist_ok=True)
        x, y = case.draw(np.random.default_rng([CASES.index(case), number]), case.size)
        data, first = case.load(x, y, case.task, folder), number * SEEDS + 1
        seeds = range(first, first + SEEDS)
        results = jd.sweep(build, points, data, seeds=seeds, workdir=folder / "runs", **options)
        study = Study(results.stored)
        plain, dropout = (np.mean([case.score(r, *unseen) for r in g.runs]) for g in study.groups)
        wide = study.comparisons[0].difference
        narrow = Study(results.stored, covers="seeds").comparisons[0].difference
        assert wide and narrow and study.comparisons[0].covers == "examples"
        rows.append([dropout - plain, wide.low, wide.high, narrow.low, narrow.high])
    return np.array(rows)


def tables(scratch: Path) -> Iterator[Table]:
    table = [["task", "metric", "truth", "width", "holds the draw's own %", "seeds alone %"]]
    for case in CASES:
        truth, low, high, seeds_low, seeds_high = measure(case, scratch).T
        ends = (low, high), (seeds_low, seeds_high)
        shares = [f"{100 * np.mean((a <= truth) & (truth <= b)):.0f}" for a, b in ends]
        means = f"{truth.mean():+.4f}", f"{np.mean(high - low):.4f}"
        table.append([case.name, case.score.__name__, *means, *shares])
    yield table
