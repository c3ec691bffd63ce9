"""cryocare-executables: shell scripts that call this installation from any environment."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from ddw.errors import StorageError, reading, writing
from ddw.events import note
from ddw.settings.cryocare import Executables
from ddw.settings.describing import value_name
from ddw.storage.atomic import Draft, make_folder
from ddw.storage.migrations import CRYOCARE_EXECUTABLE
from ddw.storage.remote import absolute

STEPS = ("extract_train_data", "train", "predict")

_HEAD = "#!/bin/sh\n# Written by `ddw cryocare-executables`. Run it again to change options.\n"


def write_executables(settings: Executables) -> list[str]:
    folder = Path(settings.directory).absolute()
    paths = {step: folder / f"cryoCARE_{step}.py" for step in STEPS}
    for path in paths.values():
        if os.path.lexists(path) and not settings.overwrite and not _is_ours(path):
            raise StorageError(
                f"{path} was not written by ddw. Choose another folder, or give --overwrite."
            )
    make_folder(folder)
    defaults = json.dumps(CRYOCARE_EXECUTABLE.stamped({"options": _anchored(settings)}))
    for step, path in paths.items():
        _write_executable(path, _script(step, defaults))
    note(f"Wrote the executables. Give {folder} to your program as the folder of cryoCARE.")
    return [str(path) for path in paths.values()]


def _is_ours(path: Path) -> bool:
    with reading(path), path.open("rb") as stream:
        return stream.read(len(_HEAD)) == _HEAD.encode()


def _anchored(settings: Executables) -> dict[str, Any]:
    """The jobs run in other folders."""
    options, fields = settings.run_defaults, type(settings).model_fields
    for name, value in options.items():
        if value_name(name, fields[name]).startswith("PATH"):
            options[name] = [*map(absolute, value)] if isinstance(value, list) else absolute(value)
    return options


def _script(step: str, defaults: str) -> str:
    """The caller's Python settings are for its own Python, so today's take their place."""
    imports, home = _search_path("PYTHONPATH"), Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        imports = list(dict.fromkeys([str(home), *imports]))
    lines = ["unset PYTHONHOME", f"export PYTHONPATH={shlex.quote(os.pathsep.join(imports))}"]
    if libraries := os.pathsep.join(_search_path("LD_LIBRARY_PATH")):
        others = '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
        lines.append(f"export LD_LIBRARY_PATH={shlex.quote(libraries)}{others}")
    command = shlex.join([sys.executable, "-P", "-m", "ddw.cryocare", step, defaults])
    return _HEAD + "\n".join([*lines, f'exec {command} "$@"\n'])


def _search_path(variable: str) -> list[str]:
    return [os.path.abspath(one) for one in os.environ.get(variable, "").split(os.pathsep) if one]


def _write_executable(path: Path, script: str) -> None:
    with Draft.begin(path) as draft:
        draft.write([(0, os.fsencode(script))])
        with writing(path):
            mode = draft.temporary.stat().st_mode
            draft.temporary.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
        draft.commit()
