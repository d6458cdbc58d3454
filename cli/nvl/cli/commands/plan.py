"""`nvlctl plan`: the group of planning commands, which need no controller."""

from nvl.cli.arguments import group
from nvl.cli.commands import plan_capacity, plan_network, plan_place

app = group("Plan placement, usable capacity and the network, without a controller.")
app.add_typer(plan_place.app)
app.add_typer(plan_capacity.app)
app.add_typer(plan_network.app)
