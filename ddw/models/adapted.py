"""The model of the adapted recipe: the general model, fitted further."""

import copy
from typing import Self

import torch
from torch import Tensor

from ddw.models.general import GeneralModel
from ddw.models.model import ModelCard


class AdaptedModel(GeneralModel):
    """It holds the general weights too, so that a later release's never change its fit."""

    techniques = (
        "recorrupted inputs (Pang et al., 2021)",
        "the Muon optimizer (Jordan et al., 2024)",
        "fine detail held to the general model's answer",
    )
    general_weights: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        self.register_buffer("general_weights", _flattened(self.state_dict()))

    def before_fit(self) -> Self:
        model = copy.deepcopy(self).requires_grad_(False)
        weights = _layers(model.state_dict())
        parts = self.general_weights.split([one.numel() for one in weights])
        for weight, values in zip(weights, parts, strict=True):
            weight.copy_(values.view(weight.shape))
        return model

    @property
    def is_as_before_fit(self) -> bool:
        return torch.equal(self.general_weights, _flattened(self.state_dict()))


def weights_to_adapt(general: dict[str, Tensor]) -> dict[str, Tensor]:
    return general | {"general_weights": _flattened(general)}


def _layers(weights: dict[str, Tensor]) -> list[Tensor]:
    return [weights[name] for name in sorted(weights) if name.endswith((".weight", ".bias"))]


def _flattened(weights: dict[str, Tensor]) -> Tensor:
    return torch.cat([one.flatten() for one in _layers(weights)])
