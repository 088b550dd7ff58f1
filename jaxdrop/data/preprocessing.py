"""Raw examples into rows of float32 features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from jaxdrop import limits
from jaxdrop.choices import SCALES
from jaxdrop.data.doubts import refuse
from jaxdrop.data.images import Blocks, shrunk
from jaxdrop.data.tables.encoding import Column, FileFormat, encode, warn_of_gaps
from jaxdrop.data.tables.new_rows import read_examples
from jaxdrop.data.usual import Usual, doubts_about
from jaxdrop.errors import InputError, check_choice

_TOLERATED_ROUNDING = 0.005  # As a share of a feature's spread.
_RESIDUE = 1e-5  # More than rounding leaves of a difference that should be 0.


class Preprocessing(struct.PyTreeNode, kw_only=True):
    """`(x - offset) / divisor` for each feature, fitted on the training split alone.

    Attributes:
        offset, divisor: One value a feature.
        target_offset, target_divisor: The same for each of a regression's targets.
        scale, center: The options that it was fitted with.
        encoding: How a table's columns become features first.
        file_format: How that table's file was read.
        origins: `(feature, value)` pairs that are subtracted first, before the cast to float32.
        usual: Each feature's values in training, if a new one that is far from them is in doubt.
        alphabet: If the examples came from a text, its characters in the order of their ids.
        pixel_blocks: If images were shrunk, the blocks of pixels that are averaged.
    """

    offset: Any
    divisor: Any
    target_offset: Any = None
    target_divisor: Any = None
    scale: str = struct.field(pytree_node=False)
    center: bool = struct.field(pytree_node=False)
    encoding: tuple[Column, ...] = struct.field(pytree_node=False, default=())
    file_format: FileFormat = struct.field(pytree_node=False, default=FileFormat())
    origins: tuple[tuple[int, float], ...] = struct.field(pytree_node=False, default=())
    usual: tuple[Usual | None, ...] = struct.field(pytree_node=False, default=())
    alphabet: str = struct.field(pytree_node=False, default="")
    pixel_blocks: Blocks = struct.field(pytree_node=False, default=())

    def __call__(self, x: ArrayLike) -> np.ndarray:
        if self.encoding and hasattr(x, "columns"):
            x = encode(self.encoding, self.read(x))
        x = as_features(x, "x")
        if self.pixel_blocks and x[0].size == math.prod(self.pixel_blocks):
            x = shrunk(x, self.pixel_blocks)
        if x[0].size != len(self.offset):
            raise InputError(
                f"x has shape {x.shape}, but an example has {len(self.offset)} features. "
                "Give a batch: [examples, features], or for a table a DataFrame."
            )
        x = x.reshape(len(x), -1)
        rows = np.subtract(x, self.offset, dtype=np.float32)
        for feature, origin in self.origins:
            rows[:, feature] = x[:, feature] - origin
        return np.divide(rows, self.divisor, out=rows)

    def read(
        self,
        source: Any,
        *,
        header: bool | None = None,
        decimal: str | None = None,
        missing_values: Sequence[str] = (),
        number_columns: Sequence[str] = (),
    ) -> Any:
        """New rows, read as the training rows were: a table that is yet to be encoded, or an array.

        A value that is far from all those of training is refused, until an option settles it.
        """
        encoding = [column.with_gaps(missing_values) for column in self.encoding]
        rows = read_examples(source, encoding, self.file_format, header, decimal)
        is_table = encoding and hasattr(rows, "columns")
        x = encode(encoding, rows) if is_table else as_features(rows, "x")
        if x.shape[1:] == (len(self.usual),):
            names = [name for column in encoding for name in column.features]
            doubts = [
                doubt if is_table else doubt.for_arrays()
                for doubt in doubts_about(x, self.usual, names or [*map(str, range(x.shape[1]))])
                if doubt.columns[0] not in number_columns
            ]
            given = {"missing_values": missing_values, "number_columns": number_columns}
            refuse("The input", doubts, given)
        if is_table:
            warn_of_gaps(encoding, rows)
        return rows

    def standardised(self, targets: np.ndarray) -> np.ndarray:
        if self.target_offset is None:
            return targets
        return ((targets - self.target_offset) / self.target_divisor).astype(np.float32)

    def own_units(self, y: Any) -> Any:
        """Standardised targets or predictions in the target's own units. Classes are unchanged."""
        if self.target_offset is None:
            return y
        y = y.astype(np.float64) if isinstance(y, np.ndarray) else y
        return y * self.target_divisor + self.target_offset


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
        raise InputError(
            f"{name} is not all numbers ({error}). Encode it, or give load_dataset a DataFrame."
        ) from error
    if x.ndim < 2 or x.size == 0:
        raise InputError(f"{name} has shape {x.shape}. Give [examples, features], not empty.")
    if x.dtype.kind == "f" and not np.maximum(x.max(), -x.min()) <= limits.LARGEST:
        row, column = np.argwhere(~(np.abs(x) <= limits.LARGEST).reshape(len(x), -1))[0]
        raise InputError(
            f"{name} holds {x[row].flat[column]} at row {row}, column {column} (counted "
            "from 0). Fill it in with a finite number, or remove the example."
        )
    return x


