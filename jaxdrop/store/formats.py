"""Older run folders, read as today's. No other file of the store knows how they differed."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrop.data.dataset import DataInfo
from jaxdrop.data.tables import SUFFIXES
from jaxdrop.errors import InputError
from jaxdrop.store.chunk import Chunk
from jaxdrop.store.manifest import ERROR, FORMAT_VERSION, LOSS, MANIFEST, Manifest
from jaxdrop.store.points import Point, length_axes

Json = dict[str, Any]


def load_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format_version")) <= FORMAT_VERSION:
            for upgrade in (_from_format_1, _from_format_2)[version - 1 :]:
                fields = upgrade(fields)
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


def _from_format_1(fields: Json) -> Json:
    recorded = {"metrics": {"loss": LOSS, "error": ERROR}, "step_metrics": ["frozen_fraction"]}
    return fields | recorded | {"format_1_points": len(fields["settings"])}


def _from_format_2(fields: Json) -> Json:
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


def format_of(manifest: Manifest, point: int) -> int:
    """The format that the folder had when a point was added."""
    if point < manifest.format_1_points:
        return 1
    return 2 if point < manifest.format_2_points else FORMAT_VERSION


def add_settings(manifest: Manifest, implied: Point) -> None:
    """Gives the points the settings that are newer than they are, at what they then meant."""
    new = {name: value for name, value in implied.items() if name not in manifest.implied}
    manifest.implied = manifest.implied | new
    manifest.settings = [point | (new | point) for point in manifest.settings]
    manifest.chunks = [dataclasses.replace(c, added=[*c.added, *new]) for c in manifest.chunks]


def without_implied(point: Point, implied: Point) -> Point:
    """The point as it was spelt before the `implied` settings existed. Names are made of that."""
    return {k: v for k, v in point.items() if k not in implied or v != implied[k]}


def has_reversed_metric(manifest: Manifest, point: int, settings: Point, metric: str) -> bool:
    """Whether format 2 scored the command's logistic run as if label 1 were its positive class."""
    positive, classes = settings.get("positive_class"), manifest.data.classes
    if point >= manifest.format_2_points or positive not in classes:
        return False
    is_second = classes.index(positive) == 1
    return {"auc": not is_second, "calibration": not is_second or len(classes) > 2}.get(
        metric, False
    )


def had_encoding(manifest: Manifest) -> bool:
    """Whether format 2 wrote a JSON file beside the preprocessing, as it did for every table."""
    data = manifest.data
    is_table = bool(data.columns) and (data.name == "table" or data.name.lower().endswith(SUFFIXES))
    return is_table and not manifest.format_1_points


def numeric_columns(data: DataInfo, arrays: Mapping[str, np.ndarray]) -> Json:
    """The encoding of named arrays, and of format 1's tables: gaps take the mean, if it is kept."""
    means = arrays["offset"].tolist() if data.center else [None] * len(data.columns)
    columns = [
        {"name": name, "fill": mean} for name, mean in zip(data.columns, means, strict=False)
    ]
    return {"columns": columns, "origins": []}
