"""The content of report.json. The page shows the same, with pictures."""

import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from ddw.inference.evidence import AGREEING
from ddw.inference.tally import shell_count, shell_frequencies
from ddw.reporting.assessment import Assessment
from ddw.reporting.cases import Listing
from ddw.reporting.comparison import CheckpointScores
from ddw.reporting.fit import Fitted
from ddw.reporting.methods import citations, methods
from ddw.reporting.verdict import Verdict, doubt
from ddw.returns import Report
from ddw.version import VERSION

REPORT_FORMAT = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class Section:
    """All that was found of a tomogram. One that cannot be read has only the first two."""

    listing: Listing
    assessment: Assessment
    shape: Sequence[int] | None = None
    pictures: Json | None = None
    disagreement_map: str | None = None

    @property
    def trust(self) -> tuple[bool, float]:
        """Sorts the doubtful first, and then by the wedge's score."""
        filling = self.assessment.filling
        return doubt(self.assessment) is None, filling.score if filling else -1.0


def compose(
    verdict: Verdict,
    fitted: Fitted,
    compared: Sequence[CheckpointScores],
    entries: Sequence[Section],
    seconds: float,
) -> Report:
    packages = ("torch", "pytorch-lightning", "numpy")
    paragraph = methods(fitted, [entry.listing for entry in entries])
    return {
        "ddw_report_format": REPORT_FORMAT,
        "verdict": verdict.kind,
        "checked": verdict.checked,
        "headline": verdict.headline,
        "reason": verdict.reason,
        "better_checkpoint": verdict.better_checkpoint,
        "notes": _notes(fitted, entries),
        "shell_frequencies": _frequencies(entries[0].listing.voxel_size if entries else 0.0),
        "tomograms": [_tomogram(entry) for entry in entries],
        "fit": _fit(fitted, compared),
        "methods": paragraph,
        "citations": citations(paragraph),
        "versions": {"ddw": VERSION, "python": platform.python_version()}
        | {name: metadata.version(name) for name in packages},
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": seconds,
    }


def _frequencies(voxel_size: float) -> list[float]:
    return shell_frequencies(shell_count(voxel_size))


def _notes(fitted: Fitted, entries: Sequence[Section]) -> list[str]:
    notes = []
    results = [entry.listing.result for entry in entries if entry.listing.result]
    if entries and not results:
        notes.append("Nothing is refined yet. The pictures show what the model gives now.")
    if stale := sum(r.checkpoint_digest != fitted.checkpoint.digest for r in results):
        notes.append(
            f"{stale} tomogram(s) were refined with another checkpoint than the one measured here, "
            "so their pictures and their scores are of different models."
        )
    if any(r.choices.keys() & {"fill_wedge", "strength", "invert_contrast"} for r in results):
        notes.append(
            "The pictures show the results as you chose them (see Methods). The scores are of the "
            "model itself, at full strength and with the wedge filled."
        )
    if fitted.version is None:
        notes.append("The model was not fitted in this project, so its fit's length is not judged.")
    if fitted.version is None and fitted.subtomos is None:
        notes.append(
            "Its subtomograms were not found. The scores assume that it never saw this data."
        )
    return notes


def _tomogram(entry: Section) -> Json:
    listing, found = entry.listing, entry.assessment
    return {
        "name": listing.name,
        "files": listing.files,
        "output": listing.result and listing.result.output,
        "refining_seconds": listing.result and listing.result.seconds,
        "shape": entry.shape and list(entry.shape),
        "axes": str(listing.axes),
        "voxel_size_angstrom": listing.voxel_size or None,
        "tilt_range": listing.wedge and list(listing.wedge.limits),
        "defocus_um": listing.ctf and listing.ctf.defocus_um,
        "facts": listing.facts,
        "fitted_on": found.fitted_on,
        "doubt": doubt(found),
        "split_by_tilt": found.near_the_axis,
        "shell_frequencies": _frequencies(listing.voxel_size),
        "denoising": _denoising(found),
        "wedge": _wedge(found, listing.voxel_size),
        "disagreement_map": entry.disagreement_map,
    }


def _denoising(found: Assessment) -> Json:
    inputs: Json = {
        name: {
            "scores": {predictor: denoising.score(predictor) for predictor in denoising.curves()},
            "by_shell": denoising.curves(),
        }
        for name, denoising in found.denoising.items()
        if denoising.tally.shared
    }
    if not inputs:
        why = found.why_no_denoising or "the halves share no signal where the fit did not see them"
        return {"measured": False, "summary": f"Denoising was not measured: {why}."}
    name, first = next(iter(inputs.items()))
    summary = (
        f"On unseen data, the model recovers {first['scores']['model']:.0%} of the signal from "
        f"{name.replace('_', ' ')}; the best linear filter, {first['scores']['linear_filter']:.0%}."
    )
    if found.near_the_axis:
        summary += " The halves are split by tilt, so they are compared only near the tilt axis."
    return {"measured": True, "summary": summary, "inputs": inputs}


def _wedge(found: Assessment, voxel_size: float) -> Json:
    filling = found.filling
    if filling is None or not filling.tally.shared:
        why = found.why_no_filling or "the halves share no signal"
        return {"measured": False, "summary": f"Wedge filling was not measured: {why}."}
    voxels = filling.limit and 1 / filling.limit
    angstrom = voxels * voxel_size if voxels and voxel_size else None
    score = f"{filling.score:.2f} ± {max(filling.error, 0.01):.2f}"
    summary = (
        f"The filled wedge correlates at {score} with the data, and does not clearly "
        f"reach {AGREEING} at any resolution: take what was filled in as a guess."
    )
    if voxels:
        size = f"{angstrom:.0f} Å" if angstrom else f"{voxels:.1f} voxels"
        summary = f"The filled wedge agrees with the data down to {size} (score {score})."
    if not found.filling_held_out:
        summary += " The fit may have seen the blocks of this test, which flatters it."
    return {
        "measured": True,
        "summary": summary,
        "score": filling.score,
        "score_error": filling.error,
        "on_unseen_data": found.filling_held_out,
        "score_on_fitting_cubes": found.on_fitting_subtomos,
        "agrees_down_to_angstrom": angstrom,
        "agrees_down_to_voxels": voxels,
        "by_shell": filling.curve(),
    }


def _fit(fitted: Fitted, compared: Sequence[CheckpointScores]) -> Json:
    checkpoint, history = fitted.checkpoint, fitted.history
    plan = checkpoint.fit.plan.model_dump(mode="json") if checkpoint.fit else {}
    updates = [row["step"] for row in history[1:] if "normalization/loc" in row]
    return {
        "checkpoint": fitted.location,
        "finished": fitted.finished,
        "epochs": checkpoint.epoch,
        "steps": checkpoint.step,
        "seconds": checkpoint.fit and checkpoint.fit.state.seconds,
        "cubes": fitted.subtomos and dict(fitted.subtomos.counts),
        "settings": checkpoint.card.model_dump(mode="json")
        | {name: value for name, value in plan.items() if name != "card"},
        "losses": {
            name: [[row["step"], row[name]] for row in history if name in row]
            for name in ("fitting_loss", "val_loss")
        },
        "wedge_updates": sorted(set(updates)),
        "compared": [asdict(scored) for scored in compared],
    }
