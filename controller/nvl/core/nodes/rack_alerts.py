"""Alerts about a whole rack: `RackFabricFault`, `NVLinkDegrading`, and `NodeSilent` when all its
nodes are silent. All the NVLink domains of one rack share them.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from nvl.core.alerts import alerts
from nvl.core.nodes import node_alerts, nvlink_blame
from nvl.core.state.alert import FABRIC_DOWN, AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.job import Job
from nvl.core.state.node import Node, Rack, RackFault
from nvl.core.state.outside_job import OutsideJob

_DEGRADING = "link_degrading"
_MAX_QUOTED = 4
_NAMES = AlertName.RACK_FABRIC_FAULT, AlertName.NVLINK_DEGRADING, AlertName.NODE_SILENT


def review(cluster: Cluster, rack: Rack) -> None:
    if rack.alerted_as not in ("", rack.name):
        resolve_all(cluster, rack)
    domains, nodes = cluster.domains(rack.name), cluster.nodes_in(rack.name)
    worst = max(domains, key=lambda domain: (bool(domain.fault), bool(domain.switch_findings)))
    _review_fault(cluster, worst, cluster.nodes_of(worst.id) if worst.fault else nodes)
    _review_degrading(cluster, worst, nodes)
    is_firing = any(alerts.is_firing(cluster, name, {"rack": rack.name}) for name in _NAMES)
    for domain in domains:
        if domain.alerted_as != (name := rack.name if is_firing else ""):
            domain.alerted_as = name
            cluster.save(domain)


def resolve_all(cluster: Cluster, rack: Rack) -> None:
    for name in _NAMES:
        alerts.resolve(cluster, name, {"rack": rack.alerted_as})


def review_silent_rack(cluster: Cluster, rack: Rack) -> None:
    """Call before its nodes' own alerts are reviewed, since this alert replaces theirs."""
    name, subject = AlertName.NODE_SILENT, {"rack": rack.name}
    was_silent = alerts.is_firing(cluster, name, subject)
    if not (was_silent or cluster.silent):
        return
    nodes = cluster.nodes_in(rack.name)
    if not _is_rack_silent(cluster, rack, nodes, was_silent=was_silent):
        alerts.resolve(cluster, name, subject)
        return
    action = (
        "Its BMCs say that it is off. Check the rack's power."
        if all(node.is_off for node in nodes)
        else "Check the rack's power and its management network. If it is off, "
        f"`nvlctl node down --rack {rack.name}` lets its jobs start elsewhere."
    )
    notes = {
        "summary": f"{rack.name} has stopped reporting: all {len(nodes)} of its nodes went silent",
        "action": action,
    }
    impacts = _impacts(cluster, nodes)
    notes = alerts.earlier_notes(cluster, name, subject) | notes | _impact_note(impacts)
    part = f"the power or management network of {rack.name}"
    alerts.fire(
        cluster,
        name,
        subject,
        Severity.CRITICAL,
        notes,
        nodes=nodes,
        shared_part=part,
        jobs=impacts.values(),
    )


def _is_rack_silent(
    cluster: Cluster, rack: Rack, nodes: Sequence[Node], *, was_silent: bool
) -> bool:
    policy, now = cluster.policy, cluster.now.serving
    expected = [node for node in nodes if node_alerts.is_expected(cluster, node)]
    if not any(node.silent for node in expected):
        return False
    if any(node.name in cluster.unheard for node in nodes):
        cluster.work.racks.add_in(rack.id, 1)
        return was_silent
    contacts = [cluster.contacts[node.name] for node in nodes if not node.silent]
    if all(now - contact.heard_at > policy.silence_seconds / 2 for contact in contacts):
        return was_silent or len(expected) > 1
    # A BMC tells of the first node early, when the others have each missed just one heartbeat.
    are_late = (not c.connected or now - c.heard_at > policy.silence_seconds / 4 for c in contacts)
    if any(node.is_off for node in expected) and all(are_late):
        return was_silent or len(expected) > 1
    # Its nodes come back one by one, and those that are a little slower have no fault.
    returned = max((contact.returned_at for contact in contacts), default=-math.inf)
    remaining = returned + policy.replace_after_seconds - now
    return was_silent and not cluster.work.racks.has_elapsed(rack.id, remaining)


