"""The formats that ddw stores, and how an older file becomes today's.

Readers call `Format.upgraded` and writers `Format.stamped`. No other module knows of versions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddw.errors import InputError

Document = dict[str, Any]
Upgrade = Callable[[Document, Path], Document]  # the path leads to the files beside it


class NewerFile(InputError):
    """A stored file has a format that this release does not know."""


@dataclass(frozen=True)
class Format:
    """A version needs no upgrade if the next one only added fields that have defaults."""

    key: str  # under which a file names its version
    version: int
    unnamed: int | None = None  # the version of a file that names none; None: it is damaged
    upgrades: dict[int, Upgrade] = field(default_factory=dict)

    def stamped(self, document: Document) -> Document:
        return {self.key: None} | document | {self.key: self.version}

    def upgraded(self, document: Document, path: Path) -> Document:
        """Raises LookupError, TypeError or ValueError if the document is damaged."""
        version = ({self.key: self.unnamed} | document)[self.key]
        if version > self.version:
            raise NewerFile(f"{path} was written by a newer ddw. Upgrade ddw.")
        for older in sorted(self.upgrades):
            if older >= version:
                document = self.upgrades[older](document, path)
        return document

    def upgrade_from(self, version: int) -> Callable[[Upgrade], Upgrade]:
        """Marks the function that turns `version` into the next one."""
        return lambda upgrade: self.upgrades.setdefault(version, upgrade)


CHECKPOINT = Format("ddw_format", 4, unnamed=0)  # 0 is DeepDeWedge's

MANIFEST = Format("ddw_subtomo_format", 3)
RUN = Format("ddw_run_format", 3)
FIT = Format("ddw_fit_format", 1)
RESULT = Format("ddw_result_format", 2)

REPORT = Format("ddw_report_format", 1)

CONFIG = Format("ddw_format", 1, unnamed=1)
CRYOCARE_TRAIN_DATA = Format("ddw_train_data_format", 1)
CRYOCARE_EXECUTABLE = Format("ddw_executable_format", 1)

FORMATS = {one.key: one for one in (MANIFEST, RUN, FIT, RESULT, REPORT, CRYOCARE_TRAIN_DATA)}


@CHECKPOINT.upgrade_from(0)
def _checkpoint_of_deepdewedge(original: Document, path: Path) -> Document:
    """Its loss is scale² times ours, and its statistics are Adam's first two parameters."""
    given = original["hyper_parameters"]["unet_params"]
    defaults = {"chans": 32, "num_downsample_layers": 3, "drop_prob": 0.0, "residual": True}
    scale = original["state_dict"]["unet._normalization_scale"].double() + 1e-6
    powers = {"exp_avg": 2, "exp_avg_sq": 4, "max_exp_avg_sq": 4}
    optimizers = [
        {
            "param_groups": [
                group | {"params": list(range(len(group["params"]) - 2))}
                for group in adam["param_groups"]
            ],
            "state": {
                index - 2: {
                    name: (value.double() / scale ** powers[name]).float()
                    if name in powers
                    else value
                    for name, value in moments.items()
                }
                for index, moments in adam["state"].items()
            },
        }
        for adam in original.get("optimizer_states", [])
    ]
    network = {name: given.get(name, default) for name, default in defaults.items()}
    return original | {
        "card": {"recipe": "paper", "network": network},
        "state_dict": original["state_dict"] | {"unet._normalization_scale": scale},
        "optimizer_states": optimizers,
        "fit": None,
    }


@MANIFEST.upgrade_from(2)
def _manifest_with_records(manifest: Document, path: Path) -> Document:
    """Resampled voxels were hashed after resampling, which is of no use now."""
    tomograms, scales = [], []
    for old in manifest["tomograms"]:
        scales.append([old["mean"], old["deviation"]])
        new = {
            "axes": {axis: "zyx".index(old[f"{axis}_axis"]) for axis in ("beam", "tilt")},
            "scale": None if manifest["standardized"] else scales[-1],
        }
        resampled = "view" in old and old["view"]["factor"] != 1
        tomograms.append(old | new | ({"digests": []} if resampled else {}))
    return manifest | {"tomograms": tomograms, "scales": scales}


@RESULT.upgrade_from(1)
def _result_with_a_record(result: Document, path: Path) -> Document:
    axes = {"beam": result["beam_axis"], "tilt": result["tilt_axis"]}
    return result | {"tomogram": result | {"axes": axes}}


@RUN.upgrade_from(2)
def _run_with_records(run: Document, path: Path) -> Document:
    return run | {"manifest": run.get("manifest") and MANIFEST.upgraded(run["manifest"], path)}
