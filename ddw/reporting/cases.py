"""The tomograms of a report: opening each, and finding what the fit saw of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ddw.inference.evidence import Blocks, shared_reach, signal_of
from ddw.inference.inputs import read_standardized, without_beads
from ddw.models.model import Model
from ddw.physics.ctf import Ctf
from ddw.physics.signal import Signal
from ddw.physics.view import View
from ddw.physics.wedge import Wedge
from ddw.project.results import Result
from ddw.reporting.blocks import Box, Footprint, grown, spread_boxes, unseen_boxes
from ddw.reporting.fit import Fitted
from ddw.returns import UsedFact
from ddw.subtomos.folder import SubtomoFolder, SubtomoId
from ddw.subtomos.manifest import SPLITS
from ddw.tomograms.examine import require_same_shape
from ddw.tomograms.facts import used_facts
from ddw.tomograms.mask import SpecimenMask
from ddw.tomograms.opening import blank_values
from ddw.tomograms.tomogram import Tomogram
from ddw.tomograms.viewing import seen_through
from ddw.volumes.slicing import Detail
from ddw.volumes.source import open_source
from ddw.volumes.volume import Axes, Volume, read_together

_SAME_VOXELS = 0.99  # the correlation of a subtomogram with the place that it was cut from
_TYPICAL_EDGE, _TYPICAL_BLOCKS = 64, 16


@dataclass(frozen=True)
class Listing:
    """A tomogram as the project's records give it. `result` is None until it is refined."""

    name: str
    files: list[str]
    axes: Axes
    wedge: Wedge | None
    ctf: Ctf | None
    voxel_size: float
    view: View
    result: Result | None = None

    @property
    def facts(self) -> list[UsedFact]:
        sources = self.result.tomogram.sources if self.result else {}
        return used_facts(self.voxel_size, self.wedge, self.ctf, sources)

    def confidence(self) -> Volume | None:
        """The map that was made with the result, if it is still there."""
        if not (self.result and self.result.confidence):
            return None
        path = Path(self.result.output).parent / self.result.confidence
        return Volume(open_source(path), self.axes) if path.exists() else None


def list_tomograms(results: Sequence[Result], fitted: Fitted) -> list[Listing]:
    """The refined tomograms; while there are none, those that the subtomograms came from."""
    origins = (
        fitted.subtomos.manifest.tomograms if fitted.subtomos and fitted.subtomos.manifest else []
    )
    prepared = {origin.files[0]: origin.wedge for origin in origins}
    if results:
        return [
            Listing(
                Path(result.output).name,
                result.tomogram.files,
                result.tomogram.axes,
                result.tomogram.wedge or prepared.get(result.tomogram.files[0]),
                result.tomogram.ctf,
                result.tomogram.voxel_size,
                result.tomogram.view,
                result,
            )
            for result in results
        ]
    names = [Path(origin.files[0]).name for origin in origins]
    return [
        Listing(
            name if names.count(name) == 1 else f"{index}_{name}",
            origin.files,
            origin.axes,
            origin.wedge or fitted.checkpoint.card.wedge,
            origin.ctf,
            origin.voxel_size,
            origin.view,
        )
        for index, (name, origin) in enumerate(zip(names, origins, strict=True))
    ]