def _review_fault(cluster: Cluster, rack: Rack, nodes: Sequence[Node]) -> None:
    name, subject = AlertName.RACK_FABRIC_FAULT, {"rack": rack.name}
    switch_reported = [
        finding for findings in rack.switch_findings.values() for finding in findings
    ]
    if not (rack.fault or switch_reported):
        alerts.resolve(cluster, name, subject)
        return
    notes, severity = alerts.earlier_notes(cluster, name, subject), Severity.WARNING
    parts = [f"switch tray {tray}" for tray in rack.switch_findings]
    impacts = _impacts(cluster, nodes) if rack.fault else {}
    if switch_reported:
        quoted = switch_reported[:_MAX_QUOTED]
        notes["switches"] = "; ".join(f"{finding} ({finding.evidence})" for finding in quoted)
    if rack.fault:
        parts.insert(0, _chips(rack.fault.links))
        notes |= _fault_notes(rack, rack.fault, nodes) | _impact_note(impacts)
        if not all(node.holds for node in nodes) or any(cluster.seat(n.name) for n in nodes):
            severity = Severity.CRITICAL
    else:
        notes |= {
            "summary": f"{rack.name}: {switch_reported[0]}",
            "evidence": switch_reported[0].evidence,
            "action": switch_reported[0].action,
            "impact": "The rack is in service: its GPUs report nothing that this would explain.",
        }
    part = f"{' and '.join(parts[:_MAX_QUOTED])} of {rack.name}"
    alerts.fire(
        cluster,
        name,
        subject,
        severity,
        notes,
        nodes=nodes,
        shared_part=part,
        cause=FABRIC_DOWN if rack.fault else "",
        jobs=impacts.values(),
    )


def _chips(links: Sequence[int]) -> str:
    return f"switch chip {', '.join(map(str, links))}" if links else "the NVLink fabric"


def _fault_notes(rack: Rack, fault: RackFault, nodes: Sequence[Node]) -> dict[str, str]:
    seen = f"{len(fault.witnesses)} of {len(nodes)} nodes report"
    if fault.links:
        links = ", ".join(map(str, fault.links))
        seen += f" NVLink {links}"
        check = f"Repair the switch tray that serves NVLink {links} of every GPU"
    else:
        seen += " NVLink faults"
        check = "Check the switch trays and the fabric manager"
    return {
        "summary": f"{rack.name} is out of service: {nvlink_blame.describe(fault.links)}",
        "evidence": f"{seen}. {fault.evidence}",
        "action": f"{check}, then reboot the failed nodes. See `nvlctl rack show {rack.name}`.",
    }


def _impacts(cluster: Cluster, nodes: Sequence[Node]) -> dict[str, Job | OutsideJob]:
    """Each job that is hurt, keyed by a sentence that says what happened to it."""
    return {text: job for node in nodes for job, text, _ in node_alerts.impacts(cluster, node)}


def _impact_note(impacts: Collection[str]) -> dict[str, str]:
    more = f"; and {len(impacts) - _MAX_QUOTED} more" if len(impacts) > _MAX_QUOTED else ""
    return {"impact": "; ".join([*impacts][:_MAX_QUOTED]) + more} if impacts else {}


def _review_degrading(cluster: Cluster, rack: Rack, nodes: Sequence[Node]) -> None:
    """When the same link degrades on many nodes, its switch chip is blamed."""
    name = AlertName.NVLINK_DEGRADING
    degrading = {node.name: _degrading_links(node) for node in nodes}
    votes = Counter(link for found in degrading.values() for link in {f.links for f in found})
    needed = nvlink_blame.quorum(cluster, len(nodes))
    shared = sorted(links for links, count in votes.items() if count >= needed)
    for node in nodes:
        subject = {"node": node.name}
        own = [finding for finding in degrading[node.name] if finding.links not in shared]
        if not own or node.failure:
            alerts.resolve(cluster, name, subject)
            continue
        notes = {
            "summary": f"{node.name}: " + "; ".join(map(str, own[:_MAX_QUOTED])),
            "evidence": own[0].evidence,
            "action": own[0].action,
            "rack": rack.name,
        }
        alerts.fire(cluster, name, subject, Severity.WARNING, notes, nodes=[node], pci=own[0].pci)
    if not shared or rack.fault:
        alerts.resolve(cluster, name, {"rack": rack.name})
        return
    chips = ", ".join(str(link) for links in shared for link in links)
    notes = {
        "summary": f"{rack.name}: the links of switch chip {chips} are degrading",
        "evidence": f"NVLink {chips} is degrading on {votes[shared[0]]} of {len(nodes)} nodes",
        "action": "Nothing is drained for this. Check that switch tray when you next can.",
    }
    subject, part = {"rack": rack.name}, f"switch chip {chips} of {rack.name}"
    alerts.fire(cluster, name, subject, Severity.WARNING, notes, nodes=nodes, shared_part=part)


def _degrading_links(node: Node) -> list[Finding]:
    return [f for f in node.conditions if f.code == _DEGRADING and f.verdict is not Verdict.IGNORE]
