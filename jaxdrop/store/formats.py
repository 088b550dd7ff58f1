"""Loading a manifest of any format. No other file knows how the older formats differed.

Those open whole, but are never written to: their runs had other defaults than new ones would.
"""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import DataInfo
from jaxdrop.data.tables import SUFFIXES
from jaxdrop.errors import InputError
from jaxdrop.store import sources
from jaxdrop.store.chunk import Chunk
from jaxdrop.store.manifest import ERROR, FORMAT_VERSION, LOSS, MANIFEST, Manifest, SuiteManifest
from jaxdrop.store.points import Point, digest, length_axes

Json = dict[str, Any]
_SUITE_INDEX = "suite.json"  # In place of a manifest, in a suite of format 3.
# The command's settings that format 1 or 2 lacked, at the values that their runs had.
LATER_SETTINGS: Point = {
    "optimizer": "momentum",
    "final_momentum": None,
    "noise_window": [0.0, 1.0],
    "batch_norm": False,
    "shift": 0,
    "trick": None,
} | dict.fromkeys(("label_smoothing", "mixup", "adversarial", "virtual_adversarial"), 0.0)
_NUMBERS_UNTIL_FORMAT_4 = {
    "gaps": ("none", "-", "\N{EN DASH}", "\N{EM DASH}", "."),
    "units": tuple("$€£¥%"),
}


def load(folder: Path) -> Manifest | SuiteManifest | None:
    """None if the folder has no manifest."""
    path = folder / MANIFEST if (folder / MANIFEST).exists() else folder / _SUITE_INDEX
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if path.name == _SUITE_INDEX:
            return _suite_from_format_3(fields)
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            if "datasets" in fields:
                return SuiteManifest(**fields)
            upgrades = _from_format_1, _from_format_2, _from_format_3, _from_format_4
            for upgrade in upgrades[version - 1 :]:
                fields = upgrade(fields, folder)
            chunks = [Chunk(**chunk) for chunk in fields["chunks"]]
            return Manifest(**fields | {"data": DataInfo(**fields["data"]), "chunks": chunks})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged or not jaxdrop's ({error!r}). Restore it, or use a new folder."
        ) from error
    raise InputError(
        f"{folder} has format version {version}, and this jaxdrop reads up to version "
        f"{FORMAT_VERSION}. Upgrade jaxdrop."
    )


def load_manifest(folder: Path) -> Manifest:
    """That of one data set's runs."""
    if not isinstance(manifest := load(folder), Manifest):
        raise InputError(f"{folder} is not the run folder of one data set. Name one that is.")
    return manifest


def _from_format_1(fields: Json, _: Path) -> Json:
    recorded = {"metrics": {"loss": LOSS, "error": ERROR}, "step_metrics": ["frozen_fraction"]}
    return fields | recorded | {"format_1_points": len(fields["settings"])}


def _from_format_2(fields: Json, _: Path) -> Json:
    data = fields["data"]
    task = "classification" if data["classes"] else "regression"
    data = data | {"task": task, "by_seed": bool(data.get("folds"))}
    points = fields["settings"]
    # It did not record whether several lengths were asked for at once, or one after another.
    flags = [flag for command in fields.get("commands", ()) for flag in command]
    at_once = any(re.search("epochs=[^:]*,", flag) for flag in flags)
    at_once |= not (flags or any(chunk.get("after") for chunk in fields["chunks"]))
    axes = length_axes(points, range(len(points))) if at_once else []
    return fields | {"data": data, "format_2_points": len(points), "length_axes": axes}


def _from_format_3(fields: Json, folder: Path) -> Json:
    gone = ("implied", "default_ranges", "format_1_points", "format_2_points")
    former = {name: fields.pop(name) for name in gone if name in fields}
    chunks = [{k: chunk[k] for k in chunk if k != "added"} for chunk in fields["chunks"]]
    copies = {file: sources.find(folder, name) for file, name in fields.get("sources", {}).items()}
    files = {file: path.read_bytes() for file, path in copies.items() if path}
    code = sources.code_by_arm(fields["settings"], files, fields.get("analysis", {}).values())
    data = fields["data"] | {"metric": TASKS[fields["data"]["task"]].metric}
    guess = data.pop("guess", None)
    trivial = {} if guess is None else {"1": {f"test_{data['metric']}": guess}}
    return fields | {
        "former": former,
        "chunks": chunks,
        "code": code,
        "data": data,
        "trivial": trivial,
    }


