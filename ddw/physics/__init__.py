"""Wedges, rotations, projections and spectra: tensors in, tensors out.

Volumes are (..., z, y, x), with the beam along z and the tilt axis along y. Spectra are laid out
as `torch.fft.rfftn` gives them. Angles are in degrees and lengths in ångström.
"""
