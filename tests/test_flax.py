import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd

EXAMPLE = jnp.zeros((1, 4))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(6, name="layer_0")(jd.Mask("input")(x)))
        return nn.Dense(3, name="layer_1")(jd.Mask("hidden")(x))


class NNX(nnx.Module):
    def __init__(self, rngs):
        self.layer_0, self.layer_1 = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)
        self.mask = jd.Mask("hidden")

    def __call__(self, x):
        return self.layer_1(self.mask(nnx.relu(self.layer_0(jd.Mask("input")(x)))))


class Needy(nnx.Module):
    def __call__(self, x, mode):
        return x


ENDS = {"layer_0": ("input", "hidden"), "layer_1": ("hidden", None)}


@pytest.mark.parametrize("module", [Linen(), NNX], ids=["linen", "nnx"])
def test_a_flax_module_trains_exactly_as_the_built_in_model(module):
    wrapped = jd.from_flax(module, EXAMPLE, active=ENDS)
    noise, rule = jd.bernoulli(0.6, per="batch"), jd.freeze_dropped(jd.momentum(0.1))
    recipes = [
        jd.Recipe(model=m, noise=noise, optimizer=rule) for m in (wrapped, jd.mlp((4, 6, 3)))
    ]
    start = jd.init_state(jax.random.key(0), recipes[0])
    (a, ours), (b, theirs) = (jd.train(start, r, toy.data(), epochs=5) for r in recipes)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), a.params, b.params)
    assert_array_equal(ours["frozen_fraction"], theirs["frozen_fraction"])
    other = jd.init_state(jax.random.key(1), recipes[0])
    assert not np.allclose(other.params["layer_0"]["kernel"], start.params["layer_0"]["kernel"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NNX(nnx.Rngs(0)), "NNX instance"),
        (lambda: Linen, r"as in Net\(\)"),
        (lambda: nn.Sequential([nn.Dense(3), nn.BatchNorm(False)]), "use_running_average"),
        (lambda: nn.Sequential([nn.Dense(3), lambda x: (x, x)]), "Return logits"),
        (lambda: lambda rngs: Needy(), "'mode' would get no value"),
    ],
)
def test_modules_that_cannot_work_are_refused_by_name(make, message):
    with pytest.raises(jd.InputError, match=message):
        jd.from_flax(make(), EXAMPLE)


def test_ends_that_are_swapped_are_refused():
    with pytest.raises(jd.InputError, match="site before"):
        jd.from_flax(Linen(), EXAMPLE, active={"layer_0": ("hidden", "input")})


def test_the_masked_update_needs_to_know_what_took_part():
    rule = jd.freeze_dropped(jd.momentum(0.1))
    recipe = jd.Recipe(
        model=jd.from_flax(Linen(), EXAMPLE), noise=jd.bernoulli(0.5), optimizer=rule
    )
    with pytest.raises(jd.InputError, match="active="):
        jax.jit(jd.train_step)(jd.init_state(jax.random.key(0), recipe), recipe, toy.data().train)
