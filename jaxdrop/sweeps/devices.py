"""What the local devices are, and how much they can hold."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from jaxdrop.errors import size, warn

AXIS = "jaxdrop_rows"  # No model's own named axis may bind to it.
_ASSUMED = 4 * 10**9
_MOST_AT_ONCE = 8  # With more chunks at once, they would wait for Python's lock.
_NVIDIA_SMI_SECONDS = 10  # It never answers if the driver hangs.
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def device_kind() -> str:
    return jax.local_devices()[0].device_kind


def cores() -> int:
    """How many jobs can train at once. An accelerator, or several devices, share one job."""
    return min(host_cores(), _MOST_AT_ONCE) if on_cpu() and jax.local_device_count() == 1 else 1


def host_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def unused_gpu() -> str | None:
    """The name of an NVIDIA GPU that this machine has, if JAX is not using it."""
    listing = _nvidia_smi("-L") if on_cpu() else ""
    return listing.split(" (UUID")[0] if listing.startswith("GPU") else None


def host_memory() -> int:
    """Bytes that this process can still allocate."""
    return min([psutil.virtual_memory().available, *_container_headroom()])


def free_memory() -> int:
    """Bytes that each device can still allocate."""
    devices = jax.local_devices()
    if on_cpu():
        return host_memory() // len(devices)
    # The allocator's limit is a share of the whole card, whoever else is using it. And some
    # allocators keep no account at all. The driver knows what is free.
    unclaimed, bounds = _unclaimed_on_gpus(), []
    for stats in (device.memory_stats() or {} for device in devices):
        used = stats.get("bytes_in_use", 0)
        if stats.get("bytes_limit"):
            bounds.append(stats["bytes_limit"] - used)
        bounds += [free + max(stats.get("pool_bytes", 0) - used, 0) for free in unclaimed]
    if not bounds:
        warn(f"The device's free memory is unknown; assuming {size(_ASSUMED)}. Set --max_parallel.")
    return min(bounds, default=_ASSUMED)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says so. A kernel's shared memory does not grow with the number of runs."""
    if not isinstance(error, jax.errors.JaxRuntimeError):
        return isinstance(error, MemoryError)
    signs = ("resource_exhausted", "resource exhausted", "out of memory", "failed to allocate")
    lines = [line for line in str(error).lower().splitlines() if "shared memory" not in line]
    return any(sign in line for line in lines for sign in signs)


def may_be_out_of_memory(error: BaseException) -> bool:
    """The autotuner allocates real buffers while compiling, and may not say why it failed.

    So fewer runs at a time are worth trying. If those fail too, the error itself must be shown.
    """
    of_xla = isinstance(error, jax.errors.JaxRuntimeError)
    return is_out_of_memory(error) or (of_xla and "autotuning failed" in str(error).lower())


def _nvidia_smi(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    try:
        command = ["nvidia-smi", *arguments]
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=_NVIDIA_SMI_SECONDS
        )
    except subprocess.SubprocessError:
        return ""


def _unclaimed_on_gpus() -> list[int]:
    """The free bytes of the cards that JAX uses, or nothing if it is unsure which those are."""
    listing = _nvidia_smi("--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits")
    cards = [line.split(", ") for line in listing.splitlines()]
    # CUDA's list names cards by number or by UUID, and JAX may use only some places in that list.
    names = _listed("CUDA_VISIBLE_DEVICES") or [str(i) for i in range(len(cards))]
    known = (getattr(device, "local_hardware_id", None) for device in jax.local_devices())
    places = [str(place) for place in known if place is not None]
    if places := places or _listed("JAX_CUDA_VISIBLE_DEVICES"):
        names = [name for place, name in enumerate(names) if str(place) in places]
    # The driver numbers cards by their bus. CUDA puts the fastest first, unless it is told not to.
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    numbers = names if by_bus or all(index in names for index, _, _ in cards) else []
    return [
        int(free) * 2**20
        for index, uuid, free in cards
        if free.isdigit() and (index in numbers or uuid.startswith(tuple(names)))
    ]


def _listed(variable: str) -> list[str]:
    names = os.environ.get(variable, "").replace(" ", "").split(",")
    return [name for name in names if name not in ("", "all")]


def _container_headroom() -> list[int]:
    """What is left under each memory limit above this process, in cgroups of either version."""
    headroom = []
    for line in _text_of(_OWN_CGROUPS, "").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        innermost = Path(group.lstrip("/"))
        for level in (innermost, *innermost.parents):
            folder = _CGROUPS / controllers / level
            limit = _text_of(folder / limit_file, "max")
            if limit.strip() != "max":
                # Not the group's whole usage: that counts file cache, which is given back.
                lines = _text_of(folder / "memory.stat", "").splitlines()
                stat = dict(map(str.split, lines))
                used = stat.get("total_rss" if controllers else "anon")
                headroom.append(int(limit) - int(used or psutil.Process().memory_info().rss))
    return headroom


def _text_of(path: Path, default: str) -> str:
    return path.read_text() if path.exists() else default


def mesh_for(height: int) -> jax.sharding.Mesh:
    """As many devices as can share `height` rows evenly."""
    devices = jax.local_devices()
    count = max(n for n in range(1, len(devices) + 1) if height % n == 0)
    return jax.make_mesh(
        (count,), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,), devices=devices[:count]
    )


def needs_gspmd(mesh: jax.sharding.Mesh) -> bool:
    """Before JAX 0.12, Shardy may fail on Philox's `mulhi`, so GSPMD partitions in its place."""
    return mesh.size > 1 and jax.__version_info__ < (0, 12)


@contextlib.contextmanager
def partitioner_for(mesh: jax.sharding.Mesh) -> Iterator[None]:
    setting = "jax_use_shardy_partitioner"
    with contextlib.ExitStack() as stack:
        if needs_gspmd(mesh):
            stack.callback(jax.config.update, setting, jax.config.values[setting])
            jax.config.update(setting, False)
        yield
