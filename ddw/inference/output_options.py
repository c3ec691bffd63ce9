"""The choices that change a result and need no new fit. M is the mask of measured frequencies."""

from dataclasses import dataclass

from torch import Tensor

from ddw.physics.wedge import Wedge


@dataclass(frozen=True)
class OutputOptions:
    """On a slab of Y with its `context_rows`, the steps give what they give on the whole."""

    strength: float = 1.0
    fill_wedge: bool = True
    invert_contrast: bool = False
    erase_beads: bool = False  # True: they are not put back

    def context_rows(self, wedge: Wedge | None) -> int:
        return ((self.strength < 1) + (not self.fill_wedge)) * wedge.context_rows if wedge else 0

    def mix(self, restored: Tensor, measured: Tensor, wedge: Wedge | None) -> None:
        """restored + (1 − strength) M (measured − restored): the filled wedge is not dimmed."""
        removed = measured.sub_(restored)
        restored.add_(wedge.measured_part(removed) if wedge else removed, alpha=1 - self.strength)

    def shape_wedge(self, restored: Tensor, wedge: Wedge | None) -> Tensor:
        return wedge.measured_part(restored) if wedge and not self.fill_wedge else restored

    def set_contrast(self, restored: Tensor) -> Tensor:
        return restored.neg_() if self.invert_contrast else restored
