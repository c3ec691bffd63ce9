import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ddw
from ddw import commands
from ddw.app import app
from ddw.errors import SettingsError
from ddw.recipes.registry import asked_recipe
from ddw.settings.config import checked
from tests.support import run_command

DEEPDEWEDGE = """\
shared:
  project_dir: project
  tomo0_files: [a.mrc]
  tomo1_files: [b.mrc]
  subtomo_size: 96
  mw_angle: 70.0
  gpu: [0,1]
  num_workers: 10
prepare_data:
  mask_files: null
fit_model:
  subtomo_size: 64
  unet_params_dict: {chans: 64}
  adam_params_dict:
    lr: 4e-4
refine_tomogram:
  model_checkpoint_file: null
"""


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """The settings that a command line leads to, or its message."""
    monkeypatch.chdir(tmp_path)
    jobs = []
    monkeypatch.setattr(commands, "launch", lambda job, _: jobs.append(job))

    def run(*words, config=DEEPDEWEDGE):
        if config is not None:
            Path("c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
            words += ("--config", "c.yaml")
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        run.output = result.output
        return jobs.pop().settings if result.exit_code == 0 else result.output

    return run


def test_a_flag_beats_the_section_which_beats_shared(parse):
    assert parse("prepare-data").subtomo_size == 96
    assert parse("fit-model").subtomo_size == 64
    assert parse("fit-model", "--subtomo-size", "32").subtomo_size == 32
    assert parse.output == ""


def test_a_deepdewedge_config_means_the_paper_recipe(parse):
    settings = parse("fit-model")
    assert (asked_recipe(settings), settings.adam_params_dict.lr) == ("paper", 4e-4)
    assert asked_recipe(parse("fit-model", "--recipe", "paper")) == "paper"


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("fit-model --gpu 0,1,2,3", "gpu", [0, 1, 2, 3]),
        ("fit-model --gpu 2 --gpu 3", "gpu", [2, 3]),
        ("fit-model --tilt-range -48 66 --seed 1", "tilt_range", [-48, 66]),
        ("fit-model --tilt-range=-48,66", "tilt_range", [-48, 66]),
        ("fit-model --time-limit 1h30m", "time_limit", 5400),
        ("fit-model --time-limit 0:08:00", "time_limit", 480),
        ("fit-model --precision bf16-mixed", "precision", "bfloat16"),
        (
            "prepare-data --subtomo-extraction-strides 1 2 3",
            "subtomo_extraction_strides",
            [1, 2, 3],
        ),
        ("prepare-data --tomo0-files x y --tomo1-files z w", "tomo1_files", ["z", "w"]),
        ("prepare-data --no-verbose", "verbose", False),
    ],
)
def test_values_are_read_as_users_type_them(parse, words, name, value):
    assert getattr(parse(*words.split()), name) == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit-model --gpu 0,0", "--gpu"),
        ("fit-model --recipe tuned", "leave it out. Its fits still restore"),
        ("fit-model --mw-angle nan", "--mw-angle"),
        ("fit-model --num-processes 3", "--num-processes"),
        ("fit-model --time-limit soon", "90s, 8m or 2h"),
        ("fit-model --tilt-range 60,-60", "--tilt-range"),
        ("fit-model --unet-params-dict {'chanz':3}", "Did you mean `chans`"),
        ("fit-model --unet-params-dict __import__('os')", "Python dict"),
        ("prepare-data --tomo0-files x y", "names 2 file(s)"),
        ("prepare-data --mask-files x y", "--mask-files"),
        ("prepare-data --defocus-um 30000", "0.1 to 20 µm"),
        ("prepare-data --amplitude-contrast 7", "0 to 0.5"),
        ("prepare-data --subtomo-dir s3://a/b", "local path"),
        ("refine-tomogram --shard 4/4", "counts from 0"),
    ],
)
def test_a_bad_value_names_its_option(parse, words, message):
    assert message in parse(*words.split())


