"""Prints docs/options.md: `python -m ddw.reference`."""

from collections import defaultdict

from pydantic.fields import FieldInfo

from ddw.commands import COMMANDS, Command
from ddw.settings.describing import COMMON, grouped, meaning, usage

_INTRODUCTION = """\
# Options

<!-- Written by `make docs` from ddw/settings/. -->

An option has one name: `--subtomo-size` on the command line, and `subtomo_size` in YAML and Python.

- A list is a repeated flag, or values after one flag. Numbers may also be joined by commas.
- A switch is `--x` or `--no-x`. A dict is a Python literal: `--unet-params-dict "{'chans': 64}"`.
- `--config FILE` is YAML with the sections `shared`, `prepare_data`, `fit_model`,
  `refine_tomogram`, `run`, `inspect` and `report`. A flag beats the command's section, which beats
  `shared`. Relative paths are relative to the working directory. An unknown key gets a warning.
- The exit code is 0 for success, 2 for a settings error, 75 after a signal, and otherwise 1. In
  Python, these are `ddw.SettingsError`, `ddw.Interrupted` and their base class `ddw.DdwError`.
"""


def reference() -> str:
    """Each command's common options, and then each group once."""
    sections, groups = [], defaultdict[str, dict[str, list[str]]](lambda: defaultdict(list))
    for command in COMMANDS.values():
        by_title = grouped(command.settings.options())
        rows = [_row(*one, command) for one in by_title.pop(COMMON).items()]
        sections += [
            f"## {command.name}",
            command.settings.__doc__ or "",
            f"    {command.example_line}",
        ]
        sections.append("\n".join(["| option | meaning |", "|---|---|", *rows]))
        if links := [f"[{title}](#{title.lower().replace(' ', '-')})" for title in by_title]:
            sections.append(f"More options: {', '.join(links)}.")
        for title, options in by_title.items():
            for name, field in options.items():
                groups[title][_row(name, field, command)].append(command.name)
    for title, takers in groups.items():
        rows = [f"{row} {', '.join(names)} |" for row, names in takers.items()]
        header = ["| option | meaning | commands |", "|---|---|---|"]
        sections += [f"## {title}", "\n".join([*header, *rows])]
    return _INTRODUCTION + "\n" + "\n\n".join(sections) + "\n"


def _row(name: str, field: FieldInfo, command: Command) -> str:
    shown = usage(name, field, command.settings)
    return "| `" + shown.replace("|", "\\|") + f"` | {meaning(field)} |"


if __name__ == "__main__":
    print(reference(), end="")
