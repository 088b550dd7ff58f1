"""Fitting into a device's and the host's memory, and showing progress."""

import sys
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import toy

import jaxdrop as jd
from jaxdrop.store.formats import load_manifest
from jaxdrop.sweeps import capacity, devices
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.trainer import Trainer


def test_the_first_chunk_allows_for_activations(digits, monkeypatch):
    def build(data):
        net = nn.Sequential([nn.Conv(256, (3, 3)), lambda x: x.mean((1, 2)), nn.Dense(10)])
        model = jd.from_flax(net, jnp.zeros((1, 8, 8, 1)))
        return jd.Recipe(model=model, optimizer=jd.momentum(0.1))

    plan = toy.plan(None, build=build, dataset=digits)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "free_memory", lambda: 10**10)
    each = capacity.first_guess(plan.spec, *plan.jobs, runs=1) // jax.local_device_count()
    # Its weights would admit thousands of runs, but a block of 1,000 images has 66 MB of features.
    assert 20 < each < 10**10 / (1000 * 64 * 256 * 4)


@pytest.mark.parametrize("message", ["INTERNAL: Autotuning failed for HLO", "RESOURCE_EXHAUSTED"])
def test_the_planner_backs_off_when_compiling_runs_out_of_memory(monkeypatch, message):
    needed = Program.memory.func

    def failing(program):
        if program.chunk.height > 3 * program.mesh.size:
            raise jax.errors.JaxRuntimeError(message)
        return needed(program)

    monkeypatch.setattr(Program, "memory", property(failing))
    monkeypatch.setattr(Program, "compile_in", lambda *_: None)
    seeds = 12 * jax.local_device_count()
    results = toy.sweep(None, [0.1], seeds=seeds)
    assert [run.status for run in results.runs] == ["ok"] * seeds
    assert len(load_manifest(results.workdir).chunks) == 4


def test_a_chunk_that_the_host_could_not_save_is_refused_before_it_trains(monkeypatch, steps):
    monkeypatch.setattr(devices, "free_memory", lambda: 10**9)
    monkeypatch.setattr(devices, "host_memory", lambda: 1200)
    with pytest.raises(jd.InputError, match=r"host memory.*--max_parallel=2"):
        toy.sweep(None, max_parallel=6)
    assert not steps


@pytest.mark.parametrize(
    ("stats", "free"),
    [
        (None, 2**30),
        ({"bytes_limit": 9 * 2**30}, 2**30),
        ({"bytes_limit": 9, "bytes_in_use": 2}, 7),
    ],
)
def test_a_gpus_free_memory_is_the_least_that_its_allocator_and_driver_give(
    monkeypatch, stats, free
):
    card = type("Card", (), {"memory_stats": lambda _: stats})()
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(devices, "_nvidia_smi", lambda *_: "0, GPU-a, 5\n1, GPU-b, 1024\n")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert devices.free_memory() == free


# Prints how far the resident memory rose, in bytes, after the programs were compiled.
PEAK = """
import re, sys, jax, numpy as np, jaxdrop as jd
from pathlib import Path
from jaxdrop.sweeps import execute
def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
start, before = execute.start_or_resume, []
def noting(*arguments):
    Path("/proc/self/clear_refs").write_text("5")
    before.append(status("VmRSS"))
    return start(*arguments)
execute.start_or_resume = noting
features, classes, tested = map(int, sys.argv[1:])
x, y = np.ones((tested, features), np.float32), np.arange(tested) % classes
data = jd.Dataset.from_arrays(x[:2000], y[:2000], x, y, validation=False)
model = jd.softmax(features, classes)
recipe = jd.Recipe(model=model, optimizer=jd.momentum(0.1), batch_size="full")
jd.sweep(lambda _: recipe, [{}], data, seeds=2, epochs=2, max_parallel=2)
print(status("VmHWM") - before[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_with_many_classes_a_run_adds_at_most_three_times_its_predictions(python):
    added = int(python(PEAK, 2, 1000, 20_000, JAX_PLATFORMS="cpu").stdout)
    assert 1 < added / (2 * 20_000 * 1000 * 4) < 3


def test_saving_copies_nothing_beyond_the_one_copy_that_the_host_gets(monkeypatch):
    peaks, save = [], Trainer.save

    def traced(trainer, *arguments):
        tracemalloc.start()
        save(trainer, *arguments)
        peaks.append(tracemalloc.get_traced_memory()[1] / (3 * trainer.job.family.bytes.state))
        tracemalloc.stop()

    monkeypatch.setattr(Trainer, "save", traced)
    recipe = jd.Recipe(model=jd.mlp((4, 800, 800, 3)), optimizer=jd.momentum(0.1))
    jd.sweep(lambda _: recipe, [{}], toy.data(), seeds=3, epochs=1, max_parallel=3)
    assert max(peaks) < (0.5 if devices.on_cpu() else 1.5)


@pytest.mark.parametrize("terminal", [False, True])
def test_sweep_shows_progress_on_a_terminal_only(monkeypatch, capsys, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    toy.sweep(None)
    shown = capsys.readouterr().err
    assert ("training 100%" in shown) == terminal
