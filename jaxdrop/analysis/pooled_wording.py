"""A pooled report's answer in words, and its notes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxdrop.analysis import wording
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.effects import FEWEST_DATA_SETS, Effect, Pooled, record_versions
from jaxdrop.analysis.leaderboard import in_percent
from jaxdrop.analysis.statistics import Estimate
from jaxdrop.analysis.study import Study
from jaxdrop.errors import listed

_SENTENCES = 4
_OFTEN = 0.1  # Of the data sets. On fewer, five seeds may crowd at a range's edge by chance.


def verdicts(
    found: Sequence[Pooled], pairs: Sequence[Comparison], margin: float | None
) -> list[str]:
    """A few sentences on each trained arm. With many arms, the leaderboard speaks for them."""
    trained = [one for one in found if one.is_own]
    if 0 < len(trained) <= _SENTENCES:
        others = pairs[len(found) :]
        return [_sentence(one, others, margin) for one in trained]
    if not found:
        return ["No verdict: no arm meets the baseline."]
    effects = [effect for one in found for effect in one.effects]
    return [f"The leaderboard has {len(found)} verdicts, {effort(effects)}."]


def effort(effects: Sequence[Effect]) -> str:
    return " or ".join(dict.fromkeys(wording.effort(e.group, e.base) for e in effects))


def _sentence(one: Pooled, pairs: Sequence[Comparison], margin: float | None) -> str:
    c, count = one.comparison, len(one.effects)
    if not (mean := c.difference):
        return (
            f"No pooled verdict on {c.label} against {c.baseline}, which needs {FEWEST_DATA_SETS} "
            f"data sets and has {count}."
        )
    sentences = [
        f"{wording.claim(c, f'{margin or 0:g}%')}: {in_percent(mean.mean, mean.low, mean.high)} "
        f"over {count} data sets, {effort(one.effects)}",
        *(_what_is_known(mean, one.effects) if c.verdict == "undecided" else ()),
        *_against_the_others(c.label, pairs),
        *wording.its_cost(c),
        wording.what_differs(one.effects[0].group, one.effects[0].base),
    ]
    return ". ".join(sentences) + "."


def _what_is_known(mean: Estimate, effects: Sequence[Effect]) -> Iterator[str]:
    ends = {"gain": -mean.low, "loss": mean.high}
    sizes = {"gain": in_percent(mean.low), "loss": in_percent(mean.high)}
    bounds = [f"{kind} is under {sizes[kind].lstrip('+-')}" for kind in ends if ends[kind] > 0]
    yield f"Any {', and any '.join(bounds)}"
    # Whether the seeds' luck explains half of the variance between the data sets.
    is_luck = np.mean([effect.noise**2 for effect in effects]) > mean.sd**2 / 2
    yield f"More {'seeds or more ' * bool(is_luck)}data sets would narrow that"
    if is_luck and effects[0].base.recorded_by:
        yield "With more seeds, the baseline has to train too"


def _against_the_others(label: str, pairs: Sequence[Comparison]) -> Iterator[str]:
    turned = {"better": "worse", "worse": "better"}
    met = {c.baseline: c.verdict for c in pairs if c.label == label}
    met |= {c.label: turned.get(c.verdict, "") for c in pairs if c.baseline == label}
    beaten = {kind: [name for name in met if met[name] == kind] for kind in turned}
    if said := [f"{kind} than {listed(names)}" for kind, names in beaten.items() if names]:
        yield f"It is {', and '.join(said)}"


def notes(studies: Mapping[str, Study], found: Sequence[Pooled]) -> Iterator[str]:
    """What changes the meaning of the trained arms' verdicts."""
    trained = [one for one in found if one.is_own]
    for one in trained:
        for text, names in _narrow_ranges(one, of_recorded=False).items():
            if len(names) > _OFTEN * len(one.effects):
                yield f"Warning: on {listed(names)}, {text}."
        if one.effects and len(trained) > _SENTENCES:
            yield f"{wording.what_differs(one.effects[0].group, one.effects[0].base)}."
        yield from _gaps(studies, one)
    if busy := [
        k for k, s in studies.items() if any(run.status == "unfinished" for run in s.stored.runs)
    ]:
        yield f"Warning: unfinished runs of {listed(busy)} are left out."
    yield about_effects(studies)
    if sentence := about_the_record(studies):
        yield f"{sentence} With --norecorded, only the arms that you name are shown, and all train."
    yield "These verdicts hold only for data sets and models like these."
    if found[1:]:
        yield wording.HOLM


def about_effects(studies: Mapping[str, Study]) -> str:
    metrics = " or ".join(dict.fromkeys(study.criterion.name for study in studies.values()))
    return f"An effect is the relative change in the test {metrics}. Below zero is better."


def about_the_record(studies: Mapping[str, Study]) -> str:
    versions = record_versions(studies)
    return versions and f"The recorded methods are real runs that jaxdrop {versions} made."


def background(studies: Mapping[str, Study], found: Sequence[Pooled]) -> Iterator[str]:
    narrow = {text: names for one in found for text, names in _narrow_ranges(one).items()}
    yield from (f"On {listed(names)}, {text}." for text, names in narrow.items())
    for one in found:
        if not one.is_own:
            yield f"{wording.what_differs(one.effects[0].group, one.effects[0].base)}."
            yield from _gaps(studies, one)
    if grouped := [name for name, study in studies.items() if study.data.done]:
        yield f"Rows that belong together stay on one side of every split in {listed(grouped)}."
    yield "A pooled interval takes the data sets as a random sample of such data sets."
    if any(study.stored.manifest.recorded for study in studies.values()):
        yield "The trained arms are one family for Holm's method, and the recorded ones another."
        yield "Beside recorded runs, the interval of a single data set covers its seeds alone."


def _narrow_ranges(one: Pooled, of_recorded: bool = True) -> dict[str, list[str]]:
    """Each complaint about a range, and the data sets on which it holds."""
    found: dict[str, list[str]] = {}
    for effect in one.effects:
        sides = [
            side for side in (effect.group, effect.base) if of_recorded or not side.recorded_by
        ]
        for text in (text for side in sides for text in wording.too_narrow(side)):
            found.setdefault(text, []).append(effect.data)
    return found


def _gaps(studies: Mapping[str, Study], one: Pooled) -> Iterator[str]:
    c, effects = one
    if lacking := [name for name in studies if name not in {effect.data for effect in effects}]:
        yield (
            f"{c.label} is not compared on {listed(lacking)}: it was skipped there, or has no "
            "finished pair."
        )
    if lost := [effect.data for effect in effects if any(effect.comparison.diverged)]:
        yield (
            f"Seeds of {c.label} or {c.baseline} diverged on {listed(lost)}. They "
            f"{wording.DIVERGED}."
        )
    shares = {e.data: (e.group.share_diverged, e.base.share_diverged) for e in effects}
    searched = [e.data for e in effects if e.group.budget]
    if often := [name for name in searched if wording.diverges_often(*shares[name])]:
        ours, theirs = np.mean([shares[name] for name in often], axis=0)
        yield (
            f"On {listed(often)}, {ours:.0%} of the trials of {c.label} diverged, against "
            f"{theirs:.0%} of {c.baseline}, so it had fewer to choose from."
        )
