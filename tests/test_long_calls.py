"""One call trains many epochs, and gives what a call for each epoch gives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import toy

import jaxdrop as jd
from jaxdrop.core import streams
from jaxdrop.sweeps import devices, memory
from jaxdrop.sweeps.trainer import Trainer
from jaxdrop.training import loop

STEPS = 6  # Of an epoch.


def spoilt_at(data, step, by):
    """A run whose weights are multiplied by `by`, or by NaN for 0, in that step."""
    spoil = optax.scale_by_schedule(
        lambda now: jnp.where(now == step, jnp.where(by, by, np.nan), 1)
    )
    return dataclasses.replace(toy.build(data), optimizer=optax.chain(jd.momentum(0.1), spoil))


def test_calls_end_only_at_evaluations_and_divergence(steps, monkeypatch):
    monkeypatch.setattr("jaxdrop.sweeps.execute.FIRST_SLICE", 1000)
    monkeypatch.setattr("jaxdrop.sweeps.execute.SLICE_SECONDS", 1e9)
    # The second has a finite loss all through its third epoch, which it ends with no weights.
    points = [{"step": -1.0, "by": 1.0}, {"step": 17.0, "by": 0.0}, {"step": 73.0, "by": -1e9}]

    def table():
        found = jd.sweep(spoilt_at, points, toy.data(), seeds=1, epochs=30, eval_every=10)
        assert [(run.status, run.epoch) for run in found.runs] == [
            *[("ok", 30), ("diverged", 3), ("diverged", 13)]
        ]
        return found.to_dataframe()

    together = table()
    if jax.local_device_count() == 1:
        assert np.cumsum(steps).tolist() == [18, 60, 78, 120, 180]
    train = Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self, _: train(self, STEPS - self.step % STEPS))
    pd.testing.assert_frame_equal(table(), together, check_exact=True)


def jitter(key, batch):
    return batch[0] + jax.random.normal(key, batch[0].shape), batch[1]


def with_a_new_key(state, recipe, batch):
    state, metrics = jd.dense_step(state, recipe, batch)
    return state.replace(key=state.key + 1), metrics


@pytest.mark.parametrize("parts", [{"transform": jitter}, {"step": with_a_new_key}])
def test_a_sweep_that_pauses_within_an_epoch_gives_what_train_gives(parts):
    def build(data):
        return dataclasses.replace(toy.build(data), batch_size=7, **parts)

    (run,) = jd.sweep(build, [{}], toy.data(), seeds=[3], epochs=30, eval_every=30).runs
    recipe = build(toy.data())
    _, history = jd.train(jd.init_state(jax.random.key(3), recipe), recipe, toy.data(), epochs=30)
    assert run.history["test_loss"][-1] == pytest.approx(float(history["test_loss"][-1]), abs=1e-5)
    assert run.history["test_loss"][-1] != pytest.approx(float(history["test_loss"][-2]), abs=1e-4)


def wrapping(state, recipe, batch):
    return jd.dense_step(state, recipe, batch)


def small_sweep(precision="float32", **parts):
    def build(data):
        return dataclasses.replace(toy.build(data), batch_size=7, transform=jitter, **parts)

    options = {"seeds": 2, "epochs": 3, "precision": precision}
    return jd.sweep(build, [{}], toy.data(), **options).to_dataframe()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_step_that_wraps_the_dense_one_trains_alike(precision):
    pd.testing.assert_frame_equal(small_sweep(precision, step=wrapping), small_sweep(precision))


def test_a_gpus_loop_and_shuffle_give_a_cpus_results(monkeypatch):
    on_a_cpu, blocks = small_sweep(), []
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "free_memory", lambda: 10**10)
    monkeypatch.setattr(loop, "_block_size", lambda steps: blocks.append(steps) or 3)
    monkeypatch.setattr(streams, "permutations", functools.partial(streams.shuffles, unroll=True))
    pd.testing.assert_frame_equal(small_sweep(), on_a_cpu, atol=1e-6)
    assert blocks == [8]


def test_a_users_build_is_traced_before_training_and_not_again():
    calls = []

    def build(data):
        calls.append(1)
        return toy.build(data)

    jd.sweep(build, [{}], toy.data(), seeds=2, epochs=1, on_plan=lambda _: calls.clear())
    assert len(calls) == 3 * (jax.local_device_count() > 1)


@pytest.mark.parametrize(("width", "meanwhile"), [(8, True), (10_000, False)])
def test_on_a_gpu_only_a_small_chunk_compiles_while_another_trains(monkeypatch, width, meanwhile):
    def build(data):
        return dataclasses.replace(toy.build(data), model=jd.mlp((4, width, 3)))

    program = toy.program(toy.plan(None, build=build, seeds=400, max_parallel=800))
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert memory.may_compile_meanwhile(program) == meanwhile
