"""Fitting an error's advice to the command in use.

Commands share their stages, so a stage can advise an option that only another command has.
"""

import re
from collections.abc import Collection, Mapping

_FLAG = r"(?<![^\s(])--[a-z][a-z0-9-]*"
_LIST = re.compile(rf"{_FLAG}(?:(?:, | or | and ){_FLAG})+")
_STANDS_IN = {"--subtomo-dir": "--project-dir", "--model-checkpoint-file": "--model"}


def advice_for(command: str, message: str, flags: Mapping[str, Collection[str]]) -> str:
    """`flags` holds each command's. Advice that names the command it is meant for is kept."""
    owners = {flag: name for name in flags for flag in flags[name] if flag not in flags[command]}
    others = [name for name in flags if name != command]
    elsewhere = re.compile("|".join(name if "-" in name else f"ddw {name}" for name in others))

    def foreign(text: str) -> list[str]:
        return [flag for flag in re.findall(_FLAG, text) if flag in owners]

    def renamed(match: re.Match[str]) -> str:
        other = _STANDS_IN.get(match[0], "")
        return other if match[0] in owners and other in flags[command] else match[0]

    def shortened(match: re.Match[str]) -> str:
        kept = [flag for flag in re.findall(_FLAG, match[0]) if flag not in owners]
        return (" and " if " and " in match[0] else " or ").join(kept) or match[0]

    def fitted(sentence: str, is_cause: bool) -> str:
        if not foreign(sentence) or elsewhere.search(sentence):
            return sentence
        sentence = _LIST.sub(shortened, re.sub(_FLAG, renamed, sentence))
        sentence = re.sub(r" \(see [^()]*\)", lambda m: "" if foreign(m[0]) else m[0], sentence)
        if is_cause or not (lacking := foreign(sentence)):
            return sentence
        first, *rest = re.split(r"(?=, or |; )", sentence.removesuffix("."))
        if not foreign(first):
            return first + "".join(clause for clause in rest if not foreign(clause)) + "."
        return f"`ddw {owners[lacking[0]]}` has an option for this step; see its --help."

    return "\n".join(
        " ".join(fitted(one, index == 0) for index, one in enumerate(re.split(r"(?<=\.) ", line)))
        for line in message.split("\n")
    )
