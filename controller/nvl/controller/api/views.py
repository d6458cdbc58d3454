"""The core's state, as the Operator API shows it."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from google.protobuf.timestamp_pb2 import Timestamp

from nvl.common.hostlist import compress
from nvl.common.identity import Identity, Role
from nvl.common.tables import LINK_UP
from nvl.controller.agents.history import sample_to_proto
from nvl.controller.agents.intake import finding_to_proto
from nvl.controller.api import training_views
from nvl.controller.integrations.receivers.payload import fingerprint
from nvl.core.alerts import brakes
from nvl.core.handlers import facility
from nvl.core.jobs import pods
from nvl.core.nodes import (
    explain,
    failure_history,
    nvlink_blame,
    outside_scheduler,
    racks,
    unreachable,
)
from nvl.core.outside import explain as outside_explain
from nvl.core.scheduling import spares
from nvl.core.scheduling.explain import Waits, reason_of
from nvl.core.scheduling.placement import by_rack
from nvl.core.state.alert import Alert, Incident
from nvl.core.state.events import Event
from nvl.core.state.findings import Verdict
from nvl.core.state.job import Job, JobState, Slice
from nvl.core.state.node import Health, Hold, Node, Rack, TaskKind, natural
from nvl.core.state.outside import NVLCTL
from nvl.core.state.outside_job import OutsideState
from nvl.core.state.reasons import JobReason
from nvl.core.state.suspects import Suspect
from nvl.core.state.view import ClusterView
from nvl.options import messages
from nvl.proto.v1 import hardware_pb2, reasons_pb2
from nvl.proto.v1 import operator_pb2 as pb

OUTSIDE_STATES = {
    OutsideState.PENDING: "pending",
    OutsideState.RUNNING: "running",
    OutsideState.ENDING: "running",
    OutsideState.SUCCEEDED: "succeeded",
    OutsideState.FAILED: "failed",
    OutsideState.LOST_NODE: "failed",
    OutsideState.TIMED_OUT: "failed",
    OutsideState.CANCELLED: "cancelled",
    OutsideState.FORGOTTEN: "ended",
}


def is_operator(identity: Identity) -> bool:
    return identity.role in (Role.OPERATOR, Role.ADMIN)


def may_manage(identity: Identity, job: Job) -> bool:
    return may_manage_for(identity, job.spec.user)


def may_manage_for(identity: Identity, user: str) -> bool:
    return is_operator(identity) or (identity.role is Role.USER and identity.name == user)


def job_summary(
    cluster: ClusterView, job: Job, reader: Identity, waits: Waits | None = None
) -> pb.Job:
    codes, reason = reason_of(cluster, job, waits)
    view = pb.Job(
        state=pb.JobState.Value(f"JOB_STATE_{job.shown_state.name}"),
        phase=pb.JobPhase.Value(f"JOB_PHASE_{job.phase.name}"),
        reason=reason,
        reason_codes=map(job_reason, codes),
        generation=job.generation,
        slices=[
            pb.Slice(
                rack=_rack_of(cluster, part),
                nodes=part.members,
                spares=part.spares,
                lent=[n for n in part.spares if n in cluster.members],
            )
            for part in job.slices.values()
        ],
        id=job.id,
        scheduler=job.scheduler,
        slice_size=job.slice_size,
        spares_wanted=job.spares_wanted,
        retries_used=job.retries_used,
        submitted_at=timestamp(job.submitted_at),
        started_at=timestamp(job.started_at),
        finished_at=timestamp(job.finished_at),
        ran_seconds=round(job.seconds_run(cluster.now.unix), 3),
        saved_at=timestamp(job.saved_at),
        held=job.is_held and not job.is_finished,
        unrecorded=job.is_unrecorded,
        unreached=unreachable.unreached(cluster, job) if job.is_finished else (),
        suspects=map(suspect, job.suspects),
    )
    view.MergeFrom(messages.to_public_view(job.spec))
    view.service = job.name.rpartition(".")[0] if job.replica else ""
    found = (name for name in sorted(job.unrecorded_runs, key=natural) if name in cluster.nodes)
    for rack_id, names in by_rack(cluster, found).items():
        view.slices.add(rack=cluster.rack_name(rack_id), nodes=names)
    if may_manage(reader, job) and not (job.is_unrecorded or job.group):
        view.MergeFrom(messages.to_private_view(job.spec))
    return view


def set_place_in_queue(cluster: ClusterView, view: pb.Job, starts: Mapping[str, float]) -> None:
    if view.id in cluster.pending:
        view.queue_position = cluster.pending.position(cluster.jobs[view.id])
        if view.id in starts:
            view.expected_start.FromSeconds(math.ceil(starts[view.id]))


def suspect(named: Suspect) -> pb.Suspect:
    at = timestamp(named.at)
    return pb.Suspect(node=named.node, evidence=named.evidence, kind=named.kind, at=at)


def job_reason(code: JobReason) -> reasons_pb2.JobReason.ValueType:
    return reasons_pb2.JobReason.Value(f"JOB_REASON_{code.name}")


def _rack_of(cluster: ClusterView, part: Slice) -> str:
    """An ended job's NVLink domain may be gone, although its rack is not."""
    node = cluster.nodes.get(part.members[0])
    is_gone = part.rack_id not in cluster.racks
    return cluster.rack_name(node.rack_id if is_gone and node and node.rack_id else part.rack_id)


