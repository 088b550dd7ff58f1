"""Fine-tunes given Flax weights, with and without their first layer frozen.

The weights come from telling the digits 0 to 4 apart; the new task is 5 to 9, from 50 images.
"""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxdrop as jd


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(5, name="head")(nn.relu(nn.Dense(64, name="body")(x)))


x, y = load_digits(return_X_y=True)
old, new = (jd.Dataset.from_arrays(x[rows] / 16, y[rows], center=False) for rows in (y < 5, y >= 5))
model = jd.from_flax(Net(), np.zeros((1, 64), np.float32))
pretraining = jd.Recipe(model=model, optimizer=jd.momentum(0.1))
given = jd.train(jd.init_state(jax.random.key(0), pretraining), pretraining, old, epochs=20)[
    0
].params


def build(data: jd.Dataset, arm: str, learning_rate: float) -> jd.Recipe:
    # Every seed starts from the given body, and draws a head of its own.
    start = dataclasses.replace(model, init=lambda key: model.init(key) | {"body": given["body"]})
    rules = {"train": jd.momentum(learning_rate), "freeze": optax.set_to_zero()}
    labels = {"body": "freeze" if arm == "frozen" else "train", "head": "train"}
    return jd.Recipe(model=start, optimizer=optax.partition(rules, labels), batch_size=10)


points = jd.grid(
    arm=["whole", "frozen"], learning_rate=jd.between(0.003, 1, scale="log"), train_size=50
)
results = jd.sweep(build, points, new, epochs=30, trials=8, workdir="runs/fine_tune")
print(jd.report(results))
