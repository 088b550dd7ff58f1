"""Whether the record holds for a suite's command on one data set, and which runs it then spares."""

import functools
import hashlib
from typing import Any

import numpy as np

from jaxdrop import record
from jaxdrop.cli.arguments import DATA_FLAGS, Arguments
from jaxdrop.cli.flags import Options
from jaxdrop.data.dataset import Dataset, default_metric
from jaxdrop.errors import InputError
from jaxdrop.settings.crossing import expand, fit_to_data
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.settings.methods import METHODS
from jaxdrop.store.manifest import Recorded, RecordedMethod
from jaxdrop.store.points import PLAIN, Point, digest, identity

# Beside the data and the settings, these decide what a run scores and which one is chosen.
_DECISIVE = ("precision", "eval_every", "tune")


def with_record(options: Options, arguments: Arguments) -> Arguments:
    """The arguments with the record, if it holds, and without the arms that it wholly has."""
    if not (options.recorded and options.trials):
        return arguments
    try:
        methods = standard_points(options, arguments["data"])
    except InputError:  # Some method cannot have the command's settings.
        return arguments
    asked = conditions(options, arguments["data"])
    name = next((k for k, entry in record.index().items() if entry["conditions"] == asked), None)
    if name is None or options.trials > record.index()[name]["trials"]:
        return arguments

    # An arm that has a method's name and other settings takes that method's place.
    changed = {
        point["arm"]
        for point in arguments["points"]
        if identity(point) != identity(methods.get(point["arm"]))
    }
    recorded = _recorded(name, methods, changed, options.trials)
    arms = {method["point"]["arm"] for method in recorded["methods"]}
    if PLAIN not in arms:
        return arguments
    if checksum(arguments["data"], recorded["seeds"]) != record.index()[name]["checksum"]:
        raise InputError(
            f"The data of {name} has changed since the standard methods were recorded on it. "
            "Install jaxdrop and its dependencies again, or give --norecorded."
        )
    spared = arms if set(arguments["seeds"]) <= set(recorded["seeds"]) else set()
    points = [point for point in arguments["points"] if point["arm"] not in spared]
    return arguments | {"points": points, "recorded": recorded}


def standard_points(options: Options, data: Dataset) -> dict[str, Point]:
    """Each standard method's settings under this command."""
    texts = tuple((name, text) for name, text in options.given.items() if name in SETTINGS)
    return {point["arm"]: fit_to_data(point, data) for point in _expanded(texts, data.task)}


@functools.cache
def _expanded(texts: tuple[tuple[str, str], ...], task: str) -> list[Point]:
    return expand(dict(texts), {name: {} for name in METHODS}, {}, task, search=True)


def conditions(options: Options, data: Dataset) -> str:
    """A digest of the flags that decide the methods' results, where they are not default."""
    names = [name for name in ("dataset", *DATA_FLAGS, *_DECISIVE) if name != "data_dir"]
    flags: dict[str, Any] = {name: getattr(options, name) for name in names}
    flags = {name: value for name, value in flags.items() if value != options.defaults[name]}
    flags |= {"task": data.task, "scale": data.preprocessing.scale}
    flags |= {"metric": options.metric or default_metric(data, in_suite=True)}
    flags |= {"select": options.select or "last"}
    return digest([flags, identity(standard_points(options, data)[PLAIN])])


def checksum(data: Dataset, seeds: list[int]) -> str:
    """Of the first seed's splits as they are trained on, and of which rows the other seeds get."""
    total = hashlib.sha256()
    arrays = [array for split in data.splits.values() for array in split]
    if data.folds and data.examples:
        arrays += [rows for seed in seeds for rows in data.examples.rows(data.folds, seed).values()]
    for array in arrays:
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()[:16]


def _recorded(name: str, points: dict[str, Point], changed: set[str], trials: int) -> Recorded:
    """The methods that are still the recorded ones."""
    entry, scores, methods = record.index()[name], record.scores(name), []
    for arm, method in entry["methods"].items():
        is_reference = "point" in method
        is_same = is_reference or method["digest"] == digest(identity(points.get(arm)))
        if is_same and arm not in changed:
            methods.append(
                RecordedMethod(
                    point=method["point"] if is_reference else points[arm],
                    source="reference" if is_reference else "recorded",
                    version=method["version"],
                    flops=method["flops"],
                    chosen_only=False,
                    scores=np.where(np.isnan(scores[arm]), None, scores[arm]).tolist(),  # type: ignore[call-overload]
                )
            )
    return Recorded(metric=entry["metric"], seeds=entry["seeds"], trials=trials, methods=methods)
