"""`nvlctl incident`: show a hardware fault and what followed, in a form that fits a ticket."""

from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples, group
from nvl.cli.render import gpu_history
from nvl.cli.render.output import (
    Data,
    Format,
    Output,
    age,
    emit,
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

app = group("See what went wrong with hardware, and what was done about it.")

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


@app.command("list", epilog=examples("nvlctl incident list"))
def list_incidents(output: Output = Format.TABLE) -> None:
    """List open incidents and recently closed ones, without their parts and timelines."""
    with connect() as client:
        incidents = client.incidents()
    emit(output, [plain(incident) for incident in incidents], _listing)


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
    output: Output = Format.TABLE,
) -> None:
    """Show an incident: the evidence, the parts, the timeline and the next step."""
    with connect() as client:
        incident = client.operator.GetIncident(pb.GetIncidentRequest(name=name))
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
