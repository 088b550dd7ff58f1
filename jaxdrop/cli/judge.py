"""`judge`: what `jaxdrop run --suite` does, from a script or a notebook."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxdrop.analysis.page import Report
from jaxdrop.analysis.report import report
from jaxdrop.cli.flags import as_flags, parse
from jaxdrop.cli.suite import suite_arguments
from jaxdrop.errors import InputError
from jaxdrop.settings import user_files
from jaxdrop.store.points import spell
from jaxdrop.sweeps.sweep import sweep


def judge(
    tricks: Mapping[str, Callable],
    *,
    suite: str | os.PathLike = "profile",
    workdir: str | os.PathLike | None = None,
    **flags: Any,
) -> Report:
    """Runs tricks on a suite, beside the recorded methods, and returns the report.

    Args:
        tricks: By the name of its arm, each function from a recipe to a changed one.
        suite: "profile", "tables", or the path of a suite's file.
        workdir: The run folder. Calling again computes only what it lacks. Without one, a
            temporary folder is used, and removed when Python exits.
        flags: Those of `jaxdrop run`, such as `num_seeds=20` or `figures=False`. `arm` is a
            list of further arms, as the command would spell them.
    """
    if not (isinstance(tricks, Mapping) and all(map(callable, tricks.values()))):
        raise InputError('judge needs functions by name, as in judge({"mine": trick}).')
    if odd := [arm for arm in tricks if not re.fullmatch(r"\w[\w+-]*", str(arm))]:
        raise InputError(f"{odd[0]!r} cannot name an arm. Use letters, digits, _, - and +.")
    specs = {arm: _spec_of(arm, function) for arm, function in tricks.items()}
    more_arms = flags.pop("arm", [])
    arms = [f"{arm}:trick={spec}" for arm, spec in specs.items()]
    arms += [more_arms] if isinstance(more_arms, str) else more_arms
    given = {name: _as_typed(value) for name, value in flags.items() if value is not None}
    options = parse("run", as_flags(given | {"suite": os.fspath(suite), "arm": arms}))
    if options.dry_run or options.shard:
        raise InputError("judge trains a whole suite. For dry_run or shard, use the command.")

    functions = {spec: tricks[arm] for arm, spec in specs.items()}
    with user_files.frozen({}, functions):
        results = sweep(**suite_arguments(options), workdir=workdir)
    return report(results, margin=options.margin, figures=options.figures)


def _spec_of(arm: str, function: Callable) -> str:
    """It stands where the command has `FILE.py:NAME`. The folder keeps the source in that file."""
    name = getattr(function, "__name__", "")
    return f"{re.sub(r'[+-]', '_', arm)}.py:{name if name.isidentifier() else 'trick'}"


def _as_typed(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return list(map(spell, value))
    return value if isinstance(value, bool) else spell(value)
