"""The fits in a log folder, as each one's fit.json describes it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ddw.checkpoints.checkpoint import Checkpoint, read_checkpoint
from ddw.checkpoints.request import FitRequest
from ddw.checkpoints.state import FitState
from ddw.errors import InputError
from ddw.events import warn
from ddw.recipes.registry import RECIPES
from ddw.storage.remote import Destination
from ddw.storage.versioned import DamagedFile, Record

RESUME_STATE = "resume.ckpt"
_RECORD = "fit.json"
_CHECKPOINT = re.compile(r"epoch=\d+(-\w+=[\d.]+)?\.ckpt")


class FitRecord(Record):
    format_key = "ddw_fit_format"
    remedy = "To mend it, repeat the `ddw run`, or the `ddw fit-model` with --resume."

    request: FitRequest | None  # None: only its checkpoints hold it
    subtomo_dir: str
    final_checkpoint: str | None = None  # within the version's folder, once the fit has ended


@dataclass(frozen=True)
class Version:
    folder: Destination

    def record(self) -> FitRecord | None:
        file = self.folder / _RECORD
        return FitRecord.read(file.local) if file.retrieve(fresh=True) else None

    def _whole_record(self) -> FitRecord | None:
        with suppress(DamagedFile):
            return self.record()
        return None

    def request(self, subtomo_dir: Path) -> FitRequest | None:
        """What the fit was made from. A fit.json that is lost is made anew from a checkpoint."""
        if (record := self._whole_record()) and record.request:
            return record.request
        saved = state.fit if (state := self.newest_state()) else None
        if saved and not record:
            warn(f"The fit.json of {self.folder} was damaged or gone, and is made anew.")
            self.write_record(saved.request, subtomo_dir, saved.state)
        return saved.request if saved else None

    def write_record(self, request: FitRequest | None, subtomo_dir: Path, state: FitState) -> None:
        file, final = self.folder / _RECORD, final_name(state) if state.finished else None
        subtomos = str(subtomo_dir.absolute())
        FitRecord(request=request, subtomo_dir=subtomos, final_checkpoint=final).write(file.local)
        file.publish()

    def checkpoints(self, kind: str) -> list[Destination]:
        """Those of `epoch`, `fitting_loss` or `val_loss`, oldest first."""
        folder = self.folder / "checkpoints" / kind
        files = (folder / name for name in folder.names() if _CHECKPOINT.fullmatch(name))
        return sorted(files, key=lambda file: int(re.findall(r"\d+", file.local.name)[0]))

    def final_checkpoint(self) -> Destination | None:
        """The weights that the fit has ended with, or its newest if it can never go on."""
        if (record := self._whole_record()) and record.final_checkpoint:
            return self.folder / record.final_checkpoint
        if not (record or self.is_ours()):  # DeepDeWedge does not say when a fit has ended
            return next(reversed(self.checkpoints("epoch")), None)
        file = next(filter(is_whole, self._states()), None)
        if not (file and (saved := read_checkpoint(file.local).fit)):
            return None
        if saved.state.finished and (final := self.folder / final_name(saved.state)).retrieve():
            return final
        if (name := saved.plan.card.recipe) in RECIPES:
            return None
        warn(
            f"The fit in {self.folder} is unfinished, and the {name} recipe is no longer fitted, "
            "so its newest weights are used. To fit anew, give a new --project-dir."
        )
        return file

    def _states(self) -> list[Destination]:
        return [self.folder / RESUME_STATE, *reversed(self.checkpoints("epoch"))]

    def newest_state(self) -> Checkpoint | None:
        """The newest that is whole. None if the fit has saved nothing."""
        damage = None
        for file in self._states():
            if file.retrieve(fresh=True):
                try:
                    state = read_checkpoint(file.local)
                except InputError as error:
                    damage = damage or error
                    continue
                if damage:
                    warn(f"{damage} Going on from {file}.")
                return state
        if damage:
            raise InputError(
                f"{damage} No older state is whole; to start afresh, move {self.folder} away."
            )
        return None

    def is_ours(self) -> bool:
        return RESUME_STATE in self.folder.names()


def checkpoint_name(kind: str, epoch: float, loss: float | None = None) -> str:
    """Within a version's checkpoints folder, as DeepDeWedge has it."""
    ranking = "" if loss is None else f"-{kind}={loss:.5f}"
    return f"{kind}/epoch={epoch}{ranking}.ckpt"


def final_name(state: FitState) -> str:
    return f"checkpoints/{checkpoint_name('epoch', state.epoch - 1)}"


def is_whole(checkpoint: Destination) -> bool:
    with suppress(InputError):
        return bool(checkpoint.retrieve() and read_checkpoint(checkpoint.local))
    return False


def loss_of(file: Destination) -> float:
    return float(file.local.stem.rpartition("=")[2])


def versions(logs: Destination) -> dict[int, Version]:
    """By number, newest first."""
    found = filter(None, (re.fullmatch(r"version_(\d+)", name) for name in logs.names()))
    return {int(m[1]): Version(logs / m[0]) for m in sorted(found, key=lambda m: -int(m[1]))}


def newest_finished(logs: Destination) -> str:
    """Where the last checkpoint of the newest finished fit is."""
    for version in versions(logs).values():
        if checkpoint := version.final_checkpoint():
            return str(checkpoint)
    raise InputError(
        f"{logs} holds no finished fit. Run fit-model, or give --model-checkpoint-file."
    )
