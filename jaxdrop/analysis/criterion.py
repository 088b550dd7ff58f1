"""What a study is judged by: a metric, and the epoch at which each run counts."""

import dataclasses
import math

from jaxdrop.analysis.statistics import Estimate
from jaxdrop.store.run import Run, best_position

_NAMES = {"rmse": "RMSE", "auc": "AUC", "brier": "Brier score", "calibration": "calibration error"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Criterion:
    """`worst` is the worst test score of any run, for where a guess's score is not known."""

    metric: str
    higher_is_better: bool
    unit: str
    best: bool = False
    worst: float = math.nan

    @property
    def sign(self) -> int:
        """Times a value, gives one of which less is better."""
        return -1 if self.higher_is_better else 1

    @property
    def factor(self) -> int:
        """From a stored value to a shown one."""
        return 100 if self.unit == "%" else 1

    @property
    def name(self) -> str:
        if self.metric.startswith("rmse_"):
            return f"RMSE {self.metric.removeprefix('rmse_')}"
        return _NAMES.get(self.metric, self.metric.replace("_", " "))

    def title(self, split: str) -> str:
        return f"{split} {self.name}" + (f" ({self.unit})" if self.unit else "")

    def position(self, run: Run) -> int:
        """Of the epoch that counts, in the run's history. The first of equal epochs is the best."""
        if not self.best:
            return len(run.history["epoch"]) - 1
        return int(best_position(run.history[f"validation_{self.metric}"], self.higher_is_better))

    def value(self, run: Run, column: str) -> float:
        """NaN for a run that did not reach its last epoch."""
        return float(run.history[column][self.position(run)]) if run.status == "ok" else math.nan

    def score(self, run: Run, column: str) -> float:
        """What the run counts for. One that ended without a value scores as always guessing does.

        Leaving it out would flatter an arm that often diverges.
        """
        if math.isfinite(value := self.value(run, column)) or run.status == "unfinished":
            return value
        return self.guess(run, column)

    def guess(self, run: Run, column: str) -> float:
        """What always guessing scores on the run's splits."""
        unknown = self.worst if column == f"test_{self.metric}" else math.nan
        return run.manifest.trivial_scores(run.seed).get(column, unknown)

    def number(self, value: float, scale: float | None = None, *, signed: bool = False) -> str:
        """With as many digits as suit `scale`, by default the value itself."""
        size = abs(self.factor * (scale or value))
        digits = min(max(2 - math.floor(math.log10(size)), 0), 8) if 0 < size < math.inf else 3
        sign = "+" if signed else ""
        return f"{self.factor * value:{sign}.{2 if self.unit == '%' else digits}f}"

    def ends(self, d: Estimate, scale: float, *, signed: bool = False) -> str:
        if math.isinf(d.high):
            return "unbounded, since the seeds tie"
        return " to ".join(self.number(end, scale, signed=signed) for end in (d.low, d.high))

    def interval(self, d: Estimate) -> str:
        scale = max(abs(d.low), abs(d.high)) if math.isfinite(d.high) else d.mean
        mean = self.number(d.mean, scale, signed=True)
        return f"{mean} ({self.ends(d, scale, signed=True)})" if d.n > 1 else mean
