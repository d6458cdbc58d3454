"""`nvlctl job exec` and `nvlctl job forward`, and the prompt of `job submit --interactive`."""

import typer

app = typer.Typer()
