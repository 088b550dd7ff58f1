"""The library's entry to the sweep engine."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxdrop.data.dataset import Dataset
from jaxdrop.results.folder import folder_for
from jaxdrop.results.results import Results
from jaxdrop.sweeps.engine import Callback
from jaxdrop.sweeps.family import Build
from jaxdrop.sweeps.plan import planned
from jaxdrop.sweeps.points import clean_points, clean_seeds
from jaxdrop.sweeps.request import Request, Static


def sweep(
    build: Build,
    points: Iterable[Mapping[str, Any]],
    data: Dataset,
    *,
    seeds: int | Iterable[int],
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
) -> Results:
    """Trains every point on every seed, vectorised, and returns all that the folder then holds.

    Args:
        build: `(data, **point) -> Recipe`. It runs under the trace.
        points: Dicts of JSON values. Floats are traced, inside lists too; other values split
            the points into compiled programs. The engine honours `arm`, `epochs` and
            `train_size`, and passes them on only if `build` names them.
        data: The same for every run.
        seeds: The seeds, or N for 1 to N.
        epochs: For the points that do not say.
        workdir: The run folder. Calling again computes only what it lacks. Without one, a
            temporary folder is used, and removed when Python exits.
        static: Float settings to compile in, or a function from a point to their names.
        max_parallel: The most runs in a chunk, in place of the planner's choice.
        eval_every: Epochs between evaluations; by default a tenth of the run.
        callback: Gets a list of rows, as dicts, whenever a chunk is evaluated.
        precision: As `Recipe.precision`.
        shard: `(I, N)`: train only share I of N of the seeds, in a subfolder.
        deterministic: Makes a GPU repeat its results bit for bit, at some cost in speed.
        save_weights: Whether to keep each run's final weights.
        build_version: Change it when `build` changes meaning; the old folder is then refused.

    >>> import jaxdrop as jd
    >>> def build(data, learning_rate):
    ...     model = jd.softmax(data.features, data.num_classes)
    ...     return jd.Recipe(model=model, optimizer=jd.momentum(learning_rate))
    >>> data = jd.load_dataset("digits")
    >>> results = sweep(build, jd.grid(learning_rate=[0.03, 0.1]), data, seeds=3, epochs=2)
    >>> len(results.to_dataframe()), results.run(learning_rate=0.1, seed=2).predictions.shape
    (12, (360, 10))
    """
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
        build_version=str(build_version),
    )
    if workdir is None:
        workdir = tempfile.mkdtemp(prefix="jaxdrop-")
        atexit.register(shutil.rmtree, workdir, ignore_errors=True)
    with planned(request, folder_for(Path(workdir).expanduser(), shard)) as plan:
        return plan.carry_out(callback)
