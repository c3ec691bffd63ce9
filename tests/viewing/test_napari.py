import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import run_command, with_hook

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cold_start")]
needs_napari = pytest.mark.skipif(
    os.environ.get("CI") != "true" and not (find_spec("napari") and shutil.which("xvfb-run")),
    reason="needs the extra ddw[napari], and Xvfb",
)


def test_without_the_extra_there_is_one_message(tmp_path):
    environ = with_hook(tmp_path, "import sys; sys.modules['napari'] = None")
    code, output = run_command("view", {}, words=["project"], environ=environ)
    assert code == 2
    assert output.startswith("Error: `ddw view` needs the extra ddw[napari]")
    assert output.splitlines()[1:] == [f"{sys.executable} -m pip install napari PySide6-Essentials"]


@needs_napari
def test_without_a_display_there_is_one_message():
    environ = {"DISPLAY": "", "WAYLAND_DISPLAY": ""}
    code, output = run_command("view", {}, words=["project"], environ=environ)
    assert code == 2
    assert output.startswith("Error: `ddw view` needs a display")


@needs_napari
def test_the_plugin_of_the_wheel_works_in_napari(project, turned, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "ddw", source / "ddw")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    build = ["wheel", *offline, "--no-build-isolation", "--wheel-dir", tmp_path, source]
    subprocess.run([*pip, *build], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--no-compile", "--target", site, wheel], check=True)
    homes = {f"XDG_{kind}_HOME": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    environ = {"PYTHONPATH": str(site), "QT_QPA_PLATFORM": "xcb", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [
            *("xvfb-run", "--auto-servernum", "--server-args=-screen 0 1400x900x24"),
            *(sys.executable, Path(__file__).with_name("in_napari.py"), site, project, turned),
        ],
        cwd=tmp_path,
        env=os.environ | homes | environ,
        check=True,
    )
    assert (tmp_path / "finished.png").exists()
