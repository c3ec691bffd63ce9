"""The config that `ddw run` leaves. Its first line shows that it is ddw's, and was not edited."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

from ddw.layout import Project
from ddw.project.stamps import hashed
from ddw.storage.atomic import write_file
from ddw.storage.migrations import is_unmarked_config


def config_file(project: Project) -> Path:
    """config.yaml, or else the first name that no file of the user's has."""
    others = (project.config.with_name(f"config-ddw{n}.yaml") for n in itertools.count(1))
    return next(filter(_is_free, itertools.chain([project.config], others)))


def write_config_file(project: Project, text: str) -> Path:
    path, content = config_file(project), _marked(text)
    if (before := _text_of(path)) != content:
        if is_unmarked_config(before):  # it may have been edited
            backups = (Path(f"{path}.~{number}~") for number in itertools.count(1))
            write_file(next(one for one in backups if not one.exists()), os.fsencode(before))
        write_file(path, os.fsencode(content))
    return path


def _is_free(path: Path) -> bool:
    text = _text_of(path)
    ours = text == _marked(text.partition("\n")[2]) or is_unmarked_config(text)
    return ours or not os.path.lexists(path)


def _marked(text: str) -> str:
    return f"# Written by `ddw run` ({hashed(text)}). If you edit it, ddw leaves it alone.\n{text}"


def _text_of(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
