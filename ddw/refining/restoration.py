"""One volume that a model makes of a tomogram, and whether it may have its normal name."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ddw.distributed.world import World
from ddw.events import Progress, note
from ddw.inference.confidence import confidence_slabs
from ddw.inference.finish import Finish
from ddw.inference.likeness import Likeness, disagreement
from ddw.inference.restorer import Restorer
from ddw.refining.choices import scales_for
from ddw.settings.stages import Refining
from ddw.tomograms.scan import cell_edge
from ddw.tomograms.tomogram import Tomogram


class Restoration:
    """The result of a measured tomogram, or its `confidence` map. Every rank makes one."""

    def __init__(
        self,
        tomogram: Tomogram,
        restorer: Restorer,
        settings: Refining,
        world: World,
        confidence: bool = False,
    ) -> None:
        finish = Finish(settings.strength, settings.fill_wedge, settings.invert_contrast)
        self.restorer = replace(restorer, erase_beads=settings.erase_beads, finish=finish)
        self.tomogram, self.settings = tomogram, settings
        self.world, self.confidence = world, confidence
        self.likeness = Likeness(cell_edge(tomogram.shape, tomogram.angstrom_per_voxel))

    def slabs(self, title: str) -> Iterator[tuple[int, Tensor]]:
        """This rank's (first row, slab)s."""
        tomogram = self.tomogram
        scales = scales_for(tomogram, self.settings, self.restorer.model)
        if self.confidence:
            with Progress(f"Confidence of {tomogram.name}") as progress:
                yield from confidence_slabs(
                    self.restorer, tomogram, scales, self.world, progress.show
                )
            return
        if count := len(tomogram.statistics.beads):
            fate = "erased" if self.settings.erase_beads else "kept (see --erase-beads)"
            note(f"{tomogram.name}: {count} gold bead(s) or other dense spots, which are {fate}.")
        with Progress(title) as progress:
            threads = self.settings.num_workers
            yield from self.restorer.restored(
                tomogram, scales, self.world, threads, progress.show, self.likeness
            )

    def fault(self) -> str | None:
        """Why the volume must be rejected, once all ranks have made their slabs."""
        if self.confidence:
            return None
        found = disagreement(self.likeness.correlation(self.world), self.tomogram)
        if not (found and self.settings.check_result):
            return None
        return (
            f"The result of {self.tomogram.name} disagrees with its input: {found}. The fit was "
            "too short, or was made on other data. Fit for longer on this tomogram; "
            "--no-check-result accepts the result as it is."
        )
