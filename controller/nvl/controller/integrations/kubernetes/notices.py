"""Events that follow from no order: incidents on their nodes, and advice on workloads."""

from nvl.controller.integrations.kubernetes.events import Events
from nvl.controller.integrations.kubernetes.inventory import Inventory
from nvl.core.state.alert import Incident
from nvl.core.state.policy import MAX_CLOSED_INCIDENTS
from nvl.core.state.view import ClusterView
from nvl.kubernetes.names import GATE
from nvl.kubernetes.objects import DISRUPTION

_NOTES = ("summary", "impact", "action")
_ADVICE = (
    "each pod that nvlctl replaces will count as a failure; add a podFailurePolicy that ignores "
    f"the condition {DISRUPTION}"
)


class Notices:
    def __init__(self, events: Events, inventory: Inventory) -> None:
        self._events, self._inventory = events, inventory
        #: By number: the incidents that have changed, and those that have been told to be open.
        self._changed: dict[int, Incident] = {}
        self._open: set[int] = set()

    def take_incident(self, incident: Incident) -> None:
        if len(self._changed) < MAX_CLOSED_INCIDENTS or incident.number in self._open:
            self._changed[incident.number] = incident

    def tell_incidents(self, cluster: ClusterView) -> None:
        changed, self._changed = self._changed, {}
        for number, incident in changed.items():
            alert = incident.alert
            if number not in self._open:
                notes = (alert.annotations.get(key, "").rstrip(".") for key in _NOTES)
                story = ". ".join(filter(None, notes))
                self._tell(cluster, incident, alert.name, f"Incident {number}: {story}.")
            self._open.add(number)
            if alert.ends_at is not None:
                self._open.remove(number)
                self._tell(
                    cluster, incident, f"{alert.name}Resolved", f"Incident {number} is over."
                )

    def _tell(self, cluster: ClusterView, incident: Incident, reason: str, text: str) -> None:
        once, is_warning = str(incident.number), reason == incident.alert.name
        outside = (node for node in cluster.known_nodes(incident.nodes) if node.is_outside)
        for node in filter(None, (self._inventory.node(node.name) for node in outside)):
            self._events.add(
                "Node", node.metadata, str(reason), text, is_warning=is_warning, once=once
            )

    def tell_ungated(self) -> None:
        text = f"nvlctl does not place this pod, since it lacks the scheduling gate {GATE}"
        while self._inventory.ungated:
            pod = self._inventory.ungated.popleft()
            self._events.add("Pod", pod.metadata, "NoGate", text, is_warning=True)

    def advise(self, job_id: str) -> None:
        if (group := self._inventory.groups.get(job_id)) and not group.is_advised:
            group.is_advised = True
            for owner in self._inventory.owners_of(group):
                if owner.counts_disruptions:
                    self._events.add(
                        "Job", owner.metadata, "NoFailurePolicy", _ADVICE, is_warning=True
                    )
