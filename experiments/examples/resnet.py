"""A small ResNet with BatchNorm, in NNX. Does stochastic depth help it?"""

import jax
import jax.numpy as jnp
from absl import app, flags
from flax import nnx

import jaxdrop as jd

SEEDS = flags.DEFINE_integer("num_seeds", 8, "Seeds for each arm.")
EPOCHS = flags.DEFINE_integer("epochs", 15, "Passes over the training set.")
WORKDIR = flags.DEFINE_string("workdir", "runs/resnet", "The run folder.")
WIDTH, BLOCKS = 8, 2


class Block(nnx.Module):
    def __init__(self, name: str, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(WIDTH, WIDTH, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs)
        self.survives = jd.Mask(name, shape=(1,))  # One draw drops an example's whole branch.

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(x + self.survives(self.norm(self.conv(x))))


class ResNet(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Conv(1, WIDTH, (3, 3), strides=2, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(f"block_{i}", rngs) for i in range(BLOCKS)))
        self.head = nnx.Linear(4 * 4 * WIDTH, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.blocks(nnx.relu(self.stem(x))).reshape(len(x), -1))


def build(data: jd.Dataset, last_keep: float) -> jd.Recipe:
    example = jnp.zeros((1, *data.example_shape, 1))
    # Deeper branches are dropped more often, after Huang et al. (2016).
    keeps = {f"block_{i}": 1 - (1 - last_keep) * (i + 1) / BLOCKS for i in range(BLOCKS)}
    return jd.Recipe(
        model=jd.from_flax(lambda rngs: ResNet(data.num_classes, rngs), example),
        noise=jd.bernoulli(keeps, scaling="train"),
        optimizer=jd.momentum(0.03, weight_decay=1e-4),
    )


def main(_: list[str]) -> None:
    results = jd.sweep(
        build,
        [{"arm": "plain", "last_keep": 1.0}, {"arm": "stochastic_depth", "last_keep": 0.7}],
        jd.load_dataset("digits"),
        seeds=SEEDS.value,
        epochs=EPOCHS.value,
        workdir=WORKDIR.value,
    )
    print(jd.report(results, margin=0.5))


if __name__ == "__main__":
    app.run(main)
