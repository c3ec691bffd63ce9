"""The command line: one typer command for each of `COMMANDS`, with flags made from its settings."""

import inspect
import sys
from io import TextIOWrapper
from textwrap import wrap
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from ddw import console
from ddw.arguments import with_repeated_flags
from ddw.commands import COMMANDS, Command
from ddw.errors import DdwError
from ddw.settings.describing import COMMON, grouped, is_list, is_switch, meaning, usage
from ddw.settings.groups import flag
from ddw.version import VERSION

_MOST_HELP_LINES = 80

app = typer.Typer(
    help="Remove the noise of cryo-electron tomograms and fill their missing wedge.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


class _Command(TyperCommand):
    allow_extra_args = True  # so that `parse_args` can show the right call

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        command = COMMANDS[str(self.name)]
        if "--help-all" in args:
            print(self._help(ctx, whole=True))
            raise typer.Exit
        if extra := super().parse_args(ctx, with_repeated_flags(args, command.settings)):
            ctx.fail(f"No option takes {extra[0]}. For example: {command.example_line}")
        return extra

    def get_help(self, ctx: Any) -> str:
        whole = self._help(ctx, whole=True)
        return whole if whole.count("\n") < _MOST_HELP_LINES else self._help(ctx, whole=False)

    def _help(self, ctx: Any, whole: bool) -> str:
        """Unless it is `whole`, only the common options are explained, and the others are named."""
        command, page = COMMANDS[str(self.name)], ctx.make_formatter()
        self.format_usage(ctx, page)
        page.write(f"  e.g. {command.example_line}\n")
        self.format_help_text(ctx, page)
        for title, options in grouped(command.options).items():
            usages = [usage(*option, command.settings) for option in options.items()]
            with page.section(title):
                if whole or title == COMMON:
                    page.write_dl(zip(usages, map(meaning, options.values()), strict=True))
                else:
                    flags = ", ".join(one.split()[0] for one in usages)
                    lines = wrap(flags, page.width - 2, break_on_hyphens=False)
                    page.write("".join(f"  {line}\n" for line in lines))
        if not whole:
            page.write(f"\n`ddw {self.name} --help-all` explains every option.")
        return str(page.getvalue().rstrip())


def _parameter(name: str, field: FieldInfo, positional: bool) -> inspect.Parameter:
    """Flags only collect text; the settings check it and know the defaults."""
    kind: Any = list[str] if is_list(field) else bool if is_switch(field) else str
    spelled = f"{flag(name)}/{flag('no_' + name)}" if kind is bool else flag(name)
    info = typer.Argument(metavar=name.upper()) if positional else typer.Option(spelled)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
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

    parameters = [
        _parameter(name, field, name in command.settings.arguments)
        for name, field in command.options.items()
    ]
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    summary = command.settings.__doc__
    app.command(command.name, cls=_Command, help=summary, short_help=summary)(invoke)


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
    if isinstance(sys.stdout, TextIOWrapper):  # the locale's encoding may lack Å or ×
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="ddw")


if __name__ == "__main__":
    main()