def fit_preprocessing(x: np.ndarray, *, scale: str, center: bool) -> Preprocessing:
    check_choice("scale", scale, SCALES)
    rows = x.reshape(len(x), -1)
    offset, divisor = np.zeros(rows.shape[1]), np.ones(rows.shape[1])
    constant = np.zeros(rows.shape[1], bool)
    if scale == "auto" and x.dtype == np.uint8 and x.ndim > 2:
        divisor *= 255
    elif scale == "unit":
        offset += float(rows.min())
        constant |= _are_constant(rows.reshape(-1, 1))
        divisor *= float(rows.max()) - float(rows.min())
    elif scale == "standard":
        # Some features at a time, since NumPy makes a float64 copy of them.
        blocks = np.array_split(rows, max(rows.shape[1] // 16, 1), axis=1)
        divisor = np.concatenate([block.std(axis=0, dtype=np.float64) for block in blocks])
        constant = _are_constant(rows)
    if center:
        offset = rows.mean(axis=0, dtype=np.float64)
    origins = tuple((i, float(offset[i])) for i in _lost_in_float32(rows) if not constant[i])
    if not center and (lost := [i for i, _ in origins if not _is_rounding(rows[:, i])]):
        raise InputError(
            f"Float32 cannot tell the values of feature {lost[0]} (counted from 0) apart, "
            "since they are so far from zero. Leave centring on."
        )
    return Preprocessing(
        offset=offset.astype(np.float32),
        divisor=np.where((divisor > 0) & ~constant, divisor, 1).astype(np.float32),
        scale=scale,
        center=center,
        origins=origins if center else (),
    )


def _are_constant(rows: np.ndarray) -> np.ndarray:
    """Which features are constant, or would be but for rounding, which scaling must not blow up."""
    low, high = rows.min(axis=0).astype(float), rows.max(axis=0).astype(float)
    constant, size = low == high, np.maximum(-low, high)
    if rows.dtype.kind == "f":
        narrow = (high - low < 1e-5 * size) | (size < _RESIDUE)
        for i in np.flatnonzero(narrow & ~constant):
            constant[i] = _is_rounding(rows[:, i])
    return constant


def _is_rounding(feature: np.ndarray) -> bool:
    """Whether its values differ only as the results of one sum, done in several ways, would.

    A small spread alone does not show that: a charge in coulombs has one, and so has a Unix time.
    """
    values = np.unique(feature).astype(np.float64)
    spread, size, single = np.ptp(values), np.abs(values).max(), values.astype(np.float32)
    if size < 2**53 and (values % 1 == 0).all():  # Whole numbers are exact.
        return False
    if spread <= 128 * np.finfo(np.float64).eps * size:  # Enough for 15 printed digits, too.
        return True
    if size < _RESIDUE:  # A difference that should be 0 keeps only its operands' last few bits.
        mantissas = np.frexp(single[values != 0])[0]
        if np.mean((mantissas != 0) & (mantissas * 2**12 % 1 == 0)) > 0.9:
            return True
    # Sums in float32, even if they were widened or printed since, are neighbours in float32.
    gaps, step = np.diff(single), np.spacing(np.abs(single).max())
    return bool(0 < gaps.min() <= step and gaps.sum() <= 16 * step)


def _lost_in_float32(rows: np.ndarray) -> list[int]:
    """The features whose spread the cast would lose, as it does that of a day's Unix times."""
    if np.can_cast(rows.dtype, np.float32):
        return []
    low, high = rows.min(axis=0).astype(float), rows.max(axis=0).astype(float)
    far = np.flatnonzero((high > low) & (np.abs(high) > 100 * (high - low)))
    errors = {int(i): np.abs(rows[:, i].astype(np.float32) - rows[:, i]).max() for i in far}
    return [i for i, error in errors.items() if error > _TOLERATED_ROUNDING * rows[:, i].std()]
