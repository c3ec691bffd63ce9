"""Which launcher started this process, and which ranks it must be or start."""

import re
from collections.abc import Mapping, Sequence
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
    if (
        task.launcher == "srun"
        and settings.gpu
        and _sees_one_gpu(environ)
        and len(gpus) in (1, tasks)
    ):
        gpus = [0] * tasks  # whether these are different GPUs shows when the ranks have met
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


def threads_for(
    rank: int, cores: Sequence[tuple[str, frozenset[int]]], environ: Mapping[str, str]
) -> int:
    """A rank's share, from each rank's host and the cores that it may run on."""
    host, own = cores[rank]
    sharers = sum(host == other and not own.isdisjoint(theirs) for other, theirs in cores)
    granted = int(environ.get("SLURM_CPUS_PER_TASK", len(own)))  # not every cluster binds tasks
    return max(1, min(len(own) // sharers, granted))


def _task(environ: Mapping[str, str]) -> _Task | None:
    """enroot gives srun's tasks all of torchrun's variables but LOCAL_WORLD_SIZE."""
    # A batch script has SLURM_NTASKS and SLURM_PROCID too, but only srun's tasks have a step.
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "LOCAL_WORLD_SIZE" not in environ:
        return _srun_task(environ)
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environ.keys():
        return _torchrun_task(environ) if int(environ["WORLD_SIZE"]) > 1 else None
    return _srun_task(environ) if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None


def _torchrun_task(environ: Mapping[str, str]) -> _Task:
    """Also for a script or a Kubernetes operator that sets some of torchrun's variables."""
    rank, size = int(environ["RANK"]), int(environ["WORLD_SIZE"])
    address, port = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    if "LOCAL_WORLD_SIZE" in environ:
        tasks = int(environ["LOCAL_WORLD_SIZE"])
    elif address in ("localhost", "::1") or address.startswith("127."):
        tasks = size
    elif "LOCAL_RANK" not in environ:
        tasks = 1
    else:
        raise SettingsError(
            "RANK and LOCAL_RANK are set, but not how many processes run on each node. "
            "Set LOCAL_WORLD_SIZE to that number, or start ddw with torchrun."
        )
    local_rank = int(environ.get("LOCAL_RANK", rank % tasks))
    return _Task("torchrun", rank, size, local_rank, (tasks,), 0, address, port)


def _srun_task(environ: Mapping[str, str]) -> _Task:
    size = int(environ["SLURM_STEP_NUM_TASKS"])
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


def _sees_one_gpu(environ: Mapping[str, str]) -> bool:
    """As after --gpus-per-task=1, --ntasks-per-gpu or --gpu-bind. That GPU is then GPU 0."""
    return "," not in environ.get("CUDA_VISIBLE_DEVICES", ",")
