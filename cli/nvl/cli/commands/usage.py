"""`nvlctl usage`: the GPU-hours and goodput of each user in a period."""

from typing import Annotated

import typer

from nvl.cli import periods
from nvl.cli.arguments import connect, examples
from nvl.cli.render.output import Data, Sheet, SheetOutput, emit_sheet, plain, table
from nvl.proto.v1 import history_pb2 as pb

app = typer.Typer()


@app.command(
    epilog=examples(
        "nvlctl usage --since 30d",
        "nvlctl usage --since 2026-03-01 --until 2026-04-01 -o csv > march.csv",
    )
)
def usage(
    since: Annotated[float, periods.SINCE],
    until: periods.Until = None,
    user: Annotated[str, typer.Option(metavar="NAME", help="Show only this user.")] = "",
    output: SheetOutput = Sheet.TABLE,
) -> None:
    """Show each user's GPU-hours, spares included, and goodput.

    Only the part of a job that lies in the period counts. Running jobs count up to now.
    """
    periods.check(since, until)
    with connect() as client:
        users = client.history.usage(since, until, user, on_gap=periods.note_gap)
    emit_sheet(output, [*map(plain, users)], [*pb.UserUsage.DESCRIPTOR.fields_by_name], _draw)


def _draw(users: list[Data]) -> None:
    table(
        ["USER", "GPU-HOURS", "OF WHICH SPARE", "JOBS", "GOODPUT"],
        [
            (
                each["user"],
                f"{each['gpu_hours']:,.2f}",
                f"{each['spare_gpu_hours']:,.2f}",
                f"{each['jobs']:,}",
                None if each["goodput"] is None else f"{each['goodput']:.1%}",
            )
            for each in users
        ],
    )
