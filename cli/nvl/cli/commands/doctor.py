"""`nvlctl doctor`: run the checks of this machine and the cluster, and print their results."""

from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import examples
from nvl.cli.commands import doctor_checks
from nvl.cli.render.output import Data, Format, Output, emit, state, table

app = typer.Typer()

AgentFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="The agent's config file. Default: /etc/nvlctl/agent.toml, if it exists.",
    ),
]
ControllerFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="The controller's config file. Default: /etc/nvlctl/controller.toml, if it exists.",
    ),
]


@app.command(epilog=examples("nvlctl doctor"))
def doctor(
    agent_config: AgentFile = None,
    controller_config: ControllerFile = None,
    output: Output = Format.TABLE,
) -> None:
    """Check this machine and the cluster, and say how to fix each problem.

    The exit status is 1 if any check fails.
    """
    results = [*doctor_checks.examine(doctor_checks.config_files(agent_config, controller_config))]
    emit(output, [result._asdict() for result in results], _draw)
    if any(result.state == "failed" for result in results):
        raise typer.Exit(1)


def _draw(results: list[Data]) -> None:
    rows: list[tuple[object, ...]] = []
    for result in results:
        rows.append((result["check"], state(result["state"]), result["detail"]))
        rows += [(" ", " ", f"Fix: {result['fix']}")] if result["fix"] else []
    table(["CHECK", "STATE", "DETAIL"], rows)
