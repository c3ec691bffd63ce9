"""The formats that ddw stores, and how an older file becomes today's.

Readers call `Format.upgraded` and writers `Format.stamped`. No other module knows of versions.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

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
        version: Any = ({self.key: self.unnamed} | document)[self.key]
        if version > self.version:
            raise NewerFile(f"{path} was written by a newer ddw. Upgrade ddw.")
        for older in sorted(self.upgrades):
            if older >= version:
                document = self.upgrades[older](document, path)
        return document

    def upgrade_from(self, version: int) -> Callable[[Upgrade], Upgrade]:
        """Marks the function that turns `version` into the next one."""
        return lambda upgrade: self.upgrades.setdefault(version, upgrade)


CHECKPOINT = Format("ddw_format", 5, unnamed=0)  # 0 is DeepDeWedge's

MANIFEST = Format("ddw_subtomo_format", 3)
RUN = Format("ddw_run_format", 3)
FIT = Format("ddw_fit_format", 2)
RESULT = Format("ddw_result_format", 2)

REPORT = Format("ddw_report_format", 2)
TABLE = Format("ddw_table_format", 1)

WEIGHTS = Format("ddw_weights_format", 1)
PRETRAINING = Format("ddw_pretraining_format", 1, unnamed=1)
CONFIG = Format("ddw_format", 1, unnamed=1)
CRYOCARE_TRAIN_DATA = Format("ddw_train_data_format", 1)
CRYOCARE_EXECUTABLE = Format("ddw_executable_format", 1)

FORMATS = {one.key: one for one in (MANIFEST, RUN, FIT, RESULT, REPORT, TABLE, CRYOCARE_TRAIN_DATA)}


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


@CHECKPOINT.upgrade_from(3)
def _checkpoint_with_its_request(checkpoint: Document, path: Path) -> Document:
    """It held only a hash of the command, so what its plan shows counts as the fit's choice."""
    if not (fit := checkpoint["fit"]):
        return checkpoint
    plan, state = fit["plan"], fit["state"]
    card, every, steps = plan["card"], plan["every"], plan["max_steps"]
    given = {name: plan[name] for name in ("batch_size", "time_limit") if plan[name]}
    chosen = {name: plan[name] for name in ("seed", "global_batch")} | {
        **{name: card.get(name, False) for name in ("recipe", "subtomo_size", "prior")},
        "width": card["network"].get("width"),
        "tilts": card["wedge"] and [[card["wedge"]["tilt_min"], card["wedge"]["tilt_max"]]],
        "check_val_every_n_epochs": every["validation"],
        "update_subtomo_missing_wedges_every_n_epochs": every["update"],
        "save_model_every_n_epochs": every["checkpoint"],
        **{f"adam_params_dict.{name}": value for name, value in plan["adam"].items()},
    }
    unknown = ["unet_params_dict"] if card["recipe"] != "paper" else []
    if card["recipe"] == "paper":
        network = {"in_chans": 1, "out_chans": 1, "normalization_loc": 0, "normalization_scale": 1}
        chosen |= {f"unet_params_dict.{n}": v for n, v in (network | card["network"]).items()}
    if steps and state["epoch"]:
        subtomos = (state["samples"] - state["position"]) / state["epoch"]
        chosen["num_epochs"] = steps / math.ceil(subtomos / plan["global_batch"])
    elif steps:
        unknown.append("num_epochs")
    unknown += [] if card["wedge"] else ["tilts"]
    unknown += [] if state["finished"] else ["init_from", "resume_from_checkpoint"]
    given["subtomograms"] = fit["cubes"]
    request = {"given": given, "chosen": chosen, "unknown": unknown}
    with suppress(OSError, StopIteration):
        hparams = next(filter(Path.is_file, (one / "hparams.yaml" for one in path.parents[:3])))
        plan = plan | {"had_a_start": b"\ninit_from: " in hparams.read_bytes()}
    return checkpoint | {"fit": fit | {"request": request, "plan": plan}}


@CHECKPOINT.upgrade_from(4)
def _checkpoint_without_skewness(checkpoint: Document, path: Path) -> Document:
    """A matched fit measured two moments for the simulated specimens that it made itself."""
    if not (fit := checkpoint["fit"]) or checkpoint["card"]["recipe"] != "matched":
        return checkpoint
    rows = [[row[0], *row[3:]] for row in fit["state"]["calibration"]]
    return checkpoint | {"fit": fit | {"state": fit["state"] | {"calibration": rows}}}


@FIT.upgrade_from(1)
def _fit_without_its_hash(fit: Document, path: Path) -> Document:
    return fit | {"request": None}


@RUN.upgrade_from(1)
def _run_with_its_options(run: Document, path: Path) -> Document:
    root = path.parent.parent
    return run_from_its_neighbours(root, root / "config.yaml") | {"fit_on": run["fit_on"]}


@RUN.upgrade_from(2)
def _run_with_records(run: Document, path: Path) -> Document:
    manifest = run.get("manifest") and MANIFEST.upgraded(run["manifest"], path)
    return run | {"manifest": manifest, "fitting": _without_tuned(run["fitting"])}


def run_from_its_neighbours(root: Path, config: Path | None) -> Document:
    """What the manifest, the config and the logs tell of a run, as far as they are whole."""
    damage = (OSError, ValueError, LookupError, TypeError, RecursionError, yaml.YAMLError)
    run: Document = {"masks": sorted(path.name for path in root.glob("masks/*.mrc")), "fitting": {}}
    with suppress(*damage):
        path = root / "subtomos/manifest.json"
        manifest = MANIFEST.stamped(MANIFEST.upgraded(json.loads(path.read_bytes()), path))
        run |= {"manifest": manifest, "cutting": {"subtomo_size": manifest["subtomo_size"]}}
    with suppress(*damage):
        sections = yaml.safe_load(config.read_bytes()) if config else {}
        shared, halves, fitting = (dict(sections[name]) for name in _SECTIONS_OF_A_RUN)
        seed = {"seed": shared["seed"]} if "seed" in shared else {}

        def inside(path: str, folder: str = "") -> str:
            return path.removeprefix(f"{Path(shared['project_dir'], folder)}/")

        run |= {
            "masks": [inside(path, "masks") for path in halves.pop("mask_files", [])],
            "cutting": seed | {name: halves.pop(name) for name in _CUTTING if name in halves},
            "halves": halves,
            "fitting": seed | _without_tuned({n: v for n, v in fitting.items() if n != "resume"}),
            "logdir": shared.get("logdir") and inside(shared["logdir"]),
        }
    with suppress(*damage):
        fits = (root / (run.get("logdir") or "logs")).glob("version_*")
        newest = max(fits, key=lambda folder: int(folder.name.removeprefix("version_")))
        if json.loads((newest / "fit.json").read_bytes())["final_checkpoint"]:
            run["version"] = newest.name
    return run


def is_unmarked_config(text: str) -> bool:
    """Whether `ddw run` wrote it before it began to mark its config."""
    return text.startswith("ddw_format: 1\nshared:\n  project_dir: ") and "\n  resume: true" in text


def _without_tuned(options: Document) -> Document:
    return {name: value for name, value in options.items() if (name, value) != ("recipe", "tuned")}


_SECTIONS_OF_A_RUN = "shared", "prepare_data", "fit_model"
_CUTTING = (
    *("subtomo_size", "subtomo_extraction_strides", "pad_before_subtomo_extraction"),
    *("max_subtomos", "val_split", "seed"),
)
