"""Dropout and momentum experiments in JAX. The names below are public; all else is internal."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "Dataset",
    "Estimate",
    "InputError",
    "JaxdropWarning",
    "Mask",
    "Metric",
    "Model",
    "Noise",
    "Recipe",
    "Results",
    "Site",
    "TrainState",
    "adamw",
    "adversarial",
    "auc",
    "bernoulli",
    "between",
    "calibration",
    "compare",
    "dense_step",
    "dropconnect",
    "evaluate",
    "exponential_decay",
    "fixed_count",
    "freeze_dropped",
    "from_flax",
    "gaussian",
    "grid",
    "init_state",
    "label_smoothing",
    "load_classifier",
    "load_dataset",
    "load_ensemble",
    "load_results",
    "logistic",
    "matched_momentum",
    "max_norm",
    "mixup",
    "mlp",
    "momentum",
    "momentum_ramp",
    "pool",
    "predict",
    "report",
    "shift",
    "softmax",
    "submatrix_step",
    "summarize",
    "sweep",
    "train",
    "train_step",
    "virtual_adversarial",
    "windowed",
]

if TYPE_CHECKING:
    from jaxdrop.public import *
else:

    def __getattr__(name: str) -> Any:
        """Loads JAX at the first use of a name, so that `jaxdrop --help` need not wait for it."""
        if name not in __all__:
            raise AttributeError(f"module 'jaxdrop' has no attribute {name!r}")
        return getattr(importlib.import_module("jaxdrop.public"), name)

    def __dir__() -> list[str]:
        return __all__
