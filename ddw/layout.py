"""Where everything lies in a project. No other module names these files and folders."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Project:
    root: Path

    def relative(self, location: str) -> str:
        """From the project if it lies in it, so that it follows a copy; otherwise absolute."""
        path, root = Path(location).absolute(), self.root.absolute()
        if "://" in location:
            return location
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    @property
    def subtomos(self) -> Path:
        return self.root / "subtomos"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def refined(self) -> Path:
        return self.root / "refined_tomograms"

    @property
    def masks(self) -> Path:
        return self.root / "masks"

    @property
    def arrays(self) -> Path:
        """For volumes that Python gave as arrays."""
        return self.root / "arrays"

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def report_page(self) -> Path:
        return self.root / "report.html"

    @property
    def report_json(self) -> Path:
        return self.root / "report.json"

    @property
    def table(self) -> Path:
        return self.root / "tomograms.csv"

    @property
    def table_record(self) -> Path:
        return self.root / ".ddw" / "table.json"

    @property
    def staging(self) -> Path:
        """For local copies of files on S3, and for resampled copies."""
        return self.root / ".ddw-staging"

    @property
    def run_record(self) -> Path:
        return self.root / ".ddw" / "run.json"

    @property
    def general_model(self) -> Path:
        """The project's own copy, so that a newer ddw does not change its results."""
        return self.root / ".ddw" / "general.safetensors"

    @property
    def run_lease(self) -> Path:
        return self.root / ".ddw" / "run"

    @property
    def result_records(self) -> Path:
        return self.root / ".ddw" / "results"
