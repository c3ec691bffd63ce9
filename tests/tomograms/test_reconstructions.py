"""Volumes as real programs reconstruct them: weighted, filtered, levelled, padded or spoilt."""

import mrcfile
import numpy as np
import pytest
import torch
from torch.nn import functional

import ddw
from ddw.errors import InputError
from ddw.physics.fourier import filtered, radii
from ddw.physics.projection import back_project, detector_width, project, reconstruct
from ddw.physics.rotation import rotated
from ddw.physics.wedge import Wedge
from ddw.preparing.stage import corners_in
from ddw.settings.groups import Halves
from ddw.settings.stages import Cutting
from ddw.simulating.specimen import specimen
from ddw.tomograms.opening import open_tomogram
from tests.specimens import written

SHAPE = DEPTH, HEIGHT, WIDTH = 48, 64, 64
TILTS = torch.arange(-50.0, 65, 2)
K = torch.hypot(
    torch.fft.fftfreq(HEIGHT)[:, None], torch.fft.fftfreq(detector_width(DEPTH, WIDTH))
).clamp(min=1e-6)
DOSES = 2.0 * (TILTS - 8).abs().argsort().argsort()[:, None, None]
GAINS = {
    "dose": torch.exp(-DOSES / 2 / (0.245 * (K / 6) ** -1.665 + 2.81)),
    "cosine and dose": TILTS.deg2rad().cos()[:, None, None] * torch.exp(-DOSES * (K / 7) ** 2),
    "low-pass": 1 / (1 + (K / 0.2) ** 16),
}
TRUTH = torch.from_numpy(specimen(SHAPE, np.random.default_rng(5)))


def stacks(truth=TRUTH, tilts=TILTS, seed=0, sigma=1.5):
    images = project(truth - truth.mean(), tilts, detector_width(*truth.shape[::2]))
    noise = torch.randn(2, *images.shape, generator=torch.Generator().manual_seed(seed))
    return images + sigma * images.std() * noise


def halves_of(images, tilts=TILTS, gain=1.0, depth=DEPTH):
    weighted = torch.fft.ifft2(torch.fft.fft2(images) * gain).real
    return torch.stack([reconstruct(one, tilts.tolist(), depth, WIDTH) for one in weighted])


@pytest.fixture(scope="module")
def clean():
    return halves_of(stacks())


def opened(folder, volumes, order=(0, 1, 2), found=None, listed=None, voxel_size=10, **options):
    stored = [volume.permute(order) for volume in (volumes[0], volumes[-1])]
    first, second = written(folder, stored, voxel_size)
    files = {"tomo1_files": [second]} if len(volumes) == 2 else {"single": True}
    if found is not None:
        np.savetxt(folder / "found.tlt", found)
    settings = Halves(tomo0_files=[first], **files, **options)
    return open_tomogram(
        settings, 0, folder, None if found is None else folder / "found.tlt", listed
    )


def everything(tomogram):
    return tomogram.measured().halves([range(length) for length in tomogram.shape])


@pytest.mark.parametrize(
    ("kind", "order"), list(zip(GAINS, [(1, 0, 2), (0, 2, 1), (2, 1, 0)], strict=True))
)
def test_a_weak_tilt_is_not_a_missing_one(tmp_path, capsys, kind, order):
    halves = halves_of(stacks(), gain=GAINS[kind]).half().float()
    for volumes in (halves, halves.mean(0)[None]):
        tomogram = opened(tmp_path, volumes, order)
        assert tomogram.axes.inverse == order
        assert tomogram.wedge.distance(Wedge(-50, 64)) <= 4
    assert opened(tmp_path, halves, order, found=-TILTS).wedge.tilts == tuple(TILTS.tolist())
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("cutoff", "step", "sigma"), [(0.18, 1, 1.5), (0.3, 1, 3), (0.22, 2, 0.1)])
def test_the_aliases_of_a_low_passed_narrow_series_are_no_tilts(tmp_path, cutoff, step, sigma):
    """With a `step` of 2, the halves are split by tilt."""
    tilts, gain = torch.arange(-38.0, 43, 2), 1 / (1 + (K / cutoff) ** 16)
    images, parts = stacks(tilts=tilts, sigma=sigma), [np.s_[i % step :: step] for i in (0, 1)]
    halves = [halves_of(images[None, i, own], tilts[own], gain)[0] for i, own in enumerate(parts)]
    tomogram = opened(tmp_path, halves, (1, 0, 2))
    assert tomogram.axes.inverse == (1, 0, 2)
    assert tomogram.wedge.distance(Wedge(-38, 42)) <= 4


