"""Which groups meet which of the baseline's: at equal axes, lengths and budgets."""

from collections.abc import Collection, Iterator, Sequence

from jaxdrop.analysis.groups import Group
from jaxdrop.store.points import identity, without_epochs

Pair = tuple[Group, Group]  # An arm's group, and the baseline's.


def superseded(groups: Sequence[Group], length_axes: Collection[int]) -> list[Group]:
    """The groups whose runs were since made longer, unless their length was part of an axis."""
    groups = [group for group in groups if "epochs" in group.cell]
    longest: dict[str, int] = {}
    for point in (point for group in groups if group.ended_seeds for point in group.rivals):
        recipe = without_epochs(point)
        longest[recipe] = max(longest.get(recipe, 0), point["epochs"])

    def was_made_longer(group: Group) -> bool:
        off_axis = group.table[~group.table["candidate"].isin(length_axes)]
        points = off_axis.drop_duplicates("candidate")["point"]
        return any(point["epochs"] < longest.get(without_epochs(point), 0) for point in points)

    return list(filter(was_made_longer, groups))


def pairs(groups: Sequence[Group], old: Sequence[Group], baseline: str) -> Iterator[Pair]:
    """`old` are the superseded groups. One meets the other side only to match its length."""
    current = [group for group in groups if group not in old]
    lengths = {g: [other.point["epochs"] for other in _same_cell(g, current)] for g in current}
    bases = [group for group in current if group.arm == baseline]
    for group in (group for group in current if group.arm != baseline):
        for base in (base for base in bases if _can_meet(group, base)):
            ours, theirs = lengths[group], lengths[base]
            if len(ours) == 1 or len(theirs) == 1:
                yield _at_one_budget(*_at_one_length(group, base, old))
            elif _lengths_meet(group.point["epochs"], ours, base.point["epochs"], theirs):
                yield _at_one_budget(group, base)


def _can_meet(group: Group, base: Group) -> bool:
    """They agree on their shared axes. A record of chosen runs cannot be cut to fewer trials."""
    if any(a.chosen_only and 0 < b.budget < a.budget for a, b in ((group, base), (base, group))):
        return False
    shared = group.cell.keys() & base.cell.keys() - {"epochs"}
    return all(identity(group.cell[name]) == identity(base.cell[name]) for name in shared)


def _lengths_meet(a: int, axis_a: list[int], b: int, axis_b: list[int]) -> bool:
    """Equal ones do. Those with no equal meet in the order in which they were asked for."""
    if a in axis_b or b in axis_a:
        return a == b
    return len(axis_a) == len(axis_b) and axis_a.index(a) == axis_b.index(b)


def _at_one_length(group: Group, base: Group, old: Sequence[Group]) -> Pair:
    """The longest that both have had, if there is one."""
    ours, theirs = (
        {g.point["epochs"]: g for g in [*_same_cell(side, old), side]} for side in (group, base)
    )
    shared = [
        n for n in ours.keys() & theirs.keys() if ours[n].ended_seeds and theirs[n].ended_seeds
    ]
    return (ours[max(shared)], theirs[max(shared)]) if shared else (group, base)


def _at_one_budget(group: Group, base: Group) -> Pair:
    if group.budget == base.budget or not (budget := min(group.budget, base.budget)):
        return group, base
    return group.at_budget(budget), base.at_budget(budget)


def _same_cell(group: Group, among: Sequence[Group]) -> list[Group]:
    """Those of its arm that differ from it at most in their length."""
    if "epochs" not in group.cell:
        return [other for other in among if other is group]
    cell = group.cell | {"epochs": None}
    return [g for g in among if g.arm == group.arm and g.cell | {"epochs": None} == cell]
