"""However a tomogram is cut up, its result is that of one pass of the network over all of it."""

import threading
from dataclasses import replace

import mrcfile
import numpy as np
import pytest
import torch

from ddw.distributed.memory import MemoryBudget
from ddw.distributed.world import World
from ddw.errors import DdwError
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.guard import Guard
from ddw.inference.restorer import Restorer
from ddw.models.model import Model, ModelCard
from ddw.models.registry import new_model
from ddw.physics.scale import Scale
from ddw.settings.stages import Refining
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import open_source
from ddw.volumes.volume import Axes, Volume

ONE_STREAM = MemoryBudget(0, 0, 0, 2**30)


@pytest.fixture(autouse=True, params=[1, 2])
def cores(request):
    """With several, two threads share the stream. The caller gets all back, also after an error."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    left = torch.get_num_threads()
    torch.set_num_threads(before)
    assert left == request.param


@pytest.fixture
def case(tmp_path):
    def make(shape, inverted=False):
        torch.manual_seed(0)
        card = ModelCard(recipe="matched", network={"width": 2}, inverted=inverted)
        model, halves = new_model(card).eval(), torch.randn(2, *shape)
        halves -= halves.mean((1, 2, 3), keepdim=True)
        model.unet.kernels.normal_(std=0.03)
        model.unet.gain.fill_(9)
        files = tuple(str(tmp_path / f"{name}.mrc") for name in ("even", "odd"))
        for file, half in zip(files, halves, strict=True):
            mrcfile.write(file, half.numpy())
        tomogram = Tomogram(files, tuple(Volume(open_source(file), Axes()) for file in files))
        with torch.no_grad():
            whole = model.on_any_size(halves.mean(0, keepdim=True))[0]
        return AdaptedTomogram(tomogram.measured(), model, [Scale()] * 2), whole

    return make


def restored(source, budget=ONE_STREAM, ranks=1):
    settings, volume = Refining(project_dir="project"), torch.full(source.shape, torch.nan)
    for rank in range(ranks):
        world = replace(World(), rank=rank, size=ranks)
        restorer = Restorer(settings, world, budget, source.model.tiling(settings))
        for row, slab in restorer.restored(source, Guard(source.tomogram, 3), lambda _: None):
            assert volume[:, row : row + slab.shape[1]].isnan().all()
            volume[:, row : row + slab.shape[1]] = slab
    return volume


def assert_close(volume, whole):
    assert (volume - whole).abs().max() < 3e-5 * whole.std()


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [((5, 6, 7), 2), ((9, 41, 17), 1), ((8, 201, 11), 3), ((13, 64, 8), 4), ((5, 129, 6), 2)],
)
def test_the_ranks_streams_equal_the_single_pass(case, shape, ranks):
    source, whole = case(shape, inverted=ranks == 2)
    assert_close(restored(source, ranks=ranks), whole)


@pytest.mark.parametrize("shape", [(7, 75, 211), (203, 9, 6)])
def test_planes_that_are_too_large_go_in_strips(case, monkeypatch, shape):
    source, whole = case(shape)
    planes, streamed = [], Model.streamed
    monkeypatch.setattr(Model, "streamed", lambda *a: planes.append(a[2]) or streamed(*a))
    budget = MemoryBudget(8 * 170 * (4 * source.model.unet.floats_per_voxel + 16), 0)
    assert_close(restored(source, budget), whole)
    assert max(map(np.prod, planes)) <= 8 * 170


def test_a_stream_that_runs_out_of_memory_goes_on_in_strips(case, monkeypatch, capsys):
    source, whole = case((8, 40, 300))
    most, streamed = 8 * 200, Model.streamed

    def cramped(model, planes, shape, *more):
        for row, plane in enumerate(streamed(model, planes, shape, *more)):
            if row == 20 and np.prod(shape) > most:
                raise torch.OutOfMemoryError
            yield plane

    monkeypatch.setattr(Model, "streamed", cramped)
    budget = replace(ONE_STREAM, tiles=2**30)
    assert_close(restored(source, budget), whole)
    assert "Out of memory" in capsys.readouterr().err
    most = 0
    with pytest.raises(DdwError, match="too little memory"):
        restored(source, budget)


def test_features_beyond_float16_are_computed_in_float32(case):
    source, _ = case((8, 16, 8))
    source.model.unet.stem.weight.data *= 1e6
    whole = restored(source)
    source.model.dtype = torch.float16
    assert_close(restored(source), whole)


def test_the_coarse_levels_get_a_thread_and_half_of_the_cores(case, cores, monkeypatch):
    source, _ = case((8, 200, 8))
    workers, block = set(), source.model.unet.encoders[1][0]

    def activation(row, **options):
        workers.add(
            (threading.current_thread() is threading.main_thread(), torch.get_num_threads())
        )
        return torch.nn.functional.silu(row, **options)

    monkeypatch.setattr(block, "activation", activation)
    restored(source)
    assert workers == ({(True, 1)} if cores == 1 else {(True, 2), (False, 1)})


def test_each_row_is_read_once(case, monkeypatch):
    source, _ = case((8, 100, 8))
    rows, read = [], AdaptedTomogram.read
    monkeypatch.setattr(AdaptedTomogram, "read", lambda *a: rows.extend(a[1][1]) or read(*a))
    restored(source)
    assert rows == list(range(100))
