"""Whether studies of several data sets can be pooled. A suite asks before it trains."""

import itertools
import re
from collections.abc import Iterator, Mapping

from jaxdrop.data.copies import share_rows
from jaxdrop.data.dataset import DataInfo
from jaxdrop.errors import Conflict
from jaxdrop.store.manifest import Manifest
from jaxdrop.store.points import Point, setting_names, spell, without_epochs

_BY_TASK = ("learning_rate", "model")  # Their defaults depend on the task.


def check_poolable(manifests: Mapping[str, Manifest], baseline: str, *, pool: bool = True) -> None:
    """`manifests` are by the names that messages are to use.

    If they are not to be averaged, they may share data, and an arm's settings may differ.
    """
    named = {baseline, *(point["arm"] for m in manifests.values() for point in m.settings)}
    manifests = {name: manifest.with_recorded(named) for name, manifest in manifests.items()}
    for name, manifest in manifests.items():
        if baseline not in {point["arm"] for point in manifest.settings}:
            raise Conflict(f"{name} has no arm {baseline!r}. Name a baseline that every study has.")
        about = manifest.metrics.get(manifest.metric)
        if about and about["higher_is_better"] and manifest.metric != "auc":
            raise Conflict(
                f"The metric of {name}, {manifest.metric}, is better when higher, so its changes "
                "are no share of its size. Pool a metric that is 0 at best, such as an error."
            )
    arms = {name: _arms(manifest) for name, manifest in manifests.items()}
    for (a, ours), (b, theirs) in itertools.combinations(manifests.items(), 2):
        if pool and _same_data(ours.data, theirs.data):
            raise Conflict(
                f"{a} and {b} hold the same data, which would count twice. Leave one out."
            )
        ignored = _BY_TASK if ours.data.task != theirs.data.task else ()
        settings = _other_arms(arms[a], arms[b], baseline, ignored) if pool else ()
        for arm, here, there in itertools.chain(_other_code(ours, theirs), settings):
            raise Conflict(
                f"Arm {arm!r} has {here} on {a} but {there} on {b}, so it would not be one method. "
                "Run it alike on every data set, in a new workdir if need be."
            )


def _same_data(ours: DataInfo, theirs: DataInfo) -> bool:
    if ours.checksum == theirs.checksum or share_rows(ours.sketch, theirs.sketch):
        return True
    if ours.raw_checksum and theirs.raw_checksum:
        return ours.raw_checksum == theirs.raw_checksum
    # A folder that knows its data only as preprocessed.
    return len({(d.name, sum(d.sizes.values()), *d.classes) for d in (ours, theirs)}) == 1


def _other_code(ours: Manifest, theirs: Manifest) -> Iterator[tuple[str, str, str]]:
    for arm in ours.code.keys() & theirs.code.keys():
        for function, version in ours.code[arm].items():
            if theirs.code[arm].get(function, version) != version:
                yield arm, f"one version of {function}", "another"


def _arms(manifest: Manifest) -> dict[str, dict[str, str]]:
    """Each arm's settings as text, and under "budget" how many points each seed tries."""
    by_arm: dict[str, list[Point]] = {}
    for point in manifest.settings:
        by_arm.setdefault(point["arm"], []).append(point)
    found = {}
    for arm, points in by_arm.items():
        names = [name for name in setting_names(points) if name not in ("arm", "trial")]
        texts = {name: ",".join(sorted({spell(p.get(name)) for p in points})) for name in names}
        # A file is the same from whichever folder it was named.
        found[arm] = {name: re.sub(r"[^,+]*/(?=[^/]+\.py:)", "", texts[name]) for name in names}
        found[arm]["budget"] = str(len(set(map(without_epochs, points))))
    return found


def _other_arms(
    ours: Mapping[str, dict], theirs: Mapping[str, dict], baseline: str, ignored: tuple[str, ...]
) -> Iterator[tuple[str, str, str]]:
    """A setting may follow the data set, as its epochs do, if the baseline's does likewise."""
    for arm in (arm for arm in ours if arm in theirs):
        if (budgets := (ours[arm]["budget"], theirs[arm]["budget"]))[0] != budgets[1]:
            yield arm, f"a budget of {budgets[0]} settings", f"one of {budgets[1]}"
        names = (ours[arm].keys() | theirs[arm].keys()) - {*ignored}
        if ours[arm].get("min_steps", "none") != "none":  # Then the epochs follow from the data.
            names -= {"epochs"}
        for name in sorted(names):
            here, there, *bases = (
                side[of].get(name, "none") for of in (arm, baseline) for side in (ours, theirs)
            )
            differs = [here != bases[0], there != bases[1]]
            if any(differs) and (here != there or not all(differs)):
                yield arm, f"{name}={here} against {bases[0]}", f"{there} against {bases[1]}"
