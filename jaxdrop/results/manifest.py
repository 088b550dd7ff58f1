"""`manifest.json`: what a run folder holds, and what may be added to it."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from jaxdrop.errors import InputError
from jaxdrop.results.files import write_atomically

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
DEFAULT_ARM = "default"

Point = dict[str, Any]
Row = tuple[int, list[int]]  # A seed, and the points that are trained on its batches.


def identity(value: Any) -> str:
    """Equal for equal settings, whatever their order, and whether 1 is spelt 1 or 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def digest(value: Any) -> str:
    return hashlib.sha256(identity(value).encode()).hexdigest()[:12]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """Runs that train together. Other shapes round differently, so a resume reuses this one.

    Attributes:
        rows: Its runs. Its file lists them in this order.
        height, width: The padded rectangle of rows and points that is compiled.
        static: The float settings that are compiled in.
        varying: The traced settings that may differ along a row.
    """

    rows: list[Row]
    height: int
    width: int
    static: list[str]
    varying: list[str]

    @property
    def runs(self) -> list[tuple[int, int]]:
        """`(point, seed)` pairs."""
        return [(point, seed) for seed, points in self.rows for point in points]

    def path(self, folder: Path) -> Path:
        return folder / "chunks" / f"{digest(vars(self))}.safetensors"


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """docs/sweeps.md describes each field."""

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
        path = folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) <= FORMAT_VERSION:
                return cls(**{**fields, "chunks": [Chunk(**chunk) for chunk in fields["chunks"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged or not jaxdrop's ({error!r}). Restore it, or use a new folder."
            ) from error
        raise InputError(
            f"{folder} has format version {version}, and this jaxdrop reads up to version "
            f"{FORMAT_VERSION}. Upgrade jaxdrop."
        )

    def conflicts(self, other: "Manifest") -> list[str]:
        """Every reason why `other`'s runs cannot be compared with these."""
        ours, theirs = self._conditions(), other._conditions()
        found = [f"{k}: {ours[k]!r}, then {theirs[k]!r}" for k in ours if ours[k] != theirs[k]]
        old, new = _values_by_arm(self.settings), _values_by_arm(other.settings)
        for arm in sorted((old.keys() & new.keys()) - {DEFAULT_ARM}):
            for name in sorted(old[arm].keys() | new[arm].keys()):
                was, now = (side[arm].get(name, {"null": None}) for side in (old, new))
                # A fixed setting is part of what the name means. It may grow into an axis that
                # includes it, and an axis may take any new values.
                if len(was) == 1 and not was.keys() <= now.keys():
                    before, after = (", ".join(map(repr, side.values())) for side in (was, now))
                    found.append(f"{name} of arm {arm!r}: {before}, then {after}")
        return found

    def _conditions(self) -> dict[str, Any]:
        # A file that was only renamed still holds the same data.
        data = {f"data {k}": v for k, v in self.data.items() if k not in ("name", "columns")}
        return data | {k: getattr(self, k) for k in ("precision", "generator", "build_version")}


def _values_by_arm(points: list[Point]) -> dict[str, dict[str, dict[str, Any]]]:
    arms: dict[str, dict[str, dict[str, Any]]] = {}
    for point in points:
        for name, value in point.items():
            arms.setdefault(point["arm"], {}).setdefault(name, {})[identity(value)] = value
    return arms
