"""What counts as a change of a tomogram that was fitted on."""

import pytest

from ddw.settings.groups import Halves
from ddw.tomograms.opening import open_tomogram
from ddw.tomograms.record import TomogramRecord
from tests.support import halves_in

CTF = {"defocus_um": 3}


@pytest.mark.parametrize(
    ("before", "now", "changes"),
    [
        ({}, {"voxel_size_angstrom": 12.5, "beam_axis": "z", "mw_angle": 60}, []),
        ({}, {"voxel_size_angstrom": 15}, ["voxel size"]),
        ({}, {"mw_angle": 70}, ["tilts"]),
        ({"mw_angle": 70}, {}, ["tilts"]),
        ({"mw_angle": 60}, {"mw_angle": 60, "tilt_axis": "x"}, ["axes"]),
        ({}, {"region": "x=0:48"}, ["region", "voxels"]),
        ({}, {"bin": 1.25}, ["binning", "voxel size"]),
        (CTF, {}, ["CTF"]),
        (CTF, CTF | {"voltage_kv": 200}, ["CTF"]),
        (CTF, {"defocus_um": 3.001, "voltage_kv": 300}, []),
    ],
)
def test_only_what_would_give_another_fit_is_a_change(phantom, tmp_path, before, now, changes):
    old, new = (
        open_tomogram(Halves(**halves_in(phantom), **options), 0, tmp_path).measured()
        for options in (before, now)
    )
    assert TomogramRecord.of(old).changes_in(new) == changes
