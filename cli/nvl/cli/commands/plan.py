"""`nvlctl plan`: the group of planning commands, which need no controller."""

import typer

from nvl.cli.menu import menu

_COMMANDS = {
    "place": ("plan_place", "Show where a job would go, or why it would wait."),
    "capacity": ("plan_capacity", "Show how many nodes each slice size can use."),
    "network": ("plan_network", "Estimate communication times, switches and cables."),
}

app = typer.Typer(cls=menu(_COMMANDS))
