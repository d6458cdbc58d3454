"""The entry point of `nvlctl`, which loads one command and turns errors into exit codes."""

import io
import os
import sys
from typing import Annotated

import typer

from nvl.cli.menu import menu
from nvl.cli.render.output import note
from nvl.common.errors import BadInput, NvlError
from nvl.common.text import is_utf8

_HELP = (
    "Run jobs on NVL72 racks, and keep them running through hardware faults.\n\nIf you are new "
    "to nvlctl, try `nvlctl demo`. The variable NVLCTL_CONFIG names the config file.\n\nThe exit "
    "code is 0 on success, 1 if the request was refused or failed, 2 for bad usage or input, and "
    "3 if the controller cannot be reached."
)
_COMMANDS = {
    "demo": ("demo", "Take a short tour on simulated racks."),
    "status": ("overview", "Show the cluster at a glance."),
    "pause": ("overview", "Pause automatic recovery."),
    "resume": ("overview", "Resume automatic recovery after a pause or a halt."),
    "snapshot": ("overview", "Print the racks and jobs, for `nvlctl plan place`."),
    "top": ("top", "Watch the whole cluster on one screen."),
    "run": ("run", "Run a command in a Slurm allocation, in place of srun."),
    "events": ("events", "Show what has changed: who did it, why and when."),
    "usage": ("usage", "Show each user's GPU-hours and goodput."),
    "inventory": ("inventory", "List drivers, firmware and serial numbers."),
    "doctor": ("doctor", "Check this machine and the cluster for problems."),
    "support-bundle": ("support_bundle", "Gather state, configs and logs for a bug report."),
    "replay": ("replay", "Play a fault trace through the scheduler."),
    "backup": ("backup", "Copy the controller's store and history to a file."),
    "restore": ("backup", "Restore what a backup has and the controller lacks."),
    "topology": ("topology", "Draw each rack's trays by job and health."),
    "job": ("job", "Submit, watch and cancel jobs."),
    "service": ("service", "Run inference services, whose replicas fail apart."),
    "node": ("node", "See nodes, and take them out of service and back."),
    "rack": ("rack", "See racks and their NVLinks, or rename or remove one."),
    "maintenance": ("maintenance", "Roll an action, such as a driver upgrade, over racks."),
    "check": ("check", "Test idle nodes, and find those that fall behind."),
    "fabric": ("fabric", "Look at the scale-out network and its cabling."),
    "alert": ("alert", "See, silence and test alerts."),
    "incident": ("incident", "See what hardware went wrong, and what was done."),
    "xid": ("xid", "Explain a kernel log's faults, with no controller."),
    "plan": ("plan", "Plan placement, capacity and the network."),
    "config": ("config", "Check config files."),
    "pki": ("pki", "Issue, list, renew and revoke certificates."),
    "kubernetes": ("kubernetes", "Work on a Kubernetes cluster directly."),
    "sim": ("sim", "Run a real controller and agents on simulated hardware."),
}

app = typer.Typer(
    cls=menu(_COMMANDS),
    help=_HELP,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        from nvl.common.service import release

        print(f"nvlctl {release()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if bad := next((word for word in sys.argv[1:] if not is_utf8(word)), None):
            raise BadInput(
                f"the argument {bad[:80]!r} is not valid UTF-8; check your terminal's encoding"
            )
        app(prog_name="nvlctl")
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
