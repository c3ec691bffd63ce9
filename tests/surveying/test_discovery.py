from pathlib import Path

import pytest

from ddw.errors import InputError
from ddw.formats.tilts import read_tilts
from ddw.surveying.discovery import Discovery, Found, discover

HALVES = "rlnTomoReconstructedTomogramHalf1 rlnTomoReconstructedTomogramHalf2"


def touch(root, names):
    paths = [root / name for name in names.split()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def star(path, labels, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = (f"_{label}" for label in labels.split())
    path.write_text("\n".join(["data_global", "loop_", *header, *rows]))
    return path


def names(discovery):
    return [found.name for found in discovery.found]


def skipped(discovery):
    return {Path(what).name: reason for what, reason in discovery.skipped}


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ("TS_even.mrc TS_odd.mrc", "TS"),
        ("TS01Even.rec TS01Odd.rec", "TS01"),
        ("even_TS.1.mrc odd_TS.1.mrc", "TS.1"),
        ("TS_EVN_bin4.MRC TS_ODD_bin4.MRC", "TS_bin4"),
        ("TS_EVN.mrc TS_ODD.mrc", "TS"),
        ("rec_TS_half1.mrc rec_TS_half2.mrc", "TS"),
        ("seven-half_1.mrc.gz seven-half_2.mrc.gz", "seven"),
        ("odd_cell_even.mrc odd_cell_odd.mrc", "odd_cell"),
        ("even.mrc odd.mrc", "cell"),
    ],
)
def test_halves_are_the_same_as_two_files_and_as_a_folder(tmp_path, files, name):
    halves = touch(tmp_path / "cell", files)
    expected = Discovery([Found(name, *halves)], [])
    assert discover(*halves) == discover(tmp_path / "cell") == expected
    assert discover(tmp_path / "cell", tmp_path / "cell") == expected


def test_one_file_is_a_tomogram_without_halves(tmp_path):
    volume, angles = touch(tmp_path, "TS_rec.mrc TS.tlt")
    assert discover(volume).found == [Found("TS_rec", volume, None, angles)]


def test_folders_pair_by_name_and_not_by_order(tmp_path):
    a = touch(tmp_path / "a", "TS_1_even.mrc TS_10.mrc TS_0.mrc ._TS_10.mrc TS_10.mrc~ notes.txt")
    b = touch(tmp_path / "b", "TS_1_odd.mrc TS_10.mrc TS_2.mrc")
    discovery = discover(tmp_path / "a", tmp_path / "b")
    assert discovery.found == [Found("TS_1", a[0], b[0]), Found("TS_10", a[1], b[1])]
    assert skipped(discovery) == {
        "TS_0.mrc": f"No other half of the same name is in {tmp_path / 'b'}.",
        "TS_2.mrc": f"No other half of the same name is in {tmp_path / 'a'}.",
    }


def test_doubtful_pairs_are_skipped(tmp_path):
    touch(tmp_path, "a_even.mrc a_odd.mrc a.mrc b_even.mrc b_even.rec b_odd.mrc")
    touch(tmp_path, "c_even.mrc d_even.mrc mask.mrc")
    (tmp_path / "c_odd.mrc").symlink_to("gone.mrc")
    (tmp_path / "d_odd.mrc").symlink_to("d_even.mrc")
    discovery = discover(tmp_path)
    reasons = skipped(discovery)
    assert names(discovery) == ["a"]
    assert set(reasons) == {"b_even.mrc", "b_even.rec", "b_odd.mrc", "c", "d", "mask.mrc"}
    assert "missing" in reasons["c"]
    assert "same file" in reasons["d"]


@pytest.mark.parametrize("given", [".", "reconstruction", "reconstruction/even reconstruction/odd"])
def test_warp(tmp_path, given):
    name = "TS_1_10.00Apx"
    files = f"even/{name}.mrc odd/{name}.mrc {name}.mrc deconv/{name}.mrc"
    even, odd, *_ = touch(tmp_path / "reconstruction", files)
    (xml,) = touch(tmp_path, "TS_1.xml")
    discovery = discover(*(tmp_path / part for part in given.split()))
    assert discovery == Discovery([Found(name, even, odd, xml, xml)], [])


