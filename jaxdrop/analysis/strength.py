"""What strength should people use? The values that the searches chose."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.study import Study
from jaxdrop.choices import DEFAULTS
from jaxdrop.store.files import write_atomically
from jaxdrop.store.points import rounded, spell
from jaxdrop.store.ranges import Range, ranges_in, with_values
from jaxdrop.store.tidy import cell


class Strength(NamedTuple):
    """One arm's choices, by all its seeds on one data set or, if `dataset` is "", on all.

    Attributes:
        group: The arm on the first of those data sets.
        typed: The settings that the command gave within that arm's flag.
        ranges, values: By setting, what was searched there, and every value that was chosen.
    """

    dataset: str
    group: Group
    typed: list[str]
    ranges: dict[str, Range]
    values: dict[str, list[float]]

    def flag(self, names: Sequence[str] = ()) -> str:
        """The medians, ready to paste, with those of `names` that the arm sets."""
        medians = {
            name: _short(float(np.median(values)), self.ranges[name]["scale"])
            for name, values in self.values.items()
        }
        point = with_values(self.group.point, medians)
        # An arm's name gives the standard tricks, but not a user's files.
        files = [name for name in ("model", "trick") if ".py:" in str(point.get(name))]
        names = [*files, *(name for name in (*self.typed, *names) if name not in ("arm", "trick"))]
        shown = dict.fromkeys([*names, *(name.partition("/")[0] for name in self.ranges)])
        settings = [f"{k}={spell(point[k])}" for k in shown if point.get(k) is not None]
        return shlex.quote(f"--arm={':'.join([self.group.arm, *settings])}")


def strengths(studies: Mapping[str, Study], *, pooled: bool) -> list[Strength]:
    """For each arm that searched. Unless they are `pooled`, each data set has its own."""
    by_key: dict[tuple[str, str], Strength] = {}
    for name, study in studies.items():
        dataset = "" if pooled else name
        for group in (group for group in study.groups if group.budget and group.count("ok")):
            first = Strength(dataset, group, _typed(study, group.arm), ranges_in(group.point), {})
            strength = by_key.setdefault((dataset, group.label), first)
            for setting, values in group.chosen_values.items():
                if values and setting in strength.ranges:
                    strength.values.setdefault(setting, []).extend(values)
    return [strength for strength in by_key.values() if strength.values]


def _typed(study: Study, arm: str) -> list[str]:
    commands = study.stored.manifest.commands
    flags = (flag for one in commands for flag in itertools.takewhile(DEFAULTS.__ne__, one))
    of_arm = (flag for flag in flags if flag.startswith(f"--arm={arm}:"))
    return [name for flag in of_arm for name in re.findall(r":(\w+)=", flag)]


def write(folder: Path, found: Sequence[Strength]) -> None:
    """`settings.csv`, if there was a search: the quartiles of the chosen values."""
    rows = [
        (one.dataset, cell(one.group.label), setting, *np.quantile(values, [0.25, 0.5, 0.75]))
        for one in found
        for setting, values in one.values.items()
    ]
    table = pd.DataFrame(rows, columns=["dataset", "arm", "setting", "low", "median", "high"])
    if rows:
        table = table if table["dataset"].any() else table.drop(columns="dataset")
        write_atomically(folder / "settings.csv", table.to_csv(index=False))
    else:
        (folder / "settings.csv").unlink(missing_ok=True)


def _short(value: float, scale: str) -> object:
    """Three digits of the value, or two of its distance from 1."""
    return rounded(1 - float(f"{1 - value:.2g}"), 9) if scale == "log1m" else rounded(value, 3)
