"""The library's entry to the sweep engine."""

import contextlib
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdrop.analysis.results import Results, load_results
from jaxdrop.analysis.study import check_options
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import (
    Conflict,
    InputError,
    JaxdropWarning,
    cause_of,
    check_choice,
    listed,
    warn,
)
from jaxdrop.store.folder import check_writable, folder_for, given_or_temporary, locked
from jaxdrop.store.manifest import MANIFEST, Recorded, SuiteManifest
from jaxdrop.store.points import Point
from jaxdrop.store.stored import StoredRuns
from jaxdrop.sweeps import suite_folder
from jaxdrop.sweeps.asked import Static, check_names
from jaxdrop.sweeps.capacity import check_disk
from jaxdrop.sweeps.execute import Callback, execute
from jaxdrop.sweeps.plan import Plan, plan
from jaxdrop.sweeps.spec import Build, spec_of

Arguments = Mapping[str, Any]  # Those of `sweep` for one data set.


def sweep(
    build: Build,
    points: Iterable[Mapping[str, Any]],
    data: Dataset | Mapping[str, Dataset | Arguments | InputError],
    *,
    seeds: int | Iterable[int] | None = None,
    epochs: int | None = None,
    workdir: str | os.PathLike | None = None,
    static: Static = (),
    max_parallel: int | None = None,
    eval_every: int | None = None,
    callback: Callback | None = None,
    precision: str = "float32",
    shard: tuple[int, int] | None = None,
    deterministic: bool = False,
    save_weights: bool = True,
    build_version: str = "",
    save_predictions: bool = True,
    folds: int | None = None,
    metric: str | None = None,
    select: str | None = None,
    covers: str | None = None,
    trials: int | None = None,
    baseline: str | None = None,
    margin: float | None = None,
    tune: Collection[str] | None = None,
    pool: bool | None = None,
    on_plan: Callable[[Plan], None] | None = None,
    on_plans: Callable[[Sequence[Plan]], None] | None = None,
    on_end: Callable[[Plan], None] | None = None,
    dry_run: bool = False,
    flags: Sequence[str] = (),
    sources: Mapping[str, bytes] | None = None,
    respell: Callable[[Point], Point] | None = None,
    recorded: Recorded | None = None,
) -> Results:
    """Trains every point on every seed, vectorised, and returns all that the folder then holds.

    Args:
        build: `(data, **point) -> Recipe`. It runs under the trace.
        points: Dicts of JSON values. Floats are traced, inside lists too; other values split
            the points into compiled programs. The engine honours `arm`, `epochs` and
            `train_size`, and passes them on only if `build` names them.
        data: A data set, or for a suite a dict of them by name. In place of one, an entry may be
            a dict of the arguments that hold for it alone, `data` among them; or the `InputError`
            that kept it from loading. If one fails, the others go on: see `Results.failed`.
        seeds: The seeds, or N for 1 to N. By default 10 in a search, and one a fold.
        epochs: For the points that do not say. Raising it continues the folder's shorter runs.
        workdir: The run folder. Calling again computes only what it lacks. Without one, a
            temporary folder is used, and removed when Python exits.
        static: Float settings to compile in, or a function from a point to their names.
        max_parallel: The most runs to train at once, in place of the planner's choice.
        eval_every: Epochs between evaluations; by default a tenth of the run.
        callback: Gets a list of rows, as dicts, whenever a chunk is evaluated. It is called
            in the chunk's thread, one call at a time, and the chunk waits for it.
        precision: As `Recipe.precision`.
        shard: `(I, N)`: train only share I of N of the seeds, in a subfolder.
        deterministic: Makes a GPU repeat its results bit for bit, at some cost in speed.
        save_weights: Whether to keep each run's final weights and optimiser state.
        build_version: Change it when `build` changes meaning; the old folder is then refused.
        save_predictions: Whether to keep each run's test predictions. Verdicts do not need them.
        folds: K: seed `s` tests on fold `(s - 1) % K` of shuffle `(s - 1) // K`.
        metric, select, covers: As in `report`, for which the folder remembers them.
            "calibration" and "auc" are recorded only if asked for here or in `Recipe.metrics`,
            and a best epoch's weights only if `select` is "best" here.
        trials: Each seed draws this many trials from a point's ranges (`between`), and the report
            takes its best on validation data. Raising it trains only the new ones.
        baseline, margin, tune: As in `report`, for which the folder remembers them too.
        pool: False makes a suite's report a table of arms by data sets, which is not averaged.
        on_plan: Gets each data set's plan, with its `folder` and `runs_left`, before any trains.
        on_plans: Gets all the plans at once, likewise.
        on_end: Gets each data set's plan again, once its runs have ended.
        dry_run: Checks and plans everything, but trains and writes nothing.
        flags: The flags that ask for this sweep, to keep in `flags.txt`. With them, progress is
            printed as plain lines where there is no terminal for a bar.
        sources: The files to keep in `source/`, by name; by default the one that defines `build`.
        respell: Spells a point in another way with the same meaning. In a search, arms that then
            differ only in floats share a program.
        recorded: Other methods' runs on this data, which then need not train. The folder keeps
            them, and its report sets them beside its own.

    >>> import jaxdrop as jd
    >>> def build(data, learning_rate):
    ...     model = jd.softmax(data.features, data.num_classes)
    ...     return jd.Recipe(model=model, optimizer=jd.momentum(learning_rate))
    >>> data = jd.load_dataset("digits")
    >>> results = sweep(build, jd.grid(learning_rate=[0.03, 0.1]), data, seeds=3, epochs=2)
    >>> len(results.to_dataframe()), results.run(learning_rate=0.1, seed=2).predictions.shape
    (12, (360, 10))
    """
    shared = {
        "build": build,
        "points": points,
        "data": data,
        "seeds": seeds,
        "epochs": epochs,
        "static": static,
        "max_parallel": max_parallel,
        "eval_every": eval_every,
        "precision": precision,
        "shard": shard,
        "deterministic": deterministic,
        "save_weights": save_weights,
        "save_predictions": save_predictions,
        "build_version": build_version,
        "folds": folds,
        "metric": metric,
        "select": select,
        "covers": covers,
        "trials": trials,
        "baseline": baseline,
        "margin": margin,
        "tune": tune,
        "flags": flags,
        "sources": _file_of(build) if sources is None else sources,
        "respell": respell,
        "recorded": recorded,
    }
    is_suite = isinstance(data, Mapping)
    by_name = _each_data_set(shared) if is_suite else {"": shared}
    root = given_or_temporary(workdir)
    if is_suite:
        check_writable(root, SuiteManifest)
    folders = {name: folder_for(root / name, shard) for name in by_name}

    with contextlib.ExitStack() as locks:
        # A lock needs its folder, and a refused sweep must not leave a new one behind.
        own = [root] if is_suite and not shard else []
        old = [] if dry_run else [f for f in (*own, *folders.values()) if f.exists()]
        for folder in old:
            locks.enter_context(locked(folder))
        plans, failed = _plan_each(by_name, folders)
        if is_suite:
            pool = suite_folder.manifest_of(root).pool if pool is None else pool
            suite_folder.check_together(root, plans, baseline, pool)
        if on_plans:
            on_plans(plans)
        if on_plan:
            for planned in plans:
                on_plan(planned)
        check_disk([(planned.spec, planned.runs_left) for planned in plans], root)
        if dry_run:
            why = {name: str(error) for name, error in failed.items()}
            return _results(root, plans, SuiteManifest(failed=why) if is_suite else None)

        if is_suite:
            _claim([folder for folder in own if folder not in old], locks)
            suite_folder.begin(root, plans, failed, shared, bool(pool))
        _claim([planned.folder for planned in plans if planned.folder not in old], locks)
        in_order = sorted(plans, key=lambda planned: planned.flops_left) if pool is False else plans
        if late := execute(in_order, callback, on_end):
            if is_suite:
                suite_folder.note_failures(root, late)
            _go_on_without(late, others=len(plans) > len(late))
    if is_suite and not shard:
        return load_results(root)
    return _results(root, plans, suite_folder.manifest_of(root) if is_suite else None)


