import json
import sys

import mrcfile
import numpy as np
import pytest
import torch
import zarr

import ddw
from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.formats.mrc import Placement
from ddw.volumes import zarr_sink
from ddw.volumes.mrc_sink import MrcSink
from ddw.volumes.source import open_source
from ddw.volumes.volume import Axes
from tests.support import halves_in


def written(path, values, placement):
    sink = zarr_sink.ZarrSink(MrcSink(path, values.shape, Axes(), placement, ["a label"]))
    sink.write([(0, torch.from_numpy(values))], World()).commit(keep_old=True)
    return path


def microscopy_image(path, values, zarr_format=3):
    """As light microscopists' tools save it: five axes, in nanometers."""
    axes = [{"name": name, "unit": "nanometer"} for name in "tczyx"]
    steps = [
        {"type": "scale", "scale": [1, 1, 1.25, 1.25, 1.25]},
        {"type": "translation", "translation": [0, 0, 3, 2, 1]},
    ]
    image = {"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": steps}]}
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    attributes = {"multiscales": [image]}
    group.attrs.update({"ome": attributes} if zarr_format == 3 else attributes)
    group.create_array("s0", data=values[None, None], chunks=(1, 1, 16, 32, 32))
    return path


@pytest.fixture
def values():
    return np.random.default_rng(0).normal(size=(9, 20, 35)).astype(np.float32)


def test_the_pyramid_holds_twofold_means_in_register(tmp_path, values, monkeypatch):
    monkeypatch.setattr(zarr_sink, "CHUNK_EDGE", 8)
    placement = Placement((10.0,) * 3, (1.0, 2.0, 3.0), axis_map=(1, 3, 2))
    source = open_source(written(tmp_path / "a.zarr", values, placement))
    assert (source.placement, source.labels) == (placement, ("a label",))
    np.testing.assert_array_equal(source.read(), values)
    group, expected = zarr.open(source.path, mode="r"), torch.from_numpy(values)[None]
    for level in "12":
        expected = torch.nn.functional.avg_pool3d(expected, 2, ceil_mode=True)
        np.testing.assert_allclose(group[level][:], expected[0], atol=1e-6)
    scale, shift = group.attrs["multiscales"][0]["datasets"][2]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([40] * 3, [17, 18, 16])


@pytest.mark.parametrize(("unit", "angstroms"), [("nanometer", 10), ("Å", 1), ("µm", 1e4), ("", 0)])
@pytest.mark.parametrize("output", ["physical", {"name": "physical"}])
def test_version_06_gives_its_voxel_size_in_any_unit(tmp_path, values, unit, angstroms, output):
    systems = [
        {"name": name, "axes": [{"name": axis, "unit": own} for axis in "zyx"]}
        for name, own in (("stage", "meter"), ("physical", unit))
    ]
    steps = [{"type": "scale", "scale": [2] * 3}, {"type": "translation", "translation": [3, 2, 1]}]
    step = {"type": "sequence", "transformations": steps, "input": {"path": "0"}, "output": output}
    level = {"path": "0", "coordinateTransformations": [step]}
    image = {"coordinateSystems": systems, "datasets": [level]}
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.attrs["ome"] = {"version": "0.6", "multiscales": [image]}
    group.create_array("0", data=values)
    origin = angstroms, 2 * angstroms, 3 * angstroms
    assert open_source(tmp_path / "a.zarr").placement == Placement((2 * angstroms,) * 3, origin)


def test_an_earlier_result_is_kept(tmp_path, values):
    for gain in (1, 2, 3):
        written(tmp_path / "a.zarr", values * gain, Placement())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.zarr", "a.zarr~"]
    np.testing.assert_array_equal(zarr.open(tmp_path / "a.zarr~", mode="r")["0"][:], values * 2)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_other_programs_images_are_read_in_angstrom(tmp_path, values, zarr_format, capsys):
    source = open_source(microscopy_image(tmp_path / "a.ome.zarr", values, zarr_format))
    assert source.placement == Placement((12.5,) * 3, (10, 20, 30))
    np.testing.assert_array_equal(source.read([range(1, 8, 3)] * 3), values[1:8:3, 1:8:3, 1:8:3])
    assert not capsys.readouterr().err
    before = source.fingerprint()
    zarr.open(source.path, mode="r+")["s0"][0, 0, 0, 0, 0] = 5
    assert source.fingerprint() != before


