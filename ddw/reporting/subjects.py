"""The tomograms of a report: opening each, and finding what the fit saw of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ddw.formats.mrc import MrcFile
from ddw.inference.results import Result
from ddw.networks.outliers import near_outliers, remove_streaks
from ddw.physics.ctf import Ctf
from ddw.physics.wedge import Wedge
from ddw.reporting.blocks import Box, Footprint, spread_boxes, unseen_boxes
from ddw.reporting.evidence import Sample
from ddw.reporting.project import Fitted
from ddw.storage.remote import fetched
from ddw.subtomos.folder import Cube, CubeFolder
from ddw.subtomos.manifest import SPLITS
from ddw.tomograms.examine import Findings, require_same_shape
from ddw.tomograms.pair import Pair
from ddw.tomograms.specimen import Specimen
from ddw.tomograms.volume import AXIS_NAMES, Axes, Volume

_SAME_VOXELS = 0.99  # the correlation of a cube with the place that it was cut from
_LEAST_MASK = 0.3


@dataclass(frozen=True)
class Listing:
    """A tomogram as the project's records give it. `result` is None until it is refined."""

    name: str
    files: list[str]
    axes: Axes
    wedge: Wedge | None
    ctf: Ctf | None
    voxel_size: float
    result: Result | None = None


def list_tomograms(results: Sequence[Result], fitted: Fitted) -> list[Listing]:
    """The refined tomograms; while there are none, those that the cubes came from."""
    origins = fitted.cubes.manifest.tomograms if fitted.cubes and fitted.cubes.manifest else []
    prepared = {origin.files[0]: origin.wedge for origin in origins}
    if results:
        return [
            Listing(
                Path(result.output).name,
                result.files,
                Axes(result.beam_axis, result.tilt_axis),
                result.wedge or prepared.get(result.files[0]),
                result.ctf,
                result.voxel_size,
                result,
            )
            for result in results
        ]
    names = [Path(origin.files[0]).name for origin in origins]
    return [
        Listing(
            name if names.count(name) == 1 else f"{index}_{name}",
            origin.files,
            Axes(AXIS_NAMES.index(origin.beam_axis), AXIS_NAMES.index(origin.tilt_axis)),
            origin.wedge or fitted.checkpoint.card.wedge,
            origin.ctf,
            origin.voxel_size,
        )
        for index, (name, origin) in enumerate(zip(names, origins, strict=True))
    ]


@dataclass(frozen=True)
class Subject:
    pair: Pair
    output: Volume | None
    mask: Specimen
    cubes: CubeFolder | None

    @classmethod
    def open(cls, listing: Listing, cubes: CubeFolder | None, staging: Path) -> Self:
        files = [MrcFile.open(fetched(file, staging)) for file in listing.files]
        output = MrcFile.open(listing.result.output) if listing.result else None
        for other in filter(None, [files[-1], output]):
            require_same_shape(files[0], other)
        volumes = tuple(Volume(file, listing.axes) for file in files)
        pair = Pair(listing.name, volumes, listing.wedge, None, listing.ctf, Findings(None))
        refined = Volume(output, listing.axes) if output else None
        return cls(pair.measured(), refined, Specimen.found_in(pair), cubes)

    @cached_property
    def footprint(self) -> Footprint | None:
        """The cubes that were cut from this tomogram. Voxels are compared, as paths change."""
        if not (self.cubes and (manifest := self.cubes.manifest)):
            return None
        fitting, val = (np.array(manifest.cubes[s], int).reshape(-1, 4) for s in SPLITS)
        sources = [
            fitting[number, 0]
            for number in np.unique(fitting[:, 0], return_index=True)[1]
            if tuple(manifest.tomograms[fitting[number, 0]].shape) == self.pair.shape
            and self._holds(self.cubes, int(number), fitting[number, 1:].tolist())
        ]
        own, held = (rows[np.isin(rows[:, 0], sources), 1:] for rows in (fitting, val))
        return Footprint(own, held, manifest.stored_edge) if sources else None

    def anywhere(self, edge: int, count: int) -> Sample:
        return self._sample(spread_boxes(self.pair.shape, edge, count, self._depth, self._in_mask))

    def unseen(self, edge: int, count: int) -> Sample:
        """It has no blocks if the fitting cubes leave no room."""
        if self.footprint is None:
            return self.anywhere(edge, count)
        shape, depth = self.pair.shape, self._depth
        return self._sample(unseen_boxes(shape, edge, count, self.footprint, depth, self._in_mask))

    def fitting_cubes(self, count: int) -> Sample:
        assert self.footprint is not None
        corners, edge = self.footprint.fitting[:count].tolist(), self.footprint.edge
        return self._sample([tuple(range(at, at + edge) for at in corner) for corner in corners])

    def standardized(self, box: Box) -> Tensor:
        """(volumes, z, y, x), as a network takes them."""
        scales = self.pair.half_scales[: len(self.pair.volumes)]
        return torch.stack(
            [
                (self.pair.read(index, box) - mean) / unit
                for index, (mean, unit) in enumerate(scales)
            ]
        )

    def _sample(self, boxes: Sequence[Box]) -> Sample:
        """Without gold beads and their streaks, whose power would outweigh the specimen's."""
        blocks = [self.standardized(box) for box in boxes]
        if self.pair.wedge:
            for block in blocks:
                remove_streaks(block, self.pair.wedge)
        erased = [block.masked_fill_(near_outliers(block.mean(0)), 0) for block in blocks]
        return Sample(erased, self.pair.wedge, self.pair.ctf)

    @property
    def _depth(self) -> int:
        return self.mask.depth or self.pair.shape[0] // 2

    def _in_mask(self, box: Box) -> bool:
        return float(self.mask.read(box).mean()) >= _LEAST_MASK

    def _holds(self, cubes: CubeFolder, number: int, corner: Sequence[int]) -> bool:
        stored = torch.stack([cubes.read(Cube("fitting", number), half) for half in (0, 1)])
        here = self.standardized(tuple(range(start, start + cubes.edge) for start in corner))
        both = torch.cat([stored, here]).flatten(1).double()
        correlations = torch.corrcoef(both)[:2, 2:].nan_to_num(1.0)  # flat: it may be the same
        return bool(correlations.max() > _SAME_VOXELS)