@dataclass(frozen=True)
class Case:
    tomogram: Tomogram
    model: Model
    output: Volume | None
    subtomos: SubtomoFolder | None
    confidence: Volume | None = None
    _blocks: dict[Box, Tensor] = field(default_factory=dict)  # that were read, without beads

    @classmethod
    def open(
        cls,
        listing: Listing,
        known: Tomogram | None,
        fitted: Fitted,
        model: Model,
        staging: Path,
        detail: Detail | None = None,
    ) -> Self:
        """`known` is the tomogram's record, if an earlier stage has made it."""
        if known is None or known.view != listing.view:
            sources = [open_source(file, staging) for file in listing.files]
            require_same_shape(sources[0], sources[-1])
            known = Tomogram(
                tuple(listing.files),
                tuple(Volume(source, listing.axes) for source in sources),
                ctf=listing.ctf,
                voxel_size=listing.voxel_size,
                blank_values=blank_values(sources),
            )
            known = replace(seen_through(known, listing.view, staging), detail=detail)
        output = (
            Volume(open_source(listing.result.output), listing.axes) if listing.result else None
        )
        if output:
            require_same_shape(known.volumes[0].source, output.source)
        tomogram = replace(known.measured(), stated_wedge=listing.wedge)
        return cls(tomogram, model, output, fitted.subtomos, listing.confidence())

    @property
    def mask(self) -> SpecimenMask:
        return self.tomogram.statistics.mask

    @cached_property
    def footprint(self) -> Footprint | None:
        """The subtomograms that were cut from it. Voxels are compared, as paths change."""
        if not (self.subtomos and (manifest := self.subtomos.manifest)):
            return None
        fitting, val = (np.array(manifest.subtomos[s], int).reshape(-1, 4) for s in SPLITS)
        sources = [
            fitting[number, 0]
            for number in np.unique(fitting[:, 0], return_index=True)[1]
            if tuple(manifest.tomograms[fitting[number, 0]].shape) == self.tomogram.shape
            and self._holds(self.subtomos, int(number), fitting[number, 1:].tolist())
        ]
        own, held = (rows[np.isin(rows[:, 0], sources), 1:] for rows in (fitting, val))
        return Footprint(own, held, manifest.stored_edge) if sources else None

    @cached_property
    def reach(self) -> float:
        """How far from the tilt axis the halves can be compared."""
        wedge = self.tomogram.wedge
        return shared_reach(self._typical_blocks(), wedge) if wedge else math.inf

    @cached_property
    def signal(self) -> Signal | None:
        wedge = self.tomogram.wedge
        return signal_of(self._typical_blocks(), wedge) if wedge else None

    def anywhere(self, edge: int, count: int) -> Blocks:
        return self._sample(self._spread(edge, count))

    def unseen(self, edge: int, count: int) -> Blocks:
        """It has no blocks if the fitting subtomograms leave no room."""
        if self.footprint is None:
            return self.anywhere(edge, count)
        shape, fullness = self.tomogram.shape, self.mask.fullness
        boxes = unseen_boxes(shape, edge, count, self.footprint, self.mask.depth, fullness)
        longest = self.model.test_edge(2 * edge)
        return self._sample(grown(boxes, shape, self.footprint, fullness, longest, count * edge**3))

    def fitting_subtomos(self, count: int) -> Blocks:
        assert self.footprint is not None
        corners, edge = self.footprint.fitting[:count].tolist(), self.footprint.edge
        return self._sample([tuple(range(at, at + edge) for at in corner) for corner in corners])

    def standardized(self, box: Box) -> Tensor:
        """(volumes, z, y, x), as a network takes them."""
        return read_standardized(self.tomogram, self.model.scales(self.tomogram.statistics), box)

    def _typical_blocks(self) -> list[Tensor]:
        edge = min(_TYPICAL_EDGE, *self.tomogram.shape)
        return self._without_beads(self._spread(edge, _TYPICAL_BLOCKS))

    def _spread(self, edge: int, count: int) -> list[Box]:
        return spread_boxes(self.tomogram.shape, edge, count, self.mask.depth, self.mask.fullness)

    def _sample(self, boxes: Sequence[Box]) -> Blocks:
        tomogram, blocks = self.tomogram, self._without_beads(boxes)
        return Blocks(
            blocks, tomogram.wedge, tomogram.ctf, tomogram.voxel_size, self.reach, self.signal
        )

    def _without_beads(self, boxes: Sequence[Box]) -> list[Tensor]:
        new = [box for box in boxes if box not in self._blocks]
        for box, block in read_together(new, self.standardized):
            self._blocks[box] = without_beads(block, self.tomogram, box)
        return [self._blocks[box] for box in boxes]

    def _holds(self, subtomos: SubtomoFolder, number: int, corner: Sequence[int]) -> bool:
        stored = torch.stack([subtomos.read(SubtomoId("fitting", number), half) for half in (0, 1)])
        here = self.standardized(tuple(range(start, start + subtomos.edge) for start in corner))
        both = torch.cat([stored, here]).flatten(1).double()
        correlations = torch.corrcoef(both)[:2, 2:].nan_to_num(1.0)  # flat: it may be the same
        return bool(correlations.max() > _SAME_VOXELS)
