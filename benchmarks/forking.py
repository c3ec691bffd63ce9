"""Starting `python -m ddw...` as a fork of this process, which has imported the libraries already.

Importing torch and Lightning takes most of a short command's time. A fork is still a real process,
with its own streams, variables and signals.
"""

import faulthandler
import gc
import logging
import os
import runpy
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn
from unittest.mock import patch

from tqdm import tqdm

PLAIN_POPEN = subprocess.Popen
_LIBRARIES = ("torch._dynamo", "pytorch_lightning")


def forked_commands(reload: bool) -> AbstractContextManager[Any]:
    """With `reload`, a child imports ddw anew, and so has none of this process's state of it."""

    class Popen(PLAIN_POPEN):
        def __init__(self, args: Any, *more: Any, **options: Any) -> None:
            if _module_and_arguments(args):
                for name in _LIBRARIES:
                    import_module(name)
                environ = dict(options.get("env") or os.environ)
                become = partial(_become, list(map(str, args)), environ, reload)
                options |= {"preexec_fn": become, "restore_signals": False}
            super().__init__(args, *more, **options)

    return patch.object(subprocess, "Popen", Popen)


def _module_and_arguments(command: Any) -> list[str]:
    """Empty unless the command runs a module of ddw."""
    words = [str(word) for word in command] if isinstance(command, list) else []
    if words[1:2] == ["-P"]:
        del words[1]
    runs_module = words[:2] == [sys.executable, "-m"] and words[2].split(".")[0] == "ddw"
    return words[2:] if runs_module else []


def _become(command: list[str], environ: dict[str, str], reload: bool) -> NoReturn:
    """In place of exec. Popen returns once the child has closed the files that it inherited."""
    code = 1
    try:
        _leave_parent(environ)
        sys.orig_argv, sys.argv = command, _module_and_arguments(command)
        for name in [name for name in sys.modules if reload and name.split(".")[0] == "ddw"]:
            del sys.modules[name]
        sys.path[:0] = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
        sys.modules.pop("sitecustomize", None)
        if find_spec("sitecustomize"):
            import_module("sitecustomize")
        runpy.run_module(sys.argv[0], run_name="__main__")
        code = 0
    except SystemExit as ending:
        code = int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _leave_parent(environ: dict[str, str]) -> None:
    gc.freeze()  # or one of the parent's files might close a number that is in use again
    gc.enable()
    faulthandler.disable()
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    sys.stdin, sys.stdout, sys.stderr = (
        open(number, mode, 1, closefd=False)  # noqa: SIM115
        for number, mode in enumerate("rww")
    )
    os.environ.clear()
    os.environ.update(environ)
    tempfile.tempdir = None
    tqdm.set_lock(threading.RLock())  # forks share its own, which a killed one would never release
    logging.root.handlers.clear()
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    warnings.showwarning = lambda *about: sys.stderr.write(warnings.formatwarning(*about[:4]))
