"""The usual Flax and optax loop: one jitted step, one run after another."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.benchmarks.work import BATCH, MOMENTUM, Contender, Work
from jaxdrop import Dataset


class Net(nn.Module):
    work: Work

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for i, (_, width) in enumerate(self.work.layers):
            x = nn.Dropout(self.work.drop_rates[i], deterministic=not training)(x)
            x = nn.Dense(width, precision="highest")(x)
            x = nn.relu(x) if i < len(self.work.hidden) else x
        return x


def loop(work: Work, data: Dataset) -> Contender:
    net = Net(work)
    rule = optax.inject_hyperparams(optax.sgd, static_args="momentum")
    x, labels = jax.device_put(data.train)
    shuffler = np.random.default_rng(0)

    def start(seed: int, rate: float) -> Any:
        init_key, key = jax.random.split(jax.random.key(seed))
        params = net.init(init_key, x[:1], training=False)
        return params, rule(rate, momentum=MOMENTUM).init(params), key

    def update(run: Any, x: jax.Array, labels: jax.Array, rows: jax.Array) -> Any:
        params, opt_state, key = run
        key, dropout = jax.random.split(key)

        def loss(params: Any) -> jax.Array:
            logits = net.apply(params, x[rows], training=True, rngs={"dropout": dropout})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

        # The run's own rate is in its state.
        updates, opt_state = rule(0.0, momentum=MOMENTUM).update(jax.grad(loss)(params), opt_state)
        return optax.apply_updates(params, updates), opt_state, key

    step = jax.jit(update, donate_argnums=0)
    runs = [start(seed, rate) for seed in range(work.seeds) for rate in work.rates]

    def turn() -> None:
        for i in range(len(runs)):
            for rows in shuffler.permutation(len(x)).reshape(-1, BATCH)[: work.steps]:
                runs[i] = step(runs[i], x, labels, rows)
        jax.block_until_ready(runs)

    def error() -> float:
        assert data.validation
        x, labels = data.validation
        answers = (jnp.argmax(jnp.asarray(net.apply(run[0], x, training=False)), 1) for run in runs)
        return max(float(jnp.mean(answer != labels)) for answer in answers)

    return Contender(turn, error)
