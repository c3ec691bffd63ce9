"""report: the ranks share the tomograms, and the leader writes report.json and report.html."""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ddw.console import Progress, note, warn
from ddw.errors import InputError
from ddw.inference.checkpoint import Checkpoint
from ddw.inference.memory import Allowance
from ddw.inference.model import Model, memory_advice
from ddw.inference.results import read_results
from ddw.parallel.team import Team
from ddw.reporting.assessment import Assessment, Assessor
from ddw.reporting.course import Rival, find_rivals, pooled
from ddw.reporting.disagreement import write_disagreement
from ddw.reporting.document import Entry, Json, compose
from ddw.reporting.pictures import Detail, draw
from ddw.reporting.project import Fitted, find_fit, read_config
from ddw.reporting.rendering import render
from ddw.reporting.subjects import Listing, Subject, list_tomograms
from ddw.reporting.verdict import judge
from ddw.settings.workflows import ReportSettings
from ddw.storage.atomic import check_space, write_file

_SUMMARIZED = 3  # with more tomograms than this, the terminal gets only the verdict


def report(settings: ReportSettings, team: Team) -> Json:
    """Returns the content of report.json."""
    began, project = time.monotonic(), Path(settings.project_dir)
    fitted, rivals, listings = team.lead(lambda: _find(settings))

    def placed(checkpoint: Checkpoint) -> Model:
        return checkpoint.model().placed(team.device, settings.precision).eval()

    assessor = Assessor(
        fitted,
        placed(fitted.checkpoint),
        [(rival, placed(rival.checkpoint)) for rival in rivals],
    )
    examiner = _Examiner(settings, assessor, Detail.for_count(len(listings)), Allowance.of(team))
    with Progress("Reporting") as progress:

        def examine(index: int) -> Entry:
            progress.show(index / len(listings))
            return examiner.entry(listings[index], with_rivals=index == 0)

        entries = team.spread(range(len(listings)), examine)
    return team.lead(lambda: _write(project, fitted, entries, began))


def _find(settings: ReportSettings) -> tuple[Fitted, list[Rival], list[Listing]]:
    project = Path(settings.project_dir)
    if not project.is_dir():
        raise InputError(f"{project} is not a folder. Check --project-dir.")
    results = read_results(project)
    fitted = find_fit(settings, results)
    check_space(project, 0, "the report")
    return fitted, find_rivals(fitted), list_tomograms(results, fitted)


@dataclass(frozen=True)
class _Examiner:
    settings: ReportSettings
    assessor: Assessor
    detail: Detail
    allowance: Allowance

    def entry(self, listing: Listing, with_rivals: bool) -> Entry:
        """A tomogram that cannot be read is listed as such, and stops no other."""
        fix = f"To test the model on {listing.name}, free it or run `ddw report` on another"
        try:
            with memory_advice(self.assessor.model.device, fix):
                return self._examined(listing, with_rivals)
        except InputError as error:
            warn(f"The report leaves out {listing.name}: {error}")
            return Entry(listing, Assessment.impossible(str(error).removesuffix(".")))

    def _examined(self, listing: Listing, with_rivals: bool) -> Entry:
        project, model = Path(self.settings.project_dir), self.assessor.model
        cubes = self.assessor.fitted.cubes
        subject = Subject.open(listing, cubes, self.settings.staging_dir)
        pair = subject.pair
        entry = Entry(
            listing,
            self.assessor.assess(subject, with_rivals),
            pair.shape,
            draw(subject, model, self.detail),
        )
        if not self.settings.disagreement_map:
            return entry
        if pair.single or (model.card.recipe == "paper" and pair.wedge is None):
            warn(f"{listing.name} gets no disagreement map: {entry.assessment.why_no_filling}.")
            return entry
        path = write_disagreement(pair, model, self.allowance, project / "disagreement")
        return replace(entry, disagreement_map=str(path))


def _write(project: Path, fitted: Fitted, entries: list[Entry], began: float) -> Json:
    entries = sorted(entries, key=lambda entry: entry.trust)
    assessments = [entry.assessment for entry in entries]
    course = pooled([found.standings for found in assessments])
    verdict = judge(fitted, assessments, course)
    document = compose(verdict, fitted, course, entries)
    document["seconds"] = time.monotonic() - began
    page = render(document, [entry.pictures for entry in entries], project, read_config(project))
    write_file(project / "report.html", page)
    write_file(project / "report.json", json.dumps(document, indent=1, allow_nan=False).encode())

    (note if verdict.kind == "fine" else warn)(f"{verdict.headline}. {verdict.reason}")
    for caveat in document["notes"]:
        warn(caveat)
    summarized = verdict.checked and len(entries) <= _SUMMARIZED
    for tomogram in document["tomograms"] if summarized else []:
        summaries = (tomogram[part]["summary"] for part in ("wedge", "denoising"))
        note(f"{tomogram['name']}: {' '.join(summaries)}")
    note(f"The report is {project / 'report.html'}")
    return document
