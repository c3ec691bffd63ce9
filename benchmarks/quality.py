"""Score a plain `ddw run` beside simple filters and other programs, and write Markdown tables.

    python -m benchmarks.quality LAMELLA CELL --time-limit 4m
    python -m benchmarks.quality LAMELLA --peer 'other=restore.sh {even} {odd} {angles} {out}'
    python -m benchmarks.quality LAMELLA CELL --no-fit --result 'other=results/{name}.mrc'

benchmarks/samples.py says what a folder holds.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import mrcfile
import numpy as np
import typer

from benchmarks.samples import Sample
from benchmarks.trial import Phantom, show
from benchmarks.withheld import withhold

Table = dict[str, dict[str, float]]  # method, column
TIMES = ("seconds", "cpu_seconds")  # of the whole command, not only of its fit


def main(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(help="Default: three phantoms, and the real cell in $DDW_TEST_DATA."),
    ] = None,
    time_limit: Annotated[str, typer.Option(help="Of each fit by ddw.")] = "4m",
    fit: Annotated[bool, typer.Option(help="Run ddw.")] = True,
    baselines: Annotated[bool, typer.Option(help="List the truth, mean and filters.")] = True,
    peer: Annotated[
        list[str] | None,
        typer.Option(help="NAME=COMMAND, which restores {even}, {odd} and {angles} to {out}."),
    ] = None,
    result: Annotated[
        list[str] | None,
        typer.Option(help="NAME=FILE, a finished volume. {name} stands for each folder's name."),
    ] = None,
    out: Annotated[Path, typer.Option(help="For quality.md and the volumes.")] = Path(
        "benchmark-results"
    ),
) -> None:
    peers, results = _named(peer or [], "--peer"), _named(result or [], "--result")
    try:
        samples = [Sample(folder) for folder in folders or _default_folders(out)]
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if len({sample.name for sample in samples}) < len(samples):
        raise typer.BadParameter("Give the folders different names.")
    ready = {name: _files(pattern, samples) for name, pattern in results.items()}
    out.mkdir(parents=True, exist_ok=True)

    def volumes(sample: Sample) -> Iterator[tuple[str, np.ndarray, dict[str, float]]]:
        for name, volume in (sample.baselines() if baselines else {}).items():
            yield name, volume, {}
        for name, files in ready.items():
            if sample in files:
                yield name, _read(files[sample], sample), {}
        for name, command in peers.items():
            yield name, *_run_peer(command, sample, out / f"{sample.name}-{name}.mrc")
        if fit:
            yield "`ddw run`", *_run_ddw(time_limit, sample, out / f"{sample.name}-ddw.mrc")

    tables: dict[str, Table] = defaultdict(dict)
    for sample in samples:
        for method, volume, times in volumes(sample):
            tables[sample.name][method] = sample.score(volume) | times
            show(f"{sample.name}: {method}", tables[sample.name][method])
            (out / "quality.md").write_text(_markdown(tables), encoding="utf-8")
    print(f"\n{_markdown(tables)}")


def _default_folders(out: Path) -> list[Path]:
    folders = [Phantom.simulated(out / f"phantom-{s}", seed=s).folder for s in (101, 102, 103)]
    if data := os.environ.get("DDW_TEST_DATA"):
        series, angles = Path(data, "cell/tilt_series_10A.mrc"), Path(data, "cell/angles.tlt")
        folders.append(withhold(series, angles, out / "cell", limit=48, depth=208))
    return folders


def _named(words: list[str], flag: str) -> dict[str, str]:
    pairs = {name: value for name, _, value in (word.partition("=") for word in words)}
    if len(pairs) < len(words) or not all(pairs) or not all(pairs.values()):
        raise typer.BadParameter(f"Write each {flag} as NAME=..., with a name of its own.")
    return pairs


def _files(pattern: str, samples: list[Sample]) -> dict[Sample, Path]:
    """The finished volume of each sample that has one."""
    if len(samples) > 1 and "{name}" not in pattern:
        raise typer.BadParameter(f"With several folders, put {{name}} in {pattern}.")
    files = {sample: Path(pattern.replace("{name}", sample.name)) for sample in samples}
    if not any(file.exists() for file in files.values()):
        raise typer.BadParameter(f"There is no file {pattern}.")
    return {sample: file for sample, file in files.items() if file.exists()}


def _read(file: Path, sample: Sample) -> np.ndarray:
    try:
        volume = mrcfile.read(file).astype(np.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {file} as an MRC file: {error}")
    if volume.shape != sample.shape or not np.isfinite(volume).all():
        sys.exit(f"{file} must have finite values and the shape of the halves, {sample.shape}.")
    return volume


def _timed(command: list[str]) -> dict[str, float]:
    before = os.times()
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{shlex.join(command)} failed: {error}")
    _, _, user, system, elapsed = np.subtract(os.times(), before)
    return dict(zip(TIMES, (elapsed, user + system), strict=True))


def _run_peer(command: str, sample: Sample, file: Path) -> tuple[np.ndarray, dict[str, float]]:
    inputs = {"{even}": "even.mrc", "{odd}": "odd.mrc", "{angles}": "angles.tlt"}
    paths = {key: sample.folder / name for key, name in inputs.items()} | {"{out}": file.absolute()}
    words = shlex.split(command)
    for key, path in paths.items():
        words = [word.replace(key, str(path)) for word in words]
    file.unlink(missing_ok=True)
    times = _timed(words)
    return _read(file, sample), times


def _run_ddw(time_limit: str, sample: Sample, file: Path) -> tuple[np.ndarray, dict[str, float]]:
    # A new project each time, or ddw would hand back the result of an earlier run.
    with tempfile.TemporaryDirectory(dir=file.parent) as project:
        halves = [str(sample.folder / name) for name in ("even.mrc", "odd.mrc")]
        options = ["--project-dir", project, "--time-limit", time_limit]
        times = _timed([sys.executable, "-m", "ddw", "run", *halves, *options])
        Path(project, "refined_tomograms/even+odd_refined.mrc").replace(file)
    return _read(file, sample), times


def _markdown(tables: dict[str, Table]) -> str:
    """A table for each folder, and for folders of one kind the means of their common methods."""
    kinds: dict[tuple[str, ...], dict[str, Table]] = defaultdict(dict)
    for name, table in tables.items():
        kinds[tuple(c for c in next(iter(table.values())) if c not in TIMES)][name] = table
    sections = []
    for columns, alike in kinds.items():
        if len(alike) > 1:
            sections.append(_section(f"Mean of {', '.join(alike)}", _means(alike), columns))
        sections += [_section(name, table, columns) for name, table in alike.items()]
    return "\n".join(sections)


def _means(tables: dict[str, Table]) -> Table:
    first, *_ = every = list(tables.values())
    return {
        method: {column: np.mean([table[method][column] for table in every]) for column in row}
        for method, row in first.items()
        if all(method in table for table in every)
    }


def _section(title: str, table: Table, columns: tuple[str, ...]) -> str:
    columns += TIMES if any(TIMES[0] in row for row in table.values()) else ()
    formats = {"resolution": "{:.0f} Å"} | dict.fromkeys(TIMES, "{:.0f}")
    lines = [["", *(f"`{column}`" for column in columns)], ["---"] * (len(columns) + 1)]
    for method, row in table.items():
        cells = (formats.get(c, "{:.3f}").format(row[c]) if c in row else "" for c in columns)
        lines.append([method, *cells])
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    typer.run(main)
