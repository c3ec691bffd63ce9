"""The loss of recipes that turn a subtomogram, and cut the wedge out of it anew."""

from collections.abc import Sequence

from torch import Tensor

from ddw.physics.wedge import wedge_mask
from ddw.subtomos.dataset import Subtomo


def wedge_masks(subtomos: Sequence[Subtomo], rotations: Tensor, box: int) -> tuple[Tensor, Tensor]:
    """M and M_R."""
    tilts = rotations.new_tensor([subtomo.wedge.limits for subtomo in subtomos])
    return wedge_mask(tilts, (box,) * 3), wedge_mask(tilts, (box,) * 3, rotations)


def loss_weights(measured: Tensor, hidden: Tensor, wedge_weight: float) -> Tensor:
    """Those of mean |M·M_R e|² + w · mean |(1 − M)·M_R e|², from M·M_R and (1 − M)·M_R."""
    return measured**2 + wedge_weight * hidden**2
