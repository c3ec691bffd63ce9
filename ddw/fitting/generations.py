"""The wedge update. Prepared cubes never change: each update is a new, private folder."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ddw.console import Progress
from ddw.errors import DdwError, StorageError
from ddw.fitting.samples import Dataset, Sample, filled_path
from ddw.parallel.team import Team, await_file
from ddw.storage.atomic import check_space, make_folder
from ddw.storage.lease import leased, live_leases
from ddw.subtomos.custody import PRIVATE
from ddw.subtomos.folder import Cube, CubeFolder, write_cube


def update_wedges(
    dataset: Dataset,
    cubes: Sequence[Cube],
    fill: Callable[[Sample], Tensor],
    generation: Path,
    team: Team,
    threads: int,
    stopping: Callable[[], bool],
) -> Dataset | None:
    """Take my share, fill, write, wait, switch. None if a rank was asked to stop."""
    prepared = replace(dataset, generation=None)
    team.lead(lambda: make_folder(generation))
    await_file(generation)
    with Progress("Filling wedges") as progress, torch.no_grad():
        shares = team.loader(cubes, lambda cube: (cube, prepared.read(cube)), threads)
        for done, (cube, sample) in enumerate(shares):
            if stopping():
                break
            mean, deviation = prepared.scale_of(cube)
            filled = fill(sample.to(team.device)).cpu() * deviation + mean
            if not filled.isfinite().all():
                raise diverged("A filled cube")
            write_cube(filled_path(generation, cube), filled)
            progress.show((done + 1) * team.size / len(cubes))
    if any(team.gather(stopping())):  # the barrier: no rank reads before all have written
        return None
    switched = replace(dataset, generation=generation)
    team.barrier()  # no rank is left on the old one
    if team.leads and dataset.generation:
        shutil.rmtree(dataset.generation, ignore_errors=True)
    return switched


def diverged(what: str) -> DdwError:
    return DdwError(
        f"{what} is not finite, so the fit has stopped; earlier checkpoints are kept. Lower lr in "
        "--adam-params-dict, or give --precision float32."
    )


@contextmanager
def workspace(
    folder: CubeFolder, scratch: str | None, fallback: Path, cubes: int
) -> Iterator[Path]:
    """A run's own folder for its generations: in `scratch`, or beside the cubes if that is allowed.

    What dead runs left there is removed first.
    """
    home = Path(scratch, ".ddw-generations") if scratch else folder.root / PRIVATE / "generations"
    try:
        check_space(home, 0, "filled cubes")
    except StorageError:
        if scratch:
            raise
        home = fallback / ".ddw-generations"
    live_leases(home)
    try:
        with leased(home / secrets.token_hex(8), "scratch space") as lease:
            check_space(
                home, 2 * cubes * 4 * folder.edge**3, "the filled cubes (see --scratch-dir)"
            )
            yield lease.folder
    finally:
        with suppress(OSError):
            home.rmdir()