def _each_data_set(shared: Arguments) -> dict[str, Arguments | InputError]:
    """A suite's margin is the pooled verdict's, and its flags are not those of a data set."""
    if not shared["data"]:
        raise InputError('The suite has no data set. Give a dict like {"wine": data}.')
    check_options((), {"margin": shared["margin"]})
    common = {k: list(v) if isinstance(v, Iterator) else v for k, v in shared.items()}
    common |= {"margin": None, "flags": ()}
    found: dict[str, Arguments | InputError] = {}
    for name, entry in shared["data"].items():
        suite_folder.check_name(name, found)
        own = entry if isinstance(entry, Mapping) else {"data": entry}
        for argument in own:
            check_choice("argument of a data set", argument, shared)
        if own.get("shard", shared["shard"]) != shared["shard"]:
            raise InputError(f"{name} has a shard of its own. Give one for the whole suite.")
        found[name] = entry if isinstance(entry, InputError) else common | dict(own)
    return found


def _plan_each(
    by_name: Mapping[str, Arguments | InputError], folders: Mapping[str, Path]
) -> tuple[list[Plan], dict[str, Exception]]:
    """The plans, and why each data set that has none failed."""
    plans, failed, checked = [], dict[str, Exception](), set[tuple]()
    for name, arguments in by_name.items():
        if isinstance(arguments, InputError):
            failed[name] = arguments
            continue
        try:
            spec = spec_of(bool(name), **arguments)
            for point in spec.points if name else ():
                check_names(point, ["dataset"])
            plans.append(plan(name, spec, folders[name], checked))
        except (Conflict, OSError, JaxdropWarning):
            raise
        except Exception as error:  # A user's code may fail on some data only.
            failed[name] = error
    _go_on_without(failed, others=bool(plans))
    return plans, failed


def _go_on_without(failed: Mapping[str, Exception], others: bool) -> None:
    """Names the failures. Without `others` to go on with, the last one is raised."""
    by_cause: dict[str, list[str]] = {}
    for name, error in failed.items():
        by_cause.setdefault(cause_of(error), []).append(name)
    last = None if others else failed[by_cause.popitem()[1][0]]
    for cause, names in by_cause.items():
        warn(f"{listed(names)} failed{', and the others go on' if others else ''}: {cause}")
    if last:
        raise last


def _claim(folders: Iterable[Path], locks: contextlib.ExitStack) -> None:
    """Locks folders that were not there when the sweep was planned."""
    for folder in folders:
        locks.enter_context(locked(folder))
        if (folder / MANIFEST).exists():
            raise Conflict(f"Another process has just written to {folder}. Run this again.")


def _results(root: Path, plans: Sequence[Plan], manifest: SuiteManifest | None) -> Results:
    """Those of the plans' own folders, which in a shard hold only its seeds."""
    stored = [StoredRuns(p.folder, {p.folder.resolve(): p.manifest}, p.name) for p in plans]
    return Results(root if manifest else plans[0].folder, stored, manifest)


def _file_of(build: Build) -> dict[str, bytes]:
    """The one that defines it. A notebook's cell has none."""
    code = getattr(inspect.unwrap(getattr(build, "func", build)), "__code__", None)
    path = Path(code.co_filename if code else "")
    return {os.path.relpath(path): path.read_bytes()} if path.is_file() else {}
