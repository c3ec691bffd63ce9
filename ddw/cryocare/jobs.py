"""What each executable does.

RELION ignores exit codes and only looks for the output, so each job first moves aside what an
earlier one left under that name, and gives its own output that name last.
"""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddw.commands import COMMANDS
from ddw.cryocare.archive import checkpoint_in, pack
from ddw.cryocare.conf import HalvesConf, PredictConf, TrainConf
from ddw.errors import InputError, SettingsError, StorageError, writing
from ddw.events import note, warn
from ddw.formats.names import is_zarr, stem_of, uncompressed_name
from ddw.layout import Project
from ddw.project.results import Result, read_results
from ddw.settings.config import checked
from ddw.settings.cryocare import ListedRun
from ddw.settings.stages import Fitting
from ddw.storage.atomic import make_folder, sync_folder
from ddw.storage.versioned import Record
from ddw.surveying.discovery import discover_listed

Options = dict[str, Any]
Pairs = list[tuple[str, str]]

_TRAIN_DATA = "ddw_train_data.json"


class TrainData(Record):
    """The subtomograms depend on the device, so they are only cut in the training job."""

    format_key = "ddw_train_data_format"
    remedy = "Run cryoCARE_extract_train_data.py again."

    pairs: Pairs


def extract_train_data(file: Path, _: Options) -> None:
    conf = HalvesConf.read(file)
    path = Path(conf.path) / _TRAIN_DATA
    with writing(path):
        path.unlink(missing_ok=True)
    count = len(discover_listed(conf.pairs()).found)
    TrainData(pairs=conf.pairs()).write(path)
    note(f"Listed {count} tomogram(s) in {path}.")


def train(file: Path, defaults: Options) -> None:
    conf = TrainConf.read(file)
    model = Path(conf.path) / f"{conf.model_name}.tar.gz"
    _set_aside([model], conf.overwrite, file)
    data = TrainData.read(Path(conf.train_data) / _TRAIN_DATA)
    if not (data and data.pairs):
        raise InputError(
            f"{conf.train_data} holds no list of tomograms. Run cryoCARE_extract_train_data.py "
            "from the same folder first, and mend the error that it shows."
        )
    project = Path(conf.path) / f"{conf.model_name}_ddw"
    options = {"fit_on": len(data.pairs)} | defaults | {"refit": conf.overwrite}
    results = _run(data.pairs, project, options, conf.gpu_id)
    pack(Path(results[0].checkpoint), model)
    note(f"The model is {model}. The fit's logs and results are in {project}.")


def predict(file: Path, defaults: Options) -> None:
    conf = PredictConf.read(file)
    output, pairs = Path(conf.output).resolve(), conf.pairs()
    inputs = {Path(one).resolve() for pair in pairs for one in pair}
    folders = {Path(one).parent.resolve() for pair in pairs for one in pair}
    if output in inputs | folders | {one.parent for one in inputs}:
        raise SettingsError(
            f"The results would replace the halves in {output}. Give another `output` in {file}."
        )
    _set_aside([output / _result_name(even) for even, _ in pairs], conf.overwrite, file)
    names = [_result_name(found.tomo0) for found in discover_listed(pairs).found]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SettingsError(
            f"Several even halves are named {repeated[0]}, and each result takes the name of its "
            "even half. Rename them, or restore them in separate jobs."
        )
    _set_aside([output / name for name in names], conf.overwrite, file)  # those found in folders
    # It outlasts a failure, so that the next attempt keeps the results that are finished.
    work = output.parent / f".{output.name}.ddw"
    options = {name: value for name, value in defaults.items() if name not in Fitting.model_fields}
    options |= {"model": checkpoint_in(Path(conf.path), work), "report": False}
    options |= {"output_format": "mrc", "subtomo_size": None}
    _hand_over(_run(pairs, work, options, conf.gpu_id), make_folder(output))
    shutil.rmtree(work, ignore_errors=True)
    note(f"Wrote {len(names)} restored tomogram(s) to {output}.")


def _run(pairs: Pairs, project: Path, options: Options, gpus: list[int]) -> list[Result]:
    """One result for each pair, or an error."""
    places = {"pairs": pairs, "even": pairs[0][0], "odd": pairs[0][1], "project_dir": project}
    settings = checked(ListedRun, options | places | _devices(options, gpus))
    written = COMMANDS["run"].start(settings, "Run the job again to go on.", owns_process=True)
    outputs = {Path(output).name for output in written}
    results = [one for one in read_results(Project(project)) if Path(one.output).name in outputs]
    if missing := {str(one.tomo0) for one in discover_listed(pairs).found}.difference(
        one.tomogram.files[0] for one in results
    ):
        raise InputError(f"{min(missing)} was not restored. Mend the fault that is shown above.")
    return results


def _devices(options: Options, gpus: list[int]) -> Options:
    """The job's GPUs beat the executables'. Scipion names one even where there is none."""
    if not gpus:
        return {}
    import torch

    if not torch.cuda.device_count():
        warn("`gpu_id` is ignored, because no GPU is visible. Going on with the CPU.")
        return {}
    if options.get("num_processes") and not options.get("gpu"):
        note("`gpu_id` is ignored, because the executables were written with --num-processes.")
        return {}
    return {"gpu": gpus, "num_processes": None}


def _result_name(even: str | Path) -> str:
    """That of the even half, as far as it suits a plain MRC file."""
    name = Path(even).name
    return f"{stem_of(name)}.mrc" if is_zarr(name) else uncompressed_name(name)


def _set_aside(paths: Sequence[Path], overwrite: bool, file: Path) -> None:
    for path in filter(os.path.lexists, paths):
        if not overwrite:
            raise StorageError(f'{path} exists. Remove it, or set "overwrite": true in {file}.')
        with writing(path):
            os.replace(path, f"{path}~")


def _hand_over(results: Sequence[Result], folder: Path) -> None:
    moved: list[tuple[Path, str]] = []
    try:
        for result in results:
            path = folder / _result_name(result.tomogram.files[0])
            with writing(path):
                os.replace(result.output, path)
            moved.append((path, result.output))
    except BaseException:
        for path, source in moved:
            os.replace(path, source)
        raise
    sync_folder(folder)