def test_the_wedge_of_an_iterative_reconstruction_is_found(tmp_path):
    images, tilts = stacks(), TILTS.tolist()
    lengths = project(torch.ones(DEPTH, 1, WIDTH), tilts, images.shape[-1]).clamp(min=4)
    halves = torch.zeros(2, *SHAPE)
    for half, own in zip(halves, images, strict=True):
        for part in (slice(start, None, 6) for start in range(6)):
            left = (own[part] - project(half, tilts[part], images.shape[-1])) / lengths[part]
            half += back_project(left, tilts[part], DEPTH, WIDTH) / len(left)
    assert opened(tmp_path, halves).wedge.distance(Wedge(-50, 64)) <= 3


def test_a_gap_is_found_in_the_data_or_in_a_file_of_either_sign(tmp_path, capsys):
    used = (TILTS < -34) | (TILTS > -20)
    halves, wedge = halves_of(stacks()[:, used], TILTS[used]), Wedge(-50, 64, ((-35, -19),))
    assert opened(tmp_path, halves, (1, 0, 2)).wedge.distance(wedge) <= 2
    assert opened(tmp_path, halves, found=-TILTS[used]).wedge == wedge
    assert opened(tmp_path, halves, found=TILTS).wedge.distance(wedge) <= 2
    assert "found.tlt lists tilts" in capsys.readouterr().err
    assert opened(tmp_path, halves, tilt_files=[tmp_path / "found.tlt"]).wedge == Wedge(-50, 64)


def test_a_found_file_wins_unless_the_data_lacks_its_tilts(clean, tmp_path):
    assert opened(tmp_path, clean, found=TILTS[5:-5]).wedge == Wedge(-40, 54)
    assert opened(tmp_path, clean, found=range(-64, 65, 2)).wedge.distance(Wedge(-50, 64)) <= 2


@pytest.mark.parametrize(("about_x", "about_z"), [(9, 0), (0, -21), (-14, 8)])
def test_the_wedge_is_turned_with_the_volume(tmp_path, about_x, about_z):
    wedge = Wedge(-50, 64, about_x=about_x, about_z=about_z)
    cubes = halves_of(stacks(functional.pad(TRUTH, (0, 0, 0, 0, 8, 8))), depth=64)
    halves = rotated(cubes[None], torch.from_numpy(wedge.frame).float()[None], 44)[0]
    assert opened(tmp_path, halves, (1, 0, 2), found=TILTS).wedge.distance(wedge) <= 2


def test_a_stated_levelling_gives_the_size_of_the_turn_and_the_data_its_sign(tmp_path):
    wedge = Wedge(-50, 64, about_x=-11)
    cubes = halves_of(stacks(functional.pad(TRUTH, (0, 0, 0, 0, 8, 8))), depth=64)
    halves = rotated(cubes[None], torch.from_numpy(wedge.frame).float()[None], 44)[0]
    (tmp_path / "tilt.com").write_text("$tilt -StandardInput\nTILTFILE found.tlt\nXAXISTILT 11.3\n")
    assert opened(tmp_path, halves, (1, 0, 2), found=TILTS).wedge == Wedge(-50, 64, about_x=-11.3)


def test_a_dual_axis_tomogram_has_both_series(clean, tmp_path):
    tilts = torch.arange(-45.0, 46, 3)
    second = halves_of(stacks(TRUTH.transpose(1, 2), tilts, seed=1), tilts).transpose(2, 3)
    both, wedge = clean + second, Wedge(-50, 64, second_series=(-45, 45))
    assert opened(tmp_path, both).wedge.distance(wedge) <= 3
    first, last = everything(opened(tmp_path, both.mean(0)[None]))
    assert float((first - last).std()) == pytest.approx(float((both[0] - both[1]).std()), rel=0.2)


