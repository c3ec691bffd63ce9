"""What `ddw run` chose for a project's fit, so that a later run can keep that fit."""

from typing import Any, Literal

from pydantic import Field

from ddw.storage.versioned import Record

Options = dict[str, Any]


class RunRecord(Record):
    """Version 1 ends at `fitted`; its config.yaml and its manifest hold the rest."""

    format_key = "ddw_run_format"
    remedy = "Going by the project's config.yaml instead."

    ddw_run_format: int = 2
    device: Literal["cpu", "cuda"]
    fit_on: int
    fitted: list[str] = Field(default_factory=list)  # the first file of each tomogram
    halves: Options = Field(default_factory=dict)  # these three are options, as in config.yaml
    cutting: Options = Field(default_factory=dict)
    fitting: Options = Field(default_factory=dict)
    masks: list[str] = Field(default_factory=list)  # their files' names
    origins: list[Options] = Field(default_factory=list)  # as in the manifest, which may be wiped
