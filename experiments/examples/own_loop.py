"""A model, a noise and an update rule inside a loop that uses none of jaxdrop's training code."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxdrop as jd

data = jd.load_dataset("digits")
model = jd.mlp((data.features, 128, data.num_classes))
noise = jd.bernoulli([0.8, 0.5], per="batch")
rule = optax.chain(jd.freeze_dropped(jd.momentum(0.1)), jd.max_norm(3.0))


@jax.jit
def step(key: jax.Array, params: Any, opt_state: Any, x: jax.Array, labels: jax.Array) -> Any:
    batch_key, mask_key = jax.random.split(key)
    rows = jax.random.choice(batch_key, len(x), (100,))
    masks = noise.sample(mask_key, model.sites, len(rows))
    grads = jax.grad(lambda p: model.loss(model.apply(p, x[rows], masks), labels[rows]).mean())
    assert model.active
    active = model.active(params, masks)
    updates, opt_state = rule.update(grads(params), opt_state, params, active=active)
    return optax.apply_updates(params, updates), opt_state


def main() -> None:
    init_key, *step_keys = jax.random.split(jax.random.key(1), 501)
    params = model.init(init_key)
    opt_state = rule.init(params)
    for key in step_keys:
        params, opt_state = step(key, params, opt_state, *data.train)
    assert data.test
    logits = model.apply(params, data.test.x, noise.mean(model.sites))
    print(f"test error: {jnp.mean(model.error(logits, data.test.labels)):.2%}")


if __name__ == "__main__":
    main()
