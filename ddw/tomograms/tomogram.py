"""An open tomogram, which is made once and handed from stage to stage. record.py stores it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import note
from ddw.formats.mrc import Moments, Placement
from ddw.physics.beads import Bead
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import convolved
from ddw.physics.outliers import bulk_deviation
from ddw.physics.placing import HOST, uploaded
from ddw.physics.scale import Scale
from ddw.physics.view import View
from ddw.physics.wedge import Wedge
from ddw.settings.groups import Halves
from ddw.tomograms.background import Background
from ddw.tomograms.blank import Blanks, blank_voxels, require_blank_alike
from ddw.tomograms.examine import Findings
from ddw.tomograms.gold import find_beads
from ddw.tomograms.mask import SpecimenMask
from ddw.tomograms.noise import NoiseModel
from ddw.tomograms.rays import Ray, find_rays, subtract_rays
from ddw.tomograms.scan import Scan, cell_edge, scan
from ddw.tomograms.slab import Slab, find_slab
from ddw.volumes.source import VoxelSource
from ddw.volumes.views import Resampled
from ddw.volumes.volume import Axes, Box, Volume, sample_boxes

ASSUMED_VOXEL_SIZE = 10.0  # Å

# Halves whose means or deviations differ by more were scaled apart after their reconstruction.
_MOST_OFFSET = 0.02  # deviations
_MOST_GAIN = 1.25


@dataclass(frozen=True)
class Statistics:
    """What the pass over the voxels found. The scales are those of what `Tomogram.read` gives."""

    digests: tuple[str, ...]
    moments: tuple[Moments, ...]  # of each volume as it is stored
    mask: SpecimenMask
    beads: tuple[Bead, ...]
    reliability: float | None  # the signal's share of the variance of the halves' mean, in cells
    second_half: Scale | None = None  # brings it to the units of the first, if theirs differ
    rays: tuple[Sequence[Ray], ...] = ((), ())  # of hot pixels, in each volume as it is stored
    background: Background | None = None  # in the first half's units
    bulk_scales: tuple[Scale, ...] = ()  # of each half, with its `bulk_deviation`
    plain_scales: tuple[Scale, ...] = ()  # of each half, with its standard deviation
    slab: Slab = field(default_factory=Slab)


@dataclass(frozen=True)
class Tomogram:
    """Two halves, or one whole tomogram. It has `statistics` once it is `measured`."""

    files: tuple[str, ...]  # as the user named them
    volumes: tuple[Volume, ...]
    stated_wedge: Wedge | None = None
    measured_wedge: Wedge | None = None
    ctf: Ctf | None = None
    voxel_size: float = 0.0  # in Å; 0 if it is not known
    findings: Findings = field(default_factory=Findings)
    blanks: Blanks = field(default_factory=Blanks)  # of `files`
    sources: Mapping[str, str] = field(default_factory=dict)  # where each fact came from
    view: View = field(default_factory=View)  # what `volumes` show of `files`
    doubts: tuple[str, ...] = ()  # that would stop a run, if it was opened to be inspected
    short_name: str = ""  # such as TS_01
    options: Halves | None = None  # that open it by itself, if it was found in a folder or a list
    unused_ctf_file: Path | None = None  # that lies beside it, and could correct it
    fingerprints: tuple[tuple[VoxelSource, str], ...] = ()  # of its files, when it was opened
    _statistics: Statistics | None = None

    @property
    def name(self) -> str:
        return self.files[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.volumes[0].shape

    @property
    def axes(self) -> Axes:
        return self.volumes[0].axes

    @property
    def placement(self) -> Placement:
        """For the header of a volume on its grid."""
        return self.volumes[0].source.placement.with_voxel_size(self.voxel_size)

    @property
    def blank_values(self) -> tuple[float, ...]:
        """Of each volume's blank regions, if it has any."""
        return self.blanks.values

    @property
    def data_box(self) -> tuple[range, ...]:
        """The zyx box inside a blank border."""
        inner = self.view.inside(self.blanks.data_box)
        spans = [inner[axis] for axis in self.axes.order] if inner else map(range, self.shape)
        return tuple(
            range(n)[s.start : s.stop] or range(n) for s, n in zip(spans, self.shape, strict=True)
        )

    @property
    def wedge(self) -> Wedge | None:
        return self.stated_wedge or self.measured_wedge

    @property
    def single(self) -> bool:
        return len(self.volumes) == 1

    @property
    def angstrom_per_voxel(self) -> float:
        return self.voxel_size or ASSUMED_VOXEL_SIZE

    @property
    def shared_resolution(self) -> float | None:
        """In Å, down to which the halves share signal."""
        limit = None if self.findings.fault else self.findings.signal_limit
        return round(self.angstrom_per_voxel / limit, 1) if limit else None

    @property
    def slab(self) -> Slab:
        return self.statistics.slab if self.is_measured and not self.findings.fault else Slab()

    @property
    def is_measured(self) -> bool:
        return self._statistics is not None

    @property
    def statistics(self) -> Statistics:
        assert self._statistics, "the tomogram has not been measured"
        return self._statistics

    @property
    def scale(self) -> Scale:
        """Of the bulk of a half."""
        return Scale.pooled(self.statistics.bulk_scales)

    def measured(self, world: World | None = None) -> "Tomogram":
        """With its statistics. All ranks of `world` share the pass, unless it was made before."""
        if self._statistics:
            return self
        world, edge = world or World(), cell_edge(self.shape, self.angstrom_per_voxel)
        scans = [
            scan(volume, edge, blank, world)
            for volume, blank in zip_longest(self.volumes, self.blank_values)
        ]
        world.on_rank_zero(self.require_unchanged)
        return world.on_rank_zero(lambda: self._with_statistics(scans, edge))

    def require_unchanged(self) -> None:
        """Call it after reading, and before keeping what was made of the voxels."""
        for file, fingerprint in self.fingerprints:
            if file.fingerprint() != fingerprint:
                raise InputError(
                    f"{file.path} changed while ddw was using it. When it is no longer being "
                    "written, give the command again."
                )

    def half(self, index: int) -> "Tomogram":
        """One half as a tomogram by itself, in the units in which it is stored."""
        own, found = slice(index, index + 1), self.statistics
        units = found.second_half if index and found.second_half else Scale()
        bulk, plain = (
            (Scale(found.moments[index].mean, scales[index].deviation * units.deviation),) * 2
            for scales in (found.bulk_scales, found.plain_scales)
        )
        kept = {name: getattr(found, name)[own] for name in ("digests", "moments", "rays")}
        kept["background"] = found.background and found.background.times(units.deviation)
        statistics = replace(
            found, **kept, reliability=None, second_half=None, bulk_scales=bulk, plain_scales=plain
        )
        return replace(
            self,
            files=self.files[own],
            volumes=self.volumes[own],
            blanks=self.blanks._replace(values=self.blank_values[own]),
            _statistics=statistics,
        )

    def read(self, index: int, box: Sequence[range], device: torch.device = HOST) -> Tensor:
        """A zyx box of one of `volumes`, with the CTF's inverse applied if there is one."""
        block = self.read_recorded(index, self._widened(box), device)
        if self.ctf is None:
            return block
        mean = self.statistics.plain_scales[index].mean
        return convolved(block.sub_(mean), uploaded(self._kernel, device)).add_(mean)

    def read_recorded(
        self, index: int, box: Sequence[range], device: torch.device = HOST
    ) -> Tensor:
        """In the first half's units, without rays and background. Blank regions hold the mean."""
        found = self.statistics
        block = self.volumes[index].read(box, HOST if self.blank_values else device)
        blank = blank_voxels(block.numpy(), self.blank_values[index]) if self.blank_values else None
        block, units = uploaded(block, device), found.second_half if index else None
        if background := found.background:
            block -= background.times(units.deviation if units else 1).at(box, device)
        if blank is not None:
            block.masked_fill_(uploaded(torch.from_numpy(blank), device), found.moments[index].mean)
        subtract_rays(block, box, self.shape, found.rays[index])
        return units.standardize(block) if units else block

    def halves(self, box: Sequence[range]) -> Tensor:
        """(2, z, y, x): both halves, or stand-ins for them."""
        if not self.single:
            return torch.stack([self.read(0, box), self.read(1, box)])
        whole, noise = self.read(0, box), self._noise.read(self._widened(box))
        if self.ctf:
            noise = convolved(noise, self._kernel)
        return torch.stack([whole + noise, whole - noise])

    def _with_statistics(self, scans: Sequence[Scan], edge: int) -> "Tomogram":
        if not self.blank_values:
            sources = [volume.source for volume in self.volumes]
            require_blank_alike(sources, [one.flat_squares for one in scans])
        first, last, second_half = scans[0], scans[-1], _units_of_second_half(scans)
        units = second_half or Scale()
        if second_half:
            note(
                f"{self.files[1]} has another mean or deviation than {self.name}, "
                "so it is brought to the scale of that half."
            )
        cells = [first.cells, last.cells / units.deviation][: len(scans)]
        mean_scan = replace(first, cells=torch.stack(cells).mean(0))
        if background := Background.found_in(mean_scan, edge, self.shape):
            note(f"{self.name} has a strong background, which is hidden from the network.")
            smooth = background.in_cells(edge)
            cells = [one - smooth * own.shares for one, own in zip(cells, scans, strict=True)]
        means = first.moments.mean, (last.moments.mean - units.mean) / units.deviation
        found = Statistics(
            tuple(
                volume.source.digest if isinstance(volume.source, Resampled) else one.digest
                for volume, one in zip(self.volumes, scans, strict=True)
            ),
            tuple(one.moments for one in scans),
            SpecimenMask.found_in(cells, edge, self.angstrom_per_voxel),
            tuple(find_beads(torch.stack(cells).mean(0), edge, self.angstrom_per_voxel)),
            None if self.single else _reliability(*cells),
            plain_scales=tuple(map(Scale, means)),
            slab=find_slab(cells, edge * self.angstrom_per_voxel),
        )
        raw = replace(self, _statistics=found)
        readers = (partial(raw.read_recorded, index) for index in range(len(scans)))
        rays = tuple(find_rays(read, self.data_box) for read in readers)
        found = replace(found, rays=rays, second_half=second_half, background=background)
        if count := max(map(len, found.rays)):
            note(f"{self.name}: taking out {count} rays of hot pixels.")
        centred = replace(self, _statistics=found)
        gain = 1.0
        if self.ctf or count or background:
            # Samples hold only a part of a background, so they would not show how much it adds.
            before = (
                first.bulk_deviation if background else raw._sampled_deviation(raw.read_recorded)
            )
            gain = centred._sampled_deviation(centred.read) / before if before else 1.0
        noise = centred._noise.deviation if self.single else 0.0

        def scales(own: float, other: float) -> tuple[Scale, ...]:
            deviations = (gain * math.hypot(one, noise) for one in (own, other / units.deviation))
            return tuple(map(Scale, means, deviations))

        bulk = scales(first.bulk_deviation, last.bulk_deviation)
        plain = bulk if background else scales(first.moments.deviation, last.moments.deviation)
        return replace(self, _statistics=replace(found, bulk_scales=bulk, plain_scales=plain))

    def _sampled_deviation(self, read: Callable[[int, Box], Tensor]) -> float:
        """Of the bulk of the first volume."""
        blocks = np.stack([read(0, box) for box in sample_boxes(self.data_box, 96)])
        return bulk_deviation(blocks - self.statistics.moments[0].mean)

    def _widened(self, box: Sequence[range]) -> tuple[range, ...]:
        reach = self.ctf.reach if self.ctf else 0
        return tuple(range(span.start - reach, span.stop + reach) for span in box)

    @cached_property
    def _kernel(self) -> Tensor:
        assert self.ctf is not None
        return self.ctf.kernel()

    @cached_property
    def _noise(self) -> NoiseModel:
        return NoiseModel.of(partial(self.read_recorded, 0), self.shape, self.data_box, self.wedge)


def _units_of_second_half(scans: Sequence[Scan]) -> Scale | None:
    first, last = scans[0], scans[-1]
    gain = last.bulk_deviation / first.bulk_deviation
    if 1 / _MOST_GAIN < gain < _MOST_GAIN:
        gain = 1.0
    offset = last.moments.mean - gain * first.moments.mean
    if gain == 1 and abs(offset) < _MOST_OFFSET * first.bulk_deviation:
        return None
    return Scale(offset, gain)


def _reliability(first: Tensor, second: Tensor) -> float:
    """Clipped, or a few beads would make any tomogram look reliable."""
    limit = 3 * bulk_deviation(first.numpy())
    both = torch.stack([first, second]).clamp(-limit, limit).flatten(1).double()
    correlation = float(torch.corrcoef(both)[0, 1].nan_to_num().clamp(min=0))
    return 2 * correlation / (1 + correlation)
