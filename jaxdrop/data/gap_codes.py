"""Numbers such as -9999, which people write where a value is missing."""

import numpy as np

from jaxdrop.data.doubts import Doubt
from jaxdrop.errors import listed

_NINES = [10**digits - 1 for digits in range(2, 10)] + [999.9, 9999.9, 999.99, 9999.99]
_OF_SURVEYS = [77, 88, 97, 98, 777, 888, 997, 998, 7777, 8888, 9997, 9998]
_OF_INSTRUMENTS = [-99.9, -99.99, -32768, 32767, 65535]
_SMALL = [-1, -9]  # Real values are often these too.
_POSITIVE = [*_NINES, *_OF_SURVEYS]
_CODES = np.array(
    [*_POSITIVE, *(-code for code in _POSITIVE), *_OF_INSTRUMENTS, *_SMALL], np.float32
)


def are_codes(values: np.ndarray) -> np.ndarray:
    return np.isin(np.asarray(values, np.float32), _CODES)


def far_codes(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Which values are codes that lie far from the range of a column's other values.

    Far is further than the range is wide, or well below zero where nothing else is negative.
    """
    width = high - low
    is_far = (
        (values > high + width) | (values < low - width) | ((values < min(_SMALL)) & (low >= 0))
    )
    return are_codes(values) & is_far


def among(values: np.ndarray) -> np.ndarray:
    """Which of a column's values seem to be codes. NaN is none."""
    is_ordinary = ~are_codes(values) & ~np.isnan(values)
    if not is_ordinary.any():
        return is_ordinary
    low, high = float(values[is_ordinary].min()), float(values[is_ordinary].max())
    return far_codes(values, low, high) & (low < high)


def doubt_about(name: str, codes: np.ndarray, where: str = "") -> Doubt:
    spelt = tuple(np.format_float_positional(code, trim="-") for code in np.unique(codes + 0.0))
    finding = f"holds {listed(spelt)}{where}, far from the other values"
    answers = {"missing_values": "that marks a gap", "number_columns": "it is a real value"}
    return Doubt((name,), finding, answers, spelt)
