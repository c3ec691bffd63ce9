"""The config that `ddw run` leaves. Its first line shows that it is ddw's, and was not edited."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ddw.layout import Project
from ddw.project.stamps import hashed
from ddw.storage.atomic import write_file
from ddw.storage.migrations import is_unmarked_config


def first_free(path: Path, is_ours: Callable[[str], bool]) -> tuple[Path, str]:
    """This name, or else the first like it that no file of the user's has; and the text there."""
    others = (path.with_stem(f"{path.stem}-ddw{n}") for n in itertools.count(1))
    texts = ((one, _text_of(one)) for one in itertools.chain([path], others))
    return next((one, text) for one, text in texts if not os.path.lexists(one) or is_ours(text))


def config_file(project: Project) -> Path:
    return first_free(project.config, _is_ours)[0]


def write_config_file(project: Project, text: str) -> Path:
    (path, before), content = first_free(project.config, _is_ours), _marked(text)
    if before != content:
        if is_unmarked_config(before):  # it may have been edited
            backups = (Path(f"{path}.~{number}~") for number in itertools.count(1))
            write_file(next(one for one in backups if not one.exists()), os.fsencode(before))
        write_file(path, os.fsencode(content))
    return path


def _is_ours(text: str) -> bool:
    return text == _marked(text.partition("\n")[2]) or is_unmarked_config(text)


def _marked(text: str) -> str:
    return f"# Written by `ddw run` ({hashed(text)}). If you edit it, ddw leaves it alone.\n{text}"


def _text_of(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
