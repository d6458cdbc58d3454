"""Blaming an NVLink fault on a node, or on the NVLink fabric that its whole rack shares.

Link N of every GPU in a rack ends at switch chip N. So a node that reports an NVLink fault is only
a suspect, until its neighbours have had a moment to report the same. Any other fatal finding fails
its node at once.

A suspect's job need not wait so long. The rack's agents are asked at once, and if all are well, the
suspect *stands alone* and can be swapped.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from nvl.core.alerts import brakes
from nvl.core.nodes import failure_history, health, inquiries
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, Noted, Scope, Verdict
from nvl.core.state.inputs import SwitchReport
from nvl.core.state.node import Failure, Node, Rack, RackFault
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words

# A node with more links down than this has a fault of its own, and says nothing about one switch
# chip or tray.
_NARROW_LINKS = 6
# However long neighbours keep reporting, a suspect waits at most this many settling times.
LONGEST_WAIT = 5
_BOOT_SPREAD_SECONDS = 600

#: By node, its fatal findings that a fault of the NVLink fabric could explain.
_Evidence = Mapping[str, Sequence[Finding]]


def judge_node(cluster: Cluster, node: Node) -> None:
    """Call when its findings have changed."""
    local, shareable = _own_and_shareable(node)
    if local or (shareable and node.rack_id is None):
        _blame_node(cluster, node, (local or shareable)[0])
    elif shareable and node.suspect_since is None:
        node.suspect_since = cluster.now.unix
        cluster.save(node)
        if awaits_blame(node):
            waiting = "waiting to see if its rack has one too"
            message = f"{node.name} has an NVLink fault ({shareable[0]}); {waiting}"
            health.note(cluster, node, EventKind.NODE_SUSPECTED, message)
    if not shareable and node.suspect_since is not None:
        node.suspect_since = None
        cluster.save(node)


def _blame_node(cluster: Cluster, node: Node, finding: Finding) -> None:
    """If it was swapped while it was a suspect, its failure is still that job's."""
    if awaits_blame(node) and node.rack_id:
        since = node.suspect_since or 0
        for job in filter(None, map(cluster.occupant, cluster.rack_nodes[node.rack_id])):
            if any(g.at >= since and node.name in g.replaced.values() for g in job.history):
                cluster.work.displaced[node.name] = job
    health.fail(cluster, node, finding, node.boot_id)


def awaits_blame(node: Node) -> bool:
    """It has a fatal finding that is not yet blamed on either it or its rack."""
    return node.suspect_since is not None and not (node.awaits_reset or node.is_fenced)


def swapped_for(cluster: ClusterView, node: Node) -> str:
    """The fault for which a suspect has lost its rank, and been counted against the budget."""
    if not awaits_blame(node) or cluster.running_rank(node.name):
        return ""
    is_counted = cluster.brakes.spent.get(node.name, -math.inf) >= (node.suspect_since or 0)
    found = _own_and_shareable(node)[1]
    return str(found[0]) if is_counted and found else ""


def _own_and_shareable(node: Node) -> tuple[list[Finding], list[Finding]]:
    """Those that are plainly the node's own, and those that need not be. Log lines come first."""
    findings = [*(noted.finding for noted in node.logged), *node.lasting_findings]
    on_nvlink = [finding for finding in findings if finding.scope is Scope.FABRIC]
    local: list[Finding] = []
    shareable: list[Finding] = []
    for finding in findings:
        if finding.verdict is Verdict.FATAL:
            # After one GPU's fatal link error, the driver asks for a reset of its neighbours too.
            follows = finding.scope is Scope.RECOVERY and any(
                cause.pci == finding.pci or cause.verdict is Verdict.FATAL for cause in on_nvlink
            )
            (shareable if follows or finding.scope is Scope.FABRIC else local).append(finding)
    for group in (local, shareable):
        group.sort(key=lambda finding: finding.scope is Scope.RECOVERY)
    return local, shareable


