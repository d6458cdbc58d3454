"""Groups of commands that import a command's module only when that command is chosen."""

import gc
import importlib
from collections.abc import Mapping
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

#: By a command's name: its module in `nvl.cli.commands`, and its line in the group's help.
Entries = Mapping[str, tuple[str, str]]


def menu(entries: Entries) -> type[TyperGroup]:
    """For the `cls` of a `typer.Typer`. Its own commands are listed after these."""

    class Menu(TyperGroup):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            # Help, completion and suggestions need only these names and summaries.
            listed = {name: TyperCommand(name, help=text) for name, (_, text) in entries.items()}
            self.commands = {**listed, **self.commands}

        def resolve_command(self, ctx: Any, args: list[str]) -> Any:
            if args[0] in entries:
                self.commands[args[0]] = _load(args[0], *entries[args[0]])
            return super().resolve_command(ctx, args)

    return Menu


def _load(name: str, module: str, summary: str) -> Any:
    """The module's `app` has a command of this name, or else is the group of this name."""
    # What imports make lives to the end, and searching it for garbage would take a fifth of a
    # short command's time: over and over as it grows, and again at exit.
    gc.disable()
    try:
        app = importlib.import_module(f"nvl.cli.commands.{module}").app
    finally:
        gc.freeze()
        gc.enable()
    # Plain help: markup would eat the brackets of a hostlist.
    holder = typer.Typer(add_completion=False, rich_markup_mode=None)
    holder.add_typer(app, name=name)
    group = typer.main.get_group(holder).commands[name]
    assert isinstance(group, TyperGroup)
    group.help, group.no_args_is_help = group.help or summary, not group.invoke_without_command
    return group.commands.get(name, group)
