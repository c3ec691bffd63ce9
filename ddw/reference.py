"""Prints docs/options.md: `python -m ddw.reference`."""

from collections import defaultdict

from ddw.commands import COMMANDS
from ddw.settings.describing import default_text, is_switch, value_name
from ddw.settings.groups import flag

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
    """Each option once, under the commands that take it."""
    takers: dict[str, list[str]] = defaultdict(list)
    for command in COMMANDS.values():
        for name, field in command.settings.options().items():
            value = "" if is_switch(field) else " " + value_name(name, field).replace("|", "\\|")
            usage = name.upper() if name in command.settings.arguments else flag(name) + value
            meaning = f"{field.description} {default_text(field)}".strip()
            takers[f"| `{usage}` | {meaning} |"].append(command.name)
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row, commands in takers.items():
        groups[tuple(commands)].append(row)
    sections = []
    for own, rows in sorted(groups.items(), key=lambda group: len(group[0]) > 1):
        shared = [group for group in groups if len(own) == 1 and set(own) < set(group)]
        links = [f"[{_names(groups[group])}](#{'-'.join(group)})" for group in shared]
        more = [f"It also takes {'; '.join(links)}.", ""] if links else []
        header = [f"## {', '.join(own)}\n", "| option | meaning |", "|---|---|"]
        sections.append("\n".join([*header, *rows, "", *more]))
    return "\n".join([_INTRODUCTION, *sections])


def _names(rows: list[str]) -> str:
    names = [row.split("`")[1].split()[0] for row in rows]
    return ", ".join(f"`{name}`" for name in names[:4]) + " and more" * (len(names) > 4)


if __name__ == "__main__":
    print(reference(), end="")