def take_switch_report(cluster: Cluster, report: SwitchReport) -> None:
    if (rack := cluster.racks.get(report.rack_id)) is None:
        return
    before, rack.switch_findings = rack.switch_findings, dict(report.findings)
    if rack.switch_findings != before:
        cluster.save(rack)
    for tray, findings in rack.switch_findings.items():
        for finding in findings:
            if finding.key not in [known.key for known in before.get(tray, ())]:
                message, nodes = f"{rack.name}: {finding}", sorted(cluster.rack_nodes[rack.id])
                cluster.log(EventKind.SWITCH_FAULT, message, evidence=finding.evidence, nodes=nodes)


def quorum(cluster: ClusterView, voters: int) -> int:
    """How many of a rack's nodes must agree. Two could be chance, unless there are only two."""
    return max(2, min(3, voters), math.ceil(voters * cluster.policy.rack_fault_share - 1e-9))


def review_rack(cluster: Cluster, rack: Rack) -> None:
    nodes = cluster.nodes_of(rack.id)
    voters = [node for node in nodes if _can_vote(cluster, node)]
    evidence = {node.name: found for node in voters if (found := _own_and_shareable(node)[1])}
    confirmed = {
        n: found for n, found in evidence.items() if _is_confirmed(cluster, cluster.nodes[n], rack)
    }
    if (links := _shared_links(cluster, rack, confirmed, len(voters))) is not None:
        _fail_rack(cluster, rack, links, confirmed)
    elif rack.fault:
        _serve_probation(cluster, rack, rack.fault)
    _fence(cluster, nodes, is_fenced=rack.fault is not None)

    likely = _shared_links(cluster, rack, evidence, len(voters))
    for node in nodes:
        found = _own_and_shareable(node)[1]
        own = _unexplained(found, rack.fault.links) if rack.fault else found
        if rack.fault and found and not own:
            _blame_rack_instead(cluster, node, rack.fault, found[0])
        elif (
            own
            and (likely is None or _unexplained(own, likely))
            and _is_confirmed(cluster, node, rack)
            and _has_waited(cluster, node, rack, nodes)
        ):
            _blame_node(cluster, node, own[0])
        elif awaits_blame(node) and _needs_reset(node) and evidence.keys() == {node.name}:
            _ask_rack(cluster, node, nodes)


def _ask_rack(cluster: Cluster, node: Node, nodes: Sequence[Node]) -> None:
    running, contact = cluster.running_rank(node.name), cluster.contacts[node.name]
    if running is None or node.suspect_since is None:
        return
    if contact.rack_inquiry is None or contact.rack_inquiry[0] != node.suspect_since:
        others = [other.name for other in nodes if other is not node]
        contact.rack_inquiry = node.suspect_since, inquiries.ask(cluster, others, urgent=True)
    elif stands_alone(cluster, node):
        cluster.work.jobs.add(running[0].id)


def stands_alone(cluster: ClusterView, node: Node) -> str:
    """Its NVLink fault, if each neighbour has since read its own hardware and is well."""
    asked, found = cluster.contacts[node.name].rack_inquiry, _own_and_shareable(node)[1]
    if not (found and asked and asked[0] == node.suspect_since and node.rack_id):
        return ""
    others = (cluster.nodes[name] for name in cluster.rack_nodes[node.rack_id] - {node.name})
    are_well = all(
        inquiries.has_answered(cluster, other.name, asked[1])
        and not (other.not_ready or _own_and_shareable(other)[1])
        for other in others
        if _can_vote(cluster, other)
    )
    return str(found[0]) if are_well else ""


def _can_vote(cluster: ClusterView, node: Node) -> bool:
    """A node that is silent, or has a fault of its own, says nothing about the NVLink fabric."""
    if node.silent or _own_and_shareable(node)[0]:
        return False
    return not (node.failure and node.awaits_reset) or _may_be_shared(cluster, node.failure)


