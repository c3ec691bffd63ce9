import gzip
import io
import struct

import mrcfile
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddw.errors import InputError
from ddw.formats.mrc import Moments, MrcFile, Placement, header_bytes, write_volume

VALUES = np.arange(60).reshape(3, 4, 5)


def patched(path, offset, content):
    data = bytearray(path.read_bytes())
    data[offset : offset + len(content)] = content
    path.write_bytes(data)


@pytest.fixture
def path(tmp_path):
    mrcfile.write(tmp_path / "a.mrc", VALUES.astype("f4"), voxel_size=3.5)
    return tmp_path / "a.mrc"


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "<u2", "<f2", "<f4", ">f4"])
def test_every_number_format_reads_as_float32(tmp_path, dtype):
    mrcfile.write(tmp_path / "a.mrc", VALUES.astype(dtype))
    box = range(1, 3), range(2, 4), range(1, 4)
    block = MrcFile.open(tmp_path / "a.mrc").read(box)
    assert block.dtype == np.float32
    assert np.array_equal(block, VALUES[1:3, 2:4, 1:4])


def test_odd_stamps_gzip_and_an_extended_header_are_read(path):
    with mrcfile.open(path, "r+") as file:
        file.set_extended_header(np.zeros(40, "V1"))
    patched(path, 208, b"\0" * 8)
    path.write_bytes(gzip.compress(path.read_bytes()))
    file = MrcFile.open(path)
    assert np.array_equal(file.read(), VALUES)
    assert file.voxel_size == pytest.approx(3.5)


def test_imods_unsigned_bytes_do_not_wrap(tmp_path):
    path = tmp_path / "a.rec"
    mrcfile.write(path, (VALUES + 100).astype("u1").view("i1"))
    patched(path, 152, struct.pack("<ii", 1146047817, 0))
    assert np.array_equal(MrcFile.open(path).read(), VALUES + 100)


@pytest.mark.parametrize(
    ("offset", "content", "words"),
    [
        (0, struct.pack("<3i", 4096, 4096, 2000), "cut short"),
        (0, struct.pack("<3i", 16000, 16000, 16000), "past the limit"),
        (0, b"not a volume at all", "not an MRC file"),
        (12, struct.pack("<i", 4), "mode 4"),
        (1028, struct.pack("<f", float("nan")), "NaN"),
    ],
)
def test_a_bad_file_is_refused_by_name(path, offset, content, words):
    patched(path, offset, content)
    with pytest.raises(InputError, match=f"a.mrc.*{words}"):
        MrcFile.open(path).read()


def test_a_cut_gzip_file_is_refused(path):
    path.write_bytes(gzip.compress(path.read_bytes())[:-30])
    with pytest.raises(InputError, match="cut short"):
        MrcFile.open(path).read()


def test_the_largest_tomograms_are_accepted(tmp_path):
    shape, path = (2000, 4096, 4096), tmp_path / "sparse.mrc"
    with path.open("wb") as file:
        file.write(header_bytes(shape, np.dtype("f4"), Placement(), Moments(1, 0, 0, 0, 0), []))
        file.truncate(1024 + 4 * np.prod(shape))
    assert MrcFile.open(path).read([range(n - 2, n) for n in shape]).shape == (2, 2, 2)
    path.unlink()


def test_what_is_written_is_valid_and_keeps_its_place(tmp_path):
    placement = Placement((2.0, 3.0, 4.0), (10.0, -20.0, 30.0), (1, 2, 3), (2, 1, 3))
    write_volume(tmp_path / "a.mrc", VALUES.astype("f4"), placement, "a label")
    assert mrcfile.validate(tmp_path / "a.mrc", io.StringIO())
    assert MrcFile.open(tmp_path / "a.mrc").placement == placement


@given(st.integers(1, 199), st.sampled_from([(0, 1e-6), (1e4, 1), (0, 1e20)]))
def test_moments_do_not_depend_on_the_blocks(cut, level):
    values = np.random.default_rng(cut).normal(*level, 200).astype("f4")
    total = Moments.of(values[:cut]) + Moments.of(values[cut:])
    assert total.mean == pytest.approx(values.mean(dtype=float), rel=1e-9, abs=0)
    assert total.deviation == pytest.approx(values.std(dtype=float), rel=1e-9, abs=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", ["imod_bytes_no_map_id.rec", "microtubule_single.mrc", "emd_3197.map.gz"]
)
def test_other_programs_volumes_are_read(shared_data, name):
    path = shared_data / "formats" / name
    values = mrcfile.read(path)
    if "bytes" in name:  # its header's range, 141 to 163, shows that they are unsigned
        values = values.view("u1")
    assert np.array_equal(MrcFile.open(path).read(), values)


@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize(("dtype", "low"), [("u1", 100), ("u1", 150), ("i1", -30), ("i1", -100)])
def test_bytes_without_imods_stamp_go_by_the_headers_range_or_the_data(path, dtype, low, stated):
    values = (VALUES + low).astype(dtype)
    mrcfile.write(path, values.view("i1"), overwrite=True)
    patched(path, 76, struct.pack("<2f", *((low, low + 59) if stated else (0, 0))))
    read = MrcFile.open(path).read()
    # With no range, bytes that are all above 127 may be either; both readings differ by a constant.
    assert np.array_equal(read, values - 256.0 * (not stated and low > 127))


@pytest.mark.parametrize(
    ("stamp", "flags", "version", "sign"),
    [(1146047817, 0, 0, -1), (1146047817, 4, 0, 1), (1146047817, 0, 20140, 1), (0, 0, 0, 1)],
)
def test_an_origin_of_old_imod_is_written_as_imod_will_read_it(path, stamp, flags, version, sign):
    patched(path, 108, struct.pack("<i", version))
    patched(path, 152, struct.pack("<2i", stamp, flags))
    patched(path, 196, struct.pack("<3f", -900, -950, 90))
    write_volume(path, VALUES.astype("f4"), MrcFile.open(path).placement, "a label")
    with mrcfile.open(path) as file:
        assert file.header.origin.item() == (-900 * sign, -950 * sign, 90 * sign)
