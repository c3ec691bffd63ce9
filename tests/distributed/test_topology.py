import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddw.distributed.loader import UnpaddedSampler
from ddw.distributed.topology import first_host, local_ranks
from ddw.errors import SettingsError
from ddw.settings.groups import Devices


def srun(rank, nodes, per_node, **more):
    return {
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(nodes * per_node),
        "SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x{nodes})",
        "SLURM_STEP_NODELIST": "gpu[07-08]",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank % per_node),
        "SLURM_NODEID": str(rank // per_node),
    } | more


def places(environ, exclusive=True, **options):
    return [(s.rank, s.size, s.gpu) for s in local_ranks(Devices(**options), environ, exclusive)]


@given(st.integers(0, 30), st.integers(1, 9))
def test_every_index_belongs_to_exactly_one_rank(count, size):
    assert sorted(i for rank in range(size) for i in UnpaddedSampler(count, rank, size)) == list(
        range(count)
    )


def test_a_batch_script_without_srun_starts_its_own_ranks():
    batch = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}
    assert places(batch, gpu="0,1,2,3") == [(rank, 4, rank) for rank in range(4)]


def test_srun_with_a_task_for_each_gpu_or_for_each_node():
    assert places(srun(3, 2, 2), gpu=[4, 5]) == [(3, 4, 5)]
    assert places(srun(1, 2, 1), gpu=[4, 5]) == [(2, 4, 4), (3, 4, 5)]
    assert places(srun(0, 1, 1), gpu=[0, 1]) == [(0, 2, 0), (1, 2, 1)]


def test_a_task_bound_to_its_gpu_sees_it_as_the_first():
    environ = srun(1, 1, 2, SLURM_GPUS_PER_TASK="1", CUDA_VISIBLE_DEVICES="1")
    assert places(environ, gpu=[0, 1]) == places(environ, gpu=0) == [(1, 2, 0)]


def test_a_mismatch_is_refused_with_the_line_to_change():
    with pytest.raises(SettingsError, match="--ntasks-per-node=4"):
        places(srun(0, 1, 2), gpu=[0, 1, 2, 3])
    torchrun = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    with pytest.raises(SettingsError, match="--nproc-per-node=2"):
        places(torchrun, gpu=[0, 1])


def test_refining_tasks_may_share_a_gpu():
    assert places(srun(2, 1, 4), exclusive=False, gpu=0) == [(2, 4, 0)]


@pytest.mark.parametrize(
    ("nodes", "host"), [("a,b", "a"), ("gpu[07-09,12],fat1", "gpu07"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_ranks_meet_on_the_first_node(nodes, host):
    assert first_host(nodes) == host
