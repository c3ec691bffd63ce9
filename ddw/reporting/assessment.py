"""What can be measured on one tomogram, and why the rest cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ddw.inference.model import Model
from ddw.reporting.course import Rival, Skill, Standing
from ddw.reporting.evidence import (
    Denoising,
    Filling,
    Sample,
    measure_denoising,
    measure_filling,
    refining_mix,
)
from ddw.reporting.project import Fitted
from ddw.reporting.subjects import Subject

_BLOCK_EDGE = 64
_SMALLEST_EDGE = 16
_MOST_BLOCKS = 16
_FEW_CUBES = 16
_MANY_EPOCHS = 100

_NO_HALVES = "this tomogram has no halves, so there is no independent data to compare with"


@dataclass(frozen=True)
class Assessment:
    """Where a measure is missing, the text beside it says why."""

    denoising: dict[str, Denoising] = field(default_factory=dict)  # by input; as refined first
    why_no_denoising: str = ""
    filling: Filling | None = None
    why_no_filling: str = ""
    fitted_on: bool | None = None  # None: not known
    on_fitting_cubes: float | None = None  # the wedge's score there, after a long fit on a few
    standings: list[Standing] = field(default_factory=list)  # the model's own, then its rivals'

    @classmethod
    def impossible(cls, why: str) -> "Assessment":
        return cls(why_no_denoising=why, why_no_filling=why)


@dataclass(frozen=True)
class Assessor:
    fitted: Fitted
    model: Model
    rivals: Sequence[tuple[Rival, Model]]

    def assess(self, subject: Subject, with_rivals: bool) -> Assessment:
        """The rivals are also tested, whatever `with_rivals` is, if the fit saw the tomogram."""
        if subject.pair.single:
            return Assessment.impossible(_NO_HALVES)
        if min(subject.pair.shape) < _SMALLEST_EDGE:
            return Assessment.impossible(f"this tomogram is under {_SMALLEST_EDGE} voxels thick")
        edge, count = self._blocks()
        cubes = self.fitted.cubes
        traced = bool(cubes and cubes.manifest)
        anywhere = subject.anywhere(edge, count)
        unseen = subject.unseen(edge, count) if subject.footprint else anywhere
        if cubes and not traced:
            unseen = Sample([], anywhere.wedge, anywhere.ctf)
        why_no_denoising = self._why_not_held_out(subject, unseen)
        filling = measure_filling(self.model, anywhere) if anywhere.wedge else None
        compared = self.rivals and (with_rivals or subject.footprint)
        return Assessment(
            {} if why_no_denoising else self._denoising(unseen),
            why_no_denoising,
            filling,
            "" if filling else "the missing wedge is not known. Give --tilt-range when refining",
            subject.footprint is not None if traced else None,
            self._on_fitting_cubes(subject, filling, count) if filling else None,
            self._standings(anywhere, unseen, filling) if compared and filling else [],
        )

    def _denoising(self, unseen: Sample) -> dict[str, Denoising]:
        mix = refining_mix(self.model)
        mixes = ({"both_halves": mix} if mix < 1 else {}) | {"one_half": 1.0}
        return {name: measure_denoising(self.model, unseen, x) for name, x in mixes.items()}

    def _blocks(self) -> tuple[int, int]:
        """Their edge and number. The paper's network is slow, and normalizes over what it sees."""
        size = self.model.card.subtomo_size or _BLOCK_EDGE
        paper = self.model.card.recipe == "paper"
        edge = max(size, _BLOCK_EDGE // 2 if paper else _BLOCK_EDGE)
        voxels = 2**23 if self.model.device.type == "cuda" else 2**18 if paper else 2**20
        return edge, min(max(voxels // edge**3, 1), _MOST_BLOCKS)

    def _why_not_held_out(self, subject: Subject, unseen: Sample) -> str:
        cubes = self.fitted.cubes
        if cubes is None:
            own = self.fitted.version is not None
            return "the fit's cubes are gone, so it is not known what it saw" if own else ""
        if cubes.manifest is None:
            return "the cubes have no manifest, so it is not known what the fit saw"
        if subject.footprint and cubes.manifest.val_split != "region":
            return (
                "validation cubes were drawn at random, and may overlap fitting cubes. "
                "Give prepare-data --val-split region"
            )
        return "" if unseen.blocks else "the fitting cubes leave no part of this tomogram unseen"

    def _on_fitting_cubes(self, subject: Subject, anywhere: Filling, count: int) -> float | None:
        """With many cubes, a sample of them would differ from the rest by its specimen alone."""
        cubes = self.fitted.cubes
        few = cubes and cubes.counts["fitting"] <= _FEW_CUBES
        if not (few and self.fitted.checkpoint.epoch >= _MANY_EPOCHS and subject.footprint):
            return None
        filling = measure_filling(self.model, subject.fitting_cubes(count))
        return filling.score_over(anywhere.tally.informative)

    def _standings(self, anywhere: Sample, unseen: Sample, filling: Filling) -> list[Standing]:
        if not filling.tally.shared:
            return []
        held_out = bool(unseen.blocks and self.fitted.cubes)
        own = Standing(
            self.fitted.location,
            self.fitted.checkpoint.step,
            Skill(measure_denoising(self.model, anywhere).score(), filling.score),
            Skill.of(self.model, unseen) if held_out else None,
        )
        return [own] + [
            Standing(
                rival.location,
                rival.checkpoint.step,
                Skill.of(model, anywhere) if rival.sets_trend else None,
                Skill.of(model, unseen) if held_out else None,
            )
            for rival, model in self.rivals
        ]