def _from_format_4(fields: Json, _: Path) -> Json:
    """Its record had only each seed's chosen trial, as `[seed, trial, validation, test]`."""
    if not (record := fields.get("recorded")):
        return fields
    trials, methods = record["trials"], []
    for point, flops, runs in zip(record["points"], record["flops"], record["runs"], strict=True):
        scores = [
            [scores if trial == chosen else [None, None] for trial in range(1, trials + 1)]
            for _, chosen, *scores in runs
        ]
        about = {"source": "recorded", "version": record["version"], "chosen_only": True}
        methods.append({"point": point, "flops": flops, "scores": scores} | about)
    seeds = [seed for seed, *_ in record["runs"][0]]
    today = {"metric": record["metric"], "seeds": seeds, "trials": trials, "methods": methods}
    return fields | {"recorded": today}


def _suite_from_format_3(index: Json) -> SuiteManifest:
    baseline: Any = {"baseline": index["baseline"]} if index.get("baseline") else {}
    return SuiteManifest(
        format_version=3, datasets=index["names"], failed=index["failed"], analysis=baseline
    )


def align_settings(manifests: Collection[Manifest]) -> None:
    """Gives the points of older folders the settings that later folders beside them have."""
    named = {name for manifest in manifests for point in manifest.settings for name in point}
    for manifest in (m for m in manifests if m.format_version < 3 and len(manifests) > 1):
        added = {name: value for name, value in LATER_SETTINGS.items() if name in named}
        manifest.settings = [point | (added | point) for point in manifest.settings]
        manifest.former["implied"] = added


def unnamed_sources(folder: Path) -> dict[str, str]:
    """The copy of each file that a `flags.txt` of an older format meant, unless it named one."""
    manifest = load(folder)
    is_old = isinstance(manifest, Manifest) and manifest.format_version < 4
    return manifest.sources if is_old else {}  # type: ignore[union-attr]


def settings_digest(manifest: Manifest, settings: Point) -> str:
    """Older formats left out the settings that had been added, if those were off."""
    off = manifest.former.get("implied", {})
    return digest({k: v for k, v in settings.items() if k not in off or v != off[k]})


def has_reversed_metric(manifest: Manifest, point: int, settings: Point, metric: str) -> bool:
    """Whether format 2 scored the command's logistic run as if label 1 were its positive class."""
    positive, classes = settings.get("positive_class"), manifest.data.classes
    if point >= manifest.former.get("format_2_points", 0) or positive not in classes:
        return False
    is_second = classes.index(positive) == 1
    wrong = {"auc": not is_second, "calibration": not is_second or len(classes) > 2}
    return wrong.get(metric, False)


def had_encoding(manifest: Manifest) -> bool:
    """Whether format 2 wrote a JSON file beside the preprocessing, as it did for every table."""
    data = manifest.data
    is_table = bool(data.columns) and (data.name == "table" or data.name.lower().endswith(SUFFIXES))
    return is_table and not manifest.former.get("format_1_points")


def as_fitted_today(saved: Json, manifest: Manifest, arrays: Mapping[str, np.ndarray]) -> Json:
    """The JSON beside a folder's preprocessing, with what an older one meant but did not say."""
    data = manifest.data
    fitted: Json = {"columns": [], "origins": [], "usual": []} | saved
    if not fitted["columns"]:  # Named arrays, and format 1's tables. Gaps take the mean, if kept.
        means = arrays["offset"].tolist() if data.center else [None] * len(data.columns)
        named = zip(data.columns, means, strict=False)
        fitted["columns"] = [{"name": name, "fill": mean, "spelling": {}} for name, mean in named]
    if manifest.format_version >= 5:
        return fitted
    for column in fitted["columns"]:
        is_text = column.get("categories")
        column["spelling"] = {"capitals": "ignored"} if is_text else _NUMBERS_UNTIL_FORMAT_4
    if len(data.example_shape) == 1 and not TASKS[data.task].takes_ids:
        fitted["usual"] = _usual_values(fitted["columns"], manifest, arrays)
    return fitted


def _usual_values(
    columns: list[Json], manifest: Manifest, arrays: Mapping[str, np.ndarray]
) -> list[list[float] | None]:
    """Each feature's range and reach, judged from its mean and spread.

    Format 4 blanked a value 20 times further out than the others, and a negative code among
    positive values, but did not save which. So any cell that may be one of those is refused.
    """
    data, usual = manifest.data, list[list[float] | None]()
    features = [column for column in columns for _ in column.get("categories") or [None]]
    for i, (offset, divisor) in enumerate(zip(arrays["offset"], arrays["divisor"], strict=True)):
        column = features[i] if i < len(features) else {}
        middle = float(offset if data.center else column.get("fill") or 0)
        spread = float(divisor if data.scale == "standard" else max(divisor, abs(middle)))
        low = max(middle - 2 * spread, 0) if middle >= 0 else middle - 2 * spread
        reach = (16 if manifest.format_version == 4 else 100) * spread
        usual.append(None if column.get("categories") else [low, middle + 2 * spread, reach])
    return usual
