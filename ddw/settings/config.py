"""From a YAML file and the options given to one command's checked settings."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ddw.errors import SettingsError
from ddw.events import warn
from ddw.settings.groups import Settings, flag
from ddw.settings.stages import AdamParams, FitSettings, PrepareSettings, RefineSettings, UnetParams
from ddw.settings.workflows import InspectSettings, ReportSettings, RunSettings
from ddw.storage.migrations import CONFIG, NewerFile

S = TypeVar("S", bound=Settings)

MAX_VALUES = 100_000  # with aliases spelled out; `ddw run` writes up to 7 for a tomogram
MAX_DEPTH = 20
MAX_KEYS = 500  # in one section
SECTIONS: dict[str, type[Settings]] = {
    "prepare_data": PrepareSettings,
    "fit_model": FitSettings,
    "refine_tomogram": RefineSettings,
    "run": RunSettings,
    "inspect": InspectSettings,
    "report": ReportSettings,
}
_NO_VALUE = ("None", "none")
_MOST_PROBLEMS = 10
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 300
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # the first is ten times faster


def checked(kind: type[S], options: Mapping[str, Any]) -> S:
    """Settings from options; None stands for an option's default."""
    try:
        return kind.model_validate({k: v for k, v in options.items() if v is not None})
    except ValidationError as error:
        problems = (_explain(kind, problem) for problem in error.errors()[:_MOST_PROBLEMS])
        raise SettingsError("\n".join(dict.fromkeys(problems))) from None


def options_in(text: str, source: Path, kind: type[Settings]) -> dict[str, Any]:
    """What a config holds for one command: its own section over `shared`."""
    document = _keyed(_parse(text, source), source, "the file")
    version = str(document.get(CONFIG.key, CONFIG.unnamed))
    if not re.fullmatch("[0-9]{1,9}", version):
        raise SettingsError(f"{source}: `{CONFIG.key}` must be a number. Remove that line.")
    try:
        document = CONFIG.upgraded(document | {CONFIG.key: int(version)}, source)
    except NewerFile as error:
        raise SettingsError(str(error)) from None
    every_name = {name for section in SECTIONS.values() for name in section.options()}
    for key in document.keys() - {CONFIG.key, "shared", *SECTIONS}:
        fix = (
            " Indent it under `shared:`."
            if key in every_name
            else _hint(key, ["shared", *SECTIONS])
        )
        warn(f"{source}: `{key}` is not a section, and is ignored.{fix}")

    own = next(name for name, section in SECTIONS.items() if section is kind)
    options: dict[str, Any] = {}
    for section, known in (("shared", every_name), (own, set(kind.options()))):
        for key, value in _keyed(document.get(section), source, f"`{section}`").items():
            if key not in known:
                warn(f"{source}: ignoring the unknown `{key}` in `{section}`.{_hint(key, known)}")
            elif key in kind.options():
                options[key] = None if value in _NO_VALUE else value
    return options


def config_text(sections: Mapping[str, Mapping[str, Any]]) -> str:
    document = CONFIG.stamped(dict(sections))
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)


class _Loader(_Base):
    """Refuses repeated keys. Values stay text, as on the command line: YAML reads 010 as 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        if len(node.value) > MAX_KEYS:
            raise _refusal(f"more than the limit of {MAX_KEYS} names in one section", node)
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                raise _refusal(f"`{name[:80]}` is given twice", key)
            seen.add(name)
        return dict(super().construct_mapping(node, deep))


for _tag in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def _parse(text: str, source: Path) -> Any:
    lines = text.replace("\xa0", " ").splitlines()
    for number, line in enumerate(lines, 1):
        value = line.split(" #")[0].partition(":")[2] or line.partition("- ")[2]
        if not line.lstrip().startswith("#") and value.lstrip(" [")[:1] in tuple("“”‘’„"):
            raise SettingsError(f'{source}, line {number}: replace the curly quotes with ".')
    try:
        _check_size(text := "\n".join(line.rstrip() for line in lines))
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = "\t" in "".join(lines[line_number - 1 : line_number])
        fix = "Indent with spaces, not tabs" if tabs else "Mend the YAML"
        raise SettingsError(f"{source}, line {line_number}: {error.problem}. {fix}.") from None
    except (yaml.YAMLError, ValueError, TypeError):
        raise SettingsError(f"{source} is not a YAML file. Check --config.") from None


def _check_size(text: str) -> None:
    """Before anything is built: a few aliases can stand for billions of values."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 1000
            count += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor], count = MAX_VALUES, count + 1  # endless, if it holds itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        if len(opened) > MAX_DEPTH:
            raise _refusal(f"nested past the limit of {MAX_DEPTH} levels", event)
        if count > MAX_VALUES:
            raise _refusal(f"past the limit of {MAX_VALUES:,} values, with its aliases", event)


def _refusal(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(None, None, problem, place.start_mark)


def _keyed(value: Any, source: Path, what: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise SettingsError(f"{source}: {what} must hold lines of the form `name: value`.")
    return {str(key).lower().replace("-", "_"): item for key, item in value.items()}


def _hint(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:80], sorted(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def _explain(kind: type[Settings], problem: ErrorDetails) -> str:
    cause = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{cause.removesuffix('.')}."
    name, *keys = (part for part in problem["loc"] if isinstance(part, str))
    label = " ".join([name.upper() if name in kind.arguments else flag(name), *keys])
    if problem["type"] == "missing":
        return f"{label} is required."
    if problem["type"] == "extra_forbidden":
        inner = UnetParams if name == "unet_params_dict" else AdamParams
        hint = _hint(keys[-1], inner.model_fields) if keys else _hint(name, kind.options())
        return f"{label} is not known.{hint}"
    cause = cause.replace("Input should be", "expected").replace("List should have", "expected")
    return f"{label} is {_SHORT.repr(problem['input'])}: {cause.replace(' after validation', '')}."
