"""The config that `ddw run` leaves. Its first line shows that it is ddw's, and was not edited."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

from ddw.layout import Project
from ddw.project.stamps import hashed
from ddw.storage.atomic import first_free, write_file
from ddw.storage.migrations import is_unmarked_config


def config_file(project: Project) -> Path:
    return first_free(project.config, _is_ours)


def write_config_file(project: Project, text: str) -> Path:
    path, content = config_file(project), _marked(text)
    if (before := text_of(path)) != content:
        if is_unmarked_config(before):  # it may have been edited
            backups = (Path(f"{path}.~{number}~") for number in itertools.count(1))
            write_file(next(one for one in backups if not one.exists()), os.fsencode(before))
        write_file(path, os.fsencode(content))
    return path


def _is_ours(path: Path) -> bool:
    text = text_of(path)
    return text == _marked(text.partition("\n")[2]) or is_unmarked_config(text)


def _marked(text: str) -> str:
    return f"# Written by `ddw run` ({hashed(text)}). If you edit it, ddw leaves it alone.\n{text}"


def text_of(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
