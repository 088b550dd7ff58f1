"""What is known of a GPU, against stand-ins for its driver and its errors."""

import types

import jax
import pytest

from jaxdrop.sweeps import devices

LIMIT = 9  # The allocator's, in MiB, and above any card's free memory.
BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@pytest.mark.parametrize(
    ("environment", "free"),
    [
        ({}, 1),
        ({"CUDA_VISIBLE_DEVICES": "2,1,0"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "GPU-b"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "1"}, LIMIT),
        ({"CUDA_VISIBLE_DEVICES": "1"} | BY_BUS, 2),
        ({"CUDA_VISIBLE_DEVICES": "MIG-a"} | BY_BUS, LIMIT),
        ({"JAX_CUDA_VISIBLE_DEVICES": "2"}, LIMIT),
        ({"JAX_CUDA_VISIBLE_DEVICES": "2"} | BY_BUS, 3),
        ({"JAX_CUDA_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "2,0"} | BY_BUS, 3),
        ({"JAX_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-c"}, 3),
    ],
)
def test_free_memory_is_the_right_cards_or_only_the_allocators(monkeypatch, environment, free):
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": LIMIT * 2**20})
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    listing = "0, GPU-aa, 1\n1, GPU-bb, 2\n2, GPU-cc, 3\n"
    monkeypatch.setattr(devices, "_nvidia_smi", lambda *_: listing)
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, environment.get(name, ""))
    assert devices.free_memory() == free * 2**20
    # A device that says which card it is overrules JAX's variable.
    card.local_hardware_id = 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    assert devices.free_memory() == 2 * 2**20


@pytest.mark.parametrize(
    ("message", "surely", "perhaps"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 GiB", True, True),
        ("INTERNAL: Autotuning failed for HLO: %dot\nRESOURCE_EXHAUSTED: 8 GiB", True, True),
        ("INTERNAL: Autotuning failed for HLO: NOT_FOUND: No valid config found!", False, True),
        ("INTERNAL: Autotuning failed\nRESOURCE_EXHAUSTED: Shared memory size limit", False, True),
        ("FAILED_PRECONDITION: DNN library initialization failed", False, False),
    ],
)
def test_an_error_is_out_of_memory_only_if_it_says_so(message, surely, perhaps):
    error = jax.errors.JaxRuntimeError(message)
    assert (devices.is_out_of_memory(error), devices.may_be_out_of_memory(error)) == (
        surely,
        perhaps,
    )
    assert not devices.may_be_out_of_memory(ValueError(message))