def test_axes_that_nothing_shows_are_asked_for_unless_the_volume_is_a_slab(tmp_path):
    volumes = torch.randn(1, 40, 48, 48, generator=torch.Generator().manual_seed(0))
    with pytest.raises(InputError, match="Give --beam-axis and --tilt-axis"):
        opened(tmp_path, volumes)
    assert opened(tmp_path, volumes, beam_axis="x").axes.beam == 2
    for order in ((0, 1, 2), (1, 0, 2)):
        assert opened(tmp_path, volumes[:, :24], order).axes.inverse == order
    with pytest.raises(InputError, match=r"which way its wedge leans. Give --tilt-range"):
        opened(tmp_path, volumes[:, :24], found=TILTS)


@pytest.mark.parametrize(("cutoff", "sigma"), [(0.28, 5), (0.4, 1.5)])
def test_the_noise_of_a_low_passed_whole_tomogram_is_estimated(tmp_path, cutoff, sigma):
    """The filter must leave some detail that is mostly noise."""
    halves = filtered(halves_of(stacks(sigma=sigma)), 1 / (1 + (radii(SHAPE) / cutoff) ** 20))
    tomogram = opened(tmp_path, halves.mean(0)[None], (1, 0, 2)).measured()
    first, second = both = everything(tomogram)
    for band in (1.0, (radii(SHAPE) < 0.25) * 1.0):
        noise = float(filtered(halves[0] - halves[1], band).std())
        assert float(filtered(first - second, band).std()) == pytest.approx(noise, rel=0.3)
    part = tomogram.halves([range(5, 20), range(30, 41), range(7, 9)])
    assert torch.allclose(part, both[:, 5:20, 30:41, 7:9], atol=1e-4)


@pytest.mark.parametrize("widths", [(0, 1, 0, 0, 0, 0), (0, 0, 0, 0, 0, 2), (70, 9, 3, 90, 60, 50)])
def test_a_border_of_any_width_on_any_face_is_no_data(clean, tmp_path, widths):
    raised = clean + 9 * clean.std()
    inner = opened(tmp_path / "inner", raised).measured()
    padded = opened(tmp_path, functional.pad(raised, widths), (1, 0, 2)).measured()
    assert [(span.start, len(span)) for span in padded.data_box] == list(
        zip(widths[-2::-2], SHAPE, strict=True)
    )
    assert padded.wedge == inner.wedge
    cutting = Cutting(subtomo_size=16, project_dir=tmp_path)
    moved = corners_in(inner, cutting) + widths[-2::-2]
    assert np.array_equal(corners_in(padded, cutting), moved)
    assert padded.scale == pytest.approx(inner.scale, rel=0.02)


@pytest.mark.parametrize(
    ("half", "part"), [(0, np.s_[-3:]), (0, np.s_[2:4]), (1, np.s_[10:30, 20:40, 20:40])]
)
def test_a_half_with_a_blank_part_is_refused_by_name(clean, tmp_path, half, part):
    halves = functional.pad(clean + 1, (4, 4))
    halves[half][part] = 0
    with pytest.raises(InputError, match=rf"A part of \S*{('even', 'odd')[half]}.mrc is blank"):
        opened(tmp_path, halves)


def test_one_missing_chunk_of_a_wide_half_is_refused(tmp_path):
    halves = torch.randn(2, 8, 640, 640, generator=torch.Generator().manual_seed(0))
    halves[1, :4, 64:96, 512:544] = 0
    with pytest.raises(InputError, match=r"A part of \S*odd.mrc is blank"):
        opened(tmp_path, halves)


def test_a_missing_chunk_between_the_sampled_sections_is_refused(tmp_path):
    halves = torch.randn(2, 48, 128, 128, generator=torch.Generator().manual_seed(0))
    halves[0, 7:11, :32, 64:96] = 0
    stated = {"mw_angle": 60, "beam_axis": "z", "tilt_axis": "y", "allow_uncorrelated": True}
    with pytest.raises(InputError, match=r"A part of \S*even.mrc is blank"):
        opened(tmp_path, halves, **stated).measured()


