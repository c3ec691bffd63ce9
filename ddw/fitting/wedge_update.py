"""The wedge update. Prepared subtomograms never change: each update is a new, private folder."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from ddw.distributed.world import World, await_file
from ddw.errors import DdwError, StorageError
from ddw.events import Progress
from ddw.storage.atomic import check_space, make_folder
from ddw.storage.lease import leased, live_leases
from ddw.subtomos.dataset import Subtomo, SubtomoDataset, filled_path
from ddw.subtomos.folder import SubtomoFolder, SubtomoId, write_subtomo
from ddw.subtomos.ownership import PRIVATE
from ddw.threads import read_ahead

_WRITERS = 4  # threads


@torch.no_grad()
def update_wedges(
    dataset: SubtomoDataset,
    subtomos: Sequence[SubtomoId],
    fill: Callable[[Subtomo], Tensor],
    generation: Path,
    world: World,
    threads: int,
    stopping: Callable[[], bool],
) -> SubtomoDataset | None:
    """The dataset of the new generation; None if a rank was asked to stop.

    Other threads copy and write, so the device never waits for the disk.
    """
    prepared = dataset.with_generation(None)

    def fills() -> Iterator[tuple[SubtomoId, Tensor]]:
        for one, subtomo in world.loader(subtomos, lambda one: (one, prepared[one]), threads):
            if stopping():
                return
            yield one, fill(subtomo)

    def write(item: tuple[SubtomoId, Tensor]) -> None:
        one, standardized = item
        filled = prepared.scale_of(one).undo(standardized.cpu())
        if not filled.isfinite().all():
            raise diverged("A filled subtomogram")
        write_subtomo(filled_path(generation, one), filled)

    world.on_rank_zero(lambda: make_folder(generation))
    await_file(generation)
    with Progress("Filling wedges") as progress:
        for done, _ in enumerate(read_ahead(fills(), write, _WRITERS), 1):
            progress.show(done * world.size / len(subtomos))
    world.barrier()  # no rank reads before all have written
    if any(world.all_gather(stopping())):
        return None
    switched = dataset.with_generation(generation)
    world.barrier()  # no rank is left on the old generation
    if world.is_rank_zero and dataset.generation:
        shutil.rmtree(dataset.generation, ignore_errors=True)
    return switched


def diverged(what: str) -> DdwError:
    return DdwError(
        f"{what} is not finite, so the fit has stopped; earlier checkpoints are kept. Give "
        "--precision float32, or lower the learning rate if you have set one."
    )


@contextmanager
def workspace(
    folder: SubtomoFolder, scratch: str | None, fallback: Path, subtomos: int
) -> Iterator[Path]:
    """A run's own folder for its generations: in `scratch`, or if allowed beside the subtomograms.

    What dead runs left there is removed first.
    """
    home = Path(scratch, ".ddw-generations") if scratch else folder.root / PRIVATE / "generations"
    try:
        check_space(home, 0, "filled subtomograms")
    except StorageError:
        if scratch:
            raise
        home = fallback / ".ddw-generations"
    live_leases(home)
    try:
        with leased(home / secrets.token_hex(8), "scratch space") as lease:
            check_space(
                home,
                2 * subtomos * 4 * folder.edge**3,
                "the filled subtomograms (see --scratch-dir)",
            )
            yield lease.folder
    finally:
        with suppress(OSError):
            home.rmdir()