def _may_be_shared(cluster: ClusterView, failure: Failure) -> bool:
    is_recent = cluster.now.unix - failure.cause.at < cluster.policy.coincidence_seconds
    return failure.is_shared or (is_recent and failure.cause.finding.scope is not Scope.LOCAL)


def _is_confirmed(cluster: Cluster, node: Node, rack: Rack) -> bool:
    """A fatal log line counts at once. A reading counts only once it has lasted."""
    if node.suspect_since is None or _needs_reset(node):
        return True
    remaining = node.suspect_since + cluster.policy.fabric_persist_seconds - cluster.now.unix
    return cluster.work.racks.has_elapsed(rack.id, remaining)


def _needs_reset(node: Node) -> bool:
    return any(noted.finding.verdict is Verdict.FATAL for noted in node.logged) or any(
        finding.verdict is Verdict.FATAL and finding.scope is Scope.RECOVERY
        for finding in node.conditions
    )


def _has_waited(cluster: Cluster, node: Node, rack: Rack, nodes: Sequence[Node]) -> bool:
    """Until the rack has gone quiet, and its agents have had time to find a new controller."""
    if len(nodes) == 1 or node.suspect_since is None:
        return True
    policy, now = cluster.policy, cluster.now
    latest = max(other.suspect_since or 0 for other in nodes)
    settle = policy.fabric_settle_seconds
    longest = node.suspect_since + LONGEST_WAIT * settle
    # In a rack that is out of service, no swap waits for the answer.
    remaining = (longest if rack.fault else min(latest + settle, longest)) - now.unix
    if any(other.name in cluster.unheard for other in nodes):
        remaining = max(remaining, policy.reconnect_seconds - now.serving)
    is_urgent = cluster.running_rank(node.name) or _needs_reset(node)
    if not is_urgent and (unready := [n for n in nodes if n.not_ready and not n.silent]):
        # Neighbours that booted a little later may yet fail to train in the same way. One that runs
        # a job reports only that it is not ready until the job ends, so the wait for it has no
        # limit.
        is_busy = any(cluster.running_rank(other.name) for other in unready)
        patience = math.inf if is_busy else node.suspect_since + _BOOT_SPREAD_SECONDS - now.unix
        remaining = max(remaining, min(patience, policy.fabric_persist_seconds or 1))
    return cluster.work.racks.has_elapsed(rack.id, remaining)


