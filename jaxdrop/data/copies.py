"""Rows that are the same: within one data set, where they would leak, and between two."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

Sketch = list[list[float]]  # A few rows' hashes, each with its target.
_BLOCK_VALUES = 1_000_000
_SKETCHED_ROWS = 64
_FEW_COLUMNS = 64


def row_hashes(x: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """Equal for equal rows. `order` ranks the columns, so that their own order does not matter."""
    drawn = np.random.RandomState(0).randint(2**63, size=x.shape[1], dtype=np.uint64)
    weights, hashes = np.asarray(2 * drawn + 1)[slice(None) if order is None else order], []
    for block in np.array_split(x, x.size // _BLOCK_VALUES + 1):
        bits = np.add(block, 0.0, dtype=np.float64, order="C").view(np.uint64)  # -0.0 becomes 0.0.
        hashes.append((bits ^ (bits >> 32)) @ weights)
    return np.concatenate(hashes)


def coincide_by_chance(x: np.ndarray, repeats: int) -> bool:
    """Whether about as many rows repeat another once each column is shuffled alone.

    Rows of a few coarse features do, and they are no copies: new rows will coincide as often.
    """
    # More columns only tell more rows apart, so a few of them settle most tables.
    for columns in (x[:, :: x.shape[1] // _FEW_COLUMNS + 1], x):
        shuffled = np.random.default_rng(0).permuted(columns, axis=0)
        chance = len(x) - len(pd.unique(row_hashes(shuffled)))
        if repeats > 1.25 * chance + 2 * chance**0.5:
            return False
    return True


def linked(keys: Sequence[np.ndarray]) -> np.ndarray:
    """A group's number for each row. Rows that are equal in any of the keys are in one group."""
    groups = pd.factorize(keys[0])[0]
    for key in keys[1:]:
        from scipy import sparse

        rows, ends = len(groups), (groups, len(groups) + pd.factorize(key)[0])
        links = sparse.coo_array((np.ones(rows), ends), (2 * rows, 2 * rows))
        groups = pd.factorize(sparse.csgraph.connected_components(links, False)[1][groups])[0]
    return groups


def sketch(hashes: np.ndarray, targets: np.ndarray) -> Sketch:
    """The rows with the least hashes. Another order, or most of the rows, give about the same."""
    rows = pd.DataFrame({"hash": hashes >> 24, "y": targets.reshape(len(hashes), -1).sum(axis=1)})
    rows = rows[rows["hash"].isin(rows["hash"].drop_duplicates().nsmallest(_SKETCHED_ROWS))]
    rows = rows.drop_duplicates().drop_duplicates("hash", keep=False)  # Those with one target.
    return rows.sort_values("hash").to_numpy(float).tolist()


def share_rows(a: Sketch, b: Sketch) -> bool:
    """Whether most of their rows are the same, with the same targets under any names or units."""
    ours, theirs = ({row[0]: row[1] for row in one} for one in (a, b))
    both = np.array([(ours[row], theirs[row]) for row in ours.keys() & theirs.keys()])
    if not len(both) or 2 * len(both) < min(len(a), len(b)):
        return False
    kinds = [len(np.unique(values, axis=0)) for values in (both, *both.T)]
    if len(set(kinds)) > 1:
        return False
    are_classes = kinds[0] <= len(both) / 2
    return are_classes or (np.argsort(both[:, 0]) == np.argsort(both[:, 1])).all()
