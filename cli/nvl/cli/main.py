"""The entry point of `nvlctl`, which loads one command and turns errors into exit codes."""

import importlib
import io
import os
import sys
from typing import Annotated

import typer

from nvl.cli.arguments import group, is_utf8
from nvl.cli.render.output import note
from nvl.common.errors import BadInput, NvlError
from nvl.common.service import release

_HELP = (
    "Run jobs on NVL72 racks, and keep them running through hardware faults.\n\nIf you are new "
    "to nvlctl, try `nvlctl demo`. The variable NVLCTL_CONFIG names the config file.\n\nThe exit "
    "code is 0 on success, 1 if the request was refused or failed, 2 for bad usage or input, and "
    "3 if the controller cannot be reached."
)
#: Modules with commands of their own, and those that are each a group named after them.
_COMMANDS = {
    "overview": ("status", "pause", "resume", "snapshot"),
    "top": ("top",),
    "run": ("run",),
    "events": ("events",),
    "usage": ("usage",),
    "inventory": ("inventory",),
    "doctor": ("doctor",),
    "support_bundle": ("support-bundle",),
    "replay": ("replay",),
    "backup": ("backup", "restore"),
}
_GROUPS = (
    *("topology", "job", "service", "node", "rack", "maintenance", "check", "fabric", "alert"),
    *("incident", "xid", "plan", "config", "pki", "kubernetes", "sim"),
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nvlctl {release()}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def demo(
    training: Annotated[
        bool, typer.Option("--training", help="Watch a model train through a swap. It needs torch.")
    ] = False,
) -> None:
    """Take a short tour on simulated racks. It needs no config, and cleans up afterwards."""
    from nvl.cli.commands import demo

    demo.run(is_training=training)


def assemble(first_word: str = "") -> typer.Typer:
    """Imports take most of a command's time, so only the module that has this one is loaded."""
    app = group(_HELP, completion=True)
    app.callback()(_options)
    app.command()(demo)
    modules = _COMMANDS | {name: (name,) for name in _GROUPS}
    for name in [name for name, words in modules.items() if first_word in words] or modules:
        part = importlib.import_module(f"nvl.cli.commands.{name}").app
        app.add_typer(part, name=name) if name in _GROUPS else app.add_typer(part)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if bad := next((word for word in sys.argv[1:] if not is_utf8(word)), None):
            raise BadInput(
                f"the argument {bad[:80]!r} is not valid UTF-8; check your terminal's encoding"
            )
        assemble(*sys.argv[1:2])(prog_name="nvlctl")
    except NvlError as error:
        for text in str(error).split("\n"):
            note(f"nvlctl: {text}")
        sys.exit(error.exit_code)
    except OSError as error:
        note(f"nvlctl: {_cause(error)}")
        sys.exit(1)


def _cause(error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and not os.path.isabs(error.filename or ""):
        try:
            os.getcwd()
        except FileNotFoundError:
            return "the working directory has been deleted; change to another directory"
    return str(error)


if __name__ == "__main__":
    main()
