"""Three ideas against dropout: a new kind of noise, an annealed keep, and a masked AdamW."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from absl import app, flags

import jaxdrop as jd

SEEDS = flags.DEFINE_integer("num_seeds", 8, "Seeds for each arm.")
EPOCHS = flags.DEFINE_integer("epochs", 30, "Passes over the training set.")
WORKDIR = flags.DEFINE_string("workdir", "runs/new_ideas", "The run folder.")


def uniform_noise(width: float) -> jd.Noise:
    """Multiplies each unit by a draw from U(1 - width, 1 + width)."""

    def sample(key: jax.Array, sites: Sequence[jd.Site], batch_size: int) -> tuple[jax.Array, ...]:
        return tuple(
            1 + width * jax.random.uniform(k, (batch_size, *site.shape), minval=-1)
            for k, site in zip(jax.random.split(key, len(sites)), sites, strict=True)
        )

    return jd.Noise(sample=sample, mean=lambda sites: tuple(jnp.ones(()) for _ in sites))


def build(data: jd.Dataset, arm: str, epochs: int, learning_rate: float) -> jd.Recipe:
    model = jd.mlp((data.features, 128, data.num_classes))
    rule = optax.adamw(learning_rate)
    if arm == "uniform":
        return jd.Recipe(model=model, optimizer=rule, noise=uniform_noise(0.8))
    if arm == "annealed":
        keep = optax.linear_schedule(0.5, 1.0, epochs * len(data.train.x) // 100)
        return jd.Recipe(model=model, optimizer=rule, noise=lambda step: jd.bernoulli(keep(step)))
    if arm == "masked_adamw":
        noise = jd.bernoulli(0.8, per="batch")
        return jd.Recipe(model=model, optimizer=jd.freeze_dropped(rule), noise=noise)
    return jd.Recipe(model=model, optimizer=rule, noise=jd.bernoulli(0.8))


def main(_: list[str]) -> None:
    results = jd.sweep(
        build,
        jd.grid(arm=["dropout", "uniform", "annealed", "masked_adamw"], learning_rate=[3e-3, 1e-2]),
        jd.load_dataset("digits"),
        seeds=SEEDS.value,
        epochs=EPOCHS.value,
        workdir=WORKDIR.value,
    )
    print(jd.report(results, margin=0.5))


if __name__ == "__main__":
    app.run(main)
