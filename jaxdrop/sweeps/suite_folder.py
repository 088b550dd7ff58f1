"""What a suite has beyond its data sets: their names, and one manifest and `source/` for all."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxdrop.analysis.poolable import check_poolable
from jaxdrop.errors import InputError, cause_of
from jaxdrop.store import formats, sources
from jaxdrop.store.folder import run_folders, write_flags
from jaxdrop.store.manifest import SuiteManifest, save_manifest
from jaxdrop.sweeps.joining import with_command
from jaxdrop.sweeps.plan import Plan

_SHARDS_LOCK = ".manifest.lock"  # Shards share the manifest, and wait their turn to change it.


def check_name(name: object, earlier: Collection[str]) -> None:
    """Each name is a folder's, also on a file system that ignores case."""
    taken = {"figures", "source", *map(str.casefold, earlier)}
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)) or name.casefold() in taken:
        raise InputError(
            f"{name!r} cannot name a data set. Give each a name of its own, of letters, digits, - "
            "and _."
        )


def check_together(root: Path, plans: Sequence[Plan], baseline: str | None, pool: bool) -> None:
    """The pooled verdict will be over these data sets, and those that the folder has already."""
    manifests = {plan.name: plan.manifest for plan in plans}
    for name in manifest_of(root).datasets:
        if name not in manifests and (folders := run_folders(root / name)):
            with contextlib.suppress(InputError):  # The report leaves a damaged one out too.
                manifests[name] = formats.load_manifest(folders[0])
    check_poolable(manifests, baseline or plans[0].spec.baseline, pool=pool)


def begin(
    root: Path,
    plans: Sequence[Plan],
    failed: Mapping[str, Exception],
    shared: Mapping[str, Any],
    pool: bool,
) -> None:
    """`shared` has the arguments of `sweep` for the whole suite."""
    with filelock.FileLock(root / _SHARDS_LOCK):
        suite = manifest_of(root)
        # This command alone replays the suite if it does so for each data set.
        alone = {plan.name for plan in plans if plan.manifest.commands == [[*plan.spec.flags]]}
        whole = alone >= {*suite.datasets, *(plan.name for plan in plans)}
        adds = any(plan.jobs for plan in plans)
        suite.commands = with_command(suite.commands, shared["flags"], whole, adds)
        suite.datasets = list(dict.fromkeys([*suite.datasets, *shared["data"]]))
        suite.failed = {k: why for k, why in suite.failed.items() if k not in shared["data"]}
        suite.failed |= {name: cause_of(error) for name, error in failed.items()}
        pooled: Any = {k: shared[k] for k in ("baseline", "margin") if shared[k] is not None}
        suite.analysis |= pooled
        suite.pool = pool
        save_manifest(root, suite)  # First, since other files without it make no suite's folder.
        for files in (shared["sources"], *(plan.spec.sources for plan in plans)):
            sources.keep(root, files)
        write_flags(root, suite.commands)


def note_failures(root: Path, failed: Mapping[str, Exception]) -> None:
    with filelock.FileLock(root / _SHARDS_LOCK):
        suite = manifest_of(root)
        suite.failed |= {name: cause_of(error) for name, error in failed.items()}
        save_manifest(root, suite)


def manifest_of(root: Path) -> SuiteManifest:
    return found if isinstance(found := formats.load(root), SuiteManifest) else SuiteManifest()
