"""The dictionaries that `inspect` and `report` return. Both are also written as JSON."""

from typing import Any, Literal, TypedDict

VerdictKind = Literal["fine", "denoising_only", "unsupported"]


class UsedFact(TypedDict):
    """Such as "voltage", "200 kV" and "from TS_1.xml"."""

    name: str
    value: str
    source: str


class InspectedTomogram(TypedDict):
    """None stands for what the data cannot tell."""

    name: str
    files: list[str]
    shape: list[int]
    voxel_size: float | None
    beam_axis: str | None
    tilt_axis: str | None
    tilt_min: float | None
    tilt_max: float | None
    stated_tilts: list[float] | None
    correlation: float | None
    halves_share_signal: bool | None
    signal_down_to_angstrom: float | None
    suggested_binning: int | None
    judgement: str
    facts: list[UsedFact]


class Inspection(InspectedTomogram):
    """The first tomogram's findings are at the top level, and every one's under `tomograms`."""

    tomograms: list[InspectedTomogram]
    skipped: list[dict[str, str]]
    table: list[dict[str, Any]]  # the rows of tomograms.csv
    settings: dict[str, Any]
    disk_bytes: int
    memory_bytes: int


class Report(TypedDict):
    """docs/report.md describes each key."""

    ddw_report_format: int
    verdict: VerdictKind
    checked: bool
    headline: str
    reason: str
    notes: list[str]
    tomograms: list[dict[str, Any]]
    fit: dict[str, Any]
    methods: str
    citations: list[str]
    versions: dict[str, str]
    written: str
    seconds: float
