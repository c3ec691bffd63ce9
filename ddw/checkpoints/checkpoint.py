"""The checkpoint file: ours, and DeepDeWedge's read as if it were ours."""

import hashlib
import io
import pathlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddw.checkpoints.state import SavedFit
from ddw.errors import reading
from ddw.physics.scale import Scale
from ddw.recipes.model import Model, ModelCard
from ddw.recipes.registry import new_model
from ddw.settings.stages import UnetParams
from ddw.storage.archive import verified
from ddw.storage.versioned import DamagedFile, NewerFile, require_known_version
from ddw.version import VERSION

CHECKPOINT_FORMAT = 3

_LOC, _SCALE = "unet._normalization_loc", "unet._normalization_scale"
_ORIGINAL_EPSILON = 1e-6
_PATH_CLASSES: list[Any] = [
    (pathlib.PurePath, f"{module}.{name}")
    for module in ("pathlib", "pathlib._local")
    for name in ("Path", "PosixPath", "WindowsPath")
]


@dataclass(frozen=True)
class Checkpoint:
    """`epoch` and `step` count what is finished. `fit` is None in DeepDeWedge's checkpoints."""

    card: ModelCard
    weights: dict[str, Tensor]
    epoch: int
    step: int
    optimizers: list[dict[str, Any]]
    fit: SavedFit | None
    digest: str = ""

    def model(self) -> Model:
        return model_from(self.card, self.weights)

    def for_inference(self) -> "Checkpoint":
        """Without what only a resumed fit needs."""
        fit = self.fit and self.fit.model_copy(update={"filling_weights": None})
        return replace(self, optimizers=[], fit=fit)

    def to_bytes(self) -> memoryview:
        buffer = io.BytesIO()
        payload = {
            "ddw_format": CHECKPOINT_FORMAT,
            "ddw_version": VERSION,
            "card": self.card.model_dump(mode="json"),
            "state_dict": self.weights,
            "epoch": self.epoch - 1,
            "global_step": self.step,
            "optimizer_states": self.optimizers,
            "fit": self.fit and self.fit.as_stored(),
        }
        torch.save(payload, buffer)
        return buffer.getbuffer()


def weights_of(model: Model) -> dict[str, Tensor]:
    """A copy on the CPU, statistics included."""
    statistics = {_LOC: model.scale.mean, _SCALE: model.scale.deviation}
    return {
        name: torch.tensor(value, dtype=torch.float64) for name, value in statistics.items()
    } | {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


def model_from(card: ModelCard, weights: dict[str, Tensor]) -> Model:
    with torch.random.fork_rng(devices=[]):
        model = new_model(card)
    model.scale = Scale(float(weights[_LOC]), float(weights[_SCALE]))
    model.load_state_dict({k: v for k, v in weights.items() if k not in (_LOC, _SCALE)})
    return model


def read_checkpoint(path: Path) -> Checkpoint:
    """Never runs code from the file."""
    with reading(path):
        content = path.read_bytes()
    try:
        with torch.serialization.safe_globals(_PATH_CLASSES):
            payload = torch.load(verified(content), map_location="cpu", weights_only=True)
        require_known_version({"ddw_format": 0} | payload, "ddw_format", CHECKPOINT_FORMAT, path)
        return _interpreted(payload, hashlib.sha256(content).hexdigest()[:12])
    except NewerFile:
        raise
    except Exception as error:  # torch.load names no error types
        raise DamagedFile(
            f"{path} is damaged, or is not a checkpoint of ddw or DeepDeWedge. Use another one."
        ) from error


def _interpreted(payload: dict[str, Any], digest: str) -> Checkpoint:
    if "ddw_format" not in payload:
        payload = _migrated(payload)
    checkpoint = Checkpoint(
        ModelCard.model_validate(payload["card"]),
        payload["state_dict"],
        payload["epoch"] + 1,
        payload["global_step"],
        payload["optimizer_states"],
        SavedFit.model_validate(payload["fit"]) if payload["fit"] else None,
        digest,
    )
    checkpoint.model()
    if not all(value.isfinite().all() for value in checkpoint.weights.values()):
        raise ValueError("weights are not finite")
    return checkpoint


def _migrated(original: dict[str, Any]) -> dict[str, Any]:
    """DeepDeWedge's loss is scale² times ours, and its statistics are Adam's first parameters."""
    params = UnetParams.model_validate(original["hyper_parameters"]["unet_params"])
    scale = original["state_dict"][_SCALE].double() + _ORIGINAL_EPSILON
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
    return original | {
        "card": {"recipe": "paper", "network": params.network_arguments},
        "state_dict": original["state_dict"] | {_SCALE: scale},
        "optimizer_states": optimizers,
        "fit": None,
    }
