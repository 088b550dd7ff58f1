"""What a step launches and moves on an H100, by compiling for one. No GPU is needed.

As a script it prints the table, for the variants that it is given or else for all. It fails if a
count is past its target.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxdrop as jd
from experiments.benchmarks import hlo, search
from experiments.benchmarks.ours import arguments_for, plan_of
from experiments.benchmarks.work import ROOT, Work
from jaxdrop.analysis.tables import Table, as_markdown
from jaxdrop.errors import InputError
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.program import Program, memory_needed

WORK = Work(name="784-1000-1000-10", hidden=(1000, 1000), seeds=250, rates=(0.1,), steps=500)
BANDWIDTH = 3.0e12  # Bytes a second that an H100 reaches.
MOST_BYTES, MOST_LAUNCHES, FEWEST_STEPS = 29.6, 40, 16
MOST_LAUNCHES_BY_SUBMATRIX = 80
VARIANTS = {
    "tensorfloat32": ["--precision=tensorfloat32"],
    "bfloat16": ["--precision=bfloat16"],
    "bfloat16, mixup": ["--precision=bfloat16", "--mixup=0.2"],
    "bfloat16, submatrix": [
        *("--precision=bfloat16", "--update=masked", "--mask_per=batch", "--noise=fixed_count")
    ],
}
CARD = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"12.9.0"',
    "runtime_version": '"12.9.0"',
    **dict(zip([f"block_dim_limit_{a}" for a in "xyz"], (2**31 - 1, 65_535, 65_535), strict=True)),
    **dict(zip([f"thread_dim_limit_{a}" for a in "xyz"], (1024, 1024, 64), strict=True)),
}


def tables(_: Path, *variants: str) -> Iterator[Table]:
    """Prints from a child process, which alone sees the CUDA compiler in `$JAXDROP_CUDA_PATH`."""
    own = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.environ.get("JAXDROP_CUDA_PATH", "")}
    command = [sys.executable, "-m", __name__, *variants]
    if subprocess.run(command, env=os.environ | own, cwd=ROOT).returncode:
        raise InputError("The H100 counts failed. Their compiler comes with ./launch.sh benchmark.")
    yield from ()


def brief(scratch: Path) -> Iterator[Table]:
    """For CI: the dense step in bfloat16 and the search, in a third of the time."""
    return tables(scratch, "bfloat16")


def _mesh() -> jax.sharding.Mesh:
    jax.devices()  # Finds the plug-in.
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    found = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.make_mesh(
        (1,), (devices.AXIS,), (jax.sharding.AxisType.Auto,), devices=found.devices
    )


def _as_on_a_gpu() -> Any:
    return mock.patch.multiple(devices, on_cpu=lambda: False, free_memory=lambda: 80 * 10**9)


def _plan(flags: list[str]) -> Plan:
    """The command's, on blank data of MNIST's sizes."""
    x, y = np.zeros((70_000, 784), np.uint8), np.arange(70_000) % 10
    held = {"x_validation": x[:10_000], "y_validation": y[:10_000]}
    data = jd.Dataset.from_arrays(x[:50_000], y[:50_000], x[:10_000], y[:10_000], **held)  # type: ignore[arg-type]
    with _as_on_a_gpu():
        return plan_of(arguments_for(flags) | {"data": data})


def _sweep(plan: Plan, mesh: jax.sharding.Mesh) -> Any:
    ((job,),) = plan.jobs.values()
    chunk = dataclasses.replace(job.chunk, height=WORK.seeds, width=1)
    return Program(job.family, chunk, plan.spec, mesh).compiled("advance")


def _own_vmap(plan: Plan, mesh: jax.sharding.Mesh) -> Any:
    (family,) = plan.jobs

    def run(seed: jax.Array, data: jd.Dataset) -> Any:
        recipe = family.recipe_for(data, {})
        return jd.train(jd.init_state(jax.random.key(seed), recipe), recipe, data, epochs=100)

    there = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there),
        (np.zeros(WORK.seeds, np.uint32), plan.spec.splits.shapes(None)),
    )
    return jax.jit(jax.vmap(run, (0, None))).lower(*shapes).compile()


def _search(mesh: jax.sharding.Mesh) -> Table:
    """A search of small nets, as one chunk. Its time is that of its launches."""
    with tempfile.TemporaryDirectory() as scratch, _as_on_a_gpu():
        search.write_table(table := Path(scratch, "table.csv"))
        plan = plan_of(
            arguments_for([*search.STUDY, f"--dataset={table}", "--max_parallel=320"]),
        )
    ((job,),) = plan.jobs.values()
    program = Program(job.family, job.chunk, plan.spec, mesh).compiled("advance")
    step = hlo.training_step(program.as_text() or "", job.family.steps_per_epoch)
    counts = [len(plan.jobs), step.launches, f"{step.bytes / 1e6:.0f}", step.between_waits]
    return [
        ["search", "programs", "launches a step", "MB a step", "steps between waits"],
        [f"{len(job.settings)} runs of 8-64-64-2", *map(str, counts)],
    ]


def main(variants: list[str]) -> int:
    rows = [["250 seeds", "through", "launches", "bytes a weight", "steps between waits"]]
    rows[0] += ["memory GB", "100 epochs at best, s"]
    mesh, missed = _mesh(), []
    for name in variants:
        plan, doors = _plan(VARIANTS[name]), {"the command": _sweep, "vmap(train)": _own_vmap}
        for door in list(doors)[: 1 + (name == "bfloat16")]:
            program = doors[door](plan, mesh)
            step, memory = hlo.training_step(program.as_text(), WORK.steps), memory_needed(program)
            each = step.bytes / (WORK.seeds * WORK.weights)
            seconds = step.bytes * 100 * WORK.steps / BANDWIDTH
            rows.append([name, door, str(step.launches), f"{each:.1f}", str(step.between_waits)])
            rows[-1] += [f"{memory / 1e9:.1f}", f"{seconds:.0f}"]
            heavy = "bfloat16" in name and each > MOST_BYTES
            most = MOST_LAUNCHES_BY_SUBMATRIX if "submatrix" in name else MOST_LAUNCHES
            if heavy or step.launches > most or step.between_waits < FEWEST_STEPS:
                missed.append(f"{name} through {door}")
    searched = _search(mesh)
    missed += ["the search"] if int(searched[1][2]) > MOST_LAUNCHES else []
    print(
        as_markdown(rows),
        as_markdown(searched),
        *(f"Past its target: {what}" for what in missed),
        sep="\n",
    )
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(VARIANTS)))
