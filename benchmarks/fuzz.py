"""Feed every reader damaged files. It must read each one, or refuse it with a message.

    python -m benchmarks.fuzz --minutes 10 [READER ...]

The minutes are of processor time, for each reader. A failure names the file that it leaves behind.
"""

import argparse
import copy
import faulthandler
import gzip
import io
import json
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import yaml

import ddw
from ddw.cryocare.archive import checkpoint_in, pack
from ddw.cryocare.conf import PredictConf
from ddw.distributed.world import World
from ddw.errors import DdwError
from ddw.exporting.star_column import with_column
from ddw.formats.corrected import earlier_correction
from ddw.formats.mrc import Moments, MrcFile, Placement, header_bytes
from ddw.formats.optics import read_optics
from ddw.formats.text import read_text
from ddw.formats.tilts import read_found_tilts, read_tilts, read_x_tilt
from ddw.settings.config import SECTIONS, checked, options_in
from ddw.surveying.discovery import discover
from ddw.volumes.sink import sink_at
from ddw.volumes.source import open_source
from ddw.volumes.volume import Axes

HANG_SECONDS = 5
SPARE_MEMORY = 2**30

_WORDS = [
    *("nan", "inf", "1e999", "1e-999", "-0", "-1", "1,5", "None", "null", "9" * 5000, "x" * 300),
    *("loop_", "data_", "stop_", "_rlnTomoName", "<a>", "</a>", "&#0;", "..", "\\ud800", ""),
    *("&a", "*a", "<<:", "!!float", "!!set", "[" * 3000),
    *"01−°?.#\"'[]{}<>&*!%~/ \t\n\0\ufeff²",
]
_VALUES: list[Any] = [
    *(None, True, 0, -1, 1, 3, 10**6, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "\0", "\ud800", "..", "x" * 300, "1h", [], [[]], [0], ["x"], {}, {"x": 1}),
]
_TILTS = range(-60, 61, 20)


def damaged_bytes(content: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice([1, 1, 2, 5])):
        spans = [word.span() for word in re.finditer(rb"[\w.+-]+", content[:20_000])]
        start, stop = sorted(rng.randint(0, len(content)) for _ in range(2))
        match rng.randrange(7):
            case 0:
                content = content[:stop]
            case 1:
                content = content[:start] + content[stop:]
            case 2:
                content = content[:stop] + content[start:]
            case 3:
                content = content[:start] + rng.randbytes(1) + content[start + 1 :]
            case 4:
                encoding = rng.choice(["utf-16", "utf-16-be", "utf-32", "utf-8-sig", "cp037"])
                content = content.decode("latin-1").encode(encoding)
            case _:
                start, stop = rng.choice(spans or [(0, 0)])
                content = content[:start] + rng.choice(_WORDS).encode() + content[stop:]
    return content


def damaged_tree(tree: Any, rng: random.Random) -> Any:
    """A copy in which one value, at any depth, is another or is gone."""
    if not (isinstance(tree, dict | list) and tree) or rng.random() < 0.1:
        return rng.choice(_VALUES)
    tree, key = (
        copy.copy(tree),
        rng.choice(list(tree if isinstance(tree, dict) else range(len(tree)))),
    )
    if rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = damaged_tree(tree[key], rng)
    return tree


def _damaged_json(content: bytes, rng: random.Random) -> bytes:
    return json.dumps(damaged_tree(json.loads(content), rng)).encode()


def _damaged_yaml(content: bytes, rng: random.Random) -> bytes:
    tree = yaml.safe_load(content)
    tree["shared"][rng.choice(list(rng.choice(list(SECTIONS.values())).options()))] = rng.choice(
        _VALUES + _WORDS
    )
    return yaml.safe_dump(damaged_tree(tree, rng) if rng.random() < 0.3 else tree).encode()


def _damaged_header(content: bytes, rng: random.Random) -> bytes:
    words = np.frombuffer(content, "<u4").copy()
    for _ in range(rng.randint(1, 4)):
        choices = [0, 1, 6, 12, 16384, 2**31, 2**32 - 1, 0x7FC00000, 0x7F800000, 1146047817]
        words[rng.randrange(56)] = rng.choice([*choices, rng.getrandbits(32)])
    packed = rng.choice([bytes, gzip.compress])(words.tobytes())
    return damaged_bytes(packed, rng) if rng.random() < 0.2 else packed


