"""Makes the record: `python -m experiments.record --suite=profile --workdir=runs/record`.

Each data set is written into `jaxdrop/record/` as it ends. If the command is stopped, it goes on
where it was. `--only` and `--arms` make a part, and several parts may run at once.
"""

import argparse
import json
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock
import numpy as np

import jaxdrop as jd
from experiments import references
from jaxdrop import record
from jaxdrop.analysis.study import Study
from jaxdrop.cli import flags, record_use, suite
from jaxdrop.cli.arguments import with_data
from jaxdrop.cli.flags import Options
from jaxdrop.cli.main import main
from jaxdrop.data.dataset import default_metric
from jaxdrop.settings.bundled import suite_file
from jaxdrop.settings.methods import METHODS
from jaxdrop.store.points import PLAIN, digest, identity

LONGER = "longer"
ARMS = [*METHODS, LONGER, *references.RANGES]
FLAGS = ["--norecorded", "--nosave_weights", "--nosave_predictions", "--nofigures"]
Made = tuple[str, record.Method, np.ndarray]


def make(suite_name: str, workdir: Path, only: Collection[str], arms: Collection[str]) -> None:
    lines = suite.read_lines(flags.parse("run", [f"--suite={suite_name}"]))
    for name in only or lines:
        _, options, arguments = lines[name]
        loaded = with_data(options, arguments, in_suite=True)
        data, seeds = loaded["data"], list(loaded["seeds"])
        entry = record.Entry(
            conditions=record_use.conditions(options, data),
            checksum=record_use.checksum(data, seeds),
            metric=options.metric or default_metric(data, in_suite=True),
            seeds=seeds,
            trials=options.trials,
            methods={},
        )
        made = list(_nets(suite_name, name, workdir, options, data, arms))
        if suite_name == "tables":
            made += [_reference(arm, data, entry) for arm in references.RANGES if arm in arms]
        _keep(name, entry, made, lock=workdir / ".lock")


def _nets(
    suite_name: str,
    name: str,
    workdir: Path,
    options: Options,
    data: jd.Dataset,
    arms: Collection[str],
) -> Iterator[Made]:
    lines = suite_file(suite_name).read_text().splitlines()
    file, folder = workdir / f"{name}.suite", workdir / name
    file.write_text("\n".join(line for line in lines if line.startswith(("--", f"{name} "))))
    others = [arm for arm in METHODS if arm in arms and arm != PLAIN]
    if LONGER in arms:
        length = "min_steps" if "min_steps" in options.given else "epochs"
        others.append(f"{LONGER}:{length}={2 * int(options.given[length])}")
    # `plain` goes first and alone, or it would share dropout's program and cost as much.
    for part in [[PLAIN], [PLAIN, *others]] if others else [[PLAIN]]:
        command = ["run", f"--suite={file}", f"--workdir={folder}", *FLAGS]
        if status := main([*command, *(f"--arm={arm}" for arm in part)]):
            raise SystemExit(status)

    study = Study(jd.load_results(folder / name).stored)
    points, metric = record_use.standard_points(options, data), study.criterion.metric
    plain = next(group for group in study.groups if group.arm == PLAIN)
    for group in study.groups:
        method = record.Method(version=jd.__version__, flops=_finite(group.flops))
        if group.arm == LONGER:  # It shared dropout's program, whose cost is not its own.
            times = group.point["epochs"] / plain.point["epochs"]
            method["point"], method["flops"] = group.point, _finite(times * plain.flops)
        else:
            assert identity(group.point) == identity(points[group.arm]), f"{group.arm} has changed"
            method["digest"] = digest(identity(group.point))
        runs = sorted(group.table["run"], key=lambda run: (run.seed, run.settings["trial"]))
        columns = f"validation_{metric}", f"test_{metric}"
        scores = [[study.criterion.value(run, column) for column in columns] for run in runs]
        yield group.arm, method, np.array(scores, np.float32).reshape(-1, options.trials, 2)


def _finite(number: float) -> float | None:
    return float(f"{number:.4g}") if np.isfinite(number) else None


def _reference(arm: str, data: jd.Dataset, entry: record.Entry) -> Made:
    method = record.Method(version=jd.__version__, flops=None, point=references.point(arm))
    return arm, method, references.scores(arm, data, entry["seeds"], entry["trials"])


def _keep(name: str, entry: record.Entry, made: list[Made], lock: Path) -> None:
    """The data set's other methods stay, if they were recorded under the same conditions."""
    with filelock.FileLock(lock):
        index, arrays = json.loads(record.INDEX.read_bytes()), {}
        if name in index and index[name] | {"methods": {}} == entry:
            entry, arrays = index[name], record.scores(name)
        for arm, method, scores in made:
            entry["methods"][arm], arrays[arm] = method, scores
        entry["methods"] = {arm: entry["methods"][arm] for arm in ARMS if arm in arrays}
        np.savez_compressed(record.FOLDER / f"{name}.npz", **arrays)  # type: ignore[arg-type]
        record.INDEX.write_text(json.dumps(index | {name: entry}, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", required=True, choices=("profile", "tables"))
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument("--only", nargs="+", default=(), help="data sets")
    parser.add_argument("--arms", nargs="+", default=ARMS, choices=ARMS)
    asked = parser.parse_args()
    asked.workdir.mkdir(parents=True, exist_ok=True)
    make(asked.suite, asked.workdir, asked.only, asked.arms)
