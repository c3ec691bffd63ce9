"""Finding a project's model, the fit that made it, and the subtomograms that it has seen."""

import csv
import io
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ddw.checkpoints.checkpoint import Checkpoint, read_checkpoint
from ddw.checkpoints.state import Row
from ddw.checkpoints.versions import RESUME_STATE, Version, versions
from ddw.errors import InputError
from ddw.formats.text import read_text
from ddw.layout import Project
from ddw.project.config_file import config_file
from ddw.project.results import Result
from ddw.project.run_record import RunRecord
from ddw.settings.workflows import ReportSettings
from ddw.storage.remote import Destination, fetched
from ddw.storage.versioned import DamagedFile
from ddw.subtomos.folder import SubtomoFolder


@dataclass(frozen=True)
class Fitted:
    """`version` is None for a model from elsewhere, and `subtomos` if they are not found."""

    location: str
    checkpoint: Checkpoint
    version: Version | None
    subtomos: SubtomoFolder | None
    history: list[Row]
    finished: bool

    @property
    def is_general(self) -> bool:
        return self.checkpoint.card.recipe == "general"

    @cached_property
    def gained_nothing(self) -> bool:
        """Whether a fit from the general model has ended with that model's weights."""
        return self.finished and self.checkpoint.model().is_as_before_fit

    @property
    def had_a_start(self) -> bool:
        """Whether the fit began with the weights of another."""
        return bool(self.checkpoint.fit and self.checkpoint.fit.plan.had_a_start)

    @property
    def samples(self) -> int | None:
        """That a fit from random weights has seen. None for any other."""
        fit, pretrained = self.checkpoint.fit, self.checkpoint.card.recipe == "adapted"
        return fit.state.samples if fit and not (pretrained or self.had_a_start) else None


def read_config(project: Project) -> str:
    with suppress(InputError):
        return read_text(config_file(project))
    return ""


def find_fit(settings: ReportSettings, results: list[Result]) -> Fitted:
    run = RunRecord.of(project := Project(Path(settings.project_dir)))
    logdir = settings.logdir or (run and run.logs_of(project)) or settings.logs_folder
    logs = Destination.at(logdir, settings.staging_dir)
    fits = list(versions(logs).values())
    newest = next(filter(None, map(_newest_state, fits)), None)
    running = newest is not None and newest.local.name == RESUME_STATE
    given = settings.model_checkpoint_file or (None if running else _used(settings, results))
    if not (location := given or (newest and str(newest))):
        raise InputError(
            f"{logs} holds no checkpoint yet. Wait for the fit's first, check --project-dir and "
            "--logdir, or give --model-checkpoint-file."
        )
    path = newest.local if newest and not given else fetched(location, settings.staging_dir)
    checkpoint = read_checkpoint(path).for_inference()
    version = next((one for one in fits if _made(one, location, checkpoint)), None)
    record = version.record() if version else None
    return Fitted(
        location,
        checkpoint,
        version,
        _subtomos_of(checkpoint, settings, version or _version_around(path)),
        checkpoint.fit.state.history if checkpoint.fit else _logged_history(version),
        record is None or record.final_checkpoint is not None,
    )


def _used(settings: ReportSettings, results: list[Result]) -> str | None:
    """The checkpoint that made the newest result, if it is still there."""
    if not results:
        return None
    result = max(results, key=lambda one: (one.recorded, Path(one.output).stat().st_mtime))
    with suppress(InputError):
        path = fetched(result.checkpoint, settings.staging_dir)
        if read_checkpoint(path).digest == result.checkpoint_digest:
            return result.checkpoint
    return None


def _newest_state(version: Version) -> Destination | None:
    with suppress(DamagedFile):
        if (final := version.final_checkpoint()) and final.retrieve():
            return final
    state = version.folder / RESUME_STATE
    return state if state.retrieve(fresh=True) else None


def _made(version: Version, location: str, checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint lies in the version's folder, or is a copy of its last one."""
    if location.startswith(f"{version.folder}/"):
        return True
    if Path(location).resolve().is_relative_to(version.folder.local.resolve()):
        return True
    with suppress(InputError):
        if (final := version.final_checkpoint()) and final.retrieve():
            return read_checkpoint(final.local).digest == checkpoint.digest
    return False


def _version_around(checkpoint: Path) -> Version | None:
    around = (Version(Destination(folder)) for folder in checkpoint.resolve().parents[:3])
    return next((version for version in around if version.record()), None)


def _subtomos_of(
    checkpoint: Checkpoint, settings: ReportSettings, version: Version | None
) -> SubtomoFolder | None:
    """DeepDeWedge's checkpoints do not name their subtomograms, so the project's are taken."""

    def opened(root: str | Path) -> SubtomoFolder:
        subtomos = SubtomoFolder.open(Path(root))
        if checkpoint.fit and checkpoint.fit.subtomos != subtomos.identity:
            raise InputError(
                f"The model was not fitted on the subtomograms in {root}. Leave out --subtomo-dir."
            )
        return subtomos

    if checkpoint.card.recipe == "general":
        return None
    if settings.subtomo_dir:
        return opened(settings.subtomo_dir)
    with suppress(InputError):
        return opened(Project(Path(settings.project_dir)).subtomos)
    record = version.record() if version else None
    with suppress(InputError):
        return opened(record.subtomo_dir) if record else None
    return None


def _logged_history(version: Version | None) -> list[Row]:
    """DeepDeWedge's metrics.csv, which its ranks may have garbled."""
    rows: list[Row] = []
    if version and (file := version.folder / "metrics.csv").retrieve():
        with suppress(InputError, csv.Error):
            for line in csv.DictReader(io.StringIO(read_text(file.local))):
                with suppress(TypeError, ValueError):
                    rows.append({name: float(value) for name, value in line.items() if value})
    return [row for row in rows if "step" in row and all(map(math.isfinite, row.values()))]
