"""report: the ranks share the tomograms, and rank 0 writes report.json and report.html."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError
from ddw.events import Progress, note, warn
from ddw.layout import Project
from ddw.models.model import Model, memory_advice
from ddw.project.reports import require_own_report
from ddw.project.results import Result, read_results
from ddw.project.table import ranked, result_key, tally, update_table
from ddw.reporting.assessment import Assessment, assess
from ddw.reporting.document import Section, compose
from ddw.reporting.fit import Fitted, find_fit, read_config
from ddw.reporting.pictures import Detail, draw
from ddw.reporting.rendering import render
from ddw.reporting.verdict import judge
from ddw.returns import Report
from ddw.settings.workflows import ReportSettings
from ddw.storage.atomic import check_space, write_file
from ddw.storage.remote import absolute
from ddw.tomograms.opening import reopen
from ddw.tomograms.record import TomogramRecord
from ddw.tomograms.tomogram import Tomogram


def report(settings: ReportSettings, world: World, known: Sequence[Tomogram] = ()) -> Report:
    """Returns the content of report.json. `known` are those that earlier stages have measured."""
    began, project = time.monotonic(), Project(Path(settings.project_dir))
    fitted, listed, others = world.on_rank_zero(lambda: _find(settings, project))
    model = fitted.checkpoint.model().placed(world.device, settings.precision).eval()
    opened = {(*map(absolute, one.files), one.view): one for one in known}
    detail = Detail.for_count(len(listed))

    def section(index: int) -> Section:
        """A tomogram that cannot be read is listed as such, and stops no other."""
        progress.show(index / len(listed))
        record, result = listed[index]
        try:
            tomogram = opened.get((*record.files, record.view))
            tomogram = tomogram or reopen(record, settings.staging_dir)
            return _examined(tomogram, record, result, model, fitted, detail)
        except (InputError, SettingsError) as error:
            warn(f"The report cannot test {record.short_name}: {error}")
            found = Assessment(why_not=str(error).removesuffix("."))
            return Section(record, result, found, judge(found, fitted))

    with Progress("Reporting") as progress:
        sections = world.map_partitioned(range(len(listed)), section)
    return world.on_rank_zero(lambda: _write(project, fitted, sections, others, began))


def _find(
    settings: ReportSettings, project: Project
) -> tuple[Fitted, list[tuple[TomogramRecord, Result | None]], list[Result]]:
    """The model, its results or else the tomograms of its fit, and the results of other models."""
    if not project.root.is_dir():
        raise InputError(f"{project.root} is not a folder. Check --project-dir.")
    results = read_results(project)
    fitted = find_fit(settings, results)
    check_space(project.root, 0, "the report")
    require_own_report(project)
    own = [one for one in results if one.checkpoint_digest == fitted.checkpoint.digest]
    manifest = fitted.subtomos and fitted.subtomos.manifest
    records = [one.tomogram for one in results] or (manifest.tomograms if manifest else [])
    listed: list[tuple[TomogramRecord, Result | None]] = [(one.tomogram, one) for one in own]
    return fitted, listed or [(one, None) for one in records], [r for r in results if r not in own]


def _examined(
    tomogram: Tomogram,
    record: TomogramRecord,
    result: Result | None,
    model: Model,
    fitted: Fitted,
    detail: Detail,
) -> Section:
    tomogram = tomogram.measured()
    if "voxels" in record.changes_in(tomogram):
        raise InputError(f"{tomogram.name} has changed since it was used. Restore it again.")
    wedge = record.wedge or (None if result else model.card.wedge)
    tomogram = replace(tomogram, stated_wedge=wedge)
    fix = f"To test the model on {record.short_name}, free it or run `ddw report` on another"
    with memory_advice(model.device, fix):
        found, pictures = assess(tomogram, model, fitted), draw(tomogram, result, model, detail)
    measured = {"slab": tomogram.slab, "scale": tomogram.scale, "beads": tomogram.statistics.beads}
    record = record.model_copy(update={"shape": tomogram.shape, "wedge": wedge, **measured})
    verdict = judge(found, fitted, fills_wedge=not (result and "fill_wedge" in result.choices))
    return Section(record, result, found, verdict, pictures)


def _write(
    project: Project, fitted: Fitted, sections: list[Section], others: list[Result], began: float
) -> Report:
    sections = sorted(sections, key=lambda section: section.verdict.rank)
    document = compose(fitted, sections, others, time.monotonic() - began)
    pictures = [section.pictures for section in sections]
    rows = update_table(project, tested={result_key(s.result): s.row for s in sections if s.result})
    previews = {section.name: section.row for section in sections if not section.result}
    rows = ranked([*previews.values()]) + [r for r in rows if r.result or r.name not in previews]
    page = render(document, rows, pictures, project.root, read_config(project))
    write_file(project.report_page, page)
    write_file(project.report_json, json.dumps(document, indent=1, allow_nan=False).encode())

    (note if document["verdict"] == "fine" else warn)(
        f"{document['headline']}. {document['reason']}"
    )
    for caveat in document["notes"]:
        note(caveat)
    if len(rows) > 1:
        note(f"{project.table.name} and the report rank {len(rows)} tomograms: {tally(rows)}.")
    note(f"The report is {project.report_page}")
    return document