def job_in_full(cluster: ClusterView, job: Job, reader: Identity) -> pb.Job:
    view = job_summary(cluster, job, reader)
    for generation in job.history:
        view.history.add(
            generation=generation.number,
            at=timestamp(generation.at),
            reason=generation.reason,
            reason_code=job_reason(generation.reason_code),
        )
    if job.state is JobState.RUNNING and job.scheduler == NVLCTL:
        view.uncontained.extend(name for name in job.ranks if cluster.contacts[name].uncontained)
    training_views.fill(cluster, job, view, with_output=may_manage(reader, job))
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


def node_summary(cluster: ClusterView, node: Node) -> pb.Node:
    seat = cluster.spares.get(node.name) or cluster.members.get(node.name)
    owner = cluster.jobs[seat.job_id] if seat else cluster.unseated_job(node.name)
    occupant, reserved_for = cluster.occupant(node.name), cluster.reserved.get(node.name)
    codes, reason = explain.why_unschedulable(cluster, node)
    outside, scheduler = cluster.outside.on(node.name), cluster.scheduler_of(node)
    jobs = [*dict.fromkeys(job.name for job in (owner, occupant, *outside) if job)]
    return pb.Node(
        name=node.name,
        rack=cluster.rack_name(node.rack_id) if node.rack_id else None,
        health=pb.Health.Value(f"HEALTH_{node.health.name}"),
        schedulable=cluster.is_schedulable(node),
        job=jobs[0] if jobs else None,
        jobs=jobs,
        scheduler=scheduler.name if scheduler else NVLCTL,
        rank=seat.rank if seat else None,
        holds=[_hold(holder, hold, hold.since) for holder, hold in node.owned_holds],
        planned_holds=[_hold(each.owner, each.hold, each.starts_at) for each in node.planned_holds],
        reason=reason,
        reason_codes=[reasons_pb2.NodeReason.Value(f"NODE_REASON_{code.name}") for code in codes],
        tray=node.hardware.tray,
        domain=node.hardware.domain,
        checking=run.check.name if (run := cluster.testing.get(node.name)) else None,
        chosen_last=bool(node.chosen_last),
        connected=cluster.contacts[node.name].connected,
        lent_to=occupant.name if occupant and occupant is not owner else None,
        kept_for=reserved_for.name if reserved_for else None,
        busy=bool(
            cluster.running_rank(node.name)
            or (cluster.contacts[node.name].live_jobs and not node.silent)
            or outside_scheduler.plain_jobs_on(cluster, node)
            or ((seen := cluster.contacts[node.name].outside) and seen.groups)
        ),
    )


def _hold(owner: str, hold: Hold, since: float) -> pb.Hold:
    return pb.Hold(
        owner=owner,
        reason=hold.reason,
        since=timestamp(since),
        deadline=timestamp(hold.deadline),
        at_checkpoint=hold.at_checkpoint,
    )


