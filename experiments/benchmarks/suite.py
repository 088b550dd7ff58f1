"""A user's trick on tables and images, from the command to its report, beside PyTorch's search."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import jaxdrop as jd
from experiments.benchmarks import child
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table
from jaxdrop.data import collection
from jaxdrop.data.splits import splits_of

TURNS = 3
DOZEN = ["cleveland", "dermatology", "german_credit", "ionosphere", "new_thyroid", "pima"]
DOZEN += ["satellite", "vowel", "abalone", "auto_mpg", "concrete", "treasury"]
STUDY = ["--num_seeds=5", "--trials=16", "--batch_size=64", "--schedule=cosine", "--epochs=1"]
STUDY += ["--min_steps=800"]
OF_TABLES = "--folds=5 --hidden=64/64"
OF_IMAGES = "--hidden=128/128 --eval_every=1000"  # As in the profile, only the end is scored.
SAMPLE = {"train": 1000, "validation": 2000, "test": 5000}
TRICK = """import dataclasses, jax, jaxdrop as jd
def jitter(recipe, *, size=jd.between(0.01, 1, scale="log")):
    def transform(key, batch):
        return batch[0] + size * jax.random.normal(key, batch[0].shape), batch[1]
    return dataclasses.replace(recipe, transform=transform)
"""


def line_of(name: str) -> str:
    task = collection.entries()[name]["task"]
    metric = "brier" if task == "classification" else "rmse"
    return f"{name} --dataset=table:{name} --task={task} --metric={metric} {OF_TABLES}"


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
        study, unit = Study(stored), 1.0
        if study.data.task == "regression":
            unit = float(jd.load_dataset(f"table:{name}").preprocessing.target_divisor)
        scores.append(study.mean(study.groups[0], "test") / unit)
    return float(np.mean(scores))


def save_folds(data: jd.Dataset, path: Path) -> None:
    """jaxdrop's own, scaled and encoded, which spares PyTorch that work."""
    splits = splits_of(data)
    folds = [splits.for_training(seed, None) for seed in range(1, 6)]
    arrays: dict[str, np.ndarray] = {}
    for split in folds[0].splits:
        x, y = map(np.stack, zip(*(fold.splits[split] for fold in folds), strict=True))
        arrays |= {f"x_{split}": x, f"y_{split}": y if y.dtype.kind == "f" else y.astype(np.int64)}
    np.savez(path, allow_pickle=False, **arrays)


def peer(paths: Sequence[Path], width: int) -> tuple[float, float]:
    """The seconds and the score, with a process on each core."""
    script = [os.environ["JAXDROP_TORCH_PYTHON"], str(Path(__file__).with_name("peer_suite.py"))]
    cores, began = min(os.cpu_count() or 1, len(paths)), time.perf_counter()
    commands = [[*script, str(width), *map(str, paths[core::cores])] for core in range(cores)]
    with ThreadPoolExecutor(cores) as waiting:
        scores = b"".join(waiting.map(subprocess.check_output, commands)).split()
    return time.perf_counter() - began, statistics.mean(map(float, scores))


def dozen(scratch: Path) -> Iterator[Table]:
    for name in DOZEN:
        save_folds(jd.load_dataset(f"table:{name}", folds=5), scratch / f"{name}.npz")
    yield _race("960 runs on 12 tables", list(map(line_of, DOZEN)), 64, scratch)


def images(scratch: Path) -> Iterator[Table]:
    """Samples of MNIST and Fashion-MNIST at 14 x 14, each with one split for all five seeds."""
    lines = []
    for name in ("mnist", "fashion_mnist"):
        whole, file = jd.load_dataset(name, shrink=2), scratch / f"{name}_sample.npz"
        arrays = {
            f"{part}_{split}": array[: SAMPLE[split]]
            for split, batch in whole.splits.items()
            for part, array in zip("xy", batch, strict=True)
        }
        np.savez(file, allow_pickle=False, **arrays)
        save_folds(jd.load_dataset(file, scale="none"), scratch / f"{name}.npz")
        lines.append(f"{name} --dataset={file} --scale=none {OF_IMAGES}")
    yield _race("160 runs on images", lines, 128, scratch)


def _race(title: str, lines: Sequence[str], width: int, scratch: Path) -> Table:
    paths = [scratch / f"{line.split()[0]}.npz" for line in lines]
    found: dict[str, list[tuple[float, float]]] = {}
    for turn in range(TURNS):
        for kind in ("cold", "with its programs cached"):
            folder = scratch / f"{turn}-{kind[:4]}"
            used = ours(lines, folder, scratch / f"cache{turn}")
            found.setdefault(f"jaxdrop, {kind}", []).append((used.seconds, our_score(folder)))
        if "JAXDROP_TORCH_PYTHON" in os.environ:
            found.setdefault("PyTorch, batched", []).append(peer(paths, width))
    cold = statistics.median(seconds for seconds, _ in found["jaxdrop, cold"])
    rows = [[title, "seconds", "range", "ratio to jaxdrop cold", "test score"]]
    for name, turns in found.items():
        seconds, scores = zip(*turns, strict=True)
        median, ends = statistics.median(seconds), f"{min(seconds):.1f} to {max(seconds):.1f}"
        rows.append([name, f"{median:.1f}", ends, f"{median / cold:.2f}", f"{scores[0]:.3f}"])
    return rows
