import pytest

from ddw.errors import InputError
from ddw.formats.optics import Optics, read_optics
from ddw.formats.tilts import read_found_tilts


def tilts(folder, commands):
    (folder / "a.tlt").write_text("-60\n-30\n0\n30\n60\n")
    (folder / "tilt.com").write_text(f"$tilt -StandardInput\n{commands}\n")
    return read_found_tilts(folder / "a.tlt")[0]


def optics(folder, text, name="a.defocus"):
    (folder / name).write_text(text)
    return read_optics(folder / name)


@pytest.mark.parametrize(
    ("commands", "used"),
    [
        ("TILTFILE a.tlt\nEXCLUDELIST\nOFFSET 0.0", [-60, -30, 0, 30, 60]),
        ("TILTFILE a.tlt\nEXCLUDELIST2 1-2,5", [0, 30]),
        ("TiltFile\t./a.tlt\nEXCLUDELIST 1\nexclude 3 5\n#EXCLUDE 2", [-30, 30]),
        ("TILTFILE a.tlt\nINCLUDE 3-2\nINCLUDE 2-4", [-30, 0, 30]),
        ("TILTFILE a.tlt\nOFFSET -8,1.5\nEXCLUDELIST2 1", [-38, -8, 22, 52]),
        ("TILTFILE a.tlt # refined\nEXCLUDELIST 1 # dark\nOFFSET # none", [-30, 0, 30, 60]),
        ("TILTFILE b.tlt\nEXCLUDELIST2 1-2", [-60, -30, 0, 30, 60]),
    ],
)
def test_tilt_com_chooses_and_offsets_the_angles(tmp_path, commands, used):
    assert tilts(tmp_path, commands) == used


@pytest.mark.parametrize(
    "entry", ["EXCLUDELIST2 6", "EXCLUDELIST2 0", "INCLUDE x", "EXCLUDE 1-5", "OFFSET 45"]
)
def test_a_tilt_com_that_cannot_be_right_is_named(tmp_path, entry):
    with pytest.raises(InputError, match=r"tilt\.com"):
        tilts(tmp_path, f"TILTFILE a.tlt\n{entry}")


@pytest.mark.parametrize(
    "text",
    [
        "1 41 -60. 60. 3500\n",
        "1 9 -60 -36 3000 2\n10 30 -33 27 3500\n31 41 30 60 4000\n",
        "1 0 0. 0. 0 3\n21 21 0 0 3600 3400 45\n",
        "1\t0\t0.0\t0.0\t0.0\t3\n21 21 0 0 3500 0 0\n",
        "37 0 0. 0. 0 3\n21 21 0 0 3600 3400 45 2 0.1\n",
    ],
)
def test_each_version_of_a_defocus_file_is_in_nanometres(tmp_path, text):
    assert optics(tmp_path, text) == Optics(3.5)


def test_aretomos_copy_for_imod_is_not_read_in_angstroms(tmp_path):
    text = "1  0  0.0  0.0  0.0  3\n1 1 0.00 0.00 3400.00 3600.00 45.00\n"
    assert optics(tmp_path, text, "a_CTF_Imod.txt") == Optics(3.5)


@pytest.mark.parametrize(("named", "voltage"), [("a.defocus", 200), ("b.defocus", None)])
def test_only_its_own_command_file_gives_the_voltage(tmp_path, named, voltage):
    (tmp_path / "ctfcorrection.com").write_text(f"DefocusFile {named}\nVoltage 200\n")
    assert optics(tmp_path, "1 41 -60 60 3500\n").voltage_kv == voltage


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4 0 0. 0. 0 3\n21 21 0 0 3500 80\n", "phase plate"),
        ("12 0 0. 0. 0 3\n21 21 0 0 3500 1.4\n", "phase plate"),
        ("21 21 0 0 3600 3400 45\n", "7 values for 5 columns"),
        ("1 0 0. 0. 0 3\n", "no CTF fits"),
    ],
)
def test_a_defocus_file_that_cannot_be_used_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        optics(tmp_path, text)
