"""Is an arm only better tuned? Its effect if each seed had tried fewer settings.

One data set, a pooled suite and a profile all draw their curves with `curves`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.study import Study
from jaxdrop.store.files import write_atomically
from jaxdrop.store.tidy import cell

Curve = dict[int, Comparison]  # By the number of trials.
Compare = Callable[[Mapping[str, Study]], Sequence[Comparison]]


def curves(
    studies: Mapping[str, Study], verdicts: Sequence[Comparison], compare: Compare
) -> list[Curve]:
    """For each of the `verdicts` on a search, what `compare` gives after 1, 2, 4... trials.

    A curve ends in its verdict. There is none where the record has only the chosen trials.
    """
    wanted = {(c.dataset, c.label, c.baseline): c for c in verdicts if c.trials and c.difference}
    by_key: dict[tuple, Curve] = {key: {} for key in wanted}
    most = max((c.trials for c in wanted.values()), default=0)
    for trials in (2**n for n in range(most.bit_length()) if 2**n < most):
        for c in compare({name: study.after(trials) for name, study in studies.items()}):
            whole = wanted.get(key := (c.dataset, c.label, c.baseline))
            if whole and trials < whole.trials and len(c.differences) >= len(whole.differences):
                by_key[key][trials] = c
    return [curve | {wanted[key].trials: wanted[key]} for key, curve in by_key.items() if curve]


def write(folder: Path, found: Sequence[Curve]) -> None:
    """`budget.csv`, if there was a search. Its effects are in the units of `comparisons.csv`."""
    rows = [
        (c.dataset, cell(c.label), trials, d.mean, d.low, d.high)
        for curve in found
        for trials, c in curve.items()
        if (d := c.difference)
    ]
    table = pd.DataFrame(rows, columns=["dataset", "arm", "trials", "effect", "low", "high"])
    if rows:
        table = table if table["dataset"].any() else table.drop(columns="dataset")
        write_atomically(folder / "budget.csv", table.to_csv(index=False))
    else:
        (folder / "budget.csv").unlink(missing_ok=True)