def test_hyphens_are_underscores_and_other_keys_get_a_hint(parse):
    extra = "  resume-from-checkpoint: x.ckpt\n  num_epoch: 3\nrefine_tomogram:"
    settings = parse("fit-model", config=DEEPDEWEDGE.replace("refine_tomogram:", extra))
    assert settings.resume_from_checkpoint == "x.ckpt"
    assert "Did you mean `num_epochs`" in parse.output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same(parse, encoding):
    saved = DEEPDEWEDGE.replace("\n", " \r\n").replace("  gpu", "\xa0\xa0gpu").encode(encoding)
    assert parse("fit-model", config=saved) == parse("fit-model")


@pytest.mark.parametrize("name", ["2026-01-02", "2026.10", "007", "no"])
def test_numbers_and_names_stay_as_typed(parse, name):
    config = DEEPDEWEDGE.replace(": project", f": {name}").replace(": 64\n", ": 064\n")
    config = config.replace("{chans: 64}", "{in_chans: 1, residual: off, drop_prob: .5}")
    settings = parse("fit-model", config=config)
    assert (settings.project_dir, settings.subtomo_size) == (name, 64)
    assert (settings.unet_params_dict.residual, settings.unet_params_dict.drop_prob) == (False, 0.5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  gpu", "\tgpu", "line 7"),
        ("  num_workers: 10", "  mw_angle: 60", "given twice"),
        (": project", ": “project”", "curly quotes"),
        ("shared:", "ddw_format: 99\nshared:", "newer ddw"),
        ("shared:", "ddw_format: new\nshared:", "must be a number"),
    ],
)
def test_an_ambiguous_config_is_refused(parse, old, new, message):
    assert message in parse("fit-model", config=DEEPDEWEDGE.replace(old, new))


def test_python_functions_check_their_options_and_have_a_signature():
    with pytest.raises(SettingsError, match="Did you mean `num_epochs`"):
        ddw.fit_model(project_dir="p", num_epoch=3)
    with pytest.raises(SettingsError, match=r"--single is not known\.$"):
        ddw.fit_model(project_dir="p", single=True)
    assert inspect.signature(ddw.prepare_data).parameters["val_fraction"].default == 0.1


@pytest.mark.parametrize(
    ("words", "code"), [("--help", 0), ("fit-model --help", 0), ("fit-model --seed x", 2)]
)
def test_help_and_settings_errors_need_no_torch(words, code):
    command = [sys.executable, "-X", "importtime", "-m", "ddw.app", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == code
    assert " torch\n" not in result.stderr
    assert "Traceback" not in result.stderr


def test_an_ascii_locale_gives_no_traceback(tmp_path, cold_start):
    (tmp_path / "c.yaml").write_text("shared: {project_dir: données}", "utf-8")
    environ = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run_command("run", {"help_all": True}, environ=environ)[0] == 0
    code, output = run_command("fit-model", {"config": tmp_path / "c.yaml"}, environ=environ)
    assert code == 2
    assert "Set LC_ALL=C.UTF-8" in output


ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ALIASES + "shared: {gpu: *a9}", "limit of 100,000 values"),
        ("shared: &a {gpu: *a}", "limit of 100,000 values"),
        ("shared: {gpu: " + "[" * 3000 + "]" * 3000 + "}", "line 1"),
        ("shared: {gpu: " + "[" * 30 + "]" * 30 + "}", "limit of 20 levels"),
        ("".join(f"k{n}: 1\n" for n in range(600)), "limit of 500 names"),
        ("shared: {gpu: \ufffe}", "not a YAML file"),
        ("shared: {project_dir: p, time_limit: " + "1111s" * 40 + "x}", "expected a duration"),
    ],
    ids=range(7),
)
def test_a_config_past_a_limit_is_refused(parse, config, message):
    assert message in parse("fit-model", config=config)


def test_aliases_of_ordinary_size_are_read(parse):
    config = "shared: &all {project_dir: p, seed: &n 3}\nfit_model: {<<: *all, num_epochs: *n}"
    assert parse("fit-model", config=config).num_epochs == 3


