"""Adding to an incident: a person's note or ticket, and its GPUs' last minutes."""

from nvl.core.state.alert import Note
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import HistoryRead, Invalid, NoteIncident, Refused
from nvl.core.state.policy import MAX_NOTES, MAX_REASON_LENGTH

_MAX_TICKET_LENGTH = 200


def take_note(cluster: Cluster, command: NoteIncident) -> None:
    text, ticket = command.text.strip(), command.ticket and command.ticket.strip()
    if not command.name or not (text or ticket is not None):
        raise Invalid("name an incident, and give a note or a ticket")
    if len(text) > MAX_REASON_LENGTH or len(ticket or "") > _MAX_TICKET_LENGTH:
        raise Invalid(
            f"a note has at most {MAX_REASON_LENGTH} characters, and a ticket {_MAX_TICKET_LENGTH}"
        )
    incident = cluster.incidents.find(command.name)
    if text and len(incident.notes) >= MAX_NOTES:
        raise Refused(f"incident {incident.number} has {MAX_NOTES} notes already")
    if text:
        incident.notes.append(Note(cluster.now.unix, command.actor, text))
    if ticket is not None:
        incident.ticket = ticket
    cluster.save(incident)
    said = [f"ticket {ticket or 'removed'}"] * (ticket is not None) + [text] * bool(text)
    message = f"incident {incident.number}: {'; '.join(said)}"
    cluster.log(EventKind.INCIDENT_NOTED, message, actor=command.actor)


def take_history(cluster: Cluster, read: HistoryRead) -> None:
    if incident := cluster.incidents.all.get(read.incident):
        incident.history = read.samples
        cluster.save(incident)
