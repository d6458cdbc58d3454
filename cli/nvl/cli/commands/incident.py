"""`nvlctl incident`: show a hardware fault and what followed, in a form that fits a ticket."""

from typing import Annotated

import typer

from nvl.cli import periods, times
from nvl.cli.arguments import connect, examples
from nvl.cli.render import gpu_history
from nvl.cli.render.output import (
    Data,
    Format,
    Output,
    Sheet,
    SheetOutput,
    age,
    emit,
    emit_sheet,
    fields,
    heading,
    line,
    moment,
    plain,
    state,
    table,
)
from nvl.common.errors import BadInput
from nvl.common.hostlist import compress
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.history_pb2 import PartFailures

app = typer.Typer()

_NOTES = {
    "summary": "What",
    "rack": "Rack",
    "evidence": "Evidence",
    "repeats": "Repeats",
    "switches": "Switches",
    "related": "Related",
    "impact": "Impact",
    "action": "Next step",
    "runbook_url": "Runbook",
}


@app.command("list", epilog=examples("nvlctl incident list", "nvlctl incident list --since 90d"))
def list_incidents(
    since: periods.Since = None, until: periods.Until = None, output: Output = Format.TABLE
) -> None:
    """List open incidents and recently closed ones, without their parts and timelines.

    With --since or --until, it lists those that were open in that period, from the history.
    """
    periods.check(since, until)
    with connect() as client:
        if (since, until) == (None, None):
            incidents = [*map(plain, client.incidents())]
        else:
            found = client.history.incidents(since, until, on_gap=periods.note_gap)
            incidents = sorted(map(plain, found), key=lambda each: each["opened_at"])
    emit(output, incidents, _listing)


@app.command(
    epilog=examples(
        "nvlctl incident report --since 90d",
        "nvlctl incident report --since 2026-01-01 --until 2026-04-01 -o csv > vendor.csv",
    )
)
def report(
    since: Annotated[float, periods.SINCE],
    until: periods.Until = None,
    output: SheetOutput = Sheet.TABLE,
) -> None:
    """Add up failures and downtime by serial number and cause, for a vendor.

    An open incident counts up to now. A fault that nodes share is listed under the shared part.
    """
    periods.check(since, until)
    with connect() as client:
        parts = client.history.failures(since, until, on_gap=periods.note_gap)
    emit_sheet(output, [*map(plain, parts)], [*PartFailures.DESCRIPTOR.fields_by_name], _report)


@app.command(epilog=examples("nvlctl incident show 17", "nvlctl incident show r001-n07"))
def show(
    name: Annotated[
        str,
        typer.Argument(
            metavar="[NUMBER|NODE|RACK]",
            help="An incident's number, or a node or rack for its latest incident. Default: the "
            "latest incident of all.",
        ),
    ] = "",
    until: Annotated[
        float | None,
        typer.Option(
            metavar="TIME",
            parser=times.past,
            help=f"Show the latest that had opened by this time. {times.HELP}",
        ),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Show an incident: the evidence, the parts, the timeline and the next step."""
    with connect() as client:
        if until is None:
            incident = client.operator.GetIncident(pb.GetIncidentRequest(name=name))
        else:
            incident = client.history.incident(name, until)
    emit(output, plain(incident), _in_full)


@app.command(
    epilog=examples(
        "nvlctl incident note 17 'the tray is on its way to the vendor' --ticket RMA-4411",
    )
)
def note(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NUMBER|NODE|RACK",
            help="An incident's number, or a node or rack for its latest incident.",
        ),
    ],
    text: Annotated[str, typer.Argument(metavar="[TEXT]", help="The note.")] = "",
    ticket: Annotated[
        str | None,
        typer.Option(help="Its ticket's number or URL, in place of any other. '' removes it."),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Add a note or a ticket's number to an incident, open or closed."""
    if not text.strip() and ticket is None:
        raise BadInput("give a note, or --ticket")
    request = pb.NoteIncidentRequest(name=name, text=text, ticket=ticket)
    with connect() as client:
        incident = client.operator.NoteIncident(request)
    said = f"Added to incident {incident.number}: {incident.annotations['summary']}"
    emit(output, plain(incident), lambda _: line(said))


def _state(incident: Data) -> object:
    return state("resolved" if incident["closed_at"] else incident["labels"]["severity"])


def _listing(incidents: list[Data]) -> None:
    table(
        ["INCIDENT", "ALERT", "STATE", "OPENED", "LASTED", "TICKET", "SUMMARY"],
        [
            (
                incident["number"],
                incident["labels"]["alertname"],
                _state(incident),
                moment(incident["opened_at"]),
                age(incident["opened_at"], incident["closed_at"]),
                incident["ticket"],
                incident["annotations"].get("summary"),
            )
            for incident in incidents
        ],
    )


def _report(parts: list[Data]) -> None:
    table(
        ["SERIAL OR PART", "GPU", "NODE", "CAUSE", "FAILURES", "HOURS DOWN", "LAST", "TICKETS"],
        [
            (
                part["serial"] or part["shared_part"],
                part["gpu_uuid"] or part["gpu_serial"],
                part["node"],
                part["cause"],
                part["failures"],
                f"{part['downtime_hours']:,.2f}" + ", still open" * part["open"],
                moment(part["last_opened_at"]),
                " ".join(part["tickets"]),
            )
            for part in parts
        ],
    )


def _in_full(incident: Data) -> None:
    fields(
        ("Incident", f"{incident['number']}, {incident['labels']['alertname']}"),
        ("State", _state(incident)),
        ("Ticket", incident["ticket"]),
        ("Opened", moment(incident["opened_at"])),
        ("Closed", moment(incident["closed_at"])),
        *((label, incident["annotations"].get(name)) for name, label in _NOTES.items()),
    )
    heading("Parts")
    columns = ("node", "chassis_serial", "slot", "tray", "serial", "driver_version")
    if rows := [[part[name] for name in columns] for part in incident["parts"] if part["node"]]:
        table(
            ["NODE", "CHASSIS", "SLOT", "TRAY INDEX (FROM 0)", "BOARD SERIALS", "DRIVER"],
            rows,
            "  ",
        )
    for part in (part for part in incident["parts"] if part["name"]):
        chassis = f", in chassis {part['chassis_serial']}" * bool(part["chassis_serial"])
        line(f"  {part['name']}{chassis}")
        line(f"  Shared by {compress(incident['nodes'])}, which are not to blame.")
    for gpu in filter(None, (part["gpu"] for part in incident["parts"])):
        where = f"at PCI {gpu['pci']}, on board {gpu['serial'] or 'unknown'}"
        line(f"  GPU {gpu['index']}: {gpu['name']} {where}, {gpu['uuid']}")
    if incident["history"]:
        gpu_history.draw("Its GPUs beforehand", incident["history"])
    if incident["notes"]:
        heading("Notes")
        table([], [(moment(n["at"]), n["author"], n["text"]) for n in incident["notes"]], "  ")
    heading("Timeline")
    entries: list[tuple[object, ...]] = []
    for event in incident["timeline"]:
        entries.append((moment(event["at"]), event["actor"], event["message"]))
        entries += [(" ", " ", f"  | {text}") for text in event["evidence"].splitlines()]
    table([], entries, "  ")
    if incident["left_out"]:
        line(f"  And {incident['left_out']:,} more events, which `nvlctl events` shows.")
