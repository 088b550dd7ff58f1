"""The library's entry to the sweep engine."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxdrop.choices import COVERS
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, check_choice
from jaxdrop.store.folder import folder_for
from jaxdrop.store.results import Results
from jaxdrop.sweeps.pacing import Callback
from jaxdrop.sweeps.points import clean_points, clean_seeds
from jaxdrop.sweeps.request import Build, Request, Static, raw_examples
from jaxdrop.sweeps.runner import Runner, planned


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
) -> Results:
    """Trains every point on every seed, vectorised, and returns all that the folder then holds.

    Args:
        build: `(data, **point) -> Recipe`. It runs under the trace.
        points: Dicts of JSON values. Floats are traced, inside lists too; other values split
            the points into compiled programs. The engine honours `arm`, `epochs` and
            `train_size`, and passes them on only if `build` names them.
        data: The same for every run.
        seeds: The seeds, or N for 1 to N. With folds, by default one a fold.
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

    >>> import jaxdrop as jd
    >>> def build(data, learning_rate):
    ...     model = jd.softmax(data.features, data.num_classes)
    ...     return jd.Recipe(model=model, optimizer=jd.momentum(learning_rate))
    >>> data = jd.load_dataset("digits")
    >>> results = sweep(build, jd.grid(learning_rate=[0.03, 0.1]), data, seeds=3, epochs=2)
    >>> len(results.to_dataframe()), results.run(learning_rate=0.1, seed=2).predictions.shape
    (12, (360, 10))
    """
    if not isinstance(data, Dataset):
        raise InputError("data is not a Dataset. Use load_dataset or Dataset.from_arrays.")
    if folds not in (None, data.folds):
        data = raw_examples(data).dataset(folds)
    if (seeds := data.folds if seeds is None else seeds) is None:
        raise InputError("sweep needs seeds. Give their number, or list them.")
    check_choice("covers", covers or COVERS[0], COVERS)
    choices = {"metric": metric, "select": select, "covers": covers}
    cleaned = clean_points(points, epochs)
    request = Request(
        build=build,
        points=cleaned,
        data=data,
        seeds=clean_seeds(seeds, len(cleaned)),
        static=[static] if isinstance(static, str) else static,
        max_parallel=max_parallel,
        eval_every=eval_every,
        precision=precision,
        shard=shard,
        deterministic=deterministic,
        save_weights=save_weights,
        save_predictions=save_predictions,
        build_version=str(build_version),
        analysis={name: value for name, value in choices.items() if value is not None},
    )
    if workdir is None:
        workdir = tempfile.mkdtemp(prefix="jaxdrop-")
        atexit.register(shutil.rmtree, workdir, ignore_errors=True)
    with planned(request, folder_for(Path(workdir).expanduser(), shard)) as plan:
        return Runner(plan).run(callback)
