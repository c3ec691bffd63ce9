"""Folders as IMOD, Warp, AreTomo3, RELION and SerialEM leave them."""

import json
import shutil
import struct
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import ddw
from ddw.app import app
from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.pipeline.config import halves_options
from ddw.settings.groups import Halves
from ddw.settings.workflows import InspectSettings
from ddw.surveying.discovery import discover
from ddw.surveying.inventory import take_inventory
from ddw.tomograms.opening import open_tomogram
from tests.support import TINY_SUBTOMOS, halves_in

TILTS = range(-51, 67, 3)
IMOD_STAMP = 1146047817


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def star(path, *rows):
    labels = "".join(f"_{label}\n" for label in rows[0])
    cells = "".join(" ".join(map(str, row.values())) + "\n" for row in rows)
    return write(path, f"data_global\nloop_\n{labels}{cells}")


def angles(path, tilts=TILTS):
    return write(path, "".join(f"{tilt:.2f}\n" for tilt in tilts))


@pytest.fixture(scope="module")
def phantom(tmp_path_factory):
    folder, tilts = tmp_path_factory.mktemp("leaning"), [TILTS[0], TILTS[-1], TILTS.step]
    ddw.simulate(folder, shape=[32, 48, 56], tilts=tilts, snr=2, seed=1, verbose=False)
    return folder


@pytest.fixture
def place(phantom, tmp_path):
    """Copies the phantom's halves to these names; one name gets a whole tomogram."""

    def copy(*names):
        for half, name in zip(("even", "odd"), names, strict=False):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(phantom / f"{half}.mrc", tmp_path / name)
        return [tmp_path / name for name in names]

    return copy


@pytest.fixture
def warp(place, tmp_path):
    def add(name, attributes="", kv=300, halves=("even/", "odd/")):
        nodes = '<Node Value="4.0"/>' * len(TILTS)
        write(
            tmp_path / f"{name}.xml",
            f"<TiltSeries {attributes}><Angles>{' '.join(map(str, TILTS))}</Angles><CTF>"
            f'<Param Name="Voltage" Value="{kv}"/></CTF><GridCTF>{nodes}</GridCTF></TiltSeries>',
        )
        return place(*(f"reconstruction/{half}{name}_12.50Apx.mrc" for half in halves))

    return add


@pytest.fixture
def aretomo(place, tmp_path):
    def add(**session):
        place("P_1_EVN_Vol.mrc", "P_1_ODD_Vol.mrc")
        rows = list(enumerate(TILTS, 1))
        write(tmp_path / "P_1_CTF.txt", "".join(f"{i} 40100 39900 10 0 0.1 8 1\n" for i, _ in rows))
        write(tmp_path / "P_1_TLT.txt", "".join(f"{t:8.2f} {i:4d} 3.00\n" for i, t in rows))
        if session:
            write(tmp_path / "AreTomo3_Session.json", json.dumps({"parameters": session}))

    return add


@pytest.fixture
def relion(place, tmp_path):
    def add(job_options, x_tilt=0, binning=5):
        job = Path("Tomograms/job006")
        place(job / "tomograms/rec_TS_1.mrc")
        series = ({"rlnTomoYTilt": t, "rlnTomoXTilt": x_tilt, "rlnDefocusU": 4e4} for t in TILTS)
        star(tmp_path / job / "TS_1.star", *series)
        options = ({"rlnJobOptionVariable": k, "rlnJobOptionValue": v} for k, v in job_options)
        star(tmp_path / job / "job.star", *options)
        row = {
            "rlnTomoName": "TS_1",
            "rlnVoltage": 300,
            "rlnTomoTiltSeriesPixelSize": 2.5,
            "rlnTomoTomogramBinning": binning,
            "rlnTomoTiltSeriesStarFile": job / "TS_1.star",
            "rlnTomoReconstructedTomogram": job / "tomograms/rec_TS_1.mrc",
        }
        return star(tmp_path / job / "tomograms.star", row)

    return add


def facts(found):
    return {fact["name"]: (fact["value"], fact["source"]) for fact in found["facts"]}


def names(inspection):
    return [found["name"] for found in inspection["tomograms"]]


def test_imods_mask_selects_what_a_plain_one_does(phantom, tmp_path):
    mask, kept = np.zeros((32, 48, 56), np.int8), []
    mask[:, :, :24] = 1
    for name, values in (("plain", mask), ("imod", mask + np.int8(-128))):
        mrcfile.write(path := tmp_path / f"{name}.mrc", values)
        if name == "imod":
            with path.open("r+b") as file:
                file.seek(152)
                file.write(struct.pack("<2i", IMOD_STAMP, 13))
        folder = tmp_path / name
        ddw.prepare_data(**halves_in(phantom), **TINY_SUBTOMOS, mask_files=path, subtomo_dir=folder)
        kept.append(json.loads((folder / "manifest.json").read_text())["cubes"])
    assert kept[0] == kept[1]
    assert max(corner[3] for corner in kept[1]["fitting"]) < 24


