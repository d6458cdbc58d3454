"""Findings about a node's host, and whether a node is to blame for one that others have too.

When a file server goes down, every node finds its mount dead. So such a fault is only the node's
own once the others have had time to report theirs. One that is shared is one alert, and fails no
node.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nvl.core.alerts import alerts, brakes
from nvl.core.nodes import health, nvlink_blame
from nvl.core.state.alert import AlertName, Severity, alert_key
from nvl.core.state.cluster import Cluster
from nvl.core.state.findings import Finding, HostFinding, Noted, Spread, Verdict
from nvl.core.state.inputs import HostFault
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView

REPORT_PREFIX = "report/"
#: Once this many nodes have newly shown a part's fault, it is likely to be shared.
_CROWD = 3
#: Past this many nodes, a part's faults are not logged one by one, and are reviewed each second.
_FLOOD = 36
_LOOK_SECONDS = 5


def take_faults(cluster: Cluster, node: Node, faults: Mapping[str, HostFault | None]) -> None:
    """Of an agent's report."""
    for part in [p for p in node.host_findings if not (p in faults or p.startswith(REPORT_PREFIX))]:
        put(cluster, node, part, None)
    for part, fault in faults.items():
        if fault is None:
            continue
        known, finding = node.host_findings.get(part), health.overridden(cluster, fault.finding)
        if known and known.finding == finding:
            continue
        new = HostFinding(finding, finding, cluster.now.unix)
        if finding.drains or finding.verdict is Verdict.FATAL:
            new.settle_seconds, new.is_settled = fault.settle_seconds, False
            if known and known.settle_seconds:
                new.since, new.is_settled, new.spread = known.since, known.is_settled, known.spread
            new.counts_as = _as_it_counts(new, is_crowded=True)
        put(cluster, node, part, new)
        if not known and len(cluster.faulty_parts.get(part, ())) <= _FLOOD:
            health.log_finding(cluster, node, new.counts_as)


def take_reboot(cluster: Cluster, node: Node, boot_id: str) -> None:
    """Neither a report that stands, nor a fault not yet looked for again, is a second failure."""
    for part, known in node.host_findings.items():
        is_fatal_report = part.startswith(REPORT_PREFIX) and known.finding.verdict is Verdict.FATAL
        if is_fatal_report and node.failure and node.awaits_reset:
            node.failure.boot_id = boot_id
            node.failure.cause = Noted(known.finding, node.failure.cause.at)
        if known.settle_seconds and known.counts_as.verdict is Verdict.FATAL:
            known.since, known.is_settled = cluster.now.unix, False
            known.counts_as = _as_it_counts(known, is_crowded=False)
            cluster.work.parts.add(part)


def put(cluster: Cluster, node: Node, key: str, new: HostFinding | None) -> None:
    """With None, the finding has ended."""
    old = node.host_findings.pop(key, None)
    if new:
        node.host_findings[key] = new
    is_fatal = [each is not None and each.finding.verdict is Verdict.FATAL for each in (old, new)]
    if old and is_fatal == [True, False]:
        _end_failure(node, old.finding)
    cluster.save(node)
    if len(cluster.faulty_parts.get(key, ())) > _FLOOD:
        cluster.work.parts.add_in(key, 1)
    else:
        cluster.work.parts.add(key)


def _end_failure(node: Node, ended: Finding) -> None:
    """No reboot is needed to undo such a fault: its end stands for the reset."""
    failure = node.failure
    if failure and node.awaits_reset and failure.cause.finding.code == ended.code:
        if others := node.fatal_findings:
            failure.cause = Noted(others[0], failure.cause.at)
        else:
            failure.was_reset = True


