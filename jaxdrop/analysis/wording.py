"""A study's answer in words."""

import collections
import math
from collections.abc import Iterator

from jaxdrop.analysis import tuning
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.statistics import within_reach
from jaxdrop.analysis.study import Study
from jaxdrop.errors import listed
from jaxdrop.store.points import in_words, rounded, setting_names, spell

SENTENCES = 8
HOLM = "The verdicts allow for the number of comparisons (Holm's method). The intervals do not."
DIVERGED = "score what always guessing scores, and no better than their rival"
_SAME_COST = 1.25
_MANY_SEEDS = 200  # Beyond this, an estimate of their number is mostly noise.
_ENOUGH_SEEDS = 10  # To tell the examples' part of the variance from the seeds'.


def coverage(study: Study, covers: str) -> str:
    if covers == "seeds":
        return "seeds alone"
    return "seeds and examples" if study.folds else "seeds and test examples"


def effort(*sides: Group) -> str:
    """Whether and how they were tuned."""
    axes = dict.fromkeys(name for side in sides for name in side.tuned)
    tuned = " and ".join("the rate" if name == "learning_rate" else in_words(name) for name in axes)
    tuned += " tuned"
    if not all(side.tuned for side in sides):
        tuned += f" for {listed(side.label for side in sides if side.tuned)} only"
    budgets = [side.budget or 1 for side in sides]
    if not any(side.budget for side in sides):
        return f"with {tuned}" if axes else "at these settings, untuned"
    trials = f"with {budgets[0]} trial{'s' if budgets[0] > 1 else ''}"
    if sides[1:]:
        trials += " each" if len(set(budgets)) == 1 else f" against {budgets[1]}"
    return f"{trials} and {tuned}" if axes else trials


def verdicts(study: Study) -> list[str]:
    """The answer, in a few sentences."""
    comparisons = study.comparisons
    if not comparisons:
        return [_without_a_verdict(study)]
    if len(comparisons) <= SENTENCES:
        return [
            _sentence(study, c, *pair) for c, pair in zip(comparisons, study.pairs, strict=True)
        ]
    tally = collections.Counter(c.verdict for c in comparisons)
    counts = ", ".join(f"{n} {verdict}" for verdict, n in tally.most_common())
    covered = " or ".join(sorted({coverage(study, c.covers) for c in comparisons}))
    how = " or ".join(list(dict.fromkeys(effort(*pair) for pair in study.pairs))[:3])
    within = f" The margin is {_margin(study)}." if study.margin else ""
    narrow = listed(dict.fromkeys(text for g in study.groups for text in too_narrow(g)), 6)
    but = f" But {narrow}." if narrow else ""
    return [
        f"Of {len(comparisons)} comparisons with {study.baseline}, over {covered}, {how}: "
        f"{counts.replace(' none', ' without a verdict')}.{within}{but}"
    ]


def _without_a_verdict(study: Study) -> str:
    criterion, (best, *others) = study.criterion, study.contenders()
    why = "No verdict: there is one arm."
    if len(study.arms) > 1:
        why = "No verdict: no arm shares its task and a point of its axes with the baseline."
    elif len(study.groups) > 1 and (cells := [g.cell for g in study.groups[:3] if g.cell]):
        flags = (":".join(f"{k}={spell(v)}" for k, v in cell.items()) for cell in cells)
        arms = " ".join(f"--arm={name}:{flag}" for name, flag in zip("abc", flags, strict=False))
        why += f" To compare its values, make each an arm: {arms}"
    if others and not study.can_choose:
        return why
    if not (mean := best.on("test")):
        return f"There is no test {criterion.name} to show. {why}"
    who = f"The best on validation data is {best.label}, with" if others else f"{best.label} has"
    value = criterion.number(study.mean(best, "test"), mean.mean)
    amount = (
        f"{value}% test {criterion.name}"
        if criterion.unit == "%"
        else f"a test {criterion.name} of {value}"
    )
    seeds = "one seed"
    if mean.n > 1:
        mean = within_reach(mean, best.final(f"test_{criterion.metric}").values())
        seeds = f"95% interval {criterion.ends(mean, mean.mean)}, over {mean.n} seeds alone"
    narrow = "".join(f" But {text}." for text in too_narrow(best))
    return f"{who} {amount} ({seeds}), {effort(best)}.{narrow} {why}"


def claim(c: Comparison, margin: str) -> str:
    return {
        "better": f"{c.label} is better than {c.baseline}",
        "worse": f"{c.label} is worse than {c.baseline}",
        "equivalent": f"{c.label} is equivalent to {c.baseline}, within {margin}",
        "identical": f"{c.label} and {c.baseline} are identical",
        "undecided": f"{c.label} against {c.baseline} is undecided",
        "none": f"No verdict on {c.label} against {c.baseline}",
    }[c.verdict]