def uncontained(cluster: ClusterView, node: Node) -> str:
    """An outside scheduler limits its own jobs."""
    return "" if cluster.scheduler_of(node) else cluster.contacts[node.name].uncontained


def node_in_full(cluster: ClusterView, node: Node) -> pb.GetNodeResponse:
    causes = [node.failure.cause.finding] if node.failure else []
    findings = [f for f in causes + node.findings if f.verdict is not Verdict.IGNORE]
    return pb.GetNodeResponse(
        node=node_summary(cluster, node),
        hardware=hardware_pb2.Hardware(**dataclasses.asdict(node.hardware)),
        findings=map(finding_to_proto, dict.fromkeys(findings)),
        address=node.address,
        boot_id=node.boot_id,
        agent_version=node.agent_version,
        serial=node.serial,
        recent_failures=failure_history.recent_failures(cluster, node),
        failure_window_seconds=cluster.policy.failure_window_seconds,
        line_counts=node.line_counts,
        uncontained=uncontained(cluster, node),
        checks=[
            pb.CheckResult(
                check=name,
                outcome=result.outcome,
                at=timestamp(result.at),
                value=result.value,
                unit=result.unit,
                detail=result.detail,
            )
            for name, result in node.checks.items()
        ],
    )


def rack_summary(cluster: ClusterView, rack: Rack) -> pb.Rack:
    nodes = cluster.nodes_in(rack.name)
    return pb.Rack(
        name=rack.name,
        id=rack.id,
        nodes=[node_summary(cluster, node) for node in nodes],
        gpus=sum(len(node.hardware.gpus) for node in nodes),
        links=sum(gpu.link_count for node in nodes for gpu in node.hardware.gpus),
        nics=sum(len(node.hardware.nics) for node in nodes),
        fault=nvlink_blame.describe(rack.fault.links) if rack.fault else "",
        missing_trays=racks.missing_trays(nodes),
    )


def gpu_links(node: Node, readings: Iterable[pb.Reading]) -> Iterator[pb.GpuLinks]:
    by_name = {reading.name: reading.values for reading in readings}
    for gpu in node.hardware.gpus:
        view = pb.GpuLinks(node=node.name, index=gpu.index)
        for number in range(gpu.link_count):
            values: Mapping[str, float] = by_name.get(f"{gpu.index}/{number}", {})
            errors = [values[c] for c in ("recoveries_last_day", "errors_last_day") if c in values]
            view.links.add(
                up=values["state"] in LINK_UP if "state" in values else None,
                errors=min(int(sum(errors)), 2**32 - 1) if errors else None,
                tx_bytes_per_second=values.get("tx_bytes_per_second"),
            )
        yield view


def unplaced(cluster: ClusterView) -> list[pb.Node]:
    names = [name for name, node in cluster.nodes.items() if node.rack_id is None]
    return [node_summary(cluster, cluster.nodes[name]) for name in sorted(names, key=natural)]


def status(cluster: ClusterView) -> pb.Status:
    nodes, unrecorded = cluster.nodes.values(), cluster.unrecorded
    own = (j.state for j in cluster.jobs.values() if not (j.id in unrecorded or j.allocation))
    outside = (OUTSIDE_STATES[job.facts.state] for job in cluster.outside_jobs.values())
    unseated = (node.name for node in nodes if cluster.seat(node.name) is None)
    return pb.Status(
        mode=cluster.policy.mode,
        racks=len(cluster.racks_by_name()),
        nodes={
            "total": len(nodes),
            **_tally(Health, (node.health for node in nodes)),
            "schedulable": sum(map(cluster.is_schedulable, nodes)),
            "held": sum(bool(node.holds) for node in nodes),
            "members": len(cluster.members) + sum(map(bool, map(cluster.unseated_job, unseated))),
            "spares": len(cluster.spares),
            "lent": len(cluster.spares.keys() & cluster.members.keys()),
            "kept": sum(
                cluster.seat(name) is None and cluster.is_schedulable(cluster.nodes[name])
                for name in cluster.reserved
            ),
            "free": len(cluster.capacity),
            **_outside_use(cluster),
        },
        jobs=_tally(JobState, [*own, *outside])
        | ({"unrecorded": len(unrecorded)} if unrecorded else {}),
        alerts_firing=len(cluster.alerts),
        withheld=[*_withheld(cluster)],
        paused=cluster.brakes.paused,
        halted=cluster.brakes.is_halted,
        budget_spent=len(brakes.spent(cluster)),
        budget=brakes.limit(cluster),
        without_spares=[
            pb.BareSlice(
                job=job.name, slice=index, rack=cluster.rack_name(job.slices[index].rack_id)
            )
            for job in cluster.jobs.values()
            for index in spares.slices_without_spares(cluster, job)
        ],
    )


