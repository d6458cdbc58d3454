"""The core's state, as the Operator API shows it."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from google.protobuf.timestamp_pb2 import Timestamp

from nvl.common.identity import Identity, Role
from nvl.controller.intake import VERDICTS
from nvl.controller.payload import fingerprint
from nvl.core.cluster import Cluster
from nvl.core.health import why_unschedulable
from nvl.core.job import Job, JobState
from nvl.core.node import Finding, Health, Node, Verdict, natural
from nvl.core.records import Alert, Event
from nvl.core.waiting import why_waiting
from nvl.proto.v1 import hardware_pb2
from nvl.proto.v1 import operator_pb2 as pb

_VERDICT_NUMBERS = {verdict: number for number, verdict in VERDICTS.items()}


def may_manage(identity: Identity, job: Job) -> bool:
    return identity.role is Role.OPERATOR or (
        identity.role is Role.USER and identity.name == job.spec.user
    )


def job_summary(cluster: Cluster, job: Job, reader: Identity) -> pb.Job:
    spec = job.spec
    view = pb.Job(
        name=job.name,
        state=pb.JobState.Value(f"JOB_STATE_{job.state.name}"),
        reason=why_waiting(cluster, job) if job.state is JobState.PENDING else job.reason,
        generation=job.generation,
        slices=[
            pb.Slice(rack=cluster.rack_name(part.rack_id), nodes=part.members, spares=part.spares)
            for part in job.slices.values()
        ],
        id=job.id,
        user=spec.user,
        nodes=spec.nodes,
        slice_size=job.slice_size,
        spares_wanted=job.spares_wanted,
        priority=spec.priority,
        restartable=spec.restartable,
        recovery=pb.Recovery.Value(f"RECOVERY_{spec.recovery.name}"),
        retries=spec.retries,
        retries_used=job.retries_used,
        submitted_at=_time(job.submitted_at),
        started_at=_time(job.started_at),
        finished_at=_time(job.finished_at),
    )
    if (trouble := cluster.troubles.get(job.id)) and trouble.withheld:
        view.reason = trouble.withheld
    if may_manage(reader, job):
        view.command.extend(spec.command)
        view.directory = spec.directory
    return view


def job_in_full(cluster: Cluster, job: Job, reader: Identity) -> pb.Job:
    view = job_summary(cluster, job, reader)
    for generation in job.history:
        view.history.add(
            generation=generation.number, at=_time(generation.at), reason=generation.reason
        )
    if crash := job.crash:
        failure = pb.JobFailure(
            rank=crash.rank,
            node=crash.node,
            generation=crash.generation,
            status=crash.exit.status or 0,
            last_lines=crash.exit.last_lines if may_manage(reader, job) else "",
        )
        view.failure.CopyFrom(failure)
    return view


def node_summary(cluster: Cluster, node: Node) -> pb.Node:
    seat, owner = cluster.seats.get(node.name), cluster.owner(node.name)
    return pb.Node(
        name=node.name,
        rack=cluster.rack_name(node.rack_id) if node.rack_id else None,
        health=pb.Health.Value(f"HEALTH_{node.health.name}"),
        schedulable=cluster.is_schedulable(node),
        job=owner.name if owner else None,
        rank=seat.rank if seat else None,
        holds=[
            pb.Hold(owner=holder, reason=hold.reason, since=_time(hold.since))
            for holder, hold in node.holds.items()
        ],
        reason=why_unschedulable(cluster, node),
        tray=node.hardware.tray,
        connected=cluster.contacts[node.name].connected,
    )


def node_in_full(cluster: Cluster, node: Node) -> pb.GetNodeResponse:
    causes = [node.failure.cause.finding] if node.failure else []
    findings = [f for f in causes + node.findings if f.verdict is not Verdict.IGNORE]
    return pb.GetNodeResponse(
        node=node_summary(cluster, node),
        hardware=hardware_pb2.Hardware(**dataclasses.asdict(node.hardware)),
        findings=map(_finding, dict.fromkeys(findings)),
        address=node.address,
        boot_id=node.boot_id,
        agent_version=node.agent_version,
    )


def topology(cluster: Cluster) -> pb.Topology:
    view = pb.Topology()
    for rack in sorted(cluster.racks.values(), key=lambda rack: natural(rack.name)):
        names = sorted(cluster.rack_nodes[rack.id], key=cluster.tray_order)
        nodes = [cluster.nodes[name] for name in names]
        view.racks.add(
            name=rack.name,
            id=rack.id,
            nodes=[node_summary(cluster, node) for node in nodes],
            gpus=sum(len(node.hardware.gpus) for node in nodes),
            links=sum(gpu.link_count for node in nodes for gpu in node.hardware.gpus),
            nics=sum(len(node.hardware.nics) for node in nodes),
        )
    unplaced = [name for name, node in cluster.nodes.items() if node.rack_id is None]
    view.unplaced.extend(
        node_summary(cluster, cluster.nodes[name]) for name in sorted(unplaced, key=natural)
    )
    return view


def status(cluster: Cluster) -> pb.Status:
    nodes = cluster.nodes.values()
    members = sum(seat.rank is not None for seat in cluster.seats.values())
    return pb.Status(
        mode=cluster.policy.mode,
        racks=len(cluster.racks),
        nodes={
            "total": len(nodes),
            **_tally(Health, (node.health for node in nodes)),
            "schedulable": sum(map(cluster.is_schedulable, nodes)),
            "held": sum(bool(node.holds) for node in nodes),
            "members": members,
            "spares": len(cluster.seats) - members,
            "free": len(cluster.capacity),
        },
        jobs=_tally(JobState, (job.state for job in cluster.jobs.values())),
        alerts_firing=len(cluster.alerts),
        withheld=[trouble.withheld for trouble in cluster.troubles.values() if trouble.withheld],
    )


def alert(firing: Alert) -> pb.Alert:
    return pb.Alert(
        labels=firing.labels,
        annotations=firing.annotations,
        starts_at=_time(firing.starts_at),
        fingerprint=fingerprint(firing.labels),
    )


def event(entry: Event) -> pb.Event:
    return pb.Event(
        sequence=entry.sequence,
        at=_time(entry.at),
        actor=entry.actor,
        kind=entry.kind,
        message=entry.message,
        evidence=entry.evidence,
        job=entry.job,
        nodes=entry.nodes,
    )


def _finding(finding: Finding) -> hardware_pb2.Finding:
    fields = dataclasses.asdict(finding)
    fields["verdict"] = _VERDICT_NUMBERS[finding.verdict]
    return hardware_pb2.Finding(**fields)


def _tally(kinds: Iterable[str], items: Iterable[str]) -> dict[str, int]:
    counts = Counter(items)
    return {str(kind): counts[kind] for kind in kinds}


def _time(unix: float | None) -> Timestamp | None:
    return None if unix is None else Timestamp(seconds=int(unix), nanos=int(unix % 1 * 1e3) * 10**6)
