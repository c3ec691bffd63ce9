"""What the executables call: `python -m ddw.cryocare STEP DEFAULTS --conf FILE`."""

import argparse
import json
import sys
from pathlib import Path

from ddw.console import Console, show_error
from ddw.cryocare import jobs
from ddw.errors import DdwError
from ddw.events import listening
from ddw.storage.migrations import CRYOCARE_EXECUTABLE


def main(step: str, stored: str, *words: str) -> int:
    name, defaults = f"cryoCARE_{step}.py", json.loads(stored)
    parser = argparse.ArgumentParser(name, description="ddw, in the place of cryoCARE.")
    parser.add_argument("--conf", required=True, type=Path, help="cryoCARE's JSON file.")
    conf = parser.parse_args(words).conf
    try:
        defaults = CRYOCARE_EXECUTABLE.upgraded(defaults, Path(name))
        with listening(Console(not defaults["options"].get("verbose", True))):
            getattr(jobs, step)(conf, defaults["options"])
    except DdwError as error:
        show_error(error)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
