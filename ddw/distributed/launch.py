"""Running a stage on as many ranks as the settings and the launcher ask for."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from ddw.distributed import failures, signals
from ddw.distributed.job import Job
from ddw.distributed.topology import RankInfo, local_ranks
from ddw.errors import DdwError
from ddw.storage.atomic import write_file


def launch(job: Job, owns_process: bool) -> Any:
    """The stage's result. Only a process that is ours to end is ended over a stall."""
    places = local_ranks(job.settings, os.environ, job.exclusive)
    if len(places) > 1:
        return _supervise(job, places)
    from ddw.distributed.rank import Rank, show_and_exit

    watched = owns_process or places[0].size > 1
    return Rank(job, places[0]).run(partial(show_and_exit, job) if watched else None)


def _supervise(job: Job, places: list[RankInfo]) -> Any:
    workers: list[subprocess.Popen] = []

    def forward(number: int) -> None:
        if not workers:
            raise signals.stopped_by(number)
        for worker in workers:
            worker.send_signal(number)

    # -P and this path: the workers import what the caller does, wherever they start.
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    with tempfile.TemporaryDirectory(prefix="ddw-") as folder, signals.handled(forward):
        meeting = Path(folder)
        write_file(meeting / "job", pickle.dumps((job, places)))
        try:
            for index in range(len(places)):
                command = [sys.executable, "-P", "-m", "ddw.distributed.worker", folder, str(index)]
                workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environ))
            while (codes := [worker.poll() for worker in workers]) != [0] * len(workers):
                if any(codes):
                    raise _failure(meeting, places, codes)
                time.sleep(0.05)
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.communicate()
        return pickle.loads((meeting / "result").read_bytes())


def _failure(meeting: Path, places: list[RankInfo], codes: list[int | None]) -> DdwError:
    if (meeting / "failure").exists():
        return failures.decoded((meeting / "failure").read_bytes())
    info, code = next((info, code) for info, code in zip(places, codes, strict=True) if code)
    if -code in signals.STOP_SIGNALS:
        return signals.stopped_by(-code)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    return failures.vanished(info.rank, how)