def review(cluster: Cluster, part: str) -> None:
    nodes = [cluster.nodes[name] for name in sorted(cluster.faulty_parts.get(part, ()))]
    before = [node.host_findings[part] for node in nodes]
    spreads = _spreads(cluster, [node for node in nodes if not node.silent])
    after = [_settled(cluster, part, n, spreads.get(n.rack_id, Spread.OWN)) for n in nodes]
    is_crowded = sum(not each.is_settled for each in after) >= _CROWD
    for node, known, new in zip(nodes, before, after, strict=True):
        new.counts_as = _as_it_counts(new, is_crowded=is_crowded)
        if new != known:
            node.host_findings[part] = new
            if new.counts_as == known.counts_as:
                cluster.save_bookkeeping(node)
            else:
                cluster.save(node)
                nvlink_blame.judge_node(cluster, node)
    _review_alert(cluster, part, [node for node in nodes if node.rack_id in spreads])


def _spreads(cluster: ClusterView, nodes: Sequence[Node]) -> dict[str | None, Spread]:
    """By the id of each rack in which the fault is shared."""
    counts = Counter(node.rack_id for node in nodes)
    reporting = len(cluster.nodes) - len(cluster.silent)
    is_many = len(nodes) >= max(2, min(_CROWD, reporting))
    if is_many and len(nodes) > min(brakes.limit(cluster), reporting / 2):
        return dict.fromkeys(counts, Spread.FLEET)
    return {
        rack_id: Spread.RACK
        for rack_id, count in counts.items()
        if rack_id and count >= nvlink_blame.quorum(cluster, len(cluster.rack_nodes[rack_id]))
    }


def _settled(cluster: Cluster, part: str, node: Node, spread: Spread) -> HostFinding:
    known = node.host_findings[part]
    new, now = replace(known, spread=spread), cluster.now.unix
    if spread < known.spread:
        # The shared cause may have ended, and this node have yet to look again.
        new.since, new.is_settled = now, False
    if not new.is_settled:
        remaining = new.since + new.settle_seconds - now
        # Agents that have yet to find a new controller may have the same to say, and a silent
        # node's fault may have ended.
        if cluster.unheard or node.silent:
            remaining = max(remaining, _LOOK_SECONDS)
        new.is_settled = cluster.work.parts.has_elapsed(part, remaining)
    return new


def _as_it_counts(fault: HostFinding, *, is_crowded: bool) -> Finding:
    if fault.is_own:
        return fault.finding
    drains = fault.spread is not Spread.FLEET and (fault.is_settled or not is_crowded)
    return replace(fault.finding, verdict=Verdict.DEGRADED, drains=drains)


def _review_alert(cluster: Cluster, part: str, nodes: Sequence[Node]) -> None:
    """`nodes` are those that share the fault."""
    name, subject = AlertName.SHARED_HOST_FAULT, {"part": part}
    faults = [node.host_findings[part] for node in nodes]
    if not nodes:
        alerts.resolve(cluster, name, subject)
    elif alerts.is_firing(cluster, name, subject) or any(fault.is_settled for fault in faults):
        finding, is_fleets = faults[0].finding, faults[0].spread is Spread.FLEET
        effect = "They are too many to keep work off, and are chosen last."
        # Nodes recover one by one, and the record should not end as the fault of the last three.
        key, incidents = alert_key(name, subject), cluster.incidents.open
        most = max(len(nodes), incidents[key].most_sharers if key in incidents else 0)
        notes = {
            "summary": f"on {most:,} nodes, {finding}",
            "evidence": f"{nodes[0].name}: {finding.evidence}",
            "impact": f"No node is blamed. {effect if is_fleets else 'They take no new work.'}",
            "action": "Look for what they share, such as a file server or the way to it.",
        }
        severity = Severity.CRITICAL if is_fleets else Severity.WARNING
        alerts.fire(cluster, name, subject, severity, notes, nodes=nodes, shared_part=part)
        if (incident := incidents.get(key)) and incident.most_sharers != most:
            incident.most_sharers = most
            cluster.save(incident)


def own_drain(node: Node) -> Finding | None:
    """What keeps new work off the node, leaving out what is or may be others' fault too."""
    shared = [each.counts_as for each in node.host_findings.values() if not each.is_own]
    return next((finding for finding in node.draining_findings if finding not in shared), None)
