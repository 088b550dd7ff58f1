"""`manifest.json`: what a run folder holds, and what may be added to it."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxdrop.errors import InputError
from jaxdrop.store.chunk import Chunk
from jaxdrop.store.files import write_atomically
from jaxdrop.store.points import DEFAULT_ARM, Point, identity

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
LOSS = {"higher_is_better": False, "unit": "nats"}
ERROR = {"higher_is_better": False, "unit": "%"}
_DATA_CONDITIONS = ("checksum", "sizes", "example_shape", "classes", "scale", "center", "folds")


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """docs/sweeps.md describes each field. A default is what a folder that lacks it meant."""

    format_version: int = FORMAT_VERSION
    data: dict[str, Any]
    precision: str
    generator: str
    build_version: str
    shard: list[int] | None
    versions: dict[str, str]
    device: str
    deterministic: bool
    continued_on: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    commands: list[list[str]] = dataclasses.field(default_factory=list)
    analysis: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: dict[str, dict[str, Any]] = dataclasses.field(
        default_factory=lambda: {"loss": LOSS, "error": ERROR}
    )
    step_metrics: list[str] = dataclasses.field(default_factory=lambda: ["frozen_fraction"])
    best_by: str | None = None
    implied: dict[str, Any] = dataclasses.field(default_factory=dict)
    signatures: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    format_1_points: int = 0
    finished_rows: int = 0
    settings: list[Point] = dataclasses.field(default_factory=list)
    seeds: list[list[int]] = dataclasses.field(default_factory=list)
    chunks: list[Chunk] = dataclasses.field(default_factory=list)

    def save(self, folder: Path) -> None:
        def dump(value: Any) -> str:
            if not (
                isinstance(value, list) and value and isinstance(value[0], list | dict | Chunk)
            ):
                return json.dumps(value)
            items = (json.dumps(item, default=vars) for item in value)
            return "[\n    " + ",\n    ".join(items) + "\n  ]"

        fields = (f'  "{name}": {dump(value)}' for name, value in vars(self).items())
        write_atomically(folder / MANIFEST, "{\n" + ",\n".join(fields) + "\n}\n")

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Reads any format so far as today's."""
        path = folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format_version")) <= FORMAT_VERSION:
                fields |= {"format_1_points": len(fields["settings"])} if version == 1 else {}
                return cls(**{**fields, "chunks": [Chunk(**chunk) for chunk in fields["chunks"]]})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged or not jaxdrop's ({error!r}). Restore it, or use a new folder."
            ) from error
        raise InputError(
            f"{folder} has format version {version}, and this jaxdrop reads up to version "
            f"{FORMAT_VERSION}. Upgrade jaxdrop."
        )

    def add_settings(self, implied: Mapping[str, Any]) -> None:
        """Gives the points the settings that are newer than they are, at what they then meant."""
        new = {name: value for name, value in implied.items() if name not in self.implied}
        self.implied = self.implied | new
        self.settings = [p | {k: v for k, v in new.items() if k not in p} for p in self.settings]
        self.chunks = [dataclasses.replace(c, added=[*c.added, *new]) for c in self.chunks]

    def conflicts(self, other: "Manifest") -> list[str]:
        """Every reason why `other`'s runs cannot be compared with these."""
        ours, theirs = self._conditions(), other._conditions()
        found = [f"{k}: {ours[k]!r}, then {theirs[k]!r}" for k in ours if ours[k] != theirs[k]]
        old, new = _values_by_arm(self.settings), _values_by_arm(other.settings)
        for arm in sorted((old.keys() & new.keys()) - {DEFAULT_ARM}):
            for name in sorted((old[arm].keys() | new[arm].keys()) - {"epochs"}):
                was, now = (side[arm].get(name, {"null": None}) for side in (old, new))
                # A fixed setting is part of what the name means. It may grow into an axis that
                # includes it, and an axis may take any new values.
                if len(was) == 1 and not was.keys() <= now.keys():
                    before, after = (", ".join(map(repr, side.values())) for side in (was, now))
                    found.append(f"{name} of arm {arm!r}: {before}, then {after}")
        return found

    def _conditions(self) -> dict[str, Any]:
        # A file or a column that was only renamed still holds the same data.
        return (
            {f"data {name}": self.data.get(name) for name in _DATA_CONDITIONS}
            | {name: getattr(self, name) for name in ("precision", "generator", "build_version")}
            | {"select": f"best by {self.best_by}" if self.best_by else "last"}
        )


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Where two signatures differ. Those that other libraries traced cannot be compared."""
    if old.get("libraries") != new["libraries"]:
        return []
    return [part for part in old if new.get(part, old[part]) != old[part]]


def _values_by_arm(points: list[Point]) -> dict[str, dict[str, dict[str, Any]]]:
    arms: dict[str, dict[str, dict[str, Any]]] = {}
    for point in points:
        for name, value in point.items():
            arms.setdefault(point["arm"], {}).setdefault(name, {})[identity(value)] = value
    return arms