def _damaged_archive(content: bytes, rng: random.Random) -> bytes:
    """With sound checksums, which catch any change of single bytes."""
    tree, buffer = torch.load(io.BytesIO(content), weights_only=True), io.BytesIO()
    if isinstance(tree, torch.Tensor):
        tree = rng.choice([tree[0], tree[:0], tree / 0, tree.bool(), tree.cfloat(), [tree]])
    torch.save(damaged_tree(tree, rng) if rng.random() < 0.8 else tree, buffer)
    return buffer.getvalue()


@dataclass(frozen=True)
class Reader:
    """`path` holds a sound file. `damage` changes its values and keeps its syntax."""

    path: Path
    uses: tuple[Callable[[Path], object], ...]
    damage: Callable[[bytes, random.Random], bytes] = damaged_bytes

    def trials(self, seed: int) -> Iterator[None]:
        """Raises whatever the reader raises that is no message. The file is mended afterwards."""
        sound = self.path.read_bytes()
        self.uses[0](self.path)
        try:
            for number in count():
                rng = random.Random(f"{seed} {number}")
                damage = self.damage if number % 3 else damaged_bytes
                self.path.write_bytes(damage(sound, rng))
                for use in self.uses:
                    with suppress(DdwError):
                        use(self.path)
                yield
        except (Exception, Hang):
            self.path.rename(self.path.with_name(f"failed-{seed}-{self.path.name}"))
            raise
        finally:
            self.path.write_bytes(sound)


class Hang(BaseException):
    """No reader may catch it."""


def _star(labels: str, *rows: str) -> str:
    return "\n".join(["data_global", "loop_", *(f"_{one} #1" for one in labels.split()), *rows])


def _each_tilt(line: str) -> str:
    return "".join(line.format(number=i, tilt=tilt) + "\n" for i, tilt in enumerate(_TILTS, 1))


def _config(path: Path, section: str) -> object:
    kind = SECTIONS[section]
    return checked(kind, options_in(read_text(path), path, kind))


def _volume(path: Path) -> object:
    file = MrcFile.open(path)
    return header_bytes(file.shape, np.dtype("f4"), file.placement, Moments(), []), file.read()


def _zarr(path: Path) -> object:
    source = open_source(next(folder for folder in path.parents if folder.suffix == ".zarr"))
    return source.fingerprint(), source.read([range(min(edge, 8)) for edge in source.shape])


def _exported(path: Path) -> object:
    return with_column(path, read_text(path), "rlnTomoName", "rlnVoltage", {"a": "200"})


