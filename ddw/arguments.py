"""Lists after one flag, as users type them: `--tilt-range -48 66`, `--tomo0-files even/*.mrc`.

The hard part is where a list ends and a command's own arguments begin.
"""

import os
import re
from pathlib import PurePath

from ddw.formats.names import is_volume
from ddw.settings.describing import LISTS_OF_NAMES, is_list, is_switch
from ddw.settings.groups import Settings, flag

_NUMBERS = re.compile(r"(?=.*\d)[-−+\d.,\[\] ]+|,")
_DATE = re.compile(r"\d{4}|\d\d-\d\d|\d+\.\d+\.\d")  # begins a folder's name, and no list's value
_METADATA = re.compile(r"\.(tlt|rawtlt|txt|csv|mdoc|aln|xml|tomostar|json|defocus)")


def with_repeated_flags(words: list[str], kind: type[Settings]) -> list[str]:
    """The same command line, with a list's flag before each of its values.

    A word that names a file is a list's value only if the command has its argument without it.
    """
    spelled, has_argument = _spelled(words, kind, files_end_lists=False)
    if has_argument or not kind.arguments or any(word.startswith("--config") for word in words):
        return spelled
    return _spelled(words, kind, files_end_lists=True)[0]


def _spelled(
    words: list[str], kind: type[Settings], files_end_lists: bool
) -> tuple[list[str], bool]:
    lists = {flag(name) for name, field in kind.model_fields.items() if is_list(field)}
    valued = {flag(name) for name, field in kind.model_fields.items() if not is_switch(field)}
    spelled: list[str] = []
    has_argument = False
    for word in words:
        option, previous = ["", "", *spelled][-2:]
        if (
            option in lists
            and _is_value(word, option, previous, bool(kind.arguments), has_argument)
            and not (files_end_lists and not option.endswith("-files") and os.path.lexists(word))
        ):
            spelled.append(option)
        elif not (word.startswith("-") or previous in {*valued, "--config"}):
            has_argument = True
        name, equals, value = word.partition("=")
        spelled += [name, value] if equals and name in lists else [word]
    return spelled, has_argument


def _is_value(word: str, option: str, previous: str, takes_arguments: bool, has_one: bool) -> bool:
    """Whether `word` looks like one more value of the list, after `previous`."""
    if not (option in LISTS_OF_NAMES or option.endswith("-files")):
        return bool(_NUMBERS.fullmatch(word)) and not (takes_arguments and _DATE.match(word))
    if word.startswith("-") or not takes_arguments:
        return not word.startswith("-")
    if option in LISTS_OF_NAMES:
        return has_one or not ("/" in word or is_volume(word))
    if option == "--mask-files":
        return has_one or ("mask" in word.lower() and is_volume(PurePath(word).name))
    path = PurePath(word.lower().rstrip(","))
    if path.suffix == ".star":  # it may also be the list of tomograms
        return previous.lower().endswith(".star") and not path.name.startswith("tomograms")
    return bool(_METADATA.fullmatch(path.suffix)) and not os.path.isdir(word)
