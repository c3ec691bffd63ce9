"""The program of each rank that the supervisor starts. The caller's script is never run again."""

import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ddw.distributed import failures, signals
from ddw.errors import DdwError
from ddw.storage.atomic import Draft, write_file


def main(meeting: Path, index: int) -> NoReturn:
    def abort(error: BaseException, shows: bool = True) -> NoReturn:
        draft = Draft.begin(meeting / "failure")
        draft.write([(0, failures.encoded(error, index))])
        with suppress(FileExistsError):
            os.link(draft.temporary, draft.path)  # the first failure stays
        os._exit(error.exit_code if isinstance(error, DdwError) else 1)

    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        with signals.interruptible():
            from ddw.distributed.rank import Rank

            job, local_ranks = pickle.loads((meeting / "job").read_bytes())
            result = Rank(job, local_ranks[index], meeting).run(abort)
            if index == 0:
                write_file(meeting / "result", pickle.dumps(result))
    except BaseException as error:
        abort(error)
    sys.stdout.flush()
    os._exit(0)


def _end_with_supervisor() -> None:
    os.read(0, 1)  # returns when the supervisor's end of the pipe closes
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
