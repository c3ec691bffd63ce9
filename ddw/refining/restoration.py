"""One volume that a model makes of a tomogram, and whether it may have its normal name."""

from collections.abc import Generator

from torch import Tensor

from ddw.events import Progress, note
from ddw.inference.adapting import adapt
from ddw.inference.confidence import confidence_slabs
from ddw.inference.guard import Guard
from ddw.inference.restorer import Restorer
from ddw.models.model import Model
from ddw.refining.choices import scales_for
from ddw.refining.naming import Part
from ddw.tomograms.scan import cell_edge
from ddw.tomograms.tomogram import Tomogram


class Restoration:
    """One part of a measured tomogram's result. Every rank makes one."""

    def __init__(self, tomogram: Tomogram, part: Part, model: Model, restorer: Restorer) -> None:
        if part in ("half1", "half2"):
            tomogram = tomogram.half(part == "half2")
        self.tomogram, self.restorer, self.confidence = tomogram, restorer, part == "confidence"
        self.settings, self.world = restorer.settings, restorer.world
        scales = self.world.on_rank_zero(lambda: scales_for(tomogram, self.settings, model))
        self.source = adapt(tomogram, model, scales, self.world)
        self.guard = Guard(tomogram, cell_edge(self.source.shape, self.source.voxel_size))

    def slabs(self, title: str) -> Generator[tuple[int, Tensor], None, None]:
        """This rank's (first row, slab)s. Closing it ends the threads that make them."""
        name, settings = self.tomogram.name, self.settings
        if self.confidence:
            with Progress(f"Confidence of {name}") as progress:
                yield from confidence_slabs(self.restorer, self.source, progress.show)
            return
        if count := len(self.tomogram.statistics.beads):
            fate = "erased" if settings.erase_beads else "kept (see --erase-beads)"
            note(f"{name}: {count} gold bead(s) or other dense spots, which are {fate}.")
        if changes := self.source.changes:
            note(f"For the network, {name} is {' and '.join(changes)}. The result is changed back.")
        with Progress(title) as progress:
            yield from self.restorer.restored(self.source, self.guard, progress.show)

    def fault(self) -> str | None:
        """Why the volume must be rejected, once all ranks have made their slabs."""
        if self.confidence or not self.settings.check_result:
            return None
        fault = self.guard.fault(self.world)
        return fault and f"{fault}; --no-check-result accepts the result as it is."

    @property
    def labels(self) -> list[str]:
        """For the header: the method, and how the volume differs from a plain result."""
        settings = self.settings
        erased = ", beads erased" if settings.erase_beads else ""
        method = f"ddw {self.source.model.card.method}{erased}"
        if self.confidence:
            return [method, "ddw confidence map"]
        choices = {
            "wedge left empty": not settings.fill_wedge,
            f"strength {settings.strength:g}": settings.strength < 1,
            "contrast inverted": settings.invert_contrast,
        }
        made = ", ".join(choice for choice in choices if choices[choice])
        return [method, f"ddw {made}"] if made else [method]
