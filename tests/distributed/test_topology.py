import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddw.distributed.loader import UnpaddedSampler
from ddw.distributed.topology import first_host, local_ranks, threads_for
from ddw.errors import SettingsError
from ddw.settings.groups import Devices
from tests.launchers import enroot, sbatch, srun, torchrun


def places(environ, exclusive=True, **options):
    return [(s.rank, s.size, s.gpu) for s in local_ranks(Devices(**options), environ, exclusive)]


@given(st.integers(0, 30), st.integers(1, 9))
def test_every_index_belongs_to_exactly_one_rank(count, size):
    assert sorted(i for rank in range(size) for i in UnpaddedSampler(count, rank, size)) == list(
        range(count)
    )


def test_a_batch_script_without_srun_starts_its_own_ranks():
    assert places(sbatch(1, 4), gpu="0,1,2,3") == [(rank, 4, rank) for rank in range(4)]


def test_srun_with_a_task_for_each_gpu_or_for_each_node():
    assert places(srun(3, 2, 2), gpu=[4, 5]) == [(3, 4, 5)]
    assert places(srun(1, 2, 1), gpu=[4, 5]) == [(2, 4, 4), (3, 4, 5)]
    assert places(srun(0, 1, 1), gpu=[0, 1]) == [(0, 2, 0), (1, 2, 1)]


def test_nodes_may_have_different_numbers_of_tasks():
    uneven = {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_STEP_NUM_TASKS": "5"}
    (last,) = local_ranks(Devices(), srun(4, 3, 2, **uneven), True)
    assert (last.rank, last.size, last.local_size) == (4, 5, 1)


@pytest.mark.parametrize("seen_as", ["0", "1", "MIG-5c89852c"])  # a cgroup renumbers from 0
@pytest.mark.parametrize(
    "binding",
    [
        {"SLURM_GPUS_PER_TASK": 1},
        {"SLURM_TRES_PER_TASK": "gres/gpu=1"},
        {"SLURM_NTASKS_PER_GPU": 1},
    ],
)
def test_a_task_bound_to_its_gpu_sees_it_as_the_first(binding, seen_as):
    environ = srun(1, 1, 2, CUDA_VISIBLE_DEVICES=seen_as, **binding)
    assert places(environ, gpu=[0, 1]) == places(environ, gpu=0) == [(1, 2, 0)]


def test_a_task_whose_binding_was_lifted_takes_the_gpu_of_its_number():
    environ = srun(1, 1, 2, SLURM_GPUS_PER_TASK=1, CUDA_VISIBLE_DEVICES="0,1")
    assert places(environ, gpu=[0, 1]) == [(1, 2, 1)]


def test_pyxis_on_two_nodes_is_srun_and_not_torchrun():
    (info,) = local_ranks(Devices(gpu=[0, 1, 2, 3]), enroot(srun(6, 2, 4)), True)
    assert (info.rank, info.size, info.local_size, info.gpu) == (6, 8, 4, 2)
    assert (info.address, info.port) == ("gpu07", 61077)
    assert places(enroot(srun(1, 2, 1)), gpu=[0, 1]) == [(2, 4, 0), (3, 4, 1)]
    assert places(enroot(srun(0, 1, 1)), gpu=[0, 1]) == [(0, 2, 0), (1, 2, 1)]


@pytest.mark.parametrize("around", [{}, sbatch(2, 1), srun(1, 2, 1), enroot(srun(1, 2, 1))])
def test_torchrun_decides_whatever_started_it(around):
    (info,) = local_ranks(Devices(gpu=[0, 1]), around | torchrun(3, 2, 2), True)
    assert (info.rank, info.size, info.local_size, info.gpu, info.port) == (3, 4, 2, 1, 29500)


def test_a_script_may_set_only_some_of_torchruns_variables():
    some = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "gpu07", "MASTER_PORT": "23456"}
    assert places(some, gpu=[0, 1]) == [(2, 4, 0), (3, 4, 1)]
    assert places(some | {"MASTER_ADDR": "localhost"}, gpu=[0, 1]) == [(1, 2, 1)]
    with pytest.raises(SettingsError, match="Set LOCAL_WORLD_SIZE"):
        places(some | {"LOCAL_RANK": "0"}, gpu=[0, 1])


def test_a_mismatch_is_refused_with_the_line_to_change():
    for environ in (srun(0, 1, 2), enroot(srun(0, 2, 2))):
        with pytest.raises(SettingsError, match="--ntasks-per-node=4"):
            places(environ, gpu=[0, 1, 2, 3])
    with pytest.raises(SettingsError, match="--nproc-per-node=2"):
        places(torchrun(0, 1, 3), gpu=[0, 1])


@pytest.mark.parametrize(
    ("cores", "environ", "threads"),
    [
        pytest.param([("a", range(8)), ("a", range(8))], {}, 4, id="one set for both"),
        pytest.param([("a", range(8)), ("b", range(8))], {}, 8, id="two nodes"),
        pytest.param([("a", range(8)), ("a", range(8, 16))], {"SLURM_CPUS_PER_TASK": "8"}, 8),
        pytest.param([("a", range(64))] * 2, {"SLURM_CPUS_PER_TASK": "8"}, 8, id="not bound"),
        pytest.param([("a", range(1))] * 2, {}, 1, id="one core"),
    ],
)
def test_a_rank_divides_only_the_cores_that_it_shares(cores, environ, threads):
    assert threads_for(0, [(host, frozenset(own)) for host, own in cores], environ) == threads


def test_refining_tasks_may_share_a_gpu():
    assert places(srun(2, 1, 4), exclusive=False, gpu=0) == [(2, 4, 0)]


@pytest.mark.parametrize(
    ("nodes", "host"), [("a,b", "a"), ("gpu[07-09,12],fat1", "gpu07"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_ranks_meet_on_the_first_node(nodes, host):
    assert first_host(nodes) == host
