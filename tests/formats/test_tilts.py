from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddw.errors import InputError
from ddw.formats.optics import read_optics
from ddw.formats.tilts import read_tilts

quick = settings(derandomize=True, database=None, deadline=None, max_examples=30)

ANGLES = [-48.5, 0.25, 66.0]
HALVES = "rlnTomoReconstructedTomogramHalf1 rlnTomoReconstructedTomogramHalf2"


def star(labels, *rows, block=""):
    header = [f"_{label} #{index}" for index, label in enumerate(labels.split(), 1)]
    return "\n".join(["# version 50001", f"data_{block}", "", "loop_", *header, *rows, ""])


def tlt(angles):
    return "".join(f"{angle:8}\n" for angle in angles)


def mdoc(angles):
    sections = (f"[ZValue = {i}]\nTiltAngle = {a}\nDefocus = 2\n" for i, a in enumerate(angles))
    return "[T = Tilt axis angle = 85.3]\n\n" + "\n".join(sections)


def aln(angles, dark=1):
    return (
        f"# AreTomo Alignment\n# RawSize = 512 512 {len(angles) + dark}\n"
        "# DarkFrame = 0 0 -70.00\n# AlphaOffset = 7.00\n"
        "# SEC ROT GMAG TX TY SMEAN SFIT SCALE BASE TILT\n"
        + "".join(f"{i} -95.4 1 9.2 3.9 1 1 1 0 {a}\n" for i, a in enumerate(angles, 1))
        + "# Local Alignment\n0 0 -80.0 80.0 1.5 2.5 1.0\n"
    )


def warp(angles, flags="", level=0):
    listed = "\n".join(map(str, angles))
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<TiltSeries LevelAngleY="{level}">'
        f"<Angles>{listed}</Angles><UseTilt>{flags}</UseTilt></TiltSeries>"
    )


def tomostar(angles):
    return star("wrpMovieName wrpAngleTilt", *(f"'my frames/a.tif' {a}" for a in angles))


def relion(angles):
    return star("rlnTomoNominalStageTiltAngle rlnTomoYTilt", *(f"1 {a}" for a in angles))


WRITERS = {
    "a.tlt": tlt,
    "a.mdoc": mdoc,
    "a.aln": aln,
    "a.xml": warp,
    "a.tomostar": tomostar,
    "a.star": relion,
}


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("name", WRITERS)
@quick
@given(
    angles=st.lists(st.floats(-90, 90), max_size=6).flatmap(lambda a: st.permutations(a + ANGLES)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
)
def test_angles_come_back_as_written(tmp_path_factory, name, angles, encoding, end):
    text = WRITERS[name](angles).replace("\n", end)
    assert read_tilts(write(tmp_path_factory.getbasetemp() / name, text, encoding)) == angles


@pytest.mark.parametrize("name", WRITERS)
@quick
@given(start=st.integers(0, 300), length=st.integers(0, 40), patch=st.text(max_size=4))
def test_a_damaged_file_never_crashes(tmp_path_factory, name, start, length, patch):
    text = WRITERS[name](ANGLES)
    start %= len(text)
    damaged = text[:start] + patch + text[start + length :]
    path = write(tmp_path_factory.getbasetemp() / name, damaged)
    with suppress(InputError):
        assert all(abs(angle) <= 90 for angle in read_tilts(path))
    with suppress(InputError):
        read_optics(path)


@pytest.mark.parametrize("name", WRITERS)
def test_the_content_tells_the_format_of_a_txt_file(tmp_path, name):
    text = WRITERS[name](ANGLES).replace("-48", "\u221248")
    assert read_tilts(write(tmp_path / f"{name}.txt", text)) == ANGLES


@pytest.mark.parametrize(
    "text",
    [
        "-48.5 0.25\n66",
        "[-48.5, 0.25, 66]",
        "-48.5;\u00a00.25;\t+6.6E1",
        "Tilt series 12\nangle (°)\n\u201348.5°\n.25 °\n66.°\n",
        '# by hand\n"-48.5"\n0.25 # flat\n\n６６\u200b\n',
    ],
)
def test_lists_as_people_type_them(tmp_path, text):
    assert read_tilts(write(tmp_path / "a.txt", text)) == ANGLES


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tlt", "", "no tilt angles"),
        ("a.tlt", "3\n3\n", "only the tilt angle 3°"),
        ("a.tlt", "30\n90\n150\n", "line 3: a tilt of 150°"),
        ("a.tlt", "-1.05\n0\n1.05\n", "radians"),
        ("a.tlt", "NaN\n0\n60\n", "line 1: 'NaN'"),
        ("a.tlt", "n/a\n0\n60\n", "line 1: 'n/a'"),
        ("a.tlt", "#DIV/0!\n0\n60\n", "line 1: '#DIV/0!'"),
        ("a.tlt", "about -60\n0\n60\n", "line 1: 'about'"),
        ("a.tlt", "-60\n0\n6O\n", "line 3: '6O'"),
        ("a.tlt", "-60\n1e999\n", "line 2"),
        ("a.tlt", "1 -60\n2 0\n3 60\n", "line 1: cannot tell"),
        ("a.tlt", "-60,50\n0,00\n60,50\n", "decimal point"),
        ("a.tlt", "-60,50 0,00 60,50", "decimal point"),
        ("a.mdoc", mdoc(ANGLES).replace("TiltAngle = 0.25", ""), "line 7: this section"),
        ("a.mdoc", mdoc(["-3,5", 60]), "line 4: '-3,5'.*point"),
        ("a.aln", aln(ANGLES).replace(" 0 66.0", ""), "line 8: 8 values"),
        ("a.xml", warp(ANGLES)[:-9], "not XML"),
        ("a.xml", "<Movie/>", "not a tilt series"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a/>', "entities"),
        ("a.xml", warp(ANGLES, "True True"), "3 <Angles> but 2"),
        ("a.xml", warp(ANGLES, "True Maybe True"), "entry 2 of <UseTilt>"),
        ("a.star", tlt(ANGLES), "not a STAR file"),
        ("a.star", relion([-60, "None", 60]), "line 8: rlnTomoYTilt is empty"),
        ("a.star", relion([-60, "", 60]), "line 8: 1 values for 2"),
        ("a.star", relion(ANGLES) * 2, "2 tables"),
        ("a.star", star("rlnTomoYTilt rlnTomoYTilt", "1 2"), "two columns"),
    ],
)
def test_implausible_content_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        read_tilts(write(tmp_path / name, text))
    assert name in str(refusal.value)


