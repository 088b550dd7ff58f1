"""What the local devices are, and how much they can hold."""

import shutil
import subprocess
from pathlib import Path

import jax
import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def describe_devices() -> str:
    devices = jax.local_devices()
    return f"{len(devices)} x {devices[0].device_kind}" if devices[1:] else devices[0].device_kind


def unused_gpu() -> str | None:
    """The name of an NVIDIA GPU that this machine has, if JAX is not using it."""
    if jax.default_backend() != "cpu" or not shutil.which("nvidia-smi"):
        return None
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.stdout.split(" (UUID")[0] if listing.stdout.startswith("GPU") else None


def free_memory() -> int:
    """Bytes that each device can still allocate."""
    devices = jax.local_devices()
    if jax.default_backend() == "cpu":
        return min([psutil.virtual_memory().available, *_container_headroom()]) // len(devices)
    stats = [device.memory_stats() for device in devices]
    return min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)


def _container_headroom() -> list[int]:
    """What is left under each memory limit above this process, in cgroups of either version."""
    headroom = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / controllers / level for level in (own, *own.parents)):
            if (folder / limit).exists() and (text := (folder / limit).read_text().strip()) != "max":
                # Not the group's whole usage: that counts file cache, which is given back.
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                headroom.append(int(text) - int(stat.get(used, 0)))
    return headroom


def mesh_for(height: int) -> jax.sharding.Mesh:
    """As many devices as can share `height` rows evenly."""
    devices = jax.local_devices()
    count = max(n for n in range(1, len(devices) + 1) if height % n == 0)
    return jax.make_mesh(
        (count,), ("run",), axis_types=(jax.sharding.AxisType.Auto,), devices=devices[:count]
    )