def test_damage_is_named(tmp_path, values, capsys):
    path = written(tmp_path / "a.zarr", values, Placement())
    (path / "0/0/0/0").write_bytes(b"not a chunk" * 9)
    with pytest.raises(ddw.InputError, match=r"a\.zarr/0/0/0/0 is damaged"):
        open_source(path).read()
    (path / "0/0/0/0").unlink()
    with pytest.raises(ddw.InputError, match="lacks chunks"):
        open_source(path).read()
    assert "only 0 of its 1 chunks" in capsys.readouterr().err
    (path / ".zattrs").write_text(json.dumps({}))
    with pytest.raises(ddw.InputError, match="no OME-Zarr image"):
        open_source(path)


def test_a_missing_extra_is_named_before_any_work(phantom, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ddw.SettingsError, match="-m pip install zarr"):
        ddw.run(phantom, project_dir=tmp_path / "p", output_format="zarr")
    assert not (tmp_path / "p").exists()


@pytest.mark.slow
def test_zarr_and_arrays_give_the_result_of_mrc_files(phantom, models, tmp_path):
    model, project = models["matched"], tmp_path / "p"
    even, odd = (mrcfile.read(phantom / f"{half}.mrc") for half in ("even", "odd"))
    options = {"model_checkpoint_file": model, "return_tomos": True, "voxel_size_angstrom": 12.5}
    (expected,) = ddw.refine_tomogram(**halves_in(phantom), **options)
    tensor = torch.tensor(odd, dtype=torch.float64, requires_grad=True)
    (found,) = ddw.refine_tomogram(tomo0_files=even, tomo1_files=[tensor], **options)
    assert torch.equal(found, expected)

    microscopy_image(tmp_path / "in/TS_1_even.ome.zarr", even)
    microscopy_image(tmp_path / "in/TS_1_odd.ome.zarr", odd)
    for _ in range(2):
        (result,) = ddw.run(tmp_path / "in", project_dir=project, model=model, report=False)
    assert [path.name for path in (project / "refined_tomograms").iterdir()] == [
        "TS_1_even+TS_1_odd_refined.zarr"
    ]
    np.testing.assert_allclose(open_source(result).read(), expected, atol=1e-3 * even.std())

    options = {"project_dir": project, "model": model, "report": False, "output_format": "zarr"}
    (result,) = ddw.run(even, tensor, **options, voxel_size_angstrom=12.5)
    assert open_source(result).voxel_size == 12.5
    reported = ddw.report(project_dir=project)["tomograms"]
    assert [one["shape"] for one in reported] == [list(even.shape)] * 2


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((4, 4)), "three axes"),
        (torch.zeros(4, 4, 4, dtype=torch.complex64), "real numbers"),
        (np.full((4, 4, 4), np.nan), "odd holds NaN"),
    ],
)
def test_bad_arrays_are_named(array, message):
    with pytest.raises(ddw.InputError, match=message):
        ddw.inspect(np.ones((4, 4, 4)), array)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("0/.zarray", lambda _: b'{"zarr_format": 2}'),
        ("0/.zarray", lambda old: json.dumps(json.loads(old) | {"chunks": [4, 0, 4]}).encode()),
        ("0/0/0/0", lambda old: old[:7] + b"\x7f" + old[8:]),  # unpacks to 2 GiB
        (".zattrs", lambda old: old.replace(b" 0.0,", b" NaN,")),
    ],
)
def test_impossible_metadata_is_refused(tmp_path, name, damage):
    path = written(tmp_path / "a.zarr", np.ones((4, 4, 4), "f4"), Placement())
    (path / name).write_bytes(damage((path / name).read_bytes()))
    with pytest.raises(InputError, match="is damaged"):
        open_source(path)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("kind", "value"), [("scale", np.inf), ("translation", 1e308)])
def test_a_position_past_all_numbers_gets_one_message(tmp_path, values, kind, value):
    group = zarr.open_group(microscopy_image(tmp_path / "a.zarr", values, zarr_format=2))
    (image,) = group.attrs["multiscales"]
    image["datasets"][0]["coordinateTransformations"] = [{"type": kind, kind: [value] * 5}]
    group.attrs["multiscales"] = [image]
    with pytest.raises(InputError, match="its position is not a number"):
        open_source(tmp_path / "a.zarr")


def test_a_chunk_that_is_cut_short_is_refused(tmp_path):
    values = np.random.default_rng(0).normal(size=(16, 16, 16)).astype("f4")
    chunk = written(tmp_path / "a.zarr", values, Placement()) / "0/0/0/0"
    chunk.write_bytes(chunk.read_bytes()[:-100])
    with pytest.raises(InputError, match="0/0/0/0 is damaged or cut short"):
        open_source(tmp_path / "a.zarr").read()
