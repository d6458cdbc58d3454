"""An outside scheduler's jobs, as the Operator API shows them."""

from nvl.common.identity import Identity, Role
from nvl.controller.api import views
from nvl.core.outside import explain, stalls
from nvl.core.outside.verdicts import verdict_of
from nvl.core.scheduling.placement import by_rack
from nvl.core.state.job import JobState
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import operator_pb2 as pb


def may_manage(identity: Identity, job: OutsideJob) -> bool:
    is_owner = identity.role is Role.USER and identity.name == job.facts.user
    return is_owner or views.is_operator(identity)


def job_view(
    cluster: ClusterView, job: OutsideJob, reader: Identity, *, in_full: bool = False
) -> pb.Job:
    """A job and its latest `nvlctl run` show as one. The state is always its scheduler's."""
    facts, run, verdict = job.facts, cluster.run_of(job), verdict_of(cluster, job)
    if run:
        view = (views.job_in_full if in_full else views.job_summary)(cluster, run, reader)
    else:
        view = pb.Job(name=job.name, id=job.id, user=facts.user, generation=facts.attempt + 1)
        view.nodes = len(facts.nodes or (job.requeue.nodes if job.requeue else ()))
        view.suspects.extend(map(views.suspect, job.suspects))
        view.slice_size = facts.segment
        view.ran_seconds = max(0, (facts.ended_at or cluster.now.unix) - facts.started_at)
    view.scheduler, view.requeues = job.id.partition("/")[0], facts.attempt
    view.title = facts.title if may_manage(reader, job) else ""
    view.state = pb.JobState.Value(f"JOB_STATE_{views.OUTSIDE_STATES[facts.state].upper()}")
    view.phase = _phase(job)
    _set_times(view, job)
    if not view.slices:
        for rack, names in slices_of(cluster, job):
            view.slices.add(rack=rack, nodes=names)
    if not run or (run.is_finished and not (job.has_failed and run.state is JobState.FAILED)):
        _set_reason(cluster, view, job)
    view.verdict.blame = pb.Blame.Value(f"BLAME_{verdict.blame.name}")
    view.verdict.summary = verdict.summary
    if in_full:
        for harm in job.harms:
            at = views.timestamp(harm.at)
            view.verdict.evidence.add(at=at, kind=harm.kind, summary=harm.summary)
        if (idle := stalls.activity_of(cluster, job).idle_seconds) is not None:
            view.idle_seconds = round(idle, 3)
    return view


def slices_of(cluster: ClusterView, job: OutsideJob) -> list[tuple[str, list[str]]]:
    """By rack name, which is empty for the nodes that are in no known rack."""
    known = by_rack(cluster, (name for name in job.facts.nodes if name in cluster.nodes))
    if unknown := [name for name in job.facts.nodes if name not in cluster.nodes]:
        known.setdefault("", []).extend(unknown)
    return [(cluster.rack_name(rack_id), names) for rack_id, names in known.items()]


def _phase(job: OutsideJob) -> pb.JobPhase.ValueType:
    if job.is_finished:
        return pb.JOB_PHASE_FINISHED
    return pb.JOB_PHASE_RUNNING if job.has_nodes else pb.JOB_PHASE_REQUEUED


def _set_times(view: pb.Job, job: OutsideJob) -> None:
    view.submitted_at.FromSeconds(int(job.facts.submitted_at))
    view.ClearField("finished_at")
    if job.facts.started_at:
        view.started_at.FromSeconds(int(job.facts.started_at))
    else:
        view.ran_seconds = 0
    if job.is_finished:
        view.finished_at.FromSeconds(int(job.facts.ended_at or job.had_nodes_until or 0))


def _set_reason(cluster: ClusterView, view: pb.Job, job: OutsideJob) -> None:
    reasons = [explain.state_of(cluster, job)]
    if job.has_nodes and not job.requeue:
        reasons += explain.layout_flaws(cluster, job)
    view.reason = "; ".join(text for _, text in reasons)
    view.reason_codes[:] = [views.job_reason(code) for code, _ in reasons]
