"""A Flax CNN with dropout, under standard momentum and under the masked update."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app, flags

import jaxdrop as jd

SEEDS = flags.DEFINE_integer("num_seeds", 8, "Seeds for each arm.")
EPOCHS = flags.DEFINE_integer("epochs", 20, "Passes over the training set.")
WORKDIR = flags.DEFINE_string("workdir", "runs/flax_cnn", "The run folder.")


class CNN(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(8, (3, 3), name="conv")(x))
        x = jd.Mask("features")(nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))
        x = jd.Mask("hidden")(nn.relu(nn.Dense(64, name="dense")(x)))
        return nn.Dense(self.classes, name="logits")(x)


def build(data: jd.Dataset, arm: str) -> jd.Recipe:
    model = jd.from_flax(
        CNN(data.num_classes),
        jnp.zeros((1, *data.example_shape, 1)),
        active={"dense": ("features", "hidden"), "logits": ("hidden", None)},
    )
    rule = jd.momentum(0.1)
    return jd.Recipe(
        model=model,
        noise=jd.bernoulli([0.8, 0.5], per="batch"),
        optimizer=jd.freeze_dropped(rule) if arm == "masked" else rule,
    )


def main(_: list[str]) -> None:
    results = jd.sweep(
        build,
        jd.grid(arm=["standard", "masked"]),
        jd.load_dataset("digits"),
        seeds=SEEDS.value,
        epochs=EPOCHS.value,
        workdir=WORKDIR.value,
    )
    print(jd.report(results, margin=0.5))


if __name__ == "__main__":
    app.run(main)
