"""The model of the matched recipe."""

from collections.abc import Sequence

from torch import Tensor

from ddw.models.model import Model
from ddw.networks.filtered import FilteredNet


class MatchedModel(Model):
    network_class = FilteredNet
    techniques = (
        "recorrupted inputs (Pang et al., 2021)",
        "the Muon optimizer (Jordan et al., 2024)",
        "weights shared between mirror images (Cohen and Welling, 2016)",
    )
    resolving_samples = 2000
    reflects_ends = False  # noise beside its own mirror image looks like molecules

    def answer(self, tiles: Tensor, wanted: Sequence[range]) -> Tensor:
        output: Tensor = self(tiles, wanted)
        return output