@pytest.mark.parametrize("dataset", ["TS_1_", ""])
def test_only_imods_reconstructions_are_paired(tmp_path, dataset):
    for half in ("even", "odd"):
        for step in ("", "_ali", "_preali", "_full_rec", "_rec"):
            (tmp_path / f"{dataset}{half}{step}.mrc").touch()
    discovery = discover(tmp_path)
    assert [found.tomo1.name for found in discovery.found] == [f"{dataset}odd_rec.mrc"]
    assert not discovery.skipped


def test_halves_beside_imods_whole_tomogram_are_not_taken_for_stacks(place, tmp_path):
    halves = place("TS_even.mrc", "TS_odd.mrc")
    place("TS_rec.mrc")
    assert [(found.tomo0, found.tomo1) for found in discover(tmp_path).found] == [tuple(halves)]


def test_tilt_stacks_given_by_name_are_refused(tmp_path):
    rng = np.random.default_rng(0)
    image = rng.normal(size=(48, 48))
    for half in ("even", "odd"):
        stack = image + rng.normal(size=(len(TILTS), 48, 48))
        mrcfile.write(tmp_path / f"TS_{half}.mrc", stack.astype("f4"))
    angles(tmp_path / "TS.tlt")
    with pytest.raises(InputError, match=r"stack of tilt images.*40 angles in .*TS\.tlt"):
        ddw.inspect(tmp_path)


def test_the_data_beats_a_found_angle_file_but_not_a_given_one(place, tmp_path, capsys):
    place("TS_even_rec.mrc", "TS_odd_rec.mrc")
    file = angles(tmp_path / "TS.tlt", range(-75, 85, 3))
    found = ddw.inspect(tmp_path)
    assert (found["stated_tilts"], facts(found)["tilts"][1]) == (None, "from the data")
    assert f"{file} lists tilts from -75.0°" in capsys.readouterr().err
    given = ddw.inspect(tmp_path, tilt_files=file)
    assert facts(given)["tilts"] == ("-75.0° to +84.0°", f"from {file}")


def test_the_views_that_imod_left_out_are_not_counted(place, tmp_path):
    place("TS_even_rec.mrc", "TS_odd_rec.mrc")
    file = angles(tmp_path / "TS.tlt", range(-54, 70, 3))
    write(tmp_path / "tilt.com", "TILTFILE TS.tlt\nEXCLUDELIST2 1,42\n")
    found, given = (facts(ddw.inspect(tmp_path, tilt_files=one))["tilts"] for one in (None, file))
    assert found == ("-51.0° to +66.0°", f"from {file} and tilt.com")
    assert given == ("-54.0° to +69.0°", f"from {file}")


def test_ctfplotters_files_give_the_optics(place, tmp_path):
    place("TS_even_rec.mrc", "TS_odd_rec.mrc")
    fits = write(tmp_path / "TS.defocus", "1 40 -51 66 3500 2\n")
    commands = write(tmp_path / "ctfplotter.com", "DefocusFile TS.defocus\nVoltage 200\n")
    with pytest.raises(InputError, match="and otherwise --no-phase-flipped"):
        ddw.inspect(tmp_path, correct_ctf=True)
    found = facts(ddw.inspect(tmp_path, correct_ctf=True, phase_flipped=False))
    assert found["defocus"] == ("3.50 µm", f"from {fits}")
    assert found["voltage"] == ("200 kV", f"from {commands}")


def test_a_relion_project_names_the_job_to_give(relion, tmp_path):
    star_file = relion([("do_fourier", "No")])
    with pytest.raises(InputError, match=f"give one reconstruction job, such as {star_file}"):
        discover(tmp_path)


def test_imods_label_says_that_the_phases_are_flipped(place):
    halves = place("a_even.mrc", "a_odd.mrc")
    with mrcfile.open(halves[0], "r+") as file:
        file.add_label("ctfPhaseFlip: CTF correction with phase flipping only")
    found = facts(ddw.inspect(*halves, defocus_um=3))
    assert found["phase-flipped"] == ("yes", "from IMOD's label in the header")
    assert found["voltage"] == ("300 kV", "assumed")
    assert found["defocus"] == ("3.00 µm", "from --defocus-um")


