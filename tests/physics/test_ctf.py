import pytest
import torch
from torch_ctf import calculate_ctf_1d

from ddw.physics.ctf import Ctf, Remainder
from ddw.physics.fourier import radii
from ddw.physics.projection import back_project, detector_width, project


@pytest.mark.parametrize(
    ("defocus", "voxel", "voltage", "cs", "amplitude"),
    [(5, 10, 300, 2.7, 0.07), (1.5, 2, 200, 2.0, 0.1), (3, 4, 120, 0, 0.2)],
)
def test_the_ctf_agrees_with_torch_ctf(defocus, voxel, voltage, cs, amplitude):
    theirs = calculate_ctf_1d(
        defocus=defocus,
        voltage=voltage,
        spherical_aberration=cs,
        amplitude_contrast=amplitude,
        phase_shift=0,
        pixel_size=voxel,
        n_samples=200,
        oversampling_factor=1,
    ).flatten()
    ours = Ctf(defocus, voxel, voltage, cs, amplitude).at(torch.linspace(0, 0.5, 200))
    assert torch.allclose(ours, theirs * theirs[0].sign(), atol=2e-3)


def test_flipped_halves_are_not_flipped_again():
    k = torch.linspace(0, 0.5, 100)
    plain, flipped = Ctf(5, 10), Ctf(5, 10, phase_flipped=True)
    assert plain.inverse(k).min() < -1
    assert flipped.inverse(k).min() >= 0
    assert min(Remainder(plain).at(k).median(), Remainder(flipped).at(k).median()) > 0.9


@pytest.mark.parametrize("ctf", [Ctf(5, 10), Ctf(3, 8, phase_flipped=True), Ctf(1.84, 30)])
def test_the_compact_kernel_has_the_gain_that_the_loss_assumes(ctf):
    kernel = torch.nn.functional.pad(ctf.kernel(), (0, 95 - 2 * ctf.reach) * 3)
    gain = torch.fft.rfftn(kernel.roll((-ctf.reach,) * 3, (0, 1, 2))).real
    k = radii(kernel.shape)
    assert (gain * ctf.at(k) - Remainder(ctf).at(k))[k < 0.45].abs().max() < 0.07


def test_back_projection_is_the_adjoint_of_projection():
    generator, tilts = torch.Generator().manual_seed(0), [-50, 0, 33]
    volume = torch.randn(6, 3, 9, generator=generator)
    images = torch.randn(3, 3, detector_width(6, 9), generator=generator)
    forward = (project(volume, tilts, images.shape[-1]) * images).sum()
    assert forward == pytest.approx(
        float((volume * back_project(images, tilts, 6, 9)).sum()), abs=1e-3
    )


def test_coarse_voxels_are_corrected_although_their_ctf_stays_small():
    ctf, k = Ctf(1.84, 30), torch.linspace(0, 0.5, 100)
    assert ctf.at(k).max() < 0.4
    assert Remainder(ctf).at(k).min() > 0.75
    assert ctf.inverse(k)[0] > 4 * ctf.inverse(k)[-1]


@pytest.mark.parametrize(("voxel_size", "factor"), [(3, 3), (10, 1), (28, 0.5), (40, 0.35)])
def test_the_coarse_gain_completes_the_correction_at_any_resampling(voxel_size, factor):
    ctf, per_angstrom = Ctf(2, voxel_size, phase_flipped=True), 1 / torch.tensor([800, 300, 120])
    left = ctf.at(per_angstrom * voxel_size) * ctf.inverse(per_angstrom * voxel_size)
    gain = Remainder(ctf, factor).coarse_gain(per_angstrom * voxel_size * factor)
    assert (left * gain - 1).abs().max() < 0.05