def _sentence(study: Study, c: Comparison, group: Group, base: Group) -> str:
    name, unit = study.criterion.name, study.criterion.unit.replace("%", "points")
    needs = "a whole shuffle" if study.folds and study.covers != "seeds" else "two paired seeds"
    needs = "seeds that do not diverge" if any(c.diverged) else needs
    endings = {"identical": f" in test {name} on every seed", "none": f", which needs {needs}"}
    text = claim(c, _margin(study)) + endings.get(c.verdict, "")
    if c.difference and c.verdict != "identical":
        seeds = f"{c.difference.n} seeds, covering {coverage(study, c.covers)}"
        text += f": {study.criterion.interval(c.difference)} {f'{unit} of' if unit else 'in'} "
        text += f"test {name} over {seeds if c.difference.n > 1 else 'one seed'}"
    sentences = [f"{text}, {effort(group, base)}"]
    if narrow := [text for side in (group, base) for text in too_narrow(side)]:
        sentences.append(f"But {', and '.join(narrow)}")
    sentences += [
        f"But the search of {side.arm} over {listed(idle)} had no effect"
        for side in (group, base)
        if (idle := study.stored.manifest.idle_ranges.get(side.arm))
    ]
    if c.verdict == "undecided":
        sentences += [f"The margin is {_margin(study)}"] if study.margin else []
        sentences.append(_what_would_decide(study, c))
    if any(c.diverged):
        sentences.append(
            f"Diverged seeds {DIVERGED}: {c.diverged[0]} of {group.label} and {c.diverged[1]} of "
            f"{base.label}"
        )
    if diverges_often(group, base):
        sentences.append(about_diverged_trials(c, group.share_diverged, base.share_diverged))
    sentences += [*its_cost(c), what_differs(group, base)]
    return ". ".join(sentences) + "."


def diverges_often(group: Group, base: Group) -> bool:
    """Some trials diverge in any wide range of rates, so only a share well above that is news."""
    share = group.share_diverged
    return bool(group.budget) and (share > base.share_diverged + 0.2 or share > 0.5)


def about_diverged_trials(c: Comparison, ours: float, theirs: float) -> str:
    against = f", against {theirs:.0%} of {c.baseline}" if math.isfinite(theirs) else ""
    return (
        f"{ours:.0%} of the trials of {c.label} diverged{against}, so it had fewer to choose from"
    )


def its_cost(c: Comparison) -> list[str]:
    """A sentence, if the two sides' runs differ much in their arithmetic."""
    differs = abs(math.log(c.cost)) > math.log(_SAME_COST)
    times = f"{c.cost:.1f}" if c.cost >= 0.1 else f"{c.cost:.1g}"
    return [f"{c.label} took {times} times the arithmetic of {c.baseline}"] if differs else []


def _margin(study: Study) -> str:
    return f"{study.margin or 0:g} {study.criterion.unit.replace('%', 'points')}".strip()


def too_narrow(group: Group) -> Iterator[str]:
    for kind, edges in (("range", tuning.edges_of_ranges), ("grid", tuning.edges_of_grids)):
        for edge in (edge for edge in edges(group) if not edge.off):
            yield (
                f"the {kind} of {edge.name} is too narrow for {group.label}, which does best at "
                f"its {edge.end} edge"
            )


def what_differs(group: Group, base: Group) -> str:
    """Every setting in which two sides differ. A verdict is on all of those together."""

    def values(side: Group, name: str) -> str:
        return ",".join(dict.fromkeys(spell(rounded(p.get(name), 7)) for p in side.rivals))

    names = setting_names([*group.rivals, *base.rivals])[1:]
    names = [name for name in names if values(group, name) != values(base, name)]
    ours, theirs = (
        " ".join(f"{name}={text}" for name in names if (text := values(side, name)) != "none")
        for side in (group, base)
    )
    if not (ours or theirs):
        return f"{group.label} and {base.label} have the same settings"
    if ours and theirs:
        return f"{group.label} has {ours}, where {base.label} has {theirs}"
    return f"The only difference is that {(group if ours else base).label} has {ours or theirs}"


def _what_would_decide(study: Study, c: Comparison) -> str:
    if c.seeds_needed and c.seeds_needed > max(_MANY_SEEDS, 10 * len(c.differences)):
        margin = "a wider --margin" if study.margin else "a --margin"
        return f"It would take over {_MANY_SEEDS} seeds to decide it, or else {margin}"
    if c.seeds_needed and len(c.differences) >= _ENOUGH_SEEDS:
        return f"About {c.seeds_needed:,} seeds would decide it, if the difference holds"
    if c.seeds_needed:  # So few seeds say little of their own spread.
        enough = math.ceil(max(c.seeds_needed, 2 * _ENOUGH_SEEDS) / (study.folds or 1))
        return f"More seeds may decide it: try {enough * (study.folds or 1):,}"
    if not (c.difference and c.difference.se_floor):
        return f"Only a {'wider ' if study.margin else ''}margin would decide it"
    if study.folds and c.difference.n == study.folds:
        return f"Try --num_seeds={4 * study.folds}. If that does not decide it, it needs more data"
    needs = "more data" if study.folds else "more test data, or --folds in a new workdir"
    if c.difference.n < _ENOUGH_SEEDS:
        return f"More seeds may decide it: try 20. If they do not, it needs {needs}"
    return f"No number of seeds would decide it at this size: it needs {needs}"