def _shared_links(
    cluster: ClusterView, rack: Rack, evidence: _Evidence, voters: int
) -> tuple[int, ...] | None:
    """The links whose chips are to blame; empty for the whole NVLink fabric; else None."""
    votes: Counter[int] = Counter()
    for findings in evidence.values():
        if len(links := {link for finding in findings for link in finding.links}) <= _NARROW_LINKS:
            votes.update(links)
    # A switch's report alone moves no job, but one GPU that agrees with it is enough.
    switch_reported = {
        link
        for findings in rack.switch_findings.values()
        for finding in findings
        if finding.verdict is Verdict.FATAL
        for link in finding.links
    }
    needed = quorum(cluster, voters)
    known = rack.fault.links if rack.fault else ()
    # Once one chip has failed, a second is likelier than a coincidence.
    enough = 2 if known else needed
    blamed = sorted(
        link for link, count in votes.items() if count >= enough or link in switch_reported
    )
    if blamed:
        others = sum(bool(_unexplained(found, [*blamed, *known])) for found in evidence.values())
        is_whole = rack.fault is not None and not known
        return () if others >= (1 if is_whole else needed) else tuple(blamed)
    return () if len(evidence) >= max(needed, voters // 2 + 1) else None


def _unexplained(findings: Sequence[Finding], links: Collection[int]) -> list[Finding]:
    return [f for f in findings if links and not all(link in links for link in f.links)]


def _fail_rack(cluster: Cluster, rack: Rack, links: tuple[int, ...], evidence: _Evidence) -> None:
    if fault := rack.fault:
        is_narrow = links or not any(_unexplained(f, fault.links) for f in evidence.values())
        # A fault of the whole NVLink fabric is never narrowed, or nodes that are slow to recover
        # would be blamed.
        links = tuple(sorted({*fault.links, *links})) if is_narrow and fault.links else ()
        if (fault.links, fault.clean_since) != (links, None):
            fault.links, fault.clean_since = links, None
            cluster.save(rack)
        return
    witness, finding = min(
        ((name, finding) for name, findings in evidence.items() for finding in findings),
        key=lambda seen: set(seen[1].links).isdisjoint(links),
    )
    rack.fault = RackFault(
        links, list(evidence), f"{witness}: {finding.evidence}", since=cluster.now.unix
    )
    cluster.save(rack)
    message, nodes = f"{rack.name} is out of service: {describe(links)}", cluster.nodes_of(rack.id)
    names = [node.name for node in nodes]
    cluster.log(EventKind.RACK_FAILED, message, evidence=rack.fault.evidence, nodes=names)
    brakes.charge(cluster, [n for n in nodes if not (n.failure or n.is_counted_lost)])


def describe(links: Sequence[int]) -> str:
    if not links:
        return "its NVLink fabric has failed"
    if len(links) == 1:
        return f"its switch chip {links[0]} has failed"
    return f"its switch chips {', '.join(map(str, links))} have failed"


def _blame_rack_instead(cluster: Cluster, node: Node, fault: RackFault, finding: Finding) -> None:
    """The rack's fault explains all that the node reports, even if it was blamed a moment ago."""
    if node.name not in fault.witnesses and node.rack_id:
        fault.witnesses.append(node.name)
        cluster.save(cluster.racks[node.rack_id])
    failure = node.failure
    if failure and node.awaits_reset:
        if not failure.is_shared and _may_be_shared(cluster, failure):
            failure_history.uncount_last_failure(cluster, node)
            failure.is_shared = True
            message = f"{node.name} is not to blame: its rack's fault explains its failure"
            health.note(cluster, node, EventKind.NODE_ABSOLVED, message)
    elif _needs_reset(node):
        # An earlier failure of its own is still its own.
        is_shared = failure is None or failure.is_shared
        cause = Noted(finding, cluster.now.unix) if failure is None or is_shared else failure.cause
        node.failure = Failure(cause, node.boot_id, is_shared=is_shared)
        cluster.save(node)


def _fence(cluster: Cluster, nodes: Sequence[Node], *, is_fenced: bool) -> None:
    for node in nodes:
        if node.is_fenced != is_fenced:
            node.is_fenced = is_fenced
            cluster.save(node)


def _serve_probation(cluster: Cluster, rack: Rack, fault: RackFault) -> None:
    """Only a node that saw the fault can show that it has ended, and only once it is up."""
    nodes = cluster.nodes_of(rack.id)
    witnesses = [node for node in nodes if node.name in fault.witnesses] or nodes
    clean = any(not (n.silent or n.not_ready or n.first(Verdict.FATAL)) for n in witnesses)
    if clean != (fault.clean_since is not None):
        fault.clean_since = cluster.now.unix if clean else None
        cluster.save(rack)
    if fault.clean_since is None:
        return
    seconds = cluster.policy.probation_seconds
    remaining = fault.clean_since + seconds - cluster.now.unix
    if any(node.name in cluster.unheard for node in witnesses):
        remaining = max(remaining, 1)
    if not cluster.work.racks.has_elapsed(rack.id, remaining):
        return
    rack.fault = None
    cluster.save(rack)
    why = f"its NVLink fabric showed no fault for {in_words(seconds)}"
    message = f"{rack.name} is back in service: {why}"
    cluster.log(EventKind.RACK_RETURNED, message, nodes=[node.name for node in nodes])
    for node in nodes:
        if node.failure and node.failure.is_shared and node.awaits_reset:
            node.failure.is_shared = False
            message = f"{node.name} still needs a reset after its rack's fault"
            health.note(cluster, node, EventKind.NODE_FAILED, message)
