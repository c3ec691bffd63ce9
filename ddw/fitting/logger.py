"""What rank 0 writes into version_N: checkpoints, metrics and previews."""

import csv
import io
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import yaml
from torch import Tensor

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.plan import Plan
from ddw.checkpoints.request import FitRequest
from ddw.checkpoints.state import FitState, Row
from ddw.checkpoints.versions import RESUME_STATE, Version, checkpoint_name, is_whole, loss_of
from ddw.errors import writing
from ddw.fitting.progress import ProgressPage
from ddw.settings.stages import FitSettings
from ddw.storage.atomic import Bytes, make_folder, write_file
from ddw.storage.lease import Lease
from ddw.storage.remote import Destination

COLUMNS = ("epoch", "step", "fitting_loss", "val_loss", "normalization/loc", "normalization/scale")

# The resume state is saved so seldom that it takes a fiftieth of the time, but no more seldom
# than every five minutes: one stall of a disk must not leave hours unsaved.
_SAVE_SPACING = 50
_MAX_SECONDS_AT_RISK = 300.0


class FitLogger:
    """A thread of its own writes the files, in order, while the fit goes on."""

    def __init__(
        self,
        version: Version,
        lease: Lease,
        settings: FitSettings,
        request: FitRequest,
        plan: Plan,
        first_step: int,
    ) -> None:
        self.version, self._lease, self._settings = version, lease, settings
        self.request, self._plan = request, plan
        self._checkpoints = version.folder / "checkpoints"
        self._kept = {
            "fitting_loss": settings.save_n_models_with_lowest_fitting_loss,
            "val_loss": settings.save_n_models_with_lowest_val_loss,
        }
        self._began = self._saved_at = time.monotonic()
        self.save_seconds = 0.0
        self._page = ProgressPage(plan, version.folder.local, lease.folder, settings.project)
        self._writer, self._pending = ThreadPoolExecutor(1), list[Future[None]]()
        self._board: Any = None
        if settings.logger == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            with writing(version.folder.local):
                self._board = SummaryWriter(str(version.folder.local), purge_step=first_step + 1)

    def write_hparams(self) -> None:
        values = self._plan.model_dump(mode="json")
        card = values.pop("card")
        named = {
            "unet_params": card["network"],  # these four are named as DeepDeWedge names them
            "adam_params": values.pop("adam"),
            "subtomo_dir": self._settings.subtomos_folder,
            "update_subtomo_missing_wedges_every_n_epochs": self._plan.every["update"],
        }
        named |= self._settings.model_dump(include={"init_from"}, exclude_none=True)
        self._write(
            self.version.folder / "hparams.yaml", yaml.safe_dump(named | card | values).encode()
        )

    def log(self, row: Row) -> None:
        if self._board:
            with writing(self.version.folder.local):
                for name in COLUMNS[2:] & row.keys():
                    self._board.add_scalar(name, row[name], row["step"])

    def preview(self, before: Tensor, after: Tensor, step: int) -> None:
        """The central XY and XZ slices of a subtomogram, before and after."""
        from PIL import Image

        rows = [
            torch.cat([subtomo[len(subtomo) // 2], subtomo[:, len(subtomo) // 2]], dim=1)
            for subtomo in (
                ((subtomo - subtomo.mean()) / (6 * subtomo.std() + 1e-30) + 0.5)
                for subtomo in (before, after)
            )
        ]
        picture, buffer = (255 * torch.cat(rows).clamp(0, 1)).byte().cpu().numpy(), io.BytesIO()
        Image.fromarray(picture).save(buffer, "png")
        self._later(self._write, self.version.folder / "preview.png", buffer.getbuffer())
        if self._board:
            with writing(self.version.folder.local):
                self._board.add_image("before and after", picture, step, dataformats="HW")

    def ranked_names(self, row: Row, kinds: Sequence[str]) -> list[str]:
        """Where an epoch's checkpoint belongs among those with the lowest losses."""
        self.wait()
        return [
            checkpoint_name(kind, row["epoch"], row[kind])
            for kind in kinds
            if kind in row
            and sum(loss_of(file) <= row[kind] for file in self._ranked(kind)) < self._kept[kind]
        ]

    def missing(self, names: Sequence[str]) -> list[str]:
        """Those that are gone or damaged."""
        return [name for name in names if not is_whole(self._checkpoints / name)]

    @property
    def save_is_due(self) -> bool:
        now = time.monotonic()
        patience = max((now - self._began) / 20, 0.5)
        return now - self._saved_at > min(
            max(patience, _SAVE_SPACING * self.save_seconds), _MAX_SECONDS_AT_RISK
        )

    def save(self, checkpoint: Checkpoint, state: FitState, names: Sequence[str]) -> None:
        self.wait()
        self._saved_at = time.monotonic()
        so_far = state.model_copy(update={"history": list(state.history)})  # the fit goes on
        self._later(self._store, checkpoint.to_bytes(), so_far, names)

    def wait(self) -> None:
        """Until all is on the disk. Raises what writing has raised."""
        while self._pending:
            self._pending.pop(0).result()

    def _later(self, write: Callable[..., None], *arguments: Any) -> None:
        self._pending.append(self._writer.submit(write, *arguments))

    def _store(self, content: Bytes, state: FitState, names: Sequence[str]) -> None:
        """The resume state goes first, so a resumed fit can write whatever a kill cut off."""
        self._lease.check()
        self._write(self.version.folder / RESUME_STATE, content)
        self._write_metrics(state.history)
        self.save_seconds = time.monotonic() - self._saved_at
        for name in names:
            self._write(self._checkpoints / name, content)
        for kind in self._kept:
            for beaten in self._ranked(kind)[self._kept[kind] :]:
                beaten.remove()
        self._page.update(state)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._writer.shutdown()
        self._page.close()
        if self._board:
            with writing(self.version.folder.local):
                self._board.close()
            for events in self.version.folder.local.glob("events.out.tfevents.*"):
                (self.version.folder / events.name).publish()

    def _ranked(self, kind: str) -> list[Destination]:
        return sorted(self.version.checkpoints(kind), key=loss_of)

    def _write_metrics(self, history: list[Row]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        self._write(self.version.folder / "metrics.csv", text.getvalue().encode())

    def _write(self, file: Destination, content: Bytes) -> None:
        make_folder(file.local.parent)
        write_file(file.local, content, folder=self._lease.folder)
        file.publish()
