"""The library's entry to the sweep engine."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxdrop.data.dataset import Dataset
from jaxdrop.data.splits import splits_of
from jaxdrop.errors import InputError
from jaxdrop.store.folder import folder_for, given_or_temporary, locked
from jaxdrop.store.manifest import Choices
from jaxdrop.store.points import Point
from jaxdrop.store.ranges import Range
from jaxdrop.store.results import Results
from jaxdrop.sweeps.capacity import check_disk
from jaxdrop.sweeps.execute import Callback, execute
from jaxdrop.sweeps.plan import Plan, plan
from jaxdrop.sweeps.points import (
    Static,
    clean_points,
    clean_seeds,
    default_seeds,
    static_by_point,
    with_trials,
)
from jaxdrop.sweeps.spec import Build, Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    """What `jaxdrop run` tells a sweep beyond a user's arguments. Most fields are `Spec`'s."""

    flags: list[str] = dataclasses.field(default_factory=list)
    files: dict[str, Path] = dataclasses.field(default_factory=dict)
    implied: Point = dataclasses.field(default_factory=dict)
    default_ranges: dict[str, Range] = dataclasses.field(default_factory=dict)
    choices: Choices = dataclasses.field(default_factory=lambda: Choices())
    respell: Callable[[Point], Point] = lambda point: point
    show: Callable[[Plan], None] = lambda _: None
    dry_run: bool = False


def sweep(
    build: Build,
    points: Iterable[Mapping[str, Any]],
    data: Dataset,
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
    _command: Command | None = None,
) -> Results:
    """Trains every point on every seed, vectorised, and returns all that the folder then holds.

    Args:
        build: `(data, **point) -> Recipe`. It runs under the trace.
        points: Dicts of JSON values. Floats are traced, inside lists too; other values split
            the points into compiled programs. The engine honours `arm`, `epochs` and
            `train_size`, and passes them on only if `build` names them.
        data: The same for every run.
        seeds: The seeds, or N for 1 to N. By default 10 in a search, and one a fold.
        epochs: For the points that do not say. Raising it continues the folder's shorter runs.
        workdir: The run folder. Calling again computes only what it lacks. Without one, a
            temporary folder is used, and removed when Python exits.
        static: Float settings to compile in, or a function from a point to their names.
        max_parallel: The most runs in a chunk, in place of the planner's choice.
        eval_every: Epochs between evaluations; by default a tenth of the run.
        callback: Gets a list of rows, as dicts, whenever a chunk is evaluated.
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

    >>> import jaxdrop as jd
    >>> def build(data, learning_rate):
    ...     model = jd.softmax(data.features, data.num_classes)
    ...     return jd.Recipe(model=model, optimizer=jd.momentum(learning_rate))
    >>> data = jd.load_dataset("digits")
    >>> results = sweep(build, jd.grid(learning_rate=[0.03, 0.1]), data, seeds=3, epochs=2)
    >>> len(results.to_dataframe()), results.run(learning_rate=0.1, seed=2).predictions.shape
    (12, (360, 10))
    """
    command = _command or Command()
    from_flags = bool(command.flags)
    splits, cleaned = splits_of(data, folds), with_trials(clean_points(points, epochs), trials)
    if (seeds := default_seeds(splits.round_size, trials) if seeds is None else seeds) is None:
        raise InputError("sweep needs seeds. Give their number, or list them.")
    given = {"metric": metric, "select": select, "covers": covers}
    choices: Any = {name: value for name, value in given.items() if value is not None}
    spec = Spec(
        build=build,
        points=cleaned,
        static=static_by_point(static, cleaned),
        splits=splits,
        seeds=clean_seeds(seeds, len(cleaned), shard),
        trials=trials,
        max_parallel=max_parallel,
        eval_every=eval_every,
        precision=precision,
        shard=shard,
        deterministic=deterministic,
        save_weights=save_weights,
        save_predictions=save_predictions,
        build_version=str(build_version),
        choices=command.choices | choices,
        flags=command.flags,
        files=command.files if from_flags else _file_of(build),
        respell=command.respell,
        implied=command.implied,
        default_ranges=command.default_ranges,
    )
    folder = folder_for(given_or_temporary(workdir), shard)

    def checked_plan() -> Plan:
        made = plan(spec, folder)
        check_disk(spec, made.runs_left, folder)
        return made

    if command.dry_run:
        command.show(made := plan(spec, folder))
        check_disk(spec, made.runs_left, folder)
        return Results(folder, {folder: made.manifest})
    # A lock needs the folder. Where there is none, a refused sweep must not leave one behind.
    early = None if folder.exists() else checked_plan()
    with locked(folder):
        made = early if early and not (folder / "chunks").exists() else checked_plan()
        command.show(made)
        return execute(made, callback, plain_progress=from_flags)


def _file_of(build: Build) -> dict[str, Path]:
    """The one that defines it. A notebook's cell has none."""
    code = getattr(inspect.unwrap(getattr(build, "func", build)), "__code__", None)
    path = Path(code.co_filename if code else "")
    return {path.name: path} if path.is_file() else {}