def input_readers(folder: Path) -> dict[str, Reader]:
    """Of the files that users bring."""
    nodes = _each_tilt('<Node Value="3.5"/>')
    session = {"kV": 200, "Cs": 2.7, "AmpContrast": 0.1, "CorrCTF": [1, 15]}
    halves = "rlnTomoReconstructedTomogramHalf1 rlnTomoReconstructedTomogramHalf2"
    job = {"path": "model.tar.gz", "even": ["a.mrc"], "odd": "b.mrc", "n_tiles": [1, 1, 1]}
    texts = {
        "a.tlt": "angle\n" + _each_tilt("{tilt}.25"),
        "a_TLT.txt": _each_tilt("{tilt}.00 {number} 3.00"),
        "a.mdoc": _each_tilt("[ZValue = {number}]\nTiltAngle = {tilt}"),
        "a.aln": "# RawSize = 9 9 7\n" + _each_tilt("{number} 85 1 0 0 1 1 1 0 {tilt}"),
        "a_CTF.txt": _each_tilt("{number} 40100 39900 10 0.0 0.1 8 1"),
        "AreTomo3_Session.json": json.dumps({"parameters": session}),
        "a.xml": '<?xml version="1.0" encoding="utf-8"?>\n<TiltSeries LevelAngleX="1" '
        f'LevelAngleY="2"><Angles>{_each_tilt("{tilt}")}</Angles><UseTilt>{_each_tilt("True")}'
        '</UseTilt><CTF><Param Name="Voltage" Value="300"/></CTF>'
        f"<GridCTF>{nodes}</GridCTF></TiltSeries>",
        "series.star": _star("rlnTomoYTilt rlnTomoXTilt rlnDefocusU", _each_tilt("{tilt} 0 3e4")),
        "tomograms.star": _star(
            f"rlnTomoName rlnTomoTiltSeriesStarFile rlnVoltage rlnPixelSize {halves}",
            "a series.star 300 10 a.mrc 'tomograms/b.mrc'",
        ),
        "job.star": _star("rlnJobOptionVariable rlnJobOptionValue", "do_fourier No"),
        "tilt.com": "$tilt -StandardInput\nTILTFILE a.tlt\nXAXISTILT 1.5\n"
        "EXCLUDELIST2 1-2,7\nOFFSET 1.5 0\n",
        "a.defocus": "5 0 0. 0. 0 3\n" + _each_tilt("{number} {number} {tilt} {tilt} 4e3 3e3 9 0"),
        "ctfplotter.com": "DefocusFile a.defocus\nVoltage 200\nSphericalAberration 2\n",
        "predict.json": json.dumps(job | {"output": "out", "overwrite": "True", "gpu_id": [0]}),
        "config.yaml": "shared:\n  project_dir: p\n  even: a.mrc\n  tomo0_files: [a.mrc]\n"
        "  tomo1_files:\n  - b.mrc\n  subtomo_size: &size 96\n  tilt_range: [-48, 66]\n"
        "fit_model:\n  time_limit: 1h30m\n  batch_size: *size\n  unet_params_dict: {chans: 8}\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    header = header_bytes(
        (3, 4, 5), np.dtype("f4"), Placement((2, 2, 2)), Moments(1, 0, 0, 0, 0), []
    )
    (folder / "tomograms").mkdir()
    for name in ("a.mrc", "tomograms/b.mrc"):
        (folder / name).write_bytes(header + bytes(240))
    pack(folder / "a.mrc", folder / "model.tar.gz")
    sink = sink_at(folder / "a.zarr", (3, 4, 5), Axes(), Placement((2, 2, 2)), ["a label"])
    sink.write(iter([(0, torch.ones(3, 4, 5))]), World()).commit()

    def reader(name: str, *uses: Callable[[Path], object], **how: Any) -> tuple[str, Reader]:
        return name, Reader(folder / name, uses, **how)

    metadata, imods = (read_tilts, read_optics, read_x_tilt), (read_found_tilts, read_x_tilt)
    configs = (lambda path, section=section: _config(path, section) for section in SECTIONS)
    angle_files = "a.tlt", "a_TLT.txt", "a.mdoc", "a.aln", "a.xml", "series.star"
    return dict(
        [
            *(reader(name, *metadata) for name in angle_files),
            reader("a_CTF.txt", read_optics),
            reader("AreTomo3_Session.json", read_optics, damage=_damaged_json),
            reader("tomograms.star", discover, *metadata, _exported),
            reader("job.star", lambda _: earlier_correction(folder / "tomograms/b.mrc")),
            reader("tilt.com", *(lambda _, use=use: use(folder / "a.tlt") for use in imods)),
            reader("a.defocus", read_optics),
            reader("ctfplotter.com", lambda _: read_optics(folder / "a.defocus")),
            reader("predict.json", lambda at: PredictConf.read(at).pairs(), damage=_damaged_json),
            reader("model.tar.gz", lambda path: checkpoint_in(path, folder / "unpacked")),
            reader("a.zarr/.zattrs", _zarr, damage=_damaged_json),
            reader("a.zarr/0/.zarray", _zarr, damage=_damaged_json),
            reader("a.zarr/0/0/0/0", _zarr),
            reader("config.yaml", *configs, damage=_damaged_yaml),
            reader("a.mrc", _volume, damage=_damaged_header),
        ]
    )


