"""Walking all of nvlctl's commands, which loads each of them."""

import typer.main

from nvl.cli.main import app


def root():
    return typer.main.get_command(app)


def commands(group=None, path=("nvlctl",)):
    """Each command that can be run, with the words that choose it."""
    group = group or root()
    for name in group.commands:
        _, command, _ = group.resolve_command(typer.Context(group), [name])
        if not hasattr(command, "commands") or command.invoke_without_command:
            yield (*path, name), command
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
