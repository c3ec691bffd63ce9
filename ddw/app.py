"""The command line: one typer command for each of `COMMANDS`, with flags made from its settings."""

import inspect
import os
import re
from pathlib import PurePath
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from ddw import console
from ddw.commands import COMMANDS, CONFIG_HELP, Command
from ddw.errors import DdwError
from ddw.formats.names import is_volume
from ddw.settings.describing import default_text, is_list, is_switch, value_name
from ddw.settings.groups import flag
from ddw.version import VERSION

_NUMBERS = re.compile(r"(?=.*\d)[-−+\d.,\[\] ]+|,")
_METADATA = re.compile(r"\.(tlt|rawtlt|txt|csv|mdoc|aln|xml|tomostar|json|defocus)")
_NAMES = ("--fit-only", "--leave-out")

app = typer.Typer(
    help="Remove the noise of cryo-electron tomograms and fill their missing wedge.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


class _ListCommand(TyperCommand):
    """Also takes a list after one flag: `--tilt-range -48 66`, `--tomo0-files even/*.mrc`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kind = COMMANDS[str(self.name)].settings
        lists = {flag(name) for name, field in kind.model_fields.items() if is_list(field)}
        valued = {flag(name) for name, field in kind.model_fields.items() if not is_switch(field)}
        spelled: list[str] = []
        awaited = bool(kind.arguments)  # no argument has come yet
        for word in args:
            last = spelled[-2] if len(spelled) > 1 else ""
            if last in lists and _continues(last, spelled[-1], word, bool(kind.arguments), awaited):
                spelled.append(last)
            elif not (word.startswith("-") or {*spelled[-1:]} & {*valued, "--config"}):
                awaited = False
            name, equals, value = word.partition("=")
            spelled += [name, value] if equals and name in lists else [word]
        return super().parse_args(ctx, spelled)


def _continues(option: str, previous: str, word: str, has_arguments: bool, awaited: bool) -> bool:
    """Whether `word` is one more value of a list, and not an option or an argument."""
    if option in _NAMES and not word.startswith("-"):
        return not (awaited and ("/" in word or os.path.lexists(word)))
    if not option.endswith("-files"):
        return bool(_NUMBERS.fullmatch(word))
    if word.startswith("-") or not has_arguments:
        return not word.startswith("-")
    if option == "--mask-files":
        return not awaited or ("mask" in word.lower() and is_volume(PurePath(word).name))
    path = PurePath(word.lower().rstrip(","))
    if path.suffix == ".star":  # it may also be the list of tomograms
        return previous.lower().endswith(".star") and not path.name.startswith("tomograms")
    return bool(_METADATA.fullmatch(path.suffix)) and not os.path.isdir(word)


def _parameter(name: str, field: FieldInfo, positional: bool) -> inspect.Parameter:
    """Flags only collect text; the settings check it and know the defaults."""
    kind: Any = list[str] if is_list(field) else bool if is_switch(field) else str
    help_text = f"{field.description} {default_text(field)}".strip()
    if positional:
        info = typer.Argument(help=help_text, metavar=name.upper(), show_default=False)
    elif kind is bool:
        info = typer.Option(
            f"{flag(name)}/{flag('no_' + name)}", help=help_text, show_default=False
        )
    else:
        info = typer.Option(
            flag(name), help=help_text, metavar=value_name(name, field), show_default=False
        )
    annotation = Annotated[kind | None, info]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _register(command: Command) -> None:
    def invoke(**options: Any) -> None:
        try:
            command(
                {name: value for name, value in options.items() if value != []}, owns_process=True
            )
        except DdwError as error:
            console.show_error(error)
            raise typer.Exit(error.exit_code) from None

    fields = (
        {"config": FieldInfo(annotation=str, default=None, description=CONFIG_HELP)}
        if command.takes_config
        else {}
    )
    fields |= command.settings.options()
    parameters = [
        _parameter(name, field, name in command.settings.arguments)
        for name, field in fields.items()
    ]
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(command.name, cls=_ListCommand, help=command.settings.__doc__)(invoke)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ddw {VERSION}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


for _command in COMMANDS.values():
    _register(_command)


def main() -> None:
    app(prog_name="ddw")


if __name__ == "__main__":
    main()