def test_warp_adds_its_level_and_drops_unused_tilts(tmp_path):
    text = warp([-60, -30, 0, 60], "False True True True", level=4.5)
    assert read_tilts(write(tmp_path / "a.xml", text)) == [-25.5, 4.5, 64.5]


def test_an_aln_that_lacks_rows_is_refused(tmp_path):
    assert read_tilts(write(tmp_path / "a.aln", aln(ANGLES, dark=1))) == ANGLES
    with pytest.raises(InputError, match="lists 4 of its 8 tilts"):
        read_tilts(write(tmp_path / "a.aln", aln(ANGLES, dark=5)))


@pytest.mark.parametrize(
    "name", ["01", "rec_01_half1.mrc", "/moved/rec_01_half2.mrc", "01_odd.mrc"]
)
def test_a_name_picks_relions_tilt_series(tmp_path, name):
    rows = [f"{n} Align/{n}.star Rec/rec_{n}_half1.mrc Rec/rec_{n}_half2.mrc" for n in ("1", "01")]
    text = star(f"rlnTomoName rlnTomoTiltSeriesStarFile {HALVES}", *rows, block="global")
    path = write(tmp_path / "Tomograms/job005/tomograms.star", text)
    write(tmp_path / "Align/01.star", relion(ANGLES))
    assert read_tilts(path, name) == ANGLES
    for other, message in (("1", "1.star was not found"), ("2", "no rows for 2"), (None, "2 rows")):
        with pytest.raises(InputError, match=message):
            read_tilts(path, other)


def test_isonet_gives_its_limits_and_a_path_tells_equal_file_names_apart(tmp_path):
    rows = ["None a/even.mrc a/odd.mrc -60 60", "None b/even.mrc b/odd.mrc -48 66"]
    path = write(tmp_path / "a.star", star(f"rlnTomoName {HALVES} rlnTiltMin rlnTiltMax", *rows))
    assert read_tilts(path, str(write(tmp_path / "b/even.mrc", ""))) == [-48, 66]
    with pytest.raises(InputError, match="2 rows"):
        read_tilts(path, "even.mrc")


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("etomo.tlt", 40, -57.12),
        ("etomo.rawtlt", 40, -60),
        ("aretomo.aln", 61, -63.2),
        ("serialem.mdoc", 41, -59.9986),
        ("warp.xml", 41, -60.01),
    ],
)
def test_real_files(shared_data, name, count, first):
    angles = read_tilts(shared_data / "formats" / name)
    assert (len(angles), min(angles)) == (count, first)


def test_a_real_relion_list_lacks_its_tilt_series(shared_data):
    with pytest.raises(InputError, match=r"14pf_MT\.star was not found"):
        read_tilts(shared_data / "formats/relion5_tomograms.star", "14pf_MT.mrc")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a_TLT.txt", "-48.50 7 3.0\n0.25 1 3.0\n66.00 4 3.0\n"),
        ("a.rawtlt", "-48.5 2\n0.25 0\n66 1\n"),
    ],
)
def test_aretomos_order_and_dose_are_not_angles(tmp_path, name, text):
    assert read_tilts(write(tmp_path / name, text)) == ANGLES


@pytest.mark.parametrize("name", WRITERS)
def test_more_tilts_than_any_series_has_are_refused(tmp_path, name):
    assert len(read_tilts(write(tmp_path / name, WRITERS[name](ANGLES * 1000)))) == 3000
    with pytest.raises(InputError, match="limit of 10,000 tilts"):
        read_tilts(write(tmp_path / name, WRITERS[name](ANGLES * 3334)))


@pytest.mark.parametrize(
    ("name", "start", "part", "count", "limit"),
    [
        ("a.tlt", "", "1.5\n", 2_400_000, "200,000 lines"),
        ("a.tlt", "", "1.5 ", 100_000, "200,000 characters"),
        ("a.star", "data_\nloop_\n", "_label{}\n", 100_000, "1,000 columns"),
        ("a.xml", "<TiltSeries>", "<a>", 600_000, "500,000 XML tags"),
    ],
)
def test_a_file_past_a_limit_is_refused(tmp_path, name, start, part, count, limit):
    text = start + ("".join(map(part.format, range(count))) if "{" in part else part * count)
    with pytest.raises(InputError, match=f"{name}.*limit of {limit}"):
        read_tilts(write(tmp_path / name, text))


def test_wide_digits_are_numbers_but_raised_ones_are_not(tmp_path):
    assert read_tilts(write(tmp_path / "a.tlt", "－４８．５\n0.25\n66\n")) == ANGLES
    with pytest.raises(InputError, match="'6²' is not a finite number"):
        read_tilts(write(tmp_path / "a.tlt", "-60\n0\n6²\n"))
