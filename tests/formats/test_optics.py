import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddw.errors import InputError
from ddw.formats.optics import Optics, read_optics

ANGLES = [-60, -45, -6, -3, 0, 3, 6, 45, 60]
DEFOCI = [9, 9, 2.9, 3.0, 0.2, 3.1, 3.2, 9, 9]  # the fit at 0° failed
MICROSCOPE = "rlnVoltage rlnSphericalAberration rlnAmplitudeContrast"


def star(labels, *rows):
    return "\n".join(["data_", "loop_", *(f"_{label}" for label in labels.split()), *rows])


def warp(defoci=DEFOCI, phase=0):
    def grid(tag, values):
        return f"<{tag}>" + "".join(f'<Node Value="{v}"/>' for v in values) + f"</{tag}>"

    ctf = {"Defocus": 1, "Voltage": 200, "Cs": 1.4, "Amplitude": 0.07}
    return (
        f"<TiltSeries><Angles>{' '.join(map(str, ANGLES))}</Angles>"
        '<OptionsCTF><Param Name="Voltage" Value="300"/></OptionsCTF><CTF>'
        + "".join(f'<Param Name="{name}" Value="{value}"/>' for name, value in ctf.items())
        + f"</CTF>{grid('GridCTF', defoci)}{grid('GridCTFPhase', [phase] * 9)}</TiltSeries>"
    )


def aretomo(defoci=DEFOCI, phase=0):
    rows = (f"{i} {d * 1e4 + 50} {d * 1e4 - 50} 10 {phase} 0.1 8 1" for i, d in enumerate(defoci))
    return "# Columns: #1 micrograph number; #2 - defocus 1 [A]\n" + "\n".join(rows)


def isonet(values):
    return star(f"rlnTomoName rlnDefocus {MICROSCOPE}", f"full/a.mrc {values}")


def read(folder, name, text, tomogram=None):
    (folder / name).write_text(text)
    return read_optics(folder / name, tomogram)


def test_warp_gives_the_defocus_near_zero_tilt(tmp_path):
    assert read(tmp_path, "a.xml", warp()) == Optics(3.0, 200, 1.4, 0.07, True)


def test_warp_has_no_defocus_before_a_fit(tmp_path):
    assert read(tmp_path, "a.xml", warp([0])).defocus_um is None


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.floats(0.5, 10), st.lists(st.floats(0, 40), max_size=3))
def test_failed_fits_do_not_move_aretomos_defocus(tmp_path_factory, defocus, failed):
    optics = read(tmp_path_factory.getbasetemp(), "a_CTF.txt", aretomo(failed + [defocus] * 4))
    assert optics == Optics(pytest.approx(defocus), phase_flipped=True)


def test_ctffind_says_nothing_of_phase_flipping(tmp_path):
    assert read(tmp_path, "a.txt", "# Output from CTFFind\n" + aretomo()).phase_flipped is None


def test_relion_joins_the_list_and_the_tilt_series(tmp_path):
    rows = (f"{a} {d * 1e4 + 50} {d * 1e4 - 50}" for a, d in zip(ANGLES, DEFOCI, strict=True))
    series = star("rlnTomoYTilt rlnDefocusU rlnDefocusV", *rows)
    assert read(tmp_path, "b.star", series) == Optics(3.0)
    labels = f"rlnTomoName rlnTomoTiltSeriesStarFile {MICROSCOPE}"
    text = star(labels, "a a.star 300 2.7 0.1", "b b.star 200 1.4 0.07")
    assert read(tmp_path, "tomograms.star", text, "b") == Optics(3.0, 200, 1.4, 0.07, None)


def test_isonet_is_in_angstrom_and_may_have_gaps(tmp_path):
    assert read(tmp_path, "a.star", isonet("35000 300 None 0.1")) == Optics(3.5, 300, None, 0.1)
    assert read(tmp_path, "a.star", isonet("10000 300 2.7 0.1"), "a.mrc").defocus_um is None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mdoc", "[ZValue = 0]\nDefocus = 2.6", "not the defocus of the CTF"),
        ("a.aln", "# AreTomo Alignment", "no CTF"),
        ("a.tlt", "-60\n60", "line 1"),
        ("a_CTF.txt", "# Columns:", "no CTF fits"),
        ("a_CTF.txt", aretomo([float("nan")]), "line 2"),
        ("a_CTF.txt", aretomo(phase=1.57), "90°.*phase plate"),
        ("a.xml", warp(phase=0.5), "90°.*phase plate"),
        ("a.star", star("rlnTomoYTilt rlnPhaseShift", "0 90"), "90°.*phase plate"),
        ("a.star", isonet("3.5 300 2.7 0.1"), "defocus"),
        ("a.star", isonet("-35000 300 2.7 0.1"), "sign"),
        ("a.star", isonet("35000 300000 2.7 0.1"), "voltage"),
        ("a.star", isonet("35000 300 2.7 10"), "amplitude contrast"),
        ("a.tomostar", star("wrpAngleTilt", "0", "3"), "no defocus"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path, name, text)
    assert name in str(refusal.value)


def test_real_files(shared_data):
    optics = read_optics(shared_data / "formats/warp.xml")
    assert optics == Optics(pytest.approx(1.84, abs=0.1), 300, 2.7, 0.1, True)
    with pytest.raises(InputError, match="not the defocus of the CTF"):
        read_optics(shared_data / "formats/serialem.mdoc")
