"""The model of the matched recipe."""

import torch

from ddw.models.model import Model
from ddw.networks.filtered import FilteredNet
from ddw.physics.signal import Signal
from ddw.physics.wedge import Wedge


class MatchedModel(Model):
    network_class = FilteredNet
    techniques = (
        "recorrupted inputs (Pang et al., 2021)",
        "the Muon optimizer (Jordan et al., 2024)",
        "weights shared between mirror images (Cohen and Welling, 2016)",
    )
    streams = True

    def fitted_signals(self) -> list[Signal]:
        """A row holds a count of subtomograms, and their mean `measure_halves`."""
        rows, wedge = torch.tensor(self.calibration).double(), self.card.wedge or Wedge(-60, 60)
        return [Signal.of(row[1:], float(row[0]), wedge) for row in rows]
