"""The run folder of a command that names none, and the folders around it."""

import contextlib
import re
from pathlib import Path
from typing import Any

from jaxdrop.choices import DEFAULTS
from jaxdrop.cli.flags import Options
from jaxdrop.core.metrics import BUILT_IN
from jaxdrop.data.dataset import default_metric, describe
from jaxdrop.errors import InputError
from jaxdrop.settings.values import is_file
from jaxdrop.store.folder import shards_in
from jaxdrop.store.formats import load_manifest
from jaxdrop.store.manifest import FORMAT_VERSION, Manifest
from jaxdrop.store.points import digest, without_epochs
from jaxdrop.sweeps.plan import Plan

_GROWING = (
    "trials",
    "num_seeds",
    "seeds",
    "margin",
    "baseline",
    "pool",
)  # Not part of a suite's name.


def derived_workdir(options: Options, arguments: dict[str, Any]) -> Path:
    """The name leaves the seeds and trials out, so that more of them grow the same folder."""
    if options.suite:
        name = Path(options.suite).stem
        lines = arguments["sources"][f"{name}.suite"].decode().splitlines()
        study: list = [f for f in options.replay() if f[2:].partition("=")[0] not in _GROWING]
        study += [line.partition(DEFAULTS)[0] for line in lines]
        # A folder that has trained the baseline cannot use the record.
        loaded = [own for own in arguments["data"].values() if isinstance(own, dict)]
        study += [any("recorded" in own for own in loaded)]
    else:
        data = arguments["data"]
        name = re.sub(r"\W+", "_", options.experiment or data.name)
        study = [describe(data).checksum, options.precision, arguments["points"]]
        metric, best = options.metric or default_metric(data), options.select == "best"
        changes_what_is_saved = best or options.trials or metric in BUILT_IN or is_file(metric)
        study += [options.track] if options.track else []
        study += [metric, best] if changes_what_is_saved else []
    return Path("runs", f"{name}-{digest([FORMAT_VERSION, study])[:8]}")


def shorter_study(root: Path, plan: Plan) -> Path | None:
    """A folder beside `root` that holds these points with fewer epochs."""

    def conditions(manifest: Manifest) -> tuple:
        return manifest.format_version, manifest.data.checksum, manifest.precision, manifest.best_by

    asked, found = {without_epochs(point): point["epochs"] for point in plan.spec.points}, {}
    for folder in sorted(root.parent.glob(f"{root.name.rpartition('-')[0]}-*")):
        with contextlib.suppress(InputError, OSError):  # Any other folder may be there.
            old = load_manifest(next(iter(shards_in(folder).values()), folder))
            shorter = [
                p["epochs"] for p in old.settings if p["epochs"] < asked.get(without_epochs(p), 0)
            ]
            if shorter and conditions(old) == conditions(plan.manifest):
                found[folder] = max(shorter)
    return max(found, key=found.__getitem__, default=None)
