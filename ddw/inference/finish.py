"""The choices that change a result and need no new fit. M is the mask of measured frequencies."""

from dataclasses import dataclass

from torch import Tensor

from ddw import heartbeat
from ddw.physics.wedge import Wedge, filtered_by_plane
from ddw.volumes.volume import slabs

_FILTERED_VOXELS = 2**22


@dataclass(frozen=True)
class Finish:
    """Each step treats every XZ plane by itself, so slabs leave no trace. All work in place."""

    strength: float = 1.0
    fill_wedge: bool = True
    invert_contrast: bool = False

    def mix(self, restored: Tensor, measured: Tensor, wedge: Wedge | None) -> None:
        """restored + (1 − strength) M (measured − restored): the filled wedge is not dimmed."""
        removed = measured.sub_(restored)
        restored.add_(_keep_measured(removed, wedge), alpha=1 - self.strength)

    def shape_wedge(self, restored: Tensor, wedge: Wedge | None) -> Tensor:
        return restored if self.fill_wedge else _keep_measured(restored, wedge)

    def set_contrast(self, restored: Tensor) -> Tensor:
        return restored.neg_() if self.invert_contrast else restored


def _keep_measured(slab: Tensor, wedge: Wedge | None) -> Tensor:
    if wedge:
        mask = wedge.mask((slab.shape[0], 1, slab.shape[2]), slab.device)
        for rows in slabs(slab.shape, _FILTERED_VOXELS):
            part = slab[:, rows.start : rows.stop]
            part.copy_(filtered_by_plane(part, mask))
            heartbeat.beat()
    return slab
