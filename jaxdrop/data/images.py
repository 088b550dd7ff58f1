"""Smaller images, by averaging blocks of pixels."""

import numpy as np

from jaxdrop.errors import InputError

Blocks = tuple[
    int, ...
]  # An image's shape as (rows of blocks, side, columns of blocks, side, ...).


def pixel_blocks(shape: tuple[int, ...], side: int) -> Blocks:
    if len(shape) not in (2, 3):
        raise InputError(
            "shrink is for images, as [height, width] or [height, width, channels], but an "
            f"example has shape {shape}. Leave it out."
        )
    if not (isinstance(side, int | np.integer) and side > 0) or shape[0] % side or shape[1] % side:
        raise InputError(
            f"shrink is {side!r}. Give a whole number that divides {shape[0]} and {shape[1]}."
        )
    return (shape[0] // side, int(side), shape[1] // side, int(side), *shape[2:])


def shrunk(x: np.ndarray, blocks: Blocks) -> np.ndarray:
    """`x` has an image in each row, flat or not."""
    x, side = x.reshape(len(x), *blocks), blocks[1]
    total = np.zeros(x[:, :, 0, :, 0].shape, np.float32)
    for row, column in np.ndindex(side, side):  # Far quicker than a mean over two short axes.
        total += x[:, :, row, :, column]
    return total / side**2
