"""`step`, the core's one entry point: apply a batch of inputs, then review what they changed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nvl.core.alerts import alerts, brakes, silences
from nvl.core.checks import due as due_checks
from nvl.core.checks import runs as check_runs
from nvl.core.handlers import (
    access,
    agent_reports,
    facility,
    incident_notes,
    job_commands,
    node_commands,
    reloads,
    repeated_calls,
)
from nvl.core.jobs import dependencies, interactive, progress, suspects
from nvl.core.nodes import (
    chosen_last,
    deferred_faults,
    health,
    host_findings,
    imex,
    node_alerts,
    nvlink_blame,
    outside_scheduler,
    power,
    rack_alerts,
    racks,
    return_to_service,
    scale_out,
)
from nvl.core.outside import groups, runs, tracking
from nvl.core.recovery import (
    after_restore,
    crashes,
    drains,
    planned_changes,
    planned_drains,
    recovery,
    stale_store,
    stop_warnings,
)
from nvl.core.rollouts import commands as rollout_commands
from nvl.core.rollouts import turns
from nvl.core.scheduling import defrag, moves, scheduler, spares
from nvl.core.services import commands as service_commands
from nvl.core.services import review as services
from nvl.core.state import inputs, rollout, service
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import Event
from nvl.core.state.job import Job, JobPhase, JobState
from nvl.core.state.progress import Progress
from nvl.core.state.records import Changes
from nvl.core.state.work_lists import Agenda

_HANDLERS: Mapping[type[inputs.Input], Callable[[Cluster, Any], None]] = {
    inputs.Heartbeat: lambda cluster, item: agent_reports.heard(cluster, item.node),
    inputs.Report: agent_reports.take_report,
    Progress: progress.take_progress,
    inputs.Disconnected: lambda cluster, item: agent_reports.disconnected(cluster, item.node),
    inputs.SwitchReport: nvlink_blame.take_switch_report,
    inputs.PowerReading: power.take_reading,
    inputs.PowerOrderFailed: return_to_service.take_failed_order,
    inputs.HistoryRead: incident_notes.take_history,
    inputs.ScaleOutFault: scale_out.take_fault,
    inputs.ScaleOutFaultEnded: scale_out.take_end,
    inputs.CablingImported: scale_out.take_import,
    inputs.Submit: job_commands.submit,
    inputs.Cancel: job_commands.cancel,
    inputs.Update: job_commands.update,
    inputs.Release: job_commands.release,
    inputs.Attended: interactive.take_attendance,
    inputs.PromptEnded: interactive.take_end,
    inputs.ShellOpened: interactive.take_shell,
    inputs.Checkpointed: job_commands.take_checkpoint,
    inputs.Drain: drains.drain,
    inputs.Undrain: drains.undrain,
    inputs.MarkDown: node_commands.mark_down,
    inputs.ReportFinding: node_commands.report_finding,
    inputs.NoteIncident: incident_notes.take_note,
    inputs.ClearNodes: node_commands.clear_nodes,
    inputs.RemoveNodes: node_commands.remove_nodes,
    inputs.RenameRack: node_commands.rename_rack,
    inputs.RemoveRack: node_commands.remove_rack,
    inputs.CreateToken: access.create_token,
    inputs.Enrol: access.enrol,
    inputs.Revoke: access.revoke,
    inputs.RecallRevocations: access.recall,
    inputs.CallersSeen: access.take_callers,
    inputs.Once: lambda cluster, item: repeated_calls.once(
        cluster, item, _HANDLERS[type(item.command)]
    ),
    inputs.NewPolicy: reloads.take_policy,
    inputs.Pause: brakes.pause,
    inputs.Resume: brakes.resume,
    inputs.FacilitySignal: facility.take_signal,
    inputs.OutsideReport: outside_scheduler.take_report,
    inputs.OutsideChange: outside_scheduler.take_change,
    inputs.OutsideJobs: tracking.take_facts,
    inputs.StartRun: runs.start,
    inputs.StopRun: runs.stop,
    inputs.GroupReport: groups.take_report,
    inputs.EvictionAnswer: groups.take_answer,
    inputs.StacksGathered: suspects.take_stacks,
    inputs.StartCheck: check_runs.start,
    inputs.StopCheck: check_runs.stop,
    service.SubmitService: service_commands.submit,
    service.ScaleService: service_commands.scale,
    service.UpdateService: service_commands.update,
    service.StopService: service_commands.stop,
    rollout.StartRollout: rollout_commands.start,
    rollout.StopRollout: rollout_commands.stop,
    rollout.ResumeRollout: rollout_commands.resume,
    inputs.AddSilence: silences.add,
    inputs.EndSilence: silences.end,
    inputs.RaiseAlert: lambda cluster, item: alerts.fire(
        cluster, item.name, item.subject, item.severity, item.annotations
    ),
    inputs.ResolveAlert: lambda cluster, item: alerts.resolve(cluster, item.name, item.subject),
}

#: The most passes through the queue in one step. What is left waits for the next, behind any
#: faults.
_MOST_PASSES = 32


class Outcome(NamedTuple):
    changes: Changes
    #: For each input in turn, why it was refused, or None.
    refusals: list[inputs.Refused | None]


def step(cluster: Cluster, batch: Sequence[inputs.Input], now: inputs.Instant) -> Outcome:
    """Take a batch of inputs, then do whatever they and the time call for.

    The cluster is updated in place. If the changes cannot be stored, the caller must let none of
    them out and must rebuild the cluster from its store. An empty batch lets time pass.
    """
    cluster.set_time(now)
    brakes.note_mode(cluster)
    refusals: list[inputs.Refused | None] = []
    for item in batch:
        try:
            _HANDLERS[type(item)](cluster, item)
            refusals.append(None)
        except inputs.Refused as refusal:
            refusals.append(refusal)
    if not cluster.changes.records:
        # A step that may have work to hand out does not stop to search.
        defrag.advance(cluster)
    reloads.advance(cluster)
    facility.review(cluster)
    after_restore.review(cluster)
    _settle(cluster)
    silences.review(cluster)
    changes, cluster.changes = cluster.changes, Changes()
    changes.has_more_to_place = cluster.work.queue_is_unfinished
    return Outcome(changes, refusals)


def step_to_rest(
    cluster: Cluster, batch: Sequence[inputs.Input], now: inputs.Instant
) -> list[Event]:
    """For callers with no store and no hurry: runs any search to its end.

    Raises the first refusal.
    """
    changes, refusals = step(cluster, batch, now)
    for refusal in filter(None, refusals):
        raise refusal
    events = changes.events
    while cluster.has_more_to_do:
        events += step(cluster, (), now).changes.events
    return events


def next_step_at(cluster: Cluster) -> float:
    """When, on the serving clock, a step may be due even with no input."""
    work = cluster.work
    others = work.queue_timers, work.check_runs, work.checks
    return min(agenda.next_at for agenda in (*_agendas(cluster), *others))


def _agendas(cluster: Cluster) -> tuple[Agenda, ...]:
    work = cluster.work
    return (
        work.parts,
        work.racks,
        work.nodes,
        work.outside_jobs,
        work.jobs,
        work.services,
        work.rollout,
    )


def _settle(cluster: Cluster) -> None:
    """Blame, running jobs, services, the rollout, the queue and then checks.

    So recovery has first call on free nodes.
    """
    agendas = _agendas(cluster)
    for agenda in (*agendas, cluster.work.check_runs, cluster.work.checks):
        agenda.advance()
    nodes: dict[str, None] = {}
    rack_ids: dict[str, None] = {}
    scheduler.begin_step(cluster)
    for _ in range(_MOST_PASSES):
        while any(agendas):
            _review(cluster, nodes, rack_ids)
        if cluster.changes.is_urgent:
            scheduler.yield_to_recovery(cluster)
        if not (scheduler.schedule(cluster) or any(agendas) or due_checks.review(cluster)):
            break
    _review_alerts(cluster, nodes | dict.fromkeys(cluster.work.displaced), rack_ids)
    cluster.work.displaced.clear()
    cluster.work.harmed.clear()
    for job in cluster.work.changed_jobs.values():
        spares.review_alerts(cluster, job)
    cluster.work.changed_jobs.clear()


def _review(cluster: Cluster, nodes: dict[str, None], rack_ids: dict[str, None]) -> None:
    """Notes in `nodes` and `rack_ids` what it has looked at."""
    for part in cluster.work.parts.take():
        host_findings.review(cluster, part)
    for rack in filter(None, map(cluster.racks.get, cluster.work.racks.take())):
        rack_ids[rack.id] = None
        imex.review(cluster, rack)
        nvlink_blame.review_rack(cluster, rack)
    for node in filter(None, map(cluster.nodes.get, cluster.work.nodes.take())):
        nodes[node.name] = None
        health.notice_silent(cluster, node)
        health.forget_old_findings(cluster, node)
        deferred_faults.review(cluster, node)
        scale_out.review(cluster, node)
        return_to_service.review(cluster, node)
        chosen_last.review(cluster, node)
        planned_drains.review(cluster, node)
    for outside in filter(None, map(cluster.outside_jobs.get, cluster.work.outside_jobs.take())):
        tracking.review(cluster, outside)
    jobs = filter(None, map(cluster.jobs.get, cluster.work.jobs.take()))
    for job in sorted(jobs, key=lambda job: (job.spec.preemptible, -job.spec.priority, job.number)):
        _review_job(cluster, job)
    work = cluster.work
    if not (work.racks or work.nodes or work.jobs):
        for each in filter(None, map(cluster.services.get, work.services.take())):
            if cluster.changes.is_urgent:
                # A replacement node is told first. Who is ready does not wait for a review.
                work.services.add_in(each.id, 0)
            else:
                services.review(cluster, each)
        turns.review(cluster)


def _review_ties(cluster: Cluster, job: Job) -> None:
    """To its user, to the jobs that it comes after, and to its service."""
    if job.spec.interactive and not job.is_finished:
        interactive.review(cluster, job)
    if job.awaits and not (job.is_finished or job.is_in_doubt):
        dependencies.review(cluster, job)
    if job.replica:
        cluster.work.services.add(job.replica.service_id)


def _review_job(cluster: Cluster, job: Job) -> None:
    _review_ties(cluster, job)
    if job.state is JobState.RUNNING:
        racks.follow(cluster, job)
    if not job.is_finished:
        spares.release_unfit(cluster, job)
        cluster.work.changed_jobs[job.id] = job
    if job.group and not job.is_finished and not groups.review(cluster, job):
        return
    if job.allocation and not job.is_finished:
        if runs.review(cluster, job):
            _review_running(cluster, job)
    elif job.state is JobState.RUNNING:
        spares.keep_within_quota(cluster, job)
        _review_running(cluster, job)
    elif job.phase is JobPhase.UNRECORDED:
        stale_store.review_unrecorded(cluster, job)
    elif job.phase is JobPhase.REQUEUED:
        scheduler.review_held_slices(cluster, job)
    elif job.state is JobState.FAILED:
        crashes.review_failed(cluster, job)


def _review_running(cluster: Cluster, job: Job) -> None:
    """Each stage may end the job or warn it, and so leave the later ones nothing to do."""
    if not cluster.unheard.isdisjoint(job.ranks):
        # Its agents may yet show that this controller's record of it is out of date.
        remaining = cluster.policy.reconnect_seconds - cluster.now.serving
        if not cluster.work.jobs.has_elapsed(job.id, min(remaining, 0.25)):
            return
    turns.protect(cluster, job)
    if job.warned_at is not None:
        moves.review_warned(cluster, job, job.warned_at)
        return
    for stage in (recovery.notice_success, drains.review_deadlines, stop_warnings.review):
        if job.state is JobState.RUNNING:
            stage(cluster, job)
    if job.state is JobState.RUNNING and not job.notice:
        recovery.review_running(cluster, job)
        planned_changes.review(cluster, job)


def _review_alerts(cluster: Cluster, nodes: dict[str, None], rack_ids: dict[str, None]) -> None:
    for node in map(cluster.nodes.__getitem__, nodes):
        if node.rack_id and node.silent:
            rack_ids[node.rack_id] = None
    for rack in map(cluster.racks.__getitem__, rack_ids):
        rack_alerts.review_silent_rack(cluster, rack)
        nodes |= {n.name: None for n in cluster.nodes_of(rack.id) if n.failure or n.silent}
    for node in map(cluster.nodes.__getitem__, nodes):
        node_alerts.review(cluster, node)
        if node.rack_id and (node.is_fenced or node.conditions):
            rack_ids[node.rack_id] = None
    for rack_id in rack_ids:
        rack_alerts.review(cluster, cluster.racks[rack_id])
