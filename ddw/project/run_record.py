"""What `ddw run` made the project's fit from, so that a later run can keep that fit."""

from contextlib import suppress
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator

from ddw.events import warn
from ddw.layout import Project
from ddw.project.config_file import config_file
from ddw.settings.groups import Acquisition
from ddw.settings.stages import Fitting
from ddw.settings.workflows import RunSettings
from ddw.storage.migrations import run_from_its_neighbours
from ddw.storage.remote import absolute
from ddw.storage.versioned import DamagedFile, Record
from ddw.subtomos.manifest import Manifest
from ddw.tomograms.record import TomogramRecord

Options = dict[str, Any]

FIT_OPTIONS = set(Fitting.model_fields) - {"verbose"}


def stated_options(settings: RunSettings) -> Options:
    """What a command says of the tomograms, and where it looks for them."""
    names = {*Acquisition.model_fields, "correct_ctf", "fit_only", "mask_files"} - {"verbose"}
    given = settings.model_dump(mode="json", include=names, exclude_unset=True)
    return given | {"even": absolute(settings.even)}


class RunRecord(Record):
    format_key = "ddw_run_format"
    remedy = "`ddw run` makes it anew from the project's other files."

    manifest: Manifest | None = None  # a copy, since the subtomograms may be wiped
    masks: list[str] = Field(default_factory=list)  # within the project's masks, or absolute
    mask_digests: list[str] = Field(default_factory=list)
    halves: Options = Field(default_factory=dict)  # these three are options, as in config.yaml
    cutting: Options = Field(default_factory=dict)
    fitting: Options = Field(default_factory=dict)
    fit_on: int | None = None
    stated: Options = Field(default_factory=dict)  # the `stated_options` so far
    logdir: str | None = None  # if one was given; relative to the project if it lies in it
    version: str | None = None  # the fit's folder in the logs, once the fit has ended

    @field_validator("fitting")
    @classmethod
    def _of_a_fit(cls, options: Options) -> Options:
        return Fitting.model_validate(options).model_dump(exclude_unset=True)

    @classmethod
    def of(cls, project: Project) -> Self | None:
        """None if `ddw run` has made no fit here. One that is damaged or gone is made anew."""
        path, config = project.run_record, config_file(project)
        try:
            if record := cls.read(path):
                return record
            if not (config.is_file() and b"\nfit_model:" in config.read_bytes()):
                return None
            warn(f"{path} is gone. {cls.remedy}")
        except DamagedFile as error:
            warn(str(error))
        for source in (config, None):
            with suppress(ValidationError):
                return cls.model_validate(run_from_its_neighbours(project.root, source))
        return cls()

    def logs_of(self, project: Project) -> str | None:
        """The --logdir that was given, if any."""
        return self.logdir and absolute(self.logdir, project.root)

    @property
    def tomograms(self) -> list[TomogramRecord]:
        """Those that were fitted on, as far as that is known."""
        return self.manifest.tomograms if self.manifest else []
