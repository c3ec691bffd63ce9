"""The variables that each launcher gives a process, as its own source sets them."""

import socket


def _strings(**variables):
    return {name: str(value) for name, value in variables.items()}


def sbatch(nodes, per_node):
    """What the batch script itself has: src/common/env.c of SLURM."""
    return _strings(
        SLURM_JOB_ID=77,
        SLURM_JOB_NODELIST="gpu[07-08]",
        SLURM_JOB_NUM_NODES=nodes,
        SLURM_NTASKS=nodes * per_node,
        SLURM_TASKS_PER_NODE=f"{per_node}(x{nodes})" if nodes > 1 else per_node,
        SLURM_PROCID=0,
        SLURM_LOCALID=0,
        SLURM_NODEID=0,
    )


def srun(rank, nodes, per_node, **more):
    job = sbatch(nodes, per_node)
    step = _strings(
        SLURM_STEP_ID=0,
        SLURM_STEP_NUM_NODES=nodes,
        SLURM_STEP_NUM_TASKS=nodes * per_node,
        SLURM_STEP_TASKS_PER_NODE=job["SLURM_TASKS_PER_NODE"],
        SLURM_STEP_NODELIST="gpu[07-08]",
        SLURM_PROCID=rank,
        SLURM_LOCALID=rank % per_node,
        SLURM_NODEID=rank // per_node,
    )
    return job | step | _strings(**more)


def enroot(task):
    """A task of srun, after enroot's hook 50-slurm-pytorch.sh."""
    return task | _strings(
        MASTER_ADDR="gpu07",
        MASTER_PORT=61077,
        WORLD_SIZE=task["SLURM_NTASKS"],
        RANK=task["SLURM_PROCID"],
        LOCAL_RANK=task["SLURM_LOCALID"],
    )


def torchrun(rank, nodes, per_node):
    """torch/distributed/elastic/agent/server/local_elastic_agent.py."""
    return _strings(
        RANK=rank,
        LOCAL_RANK=rank % per_node,
        GROUP_RANK=rank // per_node,
        WORLD_SIZE=nodes * per_node,
        LOCAL_WORLD_SIZE=per_node,
        GROUP_WORLD_SIZE=nodes,
        MASTER_ADDR="gpu07",
        MASTER_PORT=29500,
        TORCHELASTIC_RESTART_COUNT=0,
    )


def srun_tasks(count, gpus_per_task=False):
    """Tasks that can really meet, on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        here = {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    tasks = [srun(rank, 1, count, **here) for rank in range(count)]
    for rank, task in enumerate(tasks if gpus_per_task else []):
        task |= {"SLURM_TRES_PER_TASK": "gres/gpu=1", "CUDA_VISIBLE_DEVICES": str(rank)}
    return tasks