def test_aretomos_session_gives_the_optics(aretomo, tmp_path, capsys):
    aretomo(kV=200, Cs=2.7, AmpContrast=0.1, CorrCTF=[0, 15])
    found = facts(ddw.inspect(tmp_path, correct_ctf=True))
    session = f"from {tmp_path / 'AreTomo3_Session.json'}"
    assert (found["voltage"], found["phase-flipped"]) == (("200 kV", session), ("no", session))
    assert found["defocus"] == ("4.00 µm", f"from {tmp_path / 'P_1_CTF.txt'}")
    assert found["tilts"] == ("-51.0° to +66.0°", f"from {tmp_path / 'P_1_TLT.txt'}")
    assert found["voxel size"] == ("12.5 Å", "from the header")
    assert f"200 kV ({session})" in capsys.readouterr().out


@pytest.mark.parametrize("session", [{}, {"kV": 0, "CorrCTF": 1}])
def test_an_unknown_voltage_is_asked_for(aretomo, tmp_path, session):
    aretomo(**session)
    with pytest.raises(InputError, match="Give --voltage-kv"):
        ddw.inspect(tmp_path, correct_ctf=True)
    found = facts(ddw.inspect(tmp_path, correct_ctf=True, voltage_kv=200))
    assert (found["voltage"][0], found["phase-flipped"][0]) == ("200 kV", "yes")


@pytest.mark.parametrize("evidence", ["do_fourier", "other_args", "deconv", "CorrCTF"])
def test_a_ctf_is_not_corrected_twice_unasked(relion, warp, aretomo, tmp_path, evidence):
    given = tmp_path
    if evidence == "deconv":
        warp("TS_1", halves=("even/", "odd/"))
        warp("TS_1", halves=("deconv/",))
    elif evidence == "CorrCTF":
        aretomo(kV=300, CorrCTF=[3, 15])
    else:
        given = relion([(evidence, "Yes" if evidence == "do_fourier" else '"--SNR 5 --ctf"')])
    for options in ({"correct_ctf": True}, {"defocus_um": 3, "phase_flipped": True}):
        with pytest.raises(InputError, match=f"corrected already.*{evidence}.*--correct-ctf-again"):
            ddw.inspect(given, **options)
    assert "defocus" in facts(ddw.inspect(given, correct_ctf=True, correct_ctf_again=True))


def test_uncorrected_volumes_beside_corrected_ones_are_accepted(relion, warp):
    (whole,) = warp("TS_1", halves=("",))
    warp("TS_1", halves=("deconv/",))
    for given in (whole, relion([("do_fourier", "No"), ("other_args", "--ctf_intact_first_peak")])):
        assert facts(ddw.inspect(given, correct_ctf=True))["defocus"][0] == "4.00 µm"


def test_links_to_warps_halves_lead_to_its_metadata(warp, tmp_path):
    links = [tmp_path / "even.mrc", tmp_path / "odd.mrc"]
    for link, half in zip(links, warp("TS_1", kv=200), strict=True):
        link.symlink_to(half)
    assert facts(ddw.inspect(*links, correct_ctf=True))["voltage"][0] == "200 kV"


@pytest.mark.parametrize(
    ("options", "voltages"),
    [({}, {"TS_2": 200, "TS_3": 300}), ({"voltage_kv": 120}, {f"TS_{n}": 120 for n in "123"})],
)
def test_each_tomogram_keeps_its_own_optics_in_the_config(warp, tmp_path, options, voltages):
    for name, kv in (("TS_1", 200), ("TS_2", 200), ("TS_3", 300)):
        warp(name, kv=kv)
    (tmp_path / "TS_1.xml").unlink()
    settings = InspectSettings(even=tmp_path, defocus_um=3, phase_flipped=True, **options)
    inventory = take_inventory(settings, tmp_path, World())
    assert {one.short_name[:4]: one.ctf.voltage_kv for one in inventory.tomograms} == voltages
    assert options or "give --voltage-kv 200" in inventory.skipped[0][1]
    again = Halves(**yaml.safe_load(yaml.safe_dump(halves_options(inventory.tomograms))))
    for index, tomogram in enumerate(inventory.tomograms):
        assert open_tomogram(again, index, tmp_path).ctf == tomogram.ctf


def test_what_is_deselected_in_warp_is_left_out_unless_it_is_named(warp, tmp_path):
    warp("TS_1", 'UnselectManual="" UnselectFilter="True"')
    halves = warp("TS_2", 'UnselectManual="True"')
    found = ddw.inspect(tmp_path)
    assert names(found) == ["TS_1_12.50Apx"]
    assert "deselected in Warp" in found["skipped"][0]["reason"]
    assert [one.name for one in discover(*halves).found] == ["TS_2_12.50Apx"]