def _outside_use(cluster: ClusterView) -> Counter[str]:
    """The nodes of `nvlctl run` count as members and spares, and those open to groups as free."""
    nodes = (n for n in cluster.nodes.values() if n.is_outside and not cluster.seat(n.name))
    uses = ((cluster.outside.on(n.name), n.is_fit and not cluster.has_groups) for n in nodes)
    return Counter(
        "outside_busy" if jobs else "outside_idle" for jobs, is_idle in uses if jobs or is_idle
    )


def _withheld(cluster: ClusterView) -> Iterator[str]:
    yield from (trouble.withheld for trouble in cluster.troubles.values() if trouble.withheld)
    yield from facility.withheld(cluster)
    unfit = (node for node in cluster.nodes.values() if node.is_outside and not node.is_fit)
    touched = {job.id: job for node in unfit for job in cluster.outside.on(node.name)}
    yield from filter(None, (outside_explain.withheld(cluster, job) for job in touched.values()))
    yield from (each.verdict for each in cluster.defrag_searches.values() if each.is_withheld)
    asking = map(cluster.jobs.__getitem__, cluster.eviction_inquiries)
    yield from filter(None, (pods.eviction_refusal(cluster, job) for job in asking))
    for kind in (TaskKind.REMEDIATION, TaskKind.POWER_CYCLE):
        due = (name for name, awaited in cluster.awaiting_repair.items() if awaited is kind)
        waiting = [name for name in due if not cluster.nodes[name].holds]
        if waiting and (stopped := brakes.why_stopped(cluster)):
            yield f"{kind} of {compress(sorted(waiting, key=natural))} is withheld {stopped}"


def incident_summary(incident: Incident) -> pb.Incident:
    alert = incident.alert
    return pb.Incident(
        number=incident.number,
        labels=alert.labels,
        annotations=alert.annotations,
        opened_at=timestamp(incident.opened_at),
        ticket=incident.ticket,
        closed_at=timestamp(alert.ends_at),
        jobs=[pb.HurtJob(name=job.name, id=job.id) for job in alert.jobs],
    )


def incident_in_full(incident: Incident) -> pb.Incident:
    view = incident_summary(incident)
    view.parts.extend(pb.Part(**dataclasses.asdict(part)) for part in incident.parts)
    view.timeline.extend(map(event, incident.timeline))
    view.nodes.extend(incident.nodes)
    view.left_out = incident.left_out
    for note in incident.notes:
        view.notes.add(at=timestamp(note.at), author=note.author, text=note.text)
    view.history.extend(map(sample_to_proto, incident.history or ()))
    return view


def alert(firing: Alert) -> pb.Alert:
    return pb.Alert(
        labels=firing.labels,
        annotations=firing.annotations | ({"silenced": "true"} if firing.is_silenced else {}),
        starts_at=timestamp(firing.starts_at),
        fingerprint=fingerprint(firing.labels),
        jobs=[pb.HurtJob(name=job.name, id=job.id) for job in firing.jobs],
    )


def event(entry: Event) -> pb.Event:
    return pb.Event(
        sequence=entry.sequence,
        at=timestamp(entry.at),
        actor=entry.actor,
        kind=entry.kind,
        message=entry.message,
        evidence=entry.evidence,
        job=entry.job,
        job_id=entry.job_id,
        nodes=entry.nodes,
    )


def _tally(kinds: Iterable[str], items: Iterable[str]) -> dict[str, int]:
    counts = Counter(items)
    return {str(kind): counts[kind] for kind in kinds}


def timestamp(unix: float | None) -> Timestamp | None:
    return None if unix is None else Timestamp(seconds=int(unix), nanos=int(unix % 1 * 1e3) * 10**6)
