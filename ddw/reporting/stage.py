"""report: the ranks share the tomograms, and rank 0 writes report.json and report.html."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import Progress, note, warn
from ddw.layout import Project
from ddw.models.model import Model, memory_advice
from ddw.project.results import read_results
from ddw.reporting.assessment import Assessment, Assessor
from ddw.reporting.cases import Case, Listing, list_tomograms
from ddw.reporting.comparison import OtherCheckpoint, find_other_checkpoints, pooled
from ddw.reporting.document import Section, compose
from ddw.reporting.fit import Fitted, find_fit, read_config
from ddw.reporting.pictures import draw
from ddw.reporting.rendering import render
from ddw.reporting.verdict import judge
from ddw.returns import Report
from ddw.settings.workflows import ReportSettings
from ddw.storage.atomic import check_space, write_file
from ddw.storage.remote import absolute
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.slicing import Detail

_SUMMARIZED = 3  # with more tomograms than this, the terminal gets only the verdict


def report(settings: ReportSettings, world: World, known: Sequence[Tomogram] = ()) -> Report:
    """Returns the content of report.json. `known` are records that earlier stages have made."""
    began, project = time.monotonic(), Project(Path(settings.project_dir))
    fitted, others, listings = world.on_rank_zero(lambda: _find(settings))

    def placed(checkpoint: Checkpoint) -> Model:
        return checkpoint.model().placed(world.device, settings.precision).eval()

    assessor = Assessor(
        fitted,
        placed(fitted.checkpoint),
        [(other, placed(other.checkpoint)) for other in others],
    )
    by_files = {tuple(map(absolute, tomogram.files)): tomogram for tomogram in known}
    examiner = _Examiner(settings, by_files, assessor, Detail.for_count(len(listings)))
    with Progress("Reporting") as progress:

        def examine(index: int) -> Section:
            progress.show(index / len(listings))
            return examiner.entry(listings[index], with_others=index == 0)

        entries = world.map_partitioned(range(len(listings)), examine)
    return world.on_rank_zero(lambda: _write(project, fitted, entries, began))


def _find(settings: ReportSettings) -> tuple[Fitted, list[OtherCheckpoint], list[Listing]]:
    project = Path(settings.project_dir)
    if not project.is_dir():
        raise InputError(f"{project} is not a folder. Check --project-dir.")
    results = read_results(Project(project))
    fitted = find_fit(settings, results)
    check_space(project, 0, "the report")
    return fitted, find_other_checkpoints(fitted), list_tomograms(results, fitted)


@dataclass(frozen=True)
class _Examiner:
    settings: ReportSettings
    known: Mapping[tuple[str, ...], Tomogram]
    assessor: Assessor
    detail: Detail

    def entry(self, listing: Listing, with_others: bool) -> Section:
        """A tomogram that cannot be read is listed as such, and stops no other."""
        fix = f"To test the model on {listing.name}, free it or run `ddw report` on another"
        try:
            with memory_advice(self.assessor.model.device, fix):
                return self._examined(listing, with_others)
        except InputError as error:
            warn(f"The report leaves out {listing.name}: {error}")
            return Section(listing, Assessment.impossible(str(error).removesuffix(".")))

    def _examined(self, listing: Listing, with_others: bool) -> Section:
        model = self.assessor.model
        known = self.known.get(tuple(listing.files))
        case = Case.open(
            listing, known, self.assessor.fitted, model, self.settings.staging_dir, self.detail
        )
        tomogram = case.tomogram
        return Section(
            listing,
            self.assessor.assess(case, with_others),
            tomogram.shape,
            draw(case, model, self.detail),
        )


def _write(project: Project, fitted: Fitted, entries: list[Section], began: float) -> Report:
    entries = sorted(entries, key=lambda entry: entry.trust)
    assessments = [entry.assessment for entry in entries]
    compared = pooled([found.compared for found in assessments])
    verdict = judge(fitted, {entry.listing.name: entry.assessment for entry in entries}, compared)
    document = compose(verdict, fitted, compared, entries, time.monotonic() - began)
    page = render(
        document, [entry.pictures for entry in entries], project.root, read_config(project)
    )
    write_file(project.report_page, page)
    write_file(project.report_json, json.dumps(document, indent=1, allow_nan=False).encode())

    (note if verdict.kind == "fine" else warn)(f"{verdict.headline}. {verdict.reason}")
    for caveat in document["notes"]:
        warn(caveat)
    summarized = verdict.checked and len(entries) <= _SUMMARIZED
    for tomogram in document["tomograms"] if summarized else []:
        summaries = (tomogram[part]["summary"] for part in ("wedge", "denoising"))
        note(f"{tomogram['name']}: {' '.join(summaries)}")
    note(f"The report is {project.report_page}")
    return document