def test_aretomo_volumes_are_paired_and_its_tilt_stacks_are_not(tmp_path):
    files = touch(tmp_path, "P_1_EVN_Vol.mrc P_1_ODD_Vol.mrc P_1.aln P_1_CTF.txt")
    touch(tmp_path, "P_1.mrc P_1_EVN.mrc P_1_ODD.mrc P_1_Vol.mrc P_1_2ND_Vol.mrc P_1_CTF.mrc")
    touch(tmp_path, "P_1_2_EVN.mrc P_1_2_ODD.mrc P_1_2.aln")
    discovery = discover(tmp_path)
    assert discovery.found == [Found("P_1", *files)]
    assert set(skipped(discovery)) == {"P_1_2_EVN.mrc", "P_1_2_ODD.mrc"}
    assert all("tilt stacks" in reason for _, reason in discovery.skipped)


def test_relion_paths_start_at_the_project(tmp_path):
    job = "Tomograms/job005"
    rows = [
        f"{n} Align/{n}.star {job}/tomograms/rec_{n}_half1.mrc {job}/tomograms/rec_{n}_half2.mrc"
        for n in "bac"
    ]
    labels = f"rlnTomoName rlnTomoTiltSeriesStarFile {HALVES}"
    path = star(tmp_path / job / "tomograms.star", labels, *rows, "d Align/d.star None None")
    a, b = (touch(path.parent / "tomograms", f"rec_{n}_half1.mrc rec_{n}_half2.mrc") for n in "ab")
    star(tmp_path / "Align/a.star", "rlnTomoYTilt", "-48", "66")
    discovery = discover(path)
    assert discovery.found == [Found("a", *a, path, path), Found("b", *b)]
    assert set(skipped(discovery)) == {"c", "d"}
    assert discover(path.parent) == discovery
    assert discover(path.parent / "tomograms").found == discovery.found
    assert read_tilts(path, a[0].name) == [-48, 66]


def test_isonet_paths_may_start_at_the_working_folder(tmp_path, monkeypatch):
    halves = touch(tmp_path / "work", "data_even/TS.mrc data_odd/TS.mrc")
    labels = f"{HALVES} rlnTomoName rlnTiltMin rlnTiltMax rlnDefocus"
    path = star(tmp_path / "a.star", labels, "data_even/TS.mrc data_odd/TS.mrc None -60 60 None")
    monkeypatch.chdir(tmp_path / "work")
    assert discover(path).found == [Found("TS", *halves, path, None)]


def test_listed_names_are_unique_and_stay_inside_a_folder(tmp_path):
    touch(tmp_path, "a.mrc b.mrc c.mrc")
    labels = "rlnTomoName rlnTomoReconstructedTomogram"
    discovery = discover(star(tmp_path / "a.star", labels, "x a.mrc", "x b.mrc", "../y c.mrc"))
    assert discovery.found == [Found("_y", tmp_path / "c.mrc", None)]
    assert set(skipped(discovery)) == {"a.mrc", "b.mrc"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("gone", "does not exist"),
        ("a/x.mrc gone.mrc", "does not exist"),
        ("a", "does not mark it"),
        ("a b", "No other half"),
        ("a b/y.mrc", "not two halves or two folders"),
        ("a/x.mrc a/x.mrc", "same file"),
        ("tilts.star", "does not list tomograms"),
    ],
)
def test_nothing_found_is_an_error(tmp_path, given, message):
    touch(tmp_path, "a/x.mrc b/y.mrc")
    star(tmp_path / "tilts.star", "rlnTomoYTilt", "0")
    with pytest.raises(InputError, match=message):
        discover(*(tmp_path / part for part in given.split()))


def test_a_real_relion_list_lacks_its_volumes(shared_data):
    with pytest.raises(InputError, match=r"TS_01: .*13pf_MT\.mrc is missing"):
        discover(shared_data / "formats/relion5_tomograms.star")
