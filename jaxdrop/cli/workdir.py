"""The run folder of a command that names none, and the folders around it."""

import contextlib
import re
from pathlib import Path
from typing import Any

from jaxdrop.cli.flags import Options
from jaxdrop.core.metrics import BUILT_IN
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import describe
from jaxdrop.errors import InputError
from jaxdrop.settings.crossing import DEFAULT_RANGES
from jaxdrop.settings.declarations import implied
from jaxdrop.settings.values import is_file
from jaxdrop.store.folder import run_folders, shards_in
from jaxdrop.store.formats import load_manifest, without_implied
from jaxdrop.store.manifest import Manifest
from jaxdrop.store.points import Point, digest, without_epochs
from jaxdrop.store.ranges import Range
from jaxdrop.sweeps.plan import Plan


def derived_workdir(options: Options, arguments: dict[str, Any]) -> Path:
    """The derived name leaves the seeds and trials out, so that more of them grow the same folder.

    It leaves out the ends of default ranges too, which another version may have moved.
    """
    data = arguments["data"]
    name = re.sub(r"\W+", "_", options.experiment or data.name)
    points = [without_implied(point, implied()) for point in arguments["points"]]
    points = [p | {k: "searched" for k in p if p[k] in DEFAULT_RANGES.values()} for p in points]
    study = [describe(data).checksum, options.precision, points]
    metric, best = options.metric or TASKS[data.task].metric, options.select == "best"
    changes_what_is_saved = best or options.trials or metric in BUILT_IN or is_file(metric)
    if changes_what_is_saved:
        study += [metric, metric if best else None]
    return Path("runs", f"{name}-{digest(study)[:8]}")


def saved_ranges(root: Path) -> dict[str, Range]:
    folders = run_folders(root)
    return load_manifest(folders[0]).default_ranges if folders else {}


def shorter_study(root: Path, plan: Plan) -> Path | None:
    """A folder beside `root` that holds these points with fewer epochs."""

    def recipe(point: Point) -> str:
        return without_epochs(without_implied(point, implied()))

    def conditions(manifest: Manifest) -> tuple:
        return manifest.data.checksum, manifest.precision, manifest.best_by

    asked, found = {recipe(point): point["epochs"] for point in plan.spec.points}, {}
    for folder in sorted(root.parent.glob(f"{root.name.rpartition('-')[0]}-*")):
        with contextlib.suppress(InputError, OSError):  # Any other folder may be there.
            old = load_manifest(next(iter(shards_in(folder).values()), folder))
            shorter = [p["epochs"] for p in old.settings if p["epochs"] < asked.get(recipe(p), 0)]
            if shorter and conditions(old) == conditions(plan.manifest):
                found[folder] = max(shorter)
    return max(found, key=found.__getitem__, default=None)
