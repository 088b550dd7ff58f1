"""The small transformer that the command trains on tokens, unless it is given another model."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdrop.errors import InputError

HEADS = 4


class Transformer(nn.Module):
    """Causal, with learnt positions and a block for each width. Ids go from -1 to `vocabulary`."""

    vocabulary: int
    classes: int
    widths: Sequence[int]
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    rate: float = 0.1

    @nn.compact
    def __call__(self, ids: jax.Array, train: bool) -> jax.Array:
        width = self.widths[0]
        if width % HEADS or set(self.widths) != {width}:
            raise InputError(
                f"The transformer's blocks need one width, a multiple of {HEADS}. Give each "
                "block's, as in --hidden=64/64."
            )

        def drop(x: jax.Array, name: str) -> jax.Array:
            return nn.Dropout(self.rate, deterministic=not train, name=name)(x)

        start = nn.initializers.normal(1.0)
        x = nn.Embed(self.vocabulary + 1, width, embedding_init=start)(ids + 1)
        x = drop(x + self.param("positions", start, x.shape[1:]), "input")
        earlier = jnp.tri(ids.shape[1], dtype=bool)[None, None]
        for block in range(1, len(self.widths) + 1):
            attended = nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=earlier)
            x += drop(attended, f"attention_{block}")
            hidden = self.activation(nn.Dense(4 * width)(nn.LayerNorm()(x)))
            x += drop(nn.Dense(width)(hidden), f"hidden_{block}")
        return nn.Dense(self.classes)(nn.LayerNorm()(x))
