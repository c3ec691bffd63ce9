"""The part of a file that is restored, and the spacing at which it is sampled."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

Span = tuple[int, int]

_SPAN = re.compile(r"([xyz])=(\d{1,9}):(\d{1,9})")


@dataclass(frozen=True)
class View:
    """Voxel `i` of a view lies at `start + i * factor` of the file, along each axis."""

    region: tuple[Span | None, Span | None, Span | None] = (None, None, None)  # the file's z, y, x
    factor: float = 1.0  # its voxel size over the file's
    angstrom: float | None = None  # the voxel size that was asked for, if one was

    def __post_init__(self) -> None:
        if not self.factor > 0 or any(span and not 0 <= span[0] < span[1] for span in self.region):
            raise ValueError("expected each range to end after its start")

    @property
    def crops(self) -> bool:
        return any(self.region)

    @property
    def resamples(self) -> bool:
        return self.factor != 1

    def spans(self, shape: Sequence[int]) -> list[range]:
        """Of a file of this shape."""
        return [range(*(span or (0, n))) for span, n in zip(self.region, shape, strict=True)]

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(max(round(len(span) / self.factor), 1) for span in self.spans(shape))

    def inside(self, box: Sequence[range]) -> list[range]:
        """The view's voxels that lie in a box of the file. They may reach past the view's end."""
        starts = [span[0] if span else 0 for span in self.region]
        return [
            range(*(max(round((end - start) / self.factor), 0) for end in (span.start, span.stop)))
            for span, start in zip(box, starts, strict=False)
        ]

    def samples_like(self, other: "View") -> bool:
        """Whether the same spacing was asked for."""
        asked = self.angstrom is not None and self.angstrom == other.angstrom
        return asked or math.isclose(self.factor, other.factor, rel_tol=1e-5)

    @property
    def tag(self) -> str:
        """For a file's name, such as _x0-64_bin2; empty for the file as it is."""
        named = zip("xyz", self.region[::-1], strict=True)
        parts = [f"_{axis}{span[0]}-{span[1]}" for axis, span in named if span]
        if self.resamples:
            parts.append(f"_{self.angstrom:.2f}Apx" if self.angstrom else f"_bin{self.factor:g}")
        return "".join(parts)


def parse_region(text: str) -> tuple[Span | None, Span | None, Span | None]:
    """The z, y and x ranges in a text such as x=100:300,y=0:200."""
    spans: dict[str, Span] = {}
    for part in re.split(r"[,;\s]+", re.sub(r"\s*([=:])\s*", r"\1", text.lower()).strip(", ")):
        match = _SPAN.fullmatch(part)
        if not match or match[1] in spans:
            raise ValueError("expected a range for x, y or z, each once: x=100:300,y=0:200")
        spans[match[1]] = int(match[2]), int(match[3])
    return View((spans.get("z"), spans.get("y"), spans.get("x"))).region
