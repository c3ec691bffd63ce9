"""One volume that a model makes of a tomogram, and whether it may have its normal name."""

from collections.abc import Generator
from dataclasses import replace

from torch import Tensor

from ddw.distributed.world import World
from ddw.events import Progress, note
from ddw.inference.adapting import adapt
from ddw.inference.confidence import confidence_slabs
from ddw.inference.guard import Guard
from ddw.inference.restorer import OutputOptions, Restorer
from ddw.refining.choices import scales_for
from ddw.refining.naming import Part
from ddw.settings.stages import Refining
from ddw.tomograms.scan import cell_edge
from ddw.tomograms.tomogram import Tomogram


class Restoration:
    """One part of a measured tomogram's result. Every rank makes one."""

    def __init__(
        self, tomogram: Tomogram, part: Part, restorer: Restorer, settings: Refining, world: World
    ) -> None:
        if part in ("half1", "half2"):
            tomogram = tomogram.half(part == "half2")
        options = OutputOptions(
            settings.strength, settings.fill_wedge, settings.invert_contrast, settings.erase_beads
        )
        self.tomogram, self.restorer = tomogram, replace(restorer, options=options)
        self.settings, self.world, self.confidence = settings, world, part == "confidence"
        scales = world.on_rank_zero(lambda: scales_for(tomogram, settings, restorer.model))
        self.source = adapt(tomogram, restorer.model, scales, world)
        self.restorer.model = restorer.model.with_whitening(self.source.whitening)
        voxel_size = tomogram.angstrom_per_voxel * self.source.factor
        self.guard = Guard(tomogram, cell_edge(self.source.shape, voxel_size))

    def slabs(self, title: str) -> Generator[tuple[int, Tensor], None, None]:
        """This rank's (first row, slab)s. Closing it ends the threads that make them."""
        name, settings = self.tomogram.name, self.settings
        if self.confidence:
            with Progress(f"Confidence of {name}") as progress:
                yield from confidence_slabs(self.restorer, self.source, self.world, progress.show)
            return
        if count := len(self.tomogram.statistics.beads):
            fate = "erased" if settings.erase_beads else "kept (see --erase-beads)"
            note(f"{name}: {count} gold bead(s) or other dense spots, which are {fate}.")
        if changes := self.source.changes:
            note(f"For the network, {name} is {' and '.join(changes)}. The result is changed back.")
        with Progress(title) as progress:
            yield from self.restorer.restored(
                self.source, self.world, self.guard, settings.num_workers, progress.show
            )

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
        method = f"ddw {self.restorer.model.card.method}{erased}"
        if self.confidence:
            return [method, "ddw confidence map"]
        choices = {
            "wedge left empty": not settings.fill_wedge,
            f"strength {settings.strength:g}": settings.strength < 1,
            "contrast inverted": settings.invert_contrast,
        }
        made = ", ".join(choice for choice in choices if choices[choice])
        return [method, f"ddw {made}"] if made else [method]