def stored_readers(folder: Path) -> dict[str, Reader]:
    """Of the files that ddw stores, as a tiny run leaves them."""
    from ddw.checkpoints.checkpoint import read_checkpoint
    from ddw.checkpoints.versions import newest_finished
    from ddw.cryocare.jobs import TrainData
    from ddw.layout import Project
    from ddw.pipeline.keeping import EarlierFit
    from ddw.project.reports import mark_outdated
    from ddw.project.results import read_results
    from ddw.project.run_record import RunRecord
    from ddw.settings.workflows import RunSettings
    from ddw.storage.lease import _OWNER, _owner, _stale, leased
    from ddw.storage.remote import Destination
    from ddw.subtomos.folder import SubtomoFolder, SubtomoId, read_subtomo
    from ddw.surveying.inventory import take_inventory

    project, data = Project(folder / "project"), folder / "data"
    ddw.simulate(data, shape=[32, 48, 56], snr=2, verbose=False)
    options = {"even": data / "even.mrc", "odd": data / "odd.mrc", "project_dir": project.root}
    options |= {"num_epochs": 1, "width": 4, "subtomo_size": 16, "seed": 0, "defocus_um": 3}
    ddw.run(**options, num_processes=1, check_result=False, report=False, verbose=False)
    project.report_json.write_text(json.dumps({"ddw_report_format": 1, "notes": ["a note"]}))
    settings, logs = checked(RunSettings, options), Destination.at(str(project.logs), folder)
    inventory = take_inventory(settings, folder, World())

    def earlier_run(_: Path) -> object:
        record = RunRecord.of(project)
        return record and EarlierFit(record, settings, project, inventory, World()).changes()

    def subtomos(_: Path) -> object:
        opened, first = SubtomoFolder.open(project.subtomos), SubtomoId("fitting", 0)
        return opened.read(first, 0), opened.beads_around(first)

    def lease(path: Path) -> object:
        return _stale(path.parent, _owner(path.parent))

    TrainData(pairs=[("a.mrc", "b.mrc")]).write(train_data := folder / "train_data.json")
    with leased(folder / "lease", "a folder") as held:
        owner = Path(shutil.copytree(held.folder, folder / "held"), _OWNER)

    def record(path: Path, use: Callable[[Path], object]) -> Reader:
        return Reader(path, (use,), _damaged_json)

    return {
        "run.json": record(project.run_record, earlier_run),
        "manifest.json": record(project.subtomos / "manifest.json", subtomos),
        "fit.json": record(next(project.logs.rglob("fit.json")), lambda _: newest_finished(logs)),
        "result.json": record(
            next(project.result_records.iterdir()), lambda _: read_results(project)
        ),
        "report.json": record(project.report_json, lambda _: mark_outdated(project)),
        "train_data.json": record(train_data, TrainData.read),
        "lease": record(owner, lease),
        "checkpoint": Reader(Path(newest_finished(logs)), (read_checkpoint,), _damaged_archive),
        "subtomogram": Reader(
            next(project.subtomos.rglob("0.pt")), (read_subtomo,), _damaged_archive
        ),
    }


def _fuzz(reader: Reader, seconds: float, seed: int) -> tuple[int, int]:
    """The counts of trials and of failures. Each failure starts the next seed."""
    trials, failures, end = 0, 0, time.process_time() + seconds
    while time.process_time() < end and failures < 3:
        try:
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            for _ in reader.trials(seed + failures):
                trials += 1
                signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
                if time.process_time() >= end:
                    break
        except (Exception, Hang):
            print(traceback.format_exc(limit=-3)[-1500:], end="")
            print(f"See failed-{seed + failures}-{reader.path.name} in {reader.path.parent}")
            failures += 1
        signal.setitimer(signal.ITIMER_PROF, 0)
    return trials, failures


def _hang(*_: object) -> None:
    raise Hang


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", help="default: all")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    arguments, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="ddw-fuzz-"))
    readers = input_readers(folder)
    if not arguments.readers or set(arguments.readers) - set(readers):
        readers |= stored_readers(folder)
    if set(arguments.readers) - set(readers):
        parser.error(f"the readers are {', '.join(readers)}")
    faulthandler.enable()  # a codec may crash
    signal.signal(signal.SIGPROF, _hang)
    room = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
    failed = False
    for name in arguments.readers or readers:
        started = time.process_time()
        trials, failures = _fuzz(readers[name], 60 * arguments.minutes, arguments.seed)
        seconds, failed = time.process_time() - started, failed or failures > 0
        print(f"{name}: {trials:,} files in {seconds:.0f} s, {failures} failures", flush=True)
    if failed:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
