"""Taking a GPU. One that cannot work is refused now, with the remedy, and not after an hour."""

import gc
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.torch_version import TorchVersion

from ddw.errors import DdwError, SettingsError

_FIRST_WITHOUT_CUDA_12_6 = 10  # Blackwell's compute capability
_LAST_TORCH_WITH_CUDA_12_6 = "2.14.0"


def take(device: torch.device) -> None:
    """torch counts a GPU that it cannot use, so this computes on it."""
    _require_present(device.index)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_device(device)
            volume = torch.ones(1, 1, 4, 4, 4, device=device)
            float(torch.fft.rfftn(torch.conv3d(volume, volume, padding=1)).abs().sum())
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].partition(" Please ")[0].rstrip(".")
        raise DdwError(
            f"torch {torch.__version__} cannot use GPU {device.index} on {socket.gethostname()} "
            f"({cause}). {_remedy(device, cause)}"
        ) from error


@contextmanager
def fitting_on(device: torch.device) -> Iterator[None]:
    """A fit's shapes never change, so cuDNN may try its kernels. Its memory is freed after it."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
    if device.type == "cuda":
        gc.collect()  # reference cycles hold the CUDA graphs, and those their memory
        torch.cuda.empty_cache()


def identity(index: int) -> str:
    """The same in every process, whatever CUDA_VISIBLE_DEVICES is."""
    return str(torch.cuda.get_device_properties(index).uuid)


def visible() -> set[str]:
    return {identity(index) for index in range(torch.cuda.device_count())}


def _require_present(gpu: int) -> None:
    if gpu < (count := torch.cuda.device_count()):
        return
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = f"{count} GPU(s) on {socket.gethostname()}"
    seen += f" (CUDA_VISIBLE_DEVICES={chosen})" if chosen is not None else ""
    more = f"ask your scheduler for more (--gres=gpu:{gpu + 1})"
    if count:
        fix = f"Give ids from 0 to {count - 1}, or {more}."
    elif torch.backends.cuda.is_built():
        fix = f"Leave it out to use the CPU, or {more}. In a container, add --gpus all or --nv."
    else:
        fix = f"This torch is for CPUs. Leave --gpu out, or run: {_install('cu126')}"
    raise SettingsError(f"--gpu names GPU {gpu}, but torch {torch.__version__} sees {seen}. {fix}")


def _remedy(device: torch.device, cause: str) -> str:
    if any(words in cause for words in ("busy or unavailable", "out of memory", "ALLOC_FAILED")):
        return "Another program is using that GPU. End that program, or choose another --gpu."
    try:
        newest = torch.cuda.get_device_capability(device)[0] >= _FIRST_WITHOUT_CUDA_12_6
    except (RuntimeError, torch.cuda.DeferredCudaCallError):  # the driver does not even start
        newest = False
    build, version = ("cu130", "13.0") if newest else ("cu126", "12.6")
    if torch.version.cuda == version:
        return "Check that `nvidia-smi` works there, and ask your administrator for a newer driver."
    return f"This GPU or its driver needs the torch for CUDA {version}. Run: {_install(build)}"


def _install(build: str) -> str:
    release = torch.__version__.partition("+")[0]
    if build == "cu126" and TorchVersion(release) > _LAST_TORCH_WITH_CUDA_12_6:
        release = _LAST_TORCH_WITH_CUDA_12_6
    index = f"https://download.pytorch.org/whl/{build}"
    return f"pip install --force-reinstall torch=={release} --index-url {index}"
