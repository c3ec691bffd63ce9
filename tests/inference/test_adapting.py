"""Suiting a tomogram to a model, with networks whose answers are known."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddw.errors import SettingsError
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.adapting import adapt, factor_for
from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.physics.fourier import filtered, radii
from ddw.physics.scale import Scale
from ddw.settings.groups import Halves
from ddw.tomograms.opening import open_tomogram
from ddw.volumes.filtering import resampled
from ddw.volumes.volume import cut
from tests.specimens import written
from tests.support import correlation

SHAPE = (32, 48, 56)


def noise(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def blurred(volumes, limit=0.12):
    return filtered(volumes, torch.exp(-((radii(volumes.shape) / limit) ** 2)))


def opened(folder, halves):
    first, second = written(folder, halves, 10)
    stated = {"mw_angle": 60, "beam_axis": "z", "tilt_axis": "y", "allow_uncorrelated": True}
    return open_tomogram(Halves(tomo0_files=[first], tomo1_files=[second], **stated), 0, folder)


def finding_bright_spots(**card):
    card = {"recipe": "matched", "network": {"width": 2}, "subtomo_size": 32} | card
    model = new_model(ModelCard(**card))
    model._network = lambda volumes: torch.relu(blurred(volumes) - 0.1)
    return model


@pytest.fixture(scope="module")
def smooth(tmp_path_factory):
    halves = blurred(noise(0)) + 0.01 * blurred(noise(1, (2, *SHAPE)))
    return opened(tmp_path_factory.mktemp("smooth"), halves).measured()


@given(st.floats(0.34, 4), st.floats(0, 0.3), st.integers(-20, 20))
def test_resampling_keeps_a_wave_in_its_place(step, share, start):
    def wave(places):
        return torch.cos(6.283 * share / max(step, 1) * places + 1)

    def read(box):
        return wave(torch.tensor(box[1]))[:, None].expand([len(span) for span in box])

    rows = range(start, start + 9)
    found = resampled(read, (range(2), rows, range(3)), step)
    assert (found - wave(torch.tensor(rows) * step)[:, None]).abs().max() < 0.02


@settings(max_examples=8)
@given(st.sampled_from([0.6, 1.0, 1.45]), st.sampled_from([0, -0.15, 0.1]), st.integers(7, 48))
def test_undoing_gives_back_the_tomogram_whatever_the_slabs(smooth, factor, slope, rows):
    gains = -2 * torch.exp(slope * torch.arange(18))
    source = AdaptedTomogram(smooth, finding_bright_spots(), [Scale(), Scale()], factor, gains)
    shown = source.read([range(length) for length in source.shape])[0]

    def undone(own):
        needed = source.rows_for(own)
        return source.undo(shown[:, needed.start : needed.stop].clone(), needed, own)

    whole, expected = undone(range(48)), smooth.read(0, [range(length) for length in SHAPE])
    assert torch.allclose(torch.cat([*map(undone, cut(range(48), rows))], 1), whole, atol=1e-4)
    assert (whole - expected)[3:-3, 3:-3, 3:-3].std() < 0.04 * expected.std()
    assert correlation(whole, expected) > 0.99


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("inverted", [False, True])
def test_the_contrast_is_found_without_being_stored(tmp_path, sign, inverted):
    spots = 60 * blurred((noise(0) > 3).float())
    tomogram = opened(tmp_path, sign * (spots + noise(1, (2, *SHAPE)))).measured()
    changes = adapt(tomogram, finding_bright_spots(inverted=inverted)).changes
    assert changes == (["inverted"] if (sign < 0) != inverted else [])
    network = {"chans": 2, "num_downsample_layers": 2, "drop_prob": 0.0, "residual": True}
    deepdewedges = finding_bright_spots(recipe="paper", network=network, subtomo_size=None)
    assert not adapt(tomogram, deepdewedges).changes


def test_a_tomogram_goes_to_the_nearest_voxel_size_of_a_models_range(smooth, monkeypatch):
    model = finding_bright_spots(voxel_size=10)
    monkeypatch.setattr(type(model), "voxel_sizes", (8.0, 16.0))
    assert factor_for(replace(smooth, voxel_size=49), finding_bright_spots()) == 1
    sizes = {0: 1, 4: 2, 7.8: 1, 12: 1, 20: 0.8}
    for size, factor in sizes.items():
        assert factor_for(replace(smooth, voxel_size=size), model) == factor
    for size in (1.9, 49):
        with pytest.raises(SettingsError, match="too far from the model's"):
            factor_for(replace(smooth, voxel_size=size), model)
