"""A fit under Lightning's Trainer and DDP.

Lightning runs the steps and averages the gradients. Launching, epochs, checkpoints and signals
are ours, for the reasons in docs/architecture.md, so the whole fit is one of its epochs.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from ddw.fitting.fit import Batch, Fit
from ddw.parallel.team import Team, average_in_float64


class _Module(pl.LightningModule):
    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.fit, self.model = fit, fit.model

    def configure_optimizers(self) -> Any:
        return self.fit.optimizers

    def on_train_start(self) -> None:
        if self.fit.team.size > 1 and self.device.type == "cpu":
            self.trainer.strategy.model.register_comm_hook(None, average_in_float64)  # type: ignore[union-attr, operator]

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        return batch  # the fit moves its samples

    def training_step(self, batch: Batch) -> None:
        loss = self.fit.loss(batch)
        # DDP takes the mean over ranks; this makes it the mean over the global batch.
        self.manual_backward(self.fit.scaler.scale(loss * (self.fit.team.size / batch.count)))
        self.fit.apply_gradients(batch, loss.item())


class _Batches:
    """Having a length keeps Lightning from fetching a batch before the last one's step is done."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    def __len__(self) -> int:
        return sys.maxsize

    def __iter__(self) -> Iterator[Any]:
        return self._fit.batches()


class _Ranks(LightningEnvironment):
    """Tells Lightning that the ranks exist already, each as a node with one device."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team = team

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._team.rank

    def teardown(self) -> None:
        """Leaves the launcher's environment as it is."""


def run_steps(fit: Fit) -> None:
    team = fit.team
    strategy: Strategy = SingleDeviceStrategy(team.device)
    if team.size > 1:
        strategy = DDPStrategy(
            parallel_devices=[team.device],
            process_group_backend="gloo",
            process_group=team.gradient_group(fit.settings.distributed_backend),
        )
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        warnings.filterwarnings("ignore", "Grad strides")  # they differ only along axes of length 1
        trainer = pl.Trainer(
            accelerator=team.device.type,
            devices=[team.device.index] if team.device.type == "cuda" else 1,
            num_nodes=team.size,
            strategy=strategy,
            plugins=[_Ranks(team)],
            default_root_dir=fit.workspace,  # under SLURM it loads any hpc_ckpt file found there
            max_epochs=1,
            use_distributed_sampler=False,
            barebones=True,
        )
        # Its SIGTERM handler runs a collective, which can deadlock, and then exits with 0.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        trainer.fit(_Module(fit), _Batches(fit))
