"""The model in checkpoints of the tuned recipe. It still restores, but is no longer fitted."""

from torch import Tensor

from ddw import heartbeat
from ddw.models.model import Model
from ddw.networks.resnet import TunedNet

_MIRRORS = ((2,), (1, 3), (1, 2, 3))  # which leave any wedge as it is


class TunedModel(Model):
    network_class = TunedNet
    techniques = (
        "recorrupted inputs (Pang et al., 2021)",
        "the Muon optimizer (Jordan et al., 2024)",
    )

    def answer(self, tiles: Tensor) -> Tensor:
        """The mean over mirror images."""
        total: Tensor = self(tiles)
        for axes in _MIRRORS:
            total += self(tiles.flip(axes)).flip(axes)
            heartbeat.beat()
        return total.div_(1 + len(_MIRRORS))