@pytest.mark.parametrize(
    ("words", "even", "odd", "files"),
    [
        ("e.mrc --tilt-files a.tlt b.tlt", "e.mrc", None, ["a.tlt", "b.tlt"]),
        ("--tilt-files a.tlt b.aln e.mrc o.mrc", "e.mrc", "o.mrc", ["a.tlt", "b.aln"]),
        ("--tilt-files a.star b.star tomograms.star", "tomograms.star", None, ["a.star", "b.star"]),
        ("--tilt-files a.tlt list.star --tilt-range −48 +66", "list.star", None, ["a.tlt"]),
    ],
)
def test_a_list_of_files_ends_where_the_tomograms_begin(parse, words, even, odd, files):
    settings = parse("run", *words.split(), "--gpu", "0", config="run: {project_dir: p}")
    assert (settings.even, settings.odd, settings.tilt_files) == (even, odd, files)


@pytest.mark.parametrize(
    ("words", "name", "values"),
    [
        ("./halves --mask-files a.mrc b.mrc", "mask_files", ["a.mrc", "b.mrc"]),
        ("--seed 1 --mask-files a.mrc b_mask.mrc ./halves", "mask_files", ["a.mrc", "b_mask.mrc"]),
        ("--no-report ./halves --leave-out TS_1 TS_2", "leave_out", ["TS_1", "TS_2"]),
        ("--fit-only TS_1 TS_2 ./halves", "fit_only", ["TS_1", "TS_2"]),
    ],
)
def test_a_second_mask_or_name_is_not_taken_for_a_half(parse, words, name, values):
    settings = parse("run", *words.split(), config="run: {project_dir: p}")
    assert (settings.even, settings.odd, getattr(settings, name)) == ("./halves", None, values)


def test_export_takes_names_apart_and_says_that_a_project_is_empty(parse):
    words = "--only TS_1 TS_2 --to warp --output-dir out --project-dir p"
    assert "p has no whole restored tomograms" in parse("export", *words.split(), config=None)


@pytest.mark.parametrize(
    ("words", "even", "odd", "gpu"),
    [
        ("--gpu 0 20240115", "20240115", None, [0]),
        ("--gpu 0 1 2024-01-15", "2024-01-15", None, [0, 1]),
        ("even --gpu 0 20240115", "even", "20240115", [0]),
        ("--gpu 0 1 7", "7", None, [0, 1]),
        ("--gpu 6 7 halves", "halves", None, [6, 7]),
        ("--gpu 0 --tilt-range -48 66 7", "7", None, [0]),
        ("--gpu 0 --fit-only TS_1 TS_2 7", "7", None, [0]),
    ],
)
def test_a_folder_named_by_a_number_is_no_value_of_a_list(parse, words, even, odd, gpu):
    for folder in ("20240115", "7"):
        Path(folder).mkdir()
    settings = parse("run", *words.split(), "--project-dir", "p", config=None)
    assert (settings.even, settings.odd, settings.gpu) == (even, odd, gpu)


def test_halves_by_position_get_the_right_call(parse):
    with pytest.raises(TypeError, match=r"ddw.refine_tomogram\(tomo0_files='even.mrc', tomo1_"):
        ddw.refine_tomogram("a.mrc", "b.mrc")
    with pytest.raises(TypeError, match=r"ddw.restore\(\(even, odd\)"):
        ddw.refine_tomogram("a.mrc", "b.mrc", project_dir="p")
    assert "refine-tomogram --tomo0-files even.mrc" in parse("refine-tomogram", "a.mrc", "b.mrc")


@pytest.mark.parametrize("command", commands.COMMANDS.values(), ids=commands.COMMANDS)
def test_help_is_short_and_leaves_out_nothing(command):
    def shown(*words):
        return CliRunner().invoke(app, words, catch_exceptions=False).output

    short, whole = shown(command.name, "--help"), shown(command.name, "--help-all")
    assert len(short.splitlines()) <= 80
    for name, field in command.settings.options().items():
        assert name.replace("_", "-") in short or name.upper() in short
        assert "".join(field.description.split()) in "".join(whole.split())
    assert "".join(command.settings.__doc__.split()) in "".join(shown("--help").split())
    checked(command.settings, command.example)


@pytest.mark.parametrize("path", ["é" * 128, "a/" * 2048], ids=["name", "path"])
def test_a_path_that_no_file_can_have_is_refused(path):
    with pytest.raises(SettingsError, match=r"--project-dir is .*255 bytes in a name"):
        ddw.fit_model(project_dir=path, subtomo_size=32)
