"""A small Transformer with its own dropout, in Linen, which knows nothing of jaxdrop.

It reads a digit's eight rows as tokens. Its dropout is compared with none and with Gaussian noise.
The command takes it too: jaxdrop run --model=experiments/examples/transformer.py:make
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app, flags

import jaxdrop as jd

SEEDS = flags.DEFINE_integer("num_seeds", 8, "Seeds for each arm.")
EPOCHS = flags.DEFINE_integer("epochs", 20, "Passes over the training set.")
WORKDIR = flags.DEFINE_string("workdir", "runs/transformer", "The run folder.")


class Transformer(nn.Module):
    classes: int
    width: int = 16
    rate: float = 0.1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Dense(self.width)(x.reshape(len(x), 8, -1))
        x += self.param("positions", nn.initializers.normal(0.1), x.shape[1:])
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=self.rate)
        x += attention(nn.LayerNorm()(x), deterministic=not train)
        hidden = nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
        x += nn.Dense(self.width)(nn.Dropout(self.rate, deterministic=not train)(hidden))
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


def make(data: jd.Dataset) -> nn.Module:
    return Transformer(data.num_classes)


def build(data: jd.Dataset, keep: float | None) -> jd.Recipe:
    """Without a noise, the model drops at its own rate."""
    return jd.Recipe(
        model=jd.from_flax(make(data), jnp.zeros((1, data.features))),
        noise=None if keep is None else jd.gaussian(keep),
        optimizer=jd.adamw(0.01, weight_decay=0.01),
    )


def main(_: list[str]) -> None:
    keeps = {"plain": 1.0, "own_dropout": None, "gaussian": 0.9}
    results = jd.sweep(
        build,
        [{"arm": arm, "keep": keep} for arm, keep in keeps.items()],
        jd.load_dataset("digits"),
        seeds=SEEDS.value,
        epochs=EPOCHS.value,
        workdir=WORKDIR.value,
    )
    print(jd.report(results, margin=0.5))


if __name__ == "__main__":
    app.run(main)
