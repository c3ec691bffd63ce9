import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ddw.reference import reference
from ddw.stub import stub
from tests.support import flags, halves_in

ROOT = Path(__file__).parents[1]


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == reference(), "run `make docs`"


def test_the_signatures_for_editors_are_current():
    assert (ROOT / "ddw/api.pyi").read_text() == stub(), "run `make docs`"


@pytest.mark.slow
def test_an_installed_copy_runs_outside_the_checkout(phantom, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "ddw", source / "ddw")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    packaged, written = (
        {p.relative_to(d) for p in d.glob("ddw/**/*.*") if p.suffix != ".pyc"} for d in (site, ROOT)
    )
    assert packaged == written
    options = flags({"project_dir": "p", "num_epochs": 1, "width": 4})
    command = [
        site / "bin/ddw",
        "run",
        *(files[0] for files in halves_in(phantom).values()),
        *options,
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (tmp_path / "p/report.html").exists()
