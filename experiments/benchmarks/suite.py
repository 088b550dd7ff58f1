"""A user's trick on real tables, from the command to its report, beside PyTorch's same search."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import jaxdrop as jd
from experiments.benchmarks import child, search
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table
from jaxdrop.data import collection
from jaxdrop.data.splits import splits_of
from jaxdrop.settings.bundled import suite_file

TURNS = 3
DOZEN = ["cleveland", "credit_approval", "german_credit", "ionosphere", "new_thyroid", "pima"]
DOZEN += ["satellite", "vowel", "abalone", "auto_mpg", "concrete", "treasury"]
STUDY = ["--folds=5", "--num_seeds=5", "--trials=16", "--hidden=64/64", "--batch_size=64"]
STUDY += ["--schedule=cosine", "--epochs=1", "--min_steps=800"]
TRICK = """import dataclasses, jax, jaxdrop as jd
def jitter(recipe, *, size=jd.between(0.01, 1, scale="log")):
    def transform(key, batch):
        return batch[0] + size * jax.random.normal(key, batch[0].shape), batch[1]
    return dataclasses.replace(recipe, transform=transform)
"""


def line_of(name: str) -> str:
    task = collection.entries()[name]["task"]
    metric = "brier" if task == "classification" else "rmse"
    return f"{name} --dataset=table:{name} --task={task} --metric={metric}"


def ours(lines: Sequence[str], folder: Path, cache: Path) -> child.Used:
    folder.mkdir()
    (folder / "mine.py").write_text(TRICK)
    (folder / "race.suite").write_text("\n".join(lines))
    flags = [f"--suite={folder}/race.suite", f"--arm=mine:trick={folder}/mine.py:jitter"]
    command = ["-m", "jaxdrop", "run", *flags, *STUDY, f"--workdir={folder}/run"]
    return child.measure(command, JAX_COMPILATION_CACHE_DIR=str(cache))


def our_score(folder: Path) -> float:
    """The mean over the tables of the chosen trials' Brier score, or standardised RMSE."""
    scores = []
    for name, stored in jd.load_results(folder / "run").datasets.items():
        study, fitted = Study(stored), jd.load_dataset(f"table:{name}").preprocessing
        scores.append(study.mean(study.groups[0], "test") / (fitted.target_divisor or 1))
    return float(np.mean(scores))


def save_folds(name: str, path: Path) -> None:
    """jaxdrop's own, scaled and encoded, which spares PyTorch that work."""
    splits = splits_of(jd.load_dataset(f"table:{name}", folds=5))
    folds = [splits.for_training(seed, None) for seed in range(1, 6)]
    arrays: dict[str, np.ndarray] = {}
    for split in folds[0].splits:
        x, y = map(np.stack, zip(*(fold.splits[split] for fold in folds), strict=True))
        arrays |= {f"x_{split}": x, f"y_{split}": y if y.dtype.kind == "f" else y.astype(np.int64)}
    np.savez(path, allow_pickle=False, **arrays)


def peer(paths: Sequence[Path], way: str) -> tuple[float, float]:
    """The seconds and the score, with a process on each core."""
    script = [os.environ["JAXDROP_TORCH_PYTHON"], str(Path(__file__).with_name("peer_suite.py"))]
    cores, began = min(os.cpu_count() or 1, len(paths)), time.perf_counter()
    commands = [[*script, way, *map(str, paths[core::cores])] for core in range(cores)]
    with ThreadPoolExecutor(cores) as waiting:
        scores = b"".join(waiting.map(subprocess.check_output, commands)).split()
    return time.perf_counter() - began, statistics.mean(map(float, scores))


def race(scratch: Path) -> Iterator[Table]:
    paths = [scratch / f"{name}.npz" for name in DOZEN]
    for name, path in zip(DOZEN, paths, strict=True):
        save_folds(name, path)
    found: dict[str, list[tuple[float, float]]] = {}
    for turn in range(TURNS):
        for kind in ("cold", "with its programs cached"):
            folder = scratch / f"{turn}-{kind[:4]}"
            used = ours(list(map(line_of, DOZEN)), folder, scratch / f"cache{turn}")
            found.setdefault(f"jaxdrop, {kind}", []).append((used.seconds, our_score(folder)))
        ways = ["batched"] if turn else ["batched", "loop"]  # The loop is so slow that it gets one.
        for way in ways if "JAXDROP_TORCH_PYTHON" in os.environ else ():
            found.setdefault(f"PyTorch, {way}", []).append(peer(paths, way))
    cold = statistics.median(seconds for seconds, _ in found["jaxdrop, cold"])
    rows = [["960 runs on 12 tables", "seconds", "range", "ratio to jaxdrop cold", "test score"]]
    for name, turns in found.items():
        seconds, scores = zip(*turns, strict=True)
        median, ends = statistics.median(seconds), f"{min(seconds):.1f} to {max(seconds):.1f}"
        rows.append([name, f"{median:.1f}", ends, f"{median / cold:.2f}", f"{scores[0]:.3f}"])
    yield rows


def many(scratch: Path) -> Iterator[Table]:
    """A quarter of 60 tables, and then all: the bundled ones, and a few that are made up."""
    lines = [line for line in suite_file("tables").read_text().splitlines() if "--dataset" in line]
    for seed in range(60 - len(lines)):
        search.write_table(scratch / f"{seed}.csv", seed)
        lines.append(f"made_up_{seed} --dataset={scratch}/{seed}.csv")
    rows = [["tables", "seconds, cold", "seconds a table", "peak MB"]]
    for some in (lines[::4], lines):
        count = len(some)
        used = ours(some, scratch / f"run{count}", scratch / f"cache{count}")
        rows.append([str(count), f"{used.seconds:.0f}", f"{used.seconds / count:.1f}"])
        rows[-1].append(f"{used.peak / 1e6:,.0f}")
    yield rows
