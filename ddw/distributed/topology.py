"""Which launcher started this process, and which ranks it must be or start."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ddw.errors import SettingsError
from ddw.settings.groups import Devices


@dataclass(frozen=True)
class RankInfo:
    """One rank's place in a job. Without an `address`, the job's supervisor arranges one."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpu: int | None = None
    address: str | None = None
    port: int = 0


@dataclass(frozen=True)
class _Task:
    launcher: str
    rank: int
    size: int
    local_rank: int
    per_node: tuple[int, ...]
    node: int
    address: str
    port: int


def local_ranks(settings: Devices, environ: Mapping[str, str], exclusive: bool) -> list[RankInfo]:
    """The ranks that this process stands for. `exclusive`: no two ranks may share a GPU."""
    gpus: list[int | None] = [*settings.gpu] or [None] * (settings.num_processes or 1)
    task = _task(environ)
    if task is None:
        return [RankInfo(rank, len(gpus), rank, len(gpus), gpu) for rank, gpu in enumerate(gpus)]
    if max(task.per_node) == 1:  # one task for all of a node's devices
        first, size = task.rank * len(gpus), task.size * len(gpus)
        return [
            RankInfo(first + index, size, index, len(gpus), gpu, task.address, task.port)
            for index, gpu in enumerate(gpus)
        ]
    tasks = task.per_node[task.node]
    if settings.gpu and _has_own_gpu(environ) and len(gpus) in (1, tasks):
        gpus = [0] * tasks
    asked = bool(settings.gpu or settings.num_processes)
    if asked and (tasks < len(gpus) or (exclusive and tasks != len(gpus))):
        given = (
            f"--gpu names {len(gpus)} GPU(s)" if settings.gpu else f"--num-processes is {len(gpus)}"
        )
        knob = "--nproc-per-node" if task.launcher == "torchrun" else "--ntasks-per-node"
        raise SettingsError(
            f"{task.launcher} started {tasks} tasks on this node, but {given}. "
            f"Change it to {knob}={len(gpus)}, or to {knob}=1."
        )
    gpu = gpus[task.local_rank % len(gpus)]
    return [RankInfo(task.rank, task.size, task.local_rank, tasks, gpu, task.address, task.port)]


def _task(environ: Mapping[str, str]) -> _Task | None:
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environ.keys():
        rank, size = int(environ["RANK"]), int(environ["WORLD_SIZE"])
        local_rank = int(environ.get("LOCAL_RANK", rank))
        per_node = (int(environ.get("LOCAL_WORLD_SIZE", size)),)
        address, port = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
        return (
            _Task("torchrun", rank, size, local_rank, per_node, 0, address, port)
            if size > 1
            else None
        )
    # A batch script has SLURM_NTASKS and SLURM_PROCID too, but only srun's tasks have a step.
    size = int(environ.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return None
    counts = re.findall(
        r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", str(size))
    )
    job, step = int(environ["SLURM_JOB_ID"]), int(environ.get("SLURM_STEP_ID", 0))
    return _Task(
        "srun",
        int(environ["SLURM_PROCID"]),
        size,
        int(environ["SLURM_LOCALID"]),
        tuple(int(count) for count, nodes in counts for _ in range(int(nodes or 1))),
        int(environ.get("SLURM_NODEID", 0)),
        environ.get("MASTER_ADDR") or first_host(environ["SLURM_STEP_NODELIST"]),
        int(environ.get("MASTER_PORT", 15000 + (job * 16 + step) % 15000)),
    )


def first_host(nodelist: str) -> str:
    """gpu07 from gpu[07-09,12],fat1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _has_own_gpu(environ: Mapping[str, str]) -> bool:
    """Whether SLURM has bound each task to one GPU, which the task then sees as GPU 0."""
    bound = any(
        "gpu" in f"{name}={environ[name]}".lower()
        for name in (
            "SLURM_GPUS_PER_TASK",
            "SLURM_GPU_BIND",
            "SLURM_TRES_PER_TASK",
            "SLURM_TRES_BIND",
        )
        if name in environ
    )
    return bound and len(environ.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1
