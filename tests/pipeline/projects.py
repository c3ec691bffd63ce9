"""A folder of tiny halves with a project beside it."""

import os
from dataclasses import dataclass
from pathlib import Path

import mrcfile

import ddw

QUICK = {"subtomo_size": 12, "precision": "float32", "check_result": False, "report": False}
TINY_FIT = {"num_epochs": 1, "width": 4, "seed": 0}


def add_pair(phantom, folder, number):
    """TS_<number>, whose voxels differ from those of every other number."""
    folder.mkdir(parents=True, exist_ok=True)
    for half in ("even", "odd"):
        values = mrcfile.read(phantom / f"{half}.mrc") * (1 + number / 16)
        mrcfile.write(folder / f"TS_{number}_{half}.mrc", values, overwrite=True, voxel_size=12.5)


@dataclass(frozen=True)
class Lab:
    root: Path

    @property
    def halves(self):
        return self.root / "halves"

    @property
    def project(self):
        return self.root / "project"

    def run(self, **options):
        return ddw.run(self.halves, **QUICK | {"project_dir": self.project} | options)

    def fits(self):
        return sorted(os.listdir(self.project / "logs"))

    def replaced_results(self):
        return list(self.project.glob("refined_tomograms/*~"))