@pytest.mark.parametrize(("kind", "order"), [("dose", (1, 0, 2)), ("low-pass", (2, 1, 0))])
def test_halves_split_by_tilt_are_refused_only_if_they_are_shifted(tmp_path, kind, order):
    images, gain = stacks()[0], GAINS[kind].expand(len(TILTS), -1, -1)
    even, odd = (halves_of(images[None, i::2], TILTS[i::2], gain[i::2])[0] for i in (0, 1))
    assert opened(tmp_path, [even, odd], order).wedge.distance(Wedge(-50, 64)) <= 4
    with pytest.raises(InputError, match=rf"shifted .* -3 along {'zyx'[order.index(2)]}"):
        opened(tmp_path, [even, odd.roll(-3, 2)], order)


def test_the_rays_of_hot_pixels_are_taken_out_and_nothing_else(clean, tmp_path):
    images, rng = stacks(), np.random.default_rng(1)
    height = 150 * images.std()
    for tilt in range(0, len(TILTS), 2):  # the alignment spreads one over two rows
        y, x = rng.integers(-5, 6, 2)
        images[:, tilt, 20 + y : 22 + y, 35 + x] += height * torch.tensor([0.6, 0.5])
        images[0, tilt, 45 + y, 55 + x] -= height
    spoilt = halves_of(images)
    mended = everything(opened(tmp_path, spoilt, (1, 0, 2)))
    assert (mended - clean).std() < 0.3 * (spoilt - clean).std()
    assert torch.equal(everything(opened(tmp_path, clean)), clean)
    alone = opened(tmp_path, [spoilt[0], 10 * spoilt[1]]).measured().half(1)
    left = alone.read(0, [range(length) for length in SHAPE]) / 10 - clean[1]
    assert left.std() < 0.3 * (spoilt - clean)[1].std()


def test_thin_filaments_and_sheets_are_no_rays(clean, tmp_path):
    drawn = clean.clone()
    drawn[:, :, 10] += 5 * clean.std()
    drawn[:, 5:25, 30, 20] += 8 * clean.std()
    drawn[:, 20, 50] += 8 * clean.std()
    assert opened(tmp_path, drawn).measured().statistics.rays == ([], [])


def test_a_star_files_voxel_size_serves_where_the_header_has_none(clean, tmp_path):
    assert opened(tmp_path, clean, listed=7.5, voxel_size=1).voxel_size == 7.5
    for stated in ({"listed": 7.5}, {"voxel_size": (10, 10, 7.5)}):
        with pytest.raises(InputError, match=r"7\.5 Å.*--voxel-size-angstrom"):
            opened(tmp_path, clean, **stated)
        assert opened(tmp_path, clean, **stated, voxel_size_angstrom=9).voxel_size == 9


@pytest.mark.parametrize("corner", [(0, 0, 100), (90, 40, 330), (144, 70, 480)])
def test_crops_of_the_real_cell_are_refused_only_if_they_are_shifted(shared_data, tmp_path, corner):
    z, y, x = corner
    images = mrcfile.read(shared_data / "cell" / "tilt_series_10A.mrc")[:, y : y + 72]
    images, tilts = torch.tensor(images).float(), np.loadtxt(shared_data / "cell" / "angles.tlt")
    images = functional.pad(images, (20, 20), "replicate")
    halves = torch.stack([reconstruct(images[i::2], tilts[i::2], 208, 648) for i in (0, 1)])
    even, odd = halves[:, z : z + 64, :, x : x + 160]
    assert opened(tmp_path, [even, odd]).findings.fault is None
    with pytest.raises(InputError, match=r"shifted .* \+3 along y"):
        opened(tmp_path, [even, odd.roll(3, 1)])


@pytest.mark.slow
def test_no_fill_wedge_leaves_a_turned_wedge_with_a_gap_empty(tmp_path):
    wedge, shape = Wedge(-54, 60, ((15, 35),), about_x=15), (40, 72, 48)
    signal, *noise = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    halves = torch.stack(noise) + filtered(signal, 4 * torch.exp(-((radii(shape) / 0.2) ** 2)))
    paths = written(tmp_path, filtered(halves, wedge.mask(shape)))
    options = {"num_epochs": 1, "width": 4, "subtomo_size": 16, "seed": 0, "report": False}
    (path,) = ddw.run(*paths, project_dir=tmp_path / "project", fill_wedge=False, **options)
    result = torch.tensor(mrcfile.read(path))
    missing = (1 - wedge.inset(-5).mask(shape)) * (radii(shape) > 0.1)
    assert filtered(result, missing).var() < 0.01 * result.var()
