"""Which rows train, validate and test. Every draw is the same at every call."""

import heapq
import math

import numpy as np

from jaxdrop.data.targets import REGRESSION, is_number
from jaxdrop.errors import InputError

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1


def hold_out(
    share: float, labels: np.ndarray, classes: tuple[str, ...], groups: np.ndarray | None
) -> list[np.ndarray]:
    """The positions that stay and those that are held out."""
    from sklearn.model_selection import train_test_split

    held = max(math.ceil(share * len(labels)), len(classes))
    if groups is not None:
        return take_groups(held, labels if classes else np.zeros(len(labels), int), groups, seed=0)
    if classes and (counts := np.bincount(labels)).min() < 2:
        numeric = f" {REGRESSION}" if all(map(is_number, classes)) else ""
        raise InputError(
            f"The class {classes[counts.argmin()]!r} has too few examples to split into "
            f"training, validation and test sets. Give it at least 3, or remove it.{numeric}"
        )
    if len(labels) < held + 2:
        raise InputError("There are too few examples to split. Give at least 5.")
    by = labels if classes else None
    return train_test_split(np.arange(len(labels)), test_size=held, stratify=by, random_state=0)


def spread_evenly(kinds: np.ndarray, seed: int) -> np.ndarray:
    """A shuffle of the positions, every start of which has the kinds in proportion."""
    # RandomState, unlike Generator, is guaranteed never to change its stream.
    shuffled = np.random.RandomState(seed).permutation(len(kinds))
    depth = np.empty(len(kinds))
    for kind in np.unique(kinds):
        members = shuffled[kinds[shuffled] == kind]
        depth[members] = np.arange(len(members)) / len(members)
    return np.argsort(depth, kind="stable")


def take_groups(rows: int, kinds: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
    """Holds out whole groups, at least one, until they have this many rows."""
    member, sizes, kind = _summarise(kinds, groups)
    # Shuffled first, since `spread_evenly` starts with each kind's group in order of position.
    mixed = np.random.RandomState(seed).permutation(len(sizes))
    order = mixed[spread_evenly(kind[mixed], seed)]
    count = np.searchsorted(np.cumsum(sizes[order]), rows) + 1
    if count >= len(sizes):
        raise InputError(
            "There are too few groups, or one is too large, to keep them whole in training, "
            "validation and test sets. Group by a finer column, or use fewer folds. An id that "
            "--text_columns names makes no groups, nor do copies under --nogroup_copies."
        )
    held = np.isin(member, order[:count])
    return [np.flatnonzero(~held), np.flatnonzero(held)]


def deal(folds: int, kinds: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Each row's fold. Groups are dealt kind by kind, each to the smallest fold so far.

    So folds differ in size by at most the largest group, and single rows are stratified.
    """
    member, sizes, kind = _summarise(kinds, groups)
    shuffled = np.random.RandomState(seed).permutation(len(sizes))
    fold, smallest = np.empty(len(sizes), int), [(0, number) for number in range(folds)]
    for group in shuffled[np.argsort(kind[shuffled], kind="stable")].tolist():
        rows, fold[group] = smallest[0]
        heapq.heapreplace(smallest, (rows + int(sizes[group]), smallest[0][1]))
    return fold[member]


def _summarise(kinds: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's group from 0 up, and each group's size and commonest kind."""
    _, member, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    base = int(kinds.max()) + 1
    pairs, counts = np.unique(member * base + kinds, return_counts=True)
    ranked = pairs[np.lexsort((counts, pairs // base))]
    last = np.append(np.diff(ranked // base) > 0, True)
    return member, sizes, ranked[last] % base
