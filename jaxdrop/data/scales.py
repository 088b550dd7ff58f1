"""What `scale="auto"` means for these training rows."""

import math
from collections.abc import Sequence

import numpy as np

from jaxdrop.data.tables.encoding import Column

_SMALLEST_SIDE = 7  # Of an image, in pixels.
_SAMPLE = 1000  # Rows.


def scale_for(x: np.ndarray, encoding: Sequence[Column]) -> str:
    """Pixels share one scale. Other features each get their own, if a table or their sizes ask.

    "auto" is what is left: it divides images of bytes by 255, and leaves all else as it is.
    """
    if x.ndim > 2 and x.dtype == np.uint8:
        return "auto"
    sample = x[:: len(x) // _SAMPLE + 1].astype(float)
    spreads = sample.std(axis=0)
    least, most = spreads.min(where=spreads > 0, initial=np.inf), spreads.max()
    has_text = any(column.categories is not None for column in encoding)
    if x.ndim > 2 or (not has_text and _are_pixels(sample)):
        return "unit" if encoding or not 0.1 < most < 10 else "auto"
    are_of_unit_size = least > 0.1 and most < min(10, 10 * least)
    return "auto" if are_of_unit_size and not encoding else "standard"


def _are_pixels(x: np.ndarray) -> bool:
    """Whether the rows plainly are square images, in grey or in three colours.

    Their values run from 0 to one brightest in 256 levels, and each resembles the one below it.
    """
    brightest, levels = x.max(axis=0), np.unique(x)
    is_coarse = np.diff(levels).min(initial=np.inf) > brightest.max() / 512
    if not (x.min() == 0 and is_coarse and np.median(brightest) >= 0.9 * brightest.max()):
        return False
    standard = (x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)

    def likeness(distance: int) -> float:
        return float(np.mean(standard[:, distance:] * standard[:, :-distance]))

    for colours in (1, 3):
        side = math.isqrt(x.shape[1] // colours)
        if side >= _SMALLEST_SIDE and colours * side**2 == x.shape[1]:
            row_lengths = {side, colours * side}
            return any(likeness(n) > likeness(n // 2) + 0.1 for n in row_lengths)
    return False
