"""The checkpoint file: ours, and DeepDeWedge's read as if it were ours."""

import hashlib
import pathlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddw.archives import archived, unarchived
from ddw.checkpoints.state import SavedFit
from ddw.errors import reading
from ddw.models.adapted import weights_to_adapt
from ddw.models.model import Model, ModelCard
from ddw.models.registry import new_model
from ddw.models.weights import Weights
from ddw.physics.scale import Scale
from ddw.storage.migrations import CHECKPOINT, NewerFile
from ddw.storage.versioned import DamagedFile
from ddw.version import VERSION

_LOC, _SCALE = "unet._normalization_loc", "unet._normalization_scale"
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
        model = model_from(self.card, self.weights)
        model.calibration = self.fit.state.calibration if self.fit else []
        return model

    def for_inference(self) -> "Checkpoint":
        """Without what only a resumed fit needs."""
        fit = self.fit and self.fit.model_copy(update={"filling_weights": None})
        return replace(self, optimizers=[], fit=fit)

    def to_adapt(self) -> "Checkpoint":
        """A general model, as the start of a fit."""
        card = self.card.model_copy(update={"recipe": "adapted"})
        return replace(self, card=card, weights=weights_to_adapt(self.weights))

    def to_bytes(self) -> memoryview:
        payload = {
            "ddw_version": VERSION,
            "card": self.card.model_dump(mode="json"),
            "state_dict": self.weights,
            "epoch": self.epoch - 1,
            "global_step": self.step,
            "optimizer_states": self.optimizers,
            "fit": self.fit and self.fit.as_stored(),
        }
        return archived(CHECKPOINT.stamped(payload))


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
    digest = hashlib.sha256(content).hexdigest()[:12]
    try:
        if path.suffix == ".safetensors":
            return _interpreted(_of_general_model(Weights.read(path)), digest)
        with torch.serialization.safe_globals(_PATH_CLASSES):
            return _interpreted(CHECKPOINT.upgraded(unarchived(content), path), digest)
    except NewerFile:
        raise
    except Exception as error:
        raise DamagedFile(
            f"{path} is damaged, or is not a checkpoint of ddw or DeepDeWedge. Use another one."
        ) from error


def _of_general_model(weights: Weights) -> dict[str, Any]:
    tensors = {f"unet.{name}": value for name, value in weights.tensors.items()}
    return {
        "card": {"recipe": "general", "network": weights.network, "prior": True},
        "state_dict": tensors | {_LOC: torch.tensor(0.0), _SCALE: torch.tensor(1.0)},
        "epoch": 0,
        "global_step": sum(run.get("steps_done", 0) for run in weights.runs),
        "optimizer_states": [],
        "fit": None,
    }


def _interpreted(payload: dict[str, Any], digest: str) -> Checkpoint:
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
