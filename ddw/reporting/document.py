"""The content of report.json. The page shows the same, with pictures."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import Any

from ddw.inference.evidence import Evidence, shell_frequencies
from ddw.project.results import Result
from ddw.project.table import Row, Status
from ddw.reporting.assessment import Assessment
from ddw.reporting.fit import Fitted
from ddw.reporting.methods import GAINED_NOTHING, citations, methods
from ddw.reporting.verdict import (
    Verdict,
    denoises,
    denoising_sentence,
    fills,
    judge_all,
    wedge_sentence,
)
from ddw.returns import Report
from ddw.storage.migrations import REPORT
from ddw.tomograms.facts import used_facts
from ddw.tomograms.record import TomogramRecord
from ddw.version import VERSION

Json = dict[str, Any]

AGREEING = 0.5  # the usual limit for a shell correlation against a noise-free reference

_STATUSES: dict[str, Status] = {
    "fine": "supported",
    "denoising_only": "denoising only",
    "unsupported": "not supported",
}


@dataclass(frozen=True)
class Section:
    """One tomogram of the report. It has no `result` until it is refined."""

    tomogram: TomogramRecord
    result: Result | None
    assessment: Assessment
    verdict: Verdict
    pictures: Json | None = None

    @property
    def name(self) -> str:
        return Path(self.result.output).name if self.result else self.tomogram.short_name

    @property
    def row(self) -> Row:
        found, verdict = self.assessment, self.verdict
        status = _STATUSES[verdict.kind] if found.denoising or found.only_noise else "not tested"
        return Row.of(
            self.tomogram,
            status,
            denoising_score=found.denoising and round(found.denoising.correlation, 3),
            wedge_score=found.filling and round(found.filling.correlation, 3),
            fitted_on=False if found.fitted_on is None and found.unseen else found.fitted_on,
            note="" if status == "supported" else verdict.reason,
        )


def compose(
    fitted: Fitted, sections: Sequence[Section], others: Sequence[Result], seconds: float
) -> Report:
    """`others` are the project's results from other models."""
    verdict = judge_all([(section.tomogram.short_name, section.verdict) for section in sections])
    results = [section.result for section in sections if section.result]
    changes = [section.assessment.changes for section in sections]
    paragraph = methods(fitted, [section.tomogram for section in sections], results, changes)
    return {
        "ddw_report_format": REPORT.version,
        "verdict": verdict.kind,
        "checked": verdict.checked,
        "headline": verdict.headline,
        "reason": verdict.reason,
        "notes": _notes(fitted, results, others),
        "tomograms": [_tomogram(section) for section in sections],
        "fit": _fit(fitted),
        "methods": paragraph,
        "citations": citations(paragraph),
        "versions": {"ddw": VERSION, "python": platform.python_version()}
        | {name: metadata.version(name) for name in ("torch", "pytorch-lightning", "numpy")},
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": seconds,
    }


def _notes(fitted: Fitted, results: Sequence[Result], others: Sequence[Result]) -> list[str]:
    notes = []
    if not results:
        notes.append("Nothing is refined with this model yet. The pictures show what it gives now.")
    if others:
        names = ", ".join(Path(other.output).name for other in others[:3])
        notes.append(f"{len(others)} result(s) of other models are left out, such as {names}.")
    if any(r.choices.keys() & {"fill_wedge", "strength", "invert_contrast"} for r in results):
        notes.append(
            "The pictures show the results as you chose them (see Methods). The scores are of the "
            "model itself, at full strength and with the wedge filled."
        )
    if fitted.gained_nothing:
        notes.append(GAINED_NOTHING)
    if fitted.version is None and fitted.subtomos is None and not fitted.is_general:
        notes.append(
            "The model's subtomograms were not found. The scores assume that it never saw this "
            "data."
        )
    return notes


def _tomogram(section: Section) -> Json:
    record, result, found = section.tomogram, section.result, section.assessment
    return {
        "name": section.name,
        "files": record.files,
        "output": result and result.output,
        "refining_seconds": result and result.seconds,
        "shape": list(record.shape) or None,
        "axes": str(record.axes),
        "voxel_size_angstrom": record.voxel_size or None,
        "tilt_range": record.wedge and list(record.wedge.limits),
        "defocus_um": record.ctf and record.ctf.defocus_um,
        "facts": used_facts(record.voxel_size, record.wedge, record.ctf, record.sources),
        "verdict": section.verdict.kind,
        "checked": section.verdict.checked,
        "headline": section.verdict.headline,
        "doubt": None if section.verdict.kind == "fine" else section.verdict.reason,
        "fitted_on": found.fitted_on,
        "split_by_tilt": found.split_by_tilt,
        "adapted": list(found.changes),
        "tested_voxel_size_angstrom": found.voxel_size or None,
        "shell_frequencies": shell_frequencies(found.voxel_size),
        "denoising": _test(found.denoising, found, denoises(found), denoising_sentence(found)),
        "wedge": _test(found.filling, found, fills(found), wedge_sentence(found)),
    }


def _test(test: Evidence | None, found: Assessment, passed: bool, summary: str) -> Json:
    if not test:
        return {"measured": False, "summary": summary}
    shells = zip(shell_frequencies(found.voxel_size), test.correlations, strict=True)
    runs = groupby(shells, lambda shell: (shell[1] or 0) >= AGREEING)
    finest = next(([*run][-1][0] for agrees, run in runs if agrees), None)
    return {
        "measured": True,
        "summary": summary,
        "passed": passed,
        "on_unseen_data": found.unseen,
        "support": test.support,
        "support_error": test.error,
        "recovered": test.recovered,
        "score": test.correlation,
        "by_shell": test.correlations,
        "agrees_down_to_angstrom": (finest and found.voxel_size / finest) or None,
    }


def _fit(fitted: Fitted) -> Json:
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
    }
