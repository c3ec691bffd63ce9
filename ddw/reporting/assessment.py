"""What can be measured on one tomogram, and why the rest cannot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddw.inference.evidence import (
    Blocks,
    Denoising,
    Filling,
    measure_denoising,
    measure_filling,
)
from ddw.inference.tally import SIGNIFICANT
from ddw.models.model import Model
from ddw.reporting.cases import Case
from ddw.reporting.comparison import CheckpointScores, OtherCheckpoint, Scores
from ddw.reporting.fit import Fitted
from ddw.tomograms.acquisition import differ_in_voxel_size

_BLOCK_ANGSTROM = 640.0
_BLOCK_EDGES = 48, 96  # voxels, at least and at most
_SMALLEST_EDGE = 16
_MOST_BLOCKS = 16
_COMPARED_BLOCKS = 4
_FEW_SUBTOMOS = 16
_MANY_EPOCHS = 100
_CLEARLY_BETTER = 0.05  # in the sum of the denoising and wedge scores
COARSE_ANGSTROM = 120.0
_NEARLY = 0.9
_LEAST_FILLING = 0.1  # the wedge score of a model that has learned to fill anything

_NO_HALVES = "this tomogram has no halves, so there is no independent data to compare with"


@dataclass(frozen=True)
class Assessment:
    """Where a measure is missing, the text beside it says why."""

    denoising: dict[str, Denoising] = field(default_factory=dict)  # by input; as refined first
    why_no_denoising: str = ""
    filling: Filling | None = None
    why_no_filling: str = ""
    fitted_on: bool | None = None  # None: not known
    on_fitting_subtomos: float | None = None  # the wedge's score there, after a long fit on a few
    compared: list[CheckpointScores] = field(
        default_factory=list
    )  # the model's own, then the others'
    filling_held_out: bool = False  # whether the fit never saw the blocks that gave `filling`
    judged: Denoising | None = None  # on unseen blocks if they hold signal, or else on any
    likely_cause: str = ""  # of a poor score
    near_the_axis: bool = False  # whether the halves could be compared only there
    coarse_holds: bool = False  # whether both tests support what is coarser than `COARSE_ANGSTROM`

    @property
    def loses_to_a_filter(self) -> bool:
        """In the whole percents that the report shows."""
        test = self.judged
        return bool(test and round(100 * test.score()) < round(100 * test.score("linear_filter")))

    @property
    def fills_poorly(self) -> bool:
        test = self.filling
        return bool(test and test.tally.shared and test.score + test.error < _LEAST_FILLING)

    @classmethod
    def impossible(cls, why: str) -> "Assessment":
        return cls(why_no_denoising=why, why_no_filling=why)


@dataclass(frozen=True)
class Assessor:
    fitted: Fitted
    model: Model
    others: Sequence[tuple[OtherCheckpoint, Model]]

    def assess(self, case: Case, with_others: bool) -> Assessment:
        """The other checkpoints are tested `with_others`, or if the fit saw the tomogram."""
        if case.tomogram.single:
            return Assessment.impossible(_NO_HALVES)
        if min(case.tomogram.shape) < _SMALLEST_EDGE:
            return Assessment.impossible(f"this tomogram is under {_SMALLEST_EDGE} voxels thick")
        edge, count = self._blocks(case)
        subtomos = self.fitted.subtomos
        traced = bool(subtomos and subtomos.manifest)
        anywhere = case.anywhere(edge, count)
        unseen = case.unseen(edge, count) if case.footprint else anywhere
        if subtomos and not traced:
            unseen = replace(anywhere, blocks=[])
        why_no_denoising = self._why_not_held_out(case, unseen)
        denoising = {} if why_no_denoising else self._denoising(unseen)
        as_refined = next(iter(denoising.values()), None)
        filling, held_out = None, bool(as_refined and as_refined.tally.shared)
        if anywhere.wedge and held_out:
            filling = measure_filling(self.model, unseen)
            held_out = bool(filling.tally.shared)
        if anywhere.wedge and not held_out:
            filling = measure_filling(self.model, anywhere)
        if not (as_refined and as_refined.tally.shared):
            as_refined = measure_denoising(self.model, anywhere)
        compared = self.others and (with_others or case.footprint)
        found = Assessment(
            denoising,
            why_no_denoising,
            filling,
            "" if filling else "the missing wedge is not known. Give --tilt-range when refining",
            case.footprint is not None if traced else None,
            self._on_fitting_subtomos(case, count) if filling else None,
            self._compared(anywhere, unseen)
            if compared and filling and filling.tally.shared
            else [],
            held_out,
            as_refined,
            near_the_axis=case.reach < math.inf,
            coarse_holds=_coarse_holds(as_refined, filling, case.tomogram.angstrom_per_voxel),
        )
        if (found.loses_to_a_filter or found.fills_poorly) and not case.footprint:
            return replace(found, likely_cause=self._likely_cause(case, anywhere, found))
        return found

    def _denoising(self, unseen: Blocks) -> dict[str, Denoising]:
        mix = self.model.test_mix
        mixes = ({"both_halves": mix} if mix < 1 else {}) | {"one_half": 1.0}
        return {name: measure_denoising(self.model, unseen, x) for name, x in mixes.items()}

    def _blocks(self, case: Case) -> tuple[int, int]:
        """Their edge and number."""
        wanted = 8 * round(_BLOCK_ANGSTROM / case.tomogram.angstrom_per_voxel / 8)
        edge = case.model.test_edge(min(max(wanted, _BLOCK_EDGES[0]), _BLOCK_EDGES[1]))
        voxels = 2**23 if self.model.device.type == "cuda" else case.model.tested_voxels
        return edge, min(max(voxels // edge**3, 1), _MOST_BLOCKS)

    def _likely_cause(self, case: Case, blocks: Blocks, own: Assessment) -> str:
        """Of a poor score, with what to try; empty if the tomogram is like the fitted ones."""
        assert own.judged is not None
        inverted = replace(blocks, blocks=[-block for block in blocks.blocks])
        gain = measure_denoising(self.model, inverted).score() - own.judged.score()
        if own.filling:
            gain += measure_filling(self.model, inverted).score - own.filling.score
        if gain > _CLEARLY_BETTER:
            return (
                "Its contrast seems to be inverted against that of the fitted data. Invert it, or "
                "fit on it."
            )
        sizes = case.tomogram.voxel_size, self.model.card.voxel_size
        if differ_in_voxel_size(list(sizes)):
            return (
                f"Its voxels are {sizes[0]:g} Å, and those of the fitted data {sizes[1]:g} Å. "
                "Resample it, or fit on it."
            )
        return ""

    def _why_not_held_out(self, case: Case, unseen: Blocks) -> str:
        subtomos = self.fitted.subtomos
        if subtomos is None:
            own = self.fitted.version is not None
            return "the fit's subtomograms are gone, so it is not known what it saw" if own else ""
        if subtomos.manifest is None:
            return "the subtomograms have no manifest, so it is not known what the fit saw"
        if case.footprint and subtomos.manifest.val_split != "region":
            return (
                "validation subtomograms were drawn at random, and may overlap the fitting ones. "
                "Give prepare-data --val-split region"
            )
        return (
            ""
            if unseen.blocks
            else "the fitting subtomograms leave no part of this tomogram unseen"
        )

    def _on_fitting_subtomos(self, case: Case, count: int) -> float | None:
        """With many, a sample of them would differ from the rest by its specimen alone."""
        subtomos = self.fitted.subtomos
        few = subtomos and subtomos.counts["fitting"] <= _FEW_SUBTOMOS
        if not (few and self.fitted.checkpoint.epoch >= _MANY_EPOCHS and case.footprint):
            return None
        return measure_filling(self.model, case.fitting_subtomos(count)).score

    def _compared(self, anywhere: Blocks, unseen: Blocks) -> list[CheckpointScores]:
        held_out = bool(unseen.blocks and self.fitted.subtomos)
        anywhere, unseen = (
            replace(own, blocks=own.blocks[:_COMPARED_BLOCKS]) for own in (anywhere, unseen)
        )
        own = OtherCheckpoint(self.fitted.location, self.fitted.checkpoint, sets_trend=True)
        return [
            CheckpointScores(
                other.location,
                other.checkpoint.step,
                Scores.of(model, anywhere) if other.sets_trend else None,
                Scores.of(model, unseen) if held_out else None,
            )
            for other, model in [(own, self.model), *self.others]
        ]


def _coarse_holds(denoising: Denoising, filling: Filling | None, voxel_size: float) -> bool:
    """In a thick cell most fine signal is texture, which a filter keeps and a model removes."""
    fills = filling is None or filling.score > SIGNIFICANT * filling.error
    return fills and denoising.against_the_filter(voxel_size / COARSE_ANGSTROM) >= _NEARLY
