import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxdrop as jd
from jaxdrop.core import streams

KEY = jax.random.key(0)
SITES = [jd.Site(name="a", shape=(200,)), jd.Site(name="b", shape=(20, 10))]


def masks_by_seed_and_step(noise):
    """[site][seed, step, example, unit], drawn as training draws them."""
    recipe = jd.Recipe(model=jd.mlp((400, 400, 2)), noise=noise, optimizer=jd.momentum(0.1))

    def run(key):
        state = jd.init_state(key, recipe)

        def at(step):
            return toy.masks(state.replace(step=step), recipe, 3)

        return jax.lax.map(at, jnp.arange(3))

    return np.array(jax.jit(jax.vmap(run))(jax.vmap(jax.random.key)(jnp.arange(3))))


@pytest.mark.parametrize("kind", [jd.bernoulli, jd.fixed_count])
@pytest.mark.parametrize("per", ["example", "batch"])
def test_masks_agree_only_by_chance_across_sites_seeds_steps_and_examples(kind, per):
    masks = masks_by_seed_and_step(kind(0.5, per=per))
    assert masks.shape == (2, 3, 3, 3 if per == "example" else 1, 400)
    agreement = [np.mean(a == b) for a, b in itertools.combinations(masks.reshape(-1, 400), 2)]
    assert abs(np.mean(agreement) - 0.5) < 0.01
    assert 0.02 < np.std(agreement) < 0.03  # A fair coin's is 0.025.


def test_no_key_is_used_twice():
    keys = [
        streams.stream(streams.root(jax.random.key(seed)), which, index)
        for seed, which, index in itertools.product(range(3), repeat=3)
    ]
    keys += [jax.random.fold_in(key, site) for key in keys for site in range(3)]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == len(keys)


@pytest.mark.parametrize("kind", [jd.bernoulli, jd.fixed_count])
@pytest.mark.parametrize(("scaling", "on", "mean"), [("test", 1, 0.8), ("train", 1.25, 1)])
def test_evaluation_uses_the_mean_of_the_training_mask(kind, scaling, on, mean):
    noise = kind(0.8, per="example", scaling=scaling)
    for mask, expected in zip(noise.sample(KEY, SITES, 500), noise.mean(SITES), strict=True):
        assert_allclose(np.unique(mask), [0, on])
        assert_allclose([mask.mean(), expected], mean, atol=0.005)


def test_fixed_count_keeps_an_exact_number_and_each_unit_equally_often():
    noise = jd.fixed_count([0.333, 0.001], per="example")
    first, second = noise.sample(KEY, SITES, 2000)
    assert set(first.sum(axis=1).tolist()) == {67}
    assert set(second.sum(axis=(1, 2)).tolist()) == {1}
    assert_allclose(noise.mean(SITES), [67 / 200, 1 / 200])
    assert stats.chisquare(np.asarray(first.sum(axis=0), int)).pvalue > 0.01


def test_gaussian_noise_has_the_stated_distribution():
    mask = jd.gaussian(0.8).sample(KEY, SITES, 500)[0]
    assert stats.kstest(np.ravel(mask), stats.norm(1, 0.5).cdf).pvalue > 0.01


def test_neighbouring_draws_are_independent():
    u = np.asarray(streams.uniform(streams.site_bits(KEY, 1)[0], (2**20,)))
    for lag in (1, 2, 784, 1000, 1024, 65_536):
        table = np.histogram2d(u[:-lag], u[lag:], bins=16)[0]
        assert stats.chisquare(table.ravel()).pvalue > 0.001


def test_every_order_is_equally_likely():
    orders, counts = np.unique(streams.permutations(KEY, 24_000, 5), axis=0, return_counts=True)
    assert_array_equal(orders, list(itertools.permutations(range(5))))
    assert stats.chisquare(counts).pvalue > 0.01
    long = np.asarray(streams.permutations(KEY, 1, 50_000)[0])
    assert_array_equal(np.sort(long), np.arange(50_000))
    assert abs(np.corrcoef(long[:-1], long[1:])[0, 1]) < 0.02


@pytest.mark.parametrize("kind", [jd.bernoulli, jd.fixed_count, jd.gaussian])
def test_extreme_keeps(kind):
    noise = kind(1.0)
    assert all((mask == 1).all() for mask in (*noise.sample(KEY, SITES, 9), *noise.mean(SITES)))
    for keep in (0, -0.5, 1.5, float("nan"), [0.5, 0.0]):
        with pytest.raises(jd.InputError, match="keep is"):
            kind(keep)
    with pytest.raises(jd.InputError, match="3 values for 2 sites"):
        kind([0.5] * 3).sample(KEY, SITES, 1)


@pytest.mark.parametrize("kind", [jd.gaussian, lambda keep: jd.bernoulli(keep, scaling="train")])
def test_a_traced_zero_gives_finite_gradients(kind):
    model = jd.mlp((3, 4, 2))

    @jax.jit
    def stepped(keep):
        recipe = jd.Recipe(model=model, noise=kind(keep), optimizer=jd.momentum(0.1))
        return jd.train_step(jd.init_state(KEY, recipe), recipe, (np.eye(3), np.arange(3) % 2))[0]

    assert all(np.isfinite(w).all() for w in jax.tree.leaves(stepped(0.0).params))


def test_fixed_count_refuses_a_traced_keep():
    with pytest.raises(jd.InputError, match="static"):
        jax.jit(lambda keep: jd.fixed_count(keep).mean(SITES))(0.5)


def released_draws():
    root = streams.seed_root(jnp.uint32(7))
    mask = jd.bernoulli(0.5).sample(streams.stream(root, streams.MASKS, 3), SITES, 1)[0]
    order = streams.permutations(streams.stream(root, streams.ORDER, 2), 1, 8)
    kernel = jd.mlp((2, 2)).init(streams.stream(root, streams.WEIGHTS))["layer_0"]["kernel"]
    return [*mask[0, :12].tolist(), *order[0].tolist(), *kernel.ravel().tolist()]


MASK, ORDER = [1, 1, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0], [7, 6, 0, 4, 2, 5, 1, 3]
GOLDEN = [*MASK, *ORDER, -0.6694, 0.30086, -1.22025, 1.14128]


def test_the_streams_are_the_released_ones_under_any_global_settings():
    assert_allclose(released_draws(), GOLDEN, atol=1e-4)
    with jax.enable_x64(), jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        assert_allclose(released_draws(), GOLDEN, atol=1e-4)
