"""Raw examples into rows of float32 features."""

from typing import Any

import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from jaxdrop import limits
from jaxdrop.choices import SCALES
from jaxdrop.errors import InputError, check_choice, warn

_WIDE = 10  # A standard deviation beyond which the default learning rate is far too large.


class Preprocessing(struct.PyTreeNode, kw_only=True):
    """`(x - offset) / divisor` for each feature, fitted on the training split alone."""

    offset: Any
    divisor: Any
    scale: str = struct.field(pytree_node=False)
    center: bool = struct.field(pytree_node=False)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        x = as_features(x, "x")
        if x[0].size != len(self.offset):
            raise InputError(
                f"x has shape {x.shape}, but an example has {len(self.offset)} features. "
                "Give a batch: [examples, features]."
            )
        rows = np.subtract(x.reshape(len(x), -1), self.offset, dtype=np.float32)
        return np.divide(rows, self.divisor, out=rows)


def as_features(values: ArrayLike, name: str) -> np.ndarray:
    """An array of finite numbers with one example a row, or a refusal that says where not."""
    try:
        x = np.asarray(values)
        limits.check(x.size, limits.DATA_VALUES, f"values in {name}", "Use fewer examples.")
        if x.dtype.kind not in "buif":
            x = x.astype(np.float64, casting="unsafe" if x.dtype.kind in "OUS" else "safe")
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not all numbers ({error}). Encode it as numbers.") from error
    if x.ndim < 2 or x.size == 0:
        raise InputError(f"{name} has shape {x.shape}. Give [examples, features], not empty.")
    if x.dtype.kind == "f":
        usable = np.abs(x) <= np.finfo(np.float32).max
        if not usable.all():
            row, column = np.argwhere(~usable.reshape(len(x), -1))[0]
            raise InputError(
                f"{name} holds {x[row].flat[column]} at row {row}, column {column} (counted "
                "from 0). Fill it in with a finite number, or remove the example."
            )
    return x


def fit_preprocessing(x: np.ndarray, *, scale: str, center: bool) -> Preprocessing:
    check_choice("scale", scale, SCALES)
    rows = x.reshape(len(x), -1)
    offset, divisor = np.zeros(rows.shape[1]), np.ones(rows.shape[1])
    if scale == "auto" and x.dtype == np.uint8 and x.ndim > 2:
        divisor *= 255
    elif scale == "unit":
        offset += float(rows.min())
        divisor *= float(rows.max()) - float(rows.min())
    elif scale == "standard":
        divisor = np.where(rows.min(0) == rows.max(0), 1, rows.std(axis=0, dtype=np.float64))
    elif scale == "auto" and (spread := rows[:: len(x) // 1000 + 1].std(axis=0).max()) > _WIDE:
        warn(
            f"A feature has a standard deviation of {spread:.3g}, so training may diverge. "
            "Set --scale=standard (or unit, for pixels), or --scale=none to keep it so."
        )
    if center:
        offset = rows.mean(axis=0, dtype=np.float64)
    return Preprocessing(
        offset=offset.astype(np.float32),
        divisor=np.where(divisor > 0, divisor, 1).astype(np.float32),
        scale=scale,
        center=center,
    )
