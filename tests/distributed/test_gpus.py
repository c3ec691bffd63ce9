"""GPUs that cannot work, with the errors that torch raises for them; and a job's memory."""

from types import SimpleNamespace

import pytest
import torch

from ddw.distributed import gpus, memory
from ddw.distributed import world as world_module
from ddw.distributed.world import World
from ddw.errors import DdwError
from ddw.events import listening
from ddw.models.model import memory_advice

GPU, GIB = torch.device("cuda", 0), 2**30
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU "
    "driver by downloading and installing a new version"
)
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging"
NO_ENGINE = "GET was unable to find an engine to execute this computation"
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


def raising(words):
    def fail(*_, **__):
        raise RuntimeError(words)

    return fail


@pytest.mark.parametrize(
    ("error", "build", "capability", "remedy"),
    [
        (OLD_DRIVER, "13.0", None, r"\(found version 12040\)\)\. .* pip install .*/cu126$"),
        (OLD_DRIVER, "12.6", None, "newer driver"),
        pytest.param(NO_KERNEL, "13.0", (7, 0), "/cu126$", id="V100"),
        pytest.param(NO_ENGINE, "13.0", (6, 1), "/cu126$", id="GTX 1080"),
        pytest.param(NO_KERNEL, "12.6", (12, 0), "/cu130$", id="Blackwell"),
        (BUSY, "13.0", (9, 0), "Another program"),
    ],
)
def test_a_gpu_that_is_counted_but_cannot_work_is_refused(
    monkeypatch, error, build, capability, remedy
):
    ask = (lambda _: capability) if capability else raising(error)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", raising(error))
    monkeypatch.setattr(torch.cuda, "get_device_capability", ask)
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(DdwError, match=remedy) as refusal:
        gpus.take(GPU)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("built", "remedy"), [(False, "pip install"), (True, "--gres=gpu:1")])
def test_an_absent_gpu_is_refused(monkeypatch, built, remedy):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    with pytest.raises(DdwError, match=remedy):
        gpus.take(GPU)


@pytest.mark.parametrize(
    ("peer", "visible", "uses_nccl"),
    [
        pytest.param(("here", "b"), {"a", "b"}, True, id="--gres"),
        pytest.param(("here", "b"), {"a"}, False, id="--gpus-per-task"),
        pytest.param(("there", "b"), {"a"}, True, id="one GPU on each node"),
    ],
)
def test_nccl_is_used_unless_a_gpu_of_the_same_node_is_hidden(
    monkeypatch, peer, visible, uses_nccl
):
    monkeypatch.setattr(world_module, "socket", SimpleNamespace(gethostname=lambda: "here"))
    monkeypatch.setattr(gpus, "identity", lambda _: "a")
    monkeypatch.setattr(gpus, "visible", lambda: visible)
    monkeypatch.setattr(
        World, "all_gather", lambda _, own: [own, peer if isinstance(own, tuple) else False]
    )
    monkeypatch.setattr(torch.distributed, "new_group", raising("NCCL error\nLast error: no route"))
    monkeypatch.setenv("NCCL_SHM_DISABLE", "0")
    if uses_nccl:
        with pytest.raises(DdwError, match=r"no route.*--distributed-backend gloo"):
            World(0, 2, GPU).gradient_group("nccl")
    else:
        assert World(0, 2, GPU).gradient_group("nccl") is None


@pytest.mark.parametrize("words", [NO_ENGINE, "cuFFT error: CUFFT_INTERNAL_ERROR"])
def test_the_libraries_own_words_for_too_little_memory_get_the_advice(words):
    with pytest.raises(DdwError, match="Lower it"), memory_advice(GPU, "Lower it"):
        raise RuntimeError(words)
    with pytest.raises(RuntimeError, match="illegal"), memory_advice(GPU, "Lower it"):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize(("limit", "slabs", "warnings"), [(32, 2.5, 0), (8, 0, 1)])
def test_a_jobs_memory_limit_leaves_room_for_cuda_itself(monkeypatch, limit, slabs, warnings):
    plenty, events = SimpleNamespace(available=500 * GIB), []
    monkeypatch.setattr(memory, "_limit", lambda: limit * GIB)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: plenty)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 * GIB, 80 * GIB))
    world = World(device=GPU, local_size=4)
    assert memory.MemoryBudget.of(world).slabs == slabs * GIB
    with listening(events.append):
        memory.warn_if_short(world)
    assert sum("--mem-per-gpu" in event.text for event in events) == warnings
