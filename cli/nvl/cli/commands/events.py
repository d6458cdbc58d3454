"""`nvlctl events`: print or follow the event log."""

import json
from typing import Annotated, Any

import typer

from nvl.cli import periods
from nvl.cli.arguments import connect, examples
from nvl.cli.render.output import Data, Format, Output, emit, line, moment, plain, table
from nvl.common.config import as_list
from nvl.common.errors import BadInput

app = typer.Typer()


@app.command(
    epilog=examples(
        "nvlctl events --node r001-n07",
        "nvlctl events --since 2026-03-01 --until 2026-03-02 --kind node_failed",
        "nvlctl events --follow --kind node_failed,member_swapped -o json",
    )
)
def events(
    job: Annotated[
        str, typer.Option(metavar="NAME", help="Show only the events of this job, by name or id.")
    ] = "",
    node: Annotated[
        str, typer.Option(metavar="NAME", help="Show only the events of this node.")
    ] = "",
    rack: Annotated[
        str, typer.Option(metavar="NAME", help="Show only the events of this rack's nodes.")
    ] = "",
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar="KINDS", help="Show only these kinds of event, such as node_failed."),
    ] = None,
    actor: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Show only what this person did. The controller's name is `controller`.",
        ),
    ] = "",
    since: periods.Since = None,
    until: periods.Until = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=2**31,
            help="How many of the latest events to show, or 0 for all. Default: 1,000, or 10 "
            "with --follow, or all with --since.",
        ),
    ] = None,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", "-f", help="Keep printing new events. With -o json, each is one line."
        ),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Show what has changed: who did it, why and when.

    The controller has the last 10,000 events at hand. With --since or --until, it reads the
    history.
    """
    kinds = [word.strip().lower() for word in as_list(",".join(kind or ()))]
    has_period = (since, until) != (None, None)
    if follow and has_period:
        raise BadInput("--follow cannot have --since or --until; --limit says where it begins")
    periods.check(since, until)
    if limit is None:
        limit = 10 if follow else 1000 if since is None else 0
    filters: dict[str, Any] = {"job": job, "node": node, "rack": rack, "actor": actor}
    filters |= {"kinds": kinds, "limit": limit}
    with connect() as client:
        if has_period:
            found = client.history.events(since, until, on_gap=periods.note_gap, **filters)
        else:
            found = client.events(follow=follow, **filters)
        if not follow:
            emit(output, [*map(plain, found)], _draw)
            return
        for event in map(plain, found):
            if output is Format.JSON:
                print(json.dumps(event), flush=True)
            else:
                line("{}  {:<10}  {:<16}  {}".format(*_row(event)))


def _row(event: Data) -> tuple[object, ...]:
    return moment(event["at"]), event["actor"], event["kind"], event["message"]


def _draw(entries: list[Data]) -> None:
    table(["TIME", "WHO", "EVENT", "WHAT AND WHY"], map(_row, entries))
