"""What `ddw run` chose for a project's fit, so that a later run can keep that fit."""

from typing import Any, Literal

from pydantic import Field

from ddw.storage.versioned import Record

Options = dict[str, Any]


class RunRecord(Record):
    """Version 1 ends at `fitted`; its config.yaml and its manifest hold the rest."""

    format_key = "ddw_run_format"
    remedy = "`ddw run` makes it anew from the project's other files."

    ddw_run_format: int = 3
    device: Literal["cpu", "cuda"]
    fit_on: int
    fitted: list[str] = Field(default_factory=list)  # the first file of each tomogram
    halves: Options = Field(default_factory=dict)  # these three are options, as in config.yaml
    cutting: Options = Field(default_factory=dict)
    fitting: Options = Field(default_factory=dict)
    stated: Options = Field(default_factory=dict)  # what the user said of the tomograms
    masks: list[str] = Field(default_factory=list)  # within the project's masks, or absolute
    mask_digests: list[str] = Field(default_factory=list)
    manifest: Options | None = None  # a copy, since the subtomograms may be wiped
    logdir: str | None = None  # if one was given; relative to the project if it lies in it
    version: str | None = None  # the fit's folder in the logs, once the fit has ended
