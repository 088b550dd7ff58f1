"""A suite's answer in words, and its notes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxdrop.analysis import wording
from jaxdrop.analysis.budget import Curve
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.effects import FEWEST_DATA_SETS, Effect, Pooled
from jaxdrop.analysis.leaderboard import in_percent
from jaxdrop.analysis.statistics import Estimate
from jaxdrop.analysis.strength import Strength
from jaxdrop.analysis.study import Study
from jaxdrop.errors import listed

SENTENCES = 4  # With more trained arms than this, the table speaks for them.
_OFTEN = 0.1  # Of the data sets. On fewer, five seeds may crowd at a range's edge by chance.


def verdicts(
    found: Sequence[Pooled], pairs: Sequence[Comparison], margin: float | None
) -> list[str]:
    """A few sentences on each trained arm."""
    trained = [one for one in found if one.is_trained]
    if 0 < len(trained) <= SENTENCES:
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


def _against_the_others(label: str, pairs: Sequence[Comparison]) -> Iterator[str]:
    turned = {"better": "worse", "worse": "better"}
    met = {c.baseline: c.verdict for c in pairs if c.label == label}
    met |= {c.label: turned.get(c.verdict, "") for c in pairs if c.baseline == label}
    beaten = {kind: [name for name in met if met[name] == kind] for kind in turned}
    if said := [f"{kind} than {listed(names)}" for kind, names in beaten.items() if names]:
        yield f"It is {', and '.join(said)}"


def on_the_budget(label: str, curves: Sequence[Curve]) -> Iterator[str]:
    """`curves` are one arm's: the pooled one, or one for each data set."""
    if len(curves) == 1:
        (curve,) = curves
        effects = [in_percent(c.difference.mean) for c in curve.values() if c.difference]
        where = f" on {name}" if (name := curve[max(curve)].dataset) else ""
        yield f"Budget: after {listed(curve)} trials each, {label} has {listed(effects)}{where}."
    elif curves:
        fewer = sorted(curves[0])[len(curves[0]) // 2 - (len(curves[0]) < 3)]
        short = [curve[fewer] for curve in curves if fewer in curve]
        effects = [f"{c.dataset} {in_percent(c.difference.mean)}" for c in short if c.difference]
        yield f"Budget: after only {fewer} trials each, {label} has {listed(effects)}."


def on_the_strength(strengths: Iterable[Strength]) -> Iterator[str]:
    for one in strengths:
        where = f" on {one.dataset}" if one.dataset else ""
        yield f"Strength: the median choice{where} is {one.flag()}"


def notes(studies: Mapping[str, Study], found: Sequence[Pooled]) -> Iterator[str]:
    """What changes the meaning of the trained arms' verdicts."""
    for one in (one for one in found if one.is_trained):
        for text, names in _narrow_ranges(one, of_recorded=False).items():
            if len(names) > _OFTEN * len(one.effects):
                yield f"Warning: on {listed(names)}, {text}."
        yield from _gaps(studies, one)
    if busy := [
        k for k, s in studies.items() if any(run.status == "unfinished" for run in s.stored.runs)
    ]:
        yield f"Warning: unfinished runs of {listed(busy)} are left out."


def about_effects(studies: Mapping[str, Study]) -> str:
    metrics = " or ".join(dict.fromkeys(study.criterion.name for study in studies.values()))
    return (
        f"An effect is the relative change in the test {metrics}, after 5% of the trivial guess's "
        "score is added to both sides. Effects are averaged as log ratios. Below zero is better."
    )


def background(studies: Mapping[str, Study], found: Sequence[Pooled]) -> Iterator[str]:
    """For the page, and not the terminal."""
    yield about_effects(studies)
    yield "These verdicts hold only for data sets and models like these."
    yield wording.HOLM
    if versions := sorted({v for study in studies.values() for v in study.record_versions}):
        yield (
            f"The recorded rows are real runs that jaxdrop {listed(versions)} made. For Holm's "
            "method they are apart from the arms that train. With --norecorded, only the arms that "
            "you name are shown, and all train."
        )
    narrow = {text: names for one in found for text, names in _narrow_ranges(one).items()}
    yield from (f"On {listed(names)}, {text}." for text, names in narrow.items())
    for one in found:
        if not one.is_trained:
            yield from _gaps(studies, one)
        elif one.effects:
            yield f"{wording.what_differs(one.effects[0].group, one.effects[0].base)}."
    if grouped := [name for name, study in studies.items() if study.data.done]:
        yield f"Rows that belong together stay on one side of every split in {listed(grouped)}."


def _narrow_ranges(one: Pooled, of_recorded: bool = True) -> dict[str, list[str]]:
    """Each complaint about a range, and the data sets on which it holds."""
    found: dict[str, list[str]] = {}
    for effect in one.effects:
        sides = [s for s in (effect.group, effect.base) if of_recorded or s.source == "trained"]
        for text in (text for side in sides for text in wording.too_narrow(side)):
            found.setdefault(text, []).append(effect.data)
    return found


def _gaps(studies: Mapping[str, Study], one: Pooled) -> Iterator[str]:
    c, effects = one
    if lacking := [name for name in studies if name not in {effect.data for effect in effects}]:
        why = "it was skipped there, or has no finished pair"
        why = why if one.is_trained else "it has no meaning there, or is not recorded"
        yield f"{c.label} is not compared on {listed(lacking)}: {why}."
    if lost := [effect.data for effect in effects if any(effect.comparison.diverged)]:
        yield (
            f"Seeds of {c.label} or {c.baseline} diverged on {listed(lost)}. They "
            f"{wording.DIVERGED}."
        )
    if often := [e for e in effects if wording.diverges_often(e.group, e.base)]:
        shares = np.mean([(e.group.share_diverged, e.base.share_diverged) for e in often], axis=0)
        yield f"On {listed(e.data for e in often)}, {wording.about_diverged_trials(c, *shares)}."
