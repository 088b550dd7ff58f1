"""Changes to a batch in training: `transform(key, batch) -> batch`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxdrop.core import checks, streams
from jaxdrop.core.model import Batch, Scalar
from jaxdrop.core.objectives import Mixed
from jaxdrop.errors import NoMeaning

Transform = Callable[[jax.Array, Batch], Batch]


class Images(Protocol):
    """What `shift` needs of a `Dataset`."""

    name: str
    example_shape: tuple[int, ...]
    preprocessing: Any


def mixup(alpha: Scalar) -> Transform:
    """`x <- s * x + (1 - s) * x'`, and likewise the targets, with one `s ~ Beta(alpha, alpha)`.

    `x'` is the batch shuffled. At `alpha = 0` nothing is mixed.

    >>> x, targets = mixup(0.2)(jax.random.key(0), (jnp.ones((4, 2)), jnp.arange(4)))
    >>> x.shape, sorted(targets.second.tolist())
    ((4, 2), [0, 1, 2, 3])
    """
    checks.within("alpha", alpha, 0)

    def transform(key: jax.Array, batch: Batch) -> Batch:
        x, targets = batch
        share_key, order_key = jax.random.split(key)
        a = jnp.where(alpha > 0, alpha, 1)
        bits = jax.random.bits(share_key, (2, 2), jnp.uint32)
        log_g, log_h = jax.vmap(streams.log_gamma, (0, None))(bits, a)
        share = jnp.where(alpha > 0, jax.nn.sigmoid(log_g - log_h), 1)  # That is g / (g + h).
        order = streams.permutations(order_key, 1, len(x))[0]
        others, second = jax.tree.map(lambda v: jnp.asarray(v)[order] if v.ndim else v, batch)
        return share * x + (1 - share) * others, Mixed(targets, second, share)

    return (lambda _, batch: batch) if checks.is_zero(alpha) else transform


def shift(pixels: int, data: Images) -> Transform:
    """Moves each image of `data` by up to `pixels` down or up, and right or left.

    It is the raw image that moves, not the centred one, and zeros come in at its edges.

    >>> import jaxdrop as jd
    >>> data = jd.load_dataset("digits")
    >>> shift(1, data)(jax.random.key(0), data.test)[0].shape
    (360, 64)
    """
    shape, fitted = data.example_shape, data.preprocessing
    if len(shape) not in (2, 3) or not 0 <= pixels < min(shape[:2]):
        raise NoMeaning(
            f"a shift of {pixels} needs larger images, as [height, width] or [height, width, "
            f"channels], but an example of {data.name} has shape {shape}. Leave the shift out."
        )
    margins = [(pixels, pixels)] * 2 + [(0, 0)] * (len(shape) - 2)

    def move(row: jax.Array, corner: jax.Array) -> jax.Array:
        padded = jnp.pad((row * fitted.divisor + fitted.offset).reshape(shape), margins)
        image = jax.lax.dynamic_slice(padded, [*corner, *[jnp.int32(0)] * (len(shape) - 2)], shape)
        return (image.ravel() - fitted.offset) / fitted.divisor

    def transform(key: jax.Array, batch: Batch) -> Batch:
        corners = jax.random.randint(key, (len(batch[0]), 2), 0, 2 * pixels + 1, jnp.int32)
        return jax.vmap(move)(batch[0], corners), batch[1]

    return transform if pixels else lambda _, batch: batch


@dataclasses.dataclass(frozen=True)
class Chain:
    """Transforms one after another. Each has the key of its number, whichever others are there."""

    numbered: tuple[tuple[int, Transform], ...]

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        for number, transform in self.numbered:
            batch = transform(jax.random.fold_in(key, number), batch)
        return batch


def chain(transforms: Sequence[Transform | None]) -> Chain | None:
    numbered = tuple((i, transform) for i, transform in enumerate(transforms) if transform)
    return Chain(numbered) if numbered else None
