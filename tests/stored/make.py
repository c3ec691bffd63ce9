"""Writes the archive of today's formats: `python -m tests.stored.make`.

It takes the halves and the configs of the first archive.
"""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from zipfile import ZipFile

import ddw
from ddw.storage.migrations import CHECKPOINT

HERE = Path(__file__).parent.absolute()
RECIPES = ("paper",)
# The run names no recipe, so it holds the default one of its release.
RUN = {"subtomo_size": 12, "num_epochs": 2, "width": 2, "seed": 0, "tilt_range": "-60,60"}


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        with ZipFile(HERE / "format-1.zip") as first:
            first.extractall(members=["even.mrc", "odd.mrc", *(f"{one}.yaml" for one in RECIPES)])
        for recipe in RECIPES:
            config = Path(f"{recipe}.yaml")
            config.write_text(f"{config.read_text()}  recipe: {recipe}\n")
            for command in (ddw.prepare_data, ddw.fit_model, ddw.refine_tomogram):
                command(config=config)
        ddw.run("even.mrc", "odd.mrc", project_dir="run", precision="float32", **RUN)
        for path in (*Path().rglob("*.html"), *Path().rglob("events.out.*")):
            path.unlink()
        for path in (*Path().rglob("*.json"), *Path().rglob("*.yaml"), *Path().rglob("*.csv")):
            path.write_text(path.read_text().replace(str(Path.cwd()), "/data"))
        shutil.make_archive(str(HERE / f"format-{CHECKPOINT.version}"), "zip")


if __name__ == "__main__":
    main()