@pytest.mark.parametrize("program", ["warp", "relion", "imod"])
def test_levelling_about_x_gets_a_warning(warp, relion, place, tmp_path, capsys, program):
    given = tmp_path
    if program == "warp":
        warp("TS_1", 'LevelAngleX="10.2"')
    elif program == "relion":
        given = relion([("do_fourier", "No")], x_tilt=10.2)
    else:
        place("TS_even_rec.mrc", "TS_odd_rec.mrc")
        angles(tmp_path / "TS.tlt")
        write(tmp_path / "tilt.com", "$tilt -StandardInput\nTILTFILE TS.tlt\nXAXISTILT\t10.2\n")
    ddw.inspect(given)
    assert "levelled by 10.2° about X" in capsys.readouterr().err


def test_a_voxel_size_that_the_star_file_contradicts_gets_a_warning(relion, capsys):
    ddw.inspect(relion([("do_fourier", "No")]))
    assert "STAR" not in capsys.readouterr().err
    ddw.inspect(relion([("do_fourier", "No")], binning=4))
    assert "voxels of 10 Å, but its header has 12.5 Å" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("whole", "others"),
    [
        ("reconstruction/TS_1_10.00Apx.mrc", "reconstruction/deconv/TS_1_10.00Apx.mrc"),
        ("P_1_Vol.mrc", "P_1.mrc P_1_EVN.mrc P_1_ODD.mrc P_1_CTF.mrc P_1_2ND_Vol.mrc"),
        ("TS_rec.mrc", "TS.mrc TS_ali.mrc TS_full_rec.mrc"),
        ("TS.rec", "TS_mask.mrc TS_den.rec TS_seg.rec"),
    ],
)
def test_a_folder_without_halves_gives_its_whole_tomograms(tmp_path, whole, others):
    for name in (whole, *others.split()):
        write(tmp_path / name, "")
    assert [(one.tomo0, one.tomo1) for one in discover(tmp_path).found] == [
        (tmp_path / whole, None)
    ]


@pytest.mark.parametrize(
    "words",
    [
        ". --tilt-files TS_1.mrc.mdoc TS_2.mrc.mdoc",
        "--tilt-files TS_2.mrc.mdoc TS_1.mrc.mdoc .",
        "--tilt-files=TS_1.mrc.mdoc TS_2.mrc.mdoc .",
        ". --tilt-files TS_1.mrc.mdoc,TS_2.mrc.mdoc",
        ". --tilt-files *.mdoc",
    ],
)
def test_mdocs_are_matched_by_name_however_they_are_listed(place, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        place(f"TS_{number}_even.mrc", f"TS_{number}_odd.mrc")
        sections = (f"[ZValue = 0]\nTiltAngle = {tilt}\n" for tilt in (-60, 0, 60 - number))
        write(tmp_path / f"TS_{number}.mrc.mdoc", "".join(sections))
    result = CliRunner().invoke(app, ["inspect", "--json", *words.split()], catch_exceptions=False)
    assert [
        max(map(abs, one["stated_tilts"])) - min(map(abs, one["stated_tilts"]))
        for one in json.loads(result.stdout)["tomograms"]
    ] == [1, 2]


@pytest.mark.slow
def test_the_report_shows_each_fact_and_its_source(warp, tmp_path):
    warp("TS_1", kv=200)
    quick = {"num_epochs": 1, "width": 4, "subtomo_size": 16, "precision": "float32"}
    ddw.run(tmp_path, project_dir=tmp_path / "p", correct_ctf=True, check_result=False, **quick)
    (found,) = json.loads((tmp_path / "p/report.json").read_text())["tomograms"]
    assert facts(found) == facts(ddw.inspect(tmp_path, correct_ctf=True))
    assert f"200 kV (from {tmp_path / 'TS_1.xml'})" in (tmp_path / "p/report.html").read_text()


def test_inspect_says_that_a_run_would_refuse_shifted_halves(place, capsys):
    even, odd = place("a_even.mrc", "a_odd.mrc")
    mrcfile.write(odd, np.roll(mrcfile.read(odd), 2, 2), overwrite=True, voxel_size=12.5)
    ddw.inspect(even, odd)
    assert "a_odd.mrc are shifted" in capsys.readouterr().err


def test_each_reason_for_an_unusable_folder_names_its_file(place, tmp_path):
    even, _ = place("a_even.mrc", "a_odd.mrc")
    place("truth.mrc")
    even.write_bytes(b"")
    with pytest.raises(InputError, match=r"a_even\.mrc.*\n.*truth\.mrc: Its name"):
        ddw.inspect(tmp_path)
