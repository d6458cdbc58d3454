"""Groups of pods as jobs: beginning, following and ending them as their scheduler tells of them.

Once it is in the queue, a group is placed and recovered like any other job. Whether its command is
tried again after a crash is for its pods' owner to decide.
"""

from dataclasses import replace

from nvl.core.alerts import brakes
from nvl.core.jobs import pods
from nvl.core.jobs.lifecycle import begin_generation, finish, restart
from nvl.core.outside import found_groups
from nvl.core.recovery import after_restore
from nvl.core.scheduling import admission, spares
from nvl.core.scheduling.placement import DEFAULT_SLICE
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.group import EvictionInquiry, Group, GroupContact, GroupFacts, Pod, PodState
from nvl.core.state.inputs import EvictionAnswer, GroupReport, Refused
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import Exit
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.options.spec import JobSpec, Recovery

#: How long a group that may return keeps its nodes, once nothing is left of it.
_RETURN_SECONDS = 10


def take_report(cluster: Cluster, report: GroupReport) -> None:
    """A job whose pods have no usable options goes on with those that it has."""
    job, facts = cluster.jobs.get(report.job_id), report.facts
    if not is_news(cluster, report):
        return
    spec = facts.spec if facts.spec and not why_refused(cluster, job, facts.spec) else None
    if job and not job.is_finished:
        _follow(cluster, job, facts)
        if spec and not facts.end and replace(spec, environment=job.spec.environment) != job.spec:
            _change(cluster, job, _new_job(cluster, job.id, spec, facts), facts)
    elif spec:
        _submit(cluster, job := _new_job(cluster, report.job_id, spec, facts), facts)
        if any(map(_is_at_work, facts.pods)):
            after_restore.mark_unconfirmed(cluster, job, cluster.start.known_until)


def is_news(cluster: ClusterView, report: GroupReport) -> bool:
    job, facts = cluster.jobs.get(report.job_id), report.facts
    if not cluster.has_groups or (job and not job.group):
        return False
    if job and not job.is_finished:
        return job.id not in cluster.groups or cluster.groups[job.id].facts != facts
    is_wanted = any(pod.state is PodState.GATED or _is_at_work(pod) for pod in facts.pods)
    return bool(facts.spec and is_wanted and not facts.end)


def _is_at_work(pod: Pod) -> bool:
    return pod.has_node and pod.state is not PodState.ENDING


def why_refused(cluster: ClusterView, job: Job | None, spec: JobSpec) -> str:
    """Why a group may not have these options. `job` is its record, if it has one."""
    try:
        admission.check_options(replace(spec, name="group", command=("pod",)))
        if job is None or job.is_finished:
            admission.check_room(cluster)
        admission.new_job(cluster, "", spec, is_by_operator=False, group=Group(""))
    except Refused as refusal:
        return str(refusal)
    if spec.slice_size or spec.nodes <= DEFAULT_SLICE or not spec.nodes % DEFAULT_SLICE:
        return ""
    # Its default slice depends on racks that may have yet to join.
    known = len(cluster.nodes)
    return f"it needs {spec.nodes:,} nodes, and the cluster has {known:,}" * (spec.nodes > known)


def take_answer(cluster: Cluster, answer: EvictionAnswer) -> None:
    if answer.job_id in cluster.groups:
        inquiry = EvictionInquiry(0, cluster.now.serving, answer.refusal)
        cluster.transient.eviction_inquiries[answer.job_id] = inquiry
        cluster.work.jobs.add(answer.job_id)


def _new_job(cluster: ClusterView, job_id: str, spec: JobSpec, facts: GroupFacts) -> Job:
    assert cluster.policy.outside
    group = Group(cluster.policy.outside.name, facts.may_return)
    return admission.new_job(cluster, job_id, spec, is_by_operator=False, group=group)


def _submit(cluster: Cluster, job: Job, facts: GroupFacts) -> None:
    """A group that comes back keeps its id, by which its checkpoints are known."""
    if earlier := cluster.jobs.get(job.id):
        job.generation = earlier.generation
        cluster.delete(earlier)
    admission.enqueue(cluster, job)
    _follow(cluster, job, facts)


def _change(cluster: Cluster, job: Job, wanted: Job, facts: GroupFacts) -> None:
    old, new = job.spec, wanted.spec
    if old.nodes != new.nodes or (new.slice_size or job.slice_size) != job.slice_size:
        finish(cluster, job, JobReason.CANCELLED, "its pods now ask for another size")
        _submit(cluster, wanted, facts)
        return
    job.spec, job.spares_wanted = replace(new, environment=old.environment), wanted.spares_wanted
    cluster.save(job)
    for part in [*job.slices.values()]:
        cluster.work.spares.add(part.rack_id)
        for name in part.spares[job.spares_wanted :]:
            spares.release(cluster, name)
    cluster.log(EventKind.JOB_UPDATED, f"{job.name}: its pods have new options", job=job)


def _follow(cluster: Cluster, job: Job, facts: GroupFacts) -> None:
    now, is_first = cluster.now.serving, job.id not in cluster.groups
    group = cluster.transient.groups.setdefault(job.id, GroupContact())
    old, before = group.facts, {pod.id: pod for pod in group.facts.pods}
    by_rank: dict[int | None, list[Pod]] = {}
    for pod in facts.pods:
        by_rank.setdefault(pod.rank, []).append(pod)
    group.facts, group.by_rank = facts, by_rank
    group.ended_at = group.ended_at if old.end else now
    group.stuck_since = {
        pod.id: group.stuck_since.get(pod.id, now) if _was_as(before, pod) else now
        for pod in facts.pods
        if pod.state is PodState.GATED or pod.refusal
    }
    _note_restarts(group)
    if sum(pod.state is PodState.RUNNING for pod in facts.pods) >= job.spec.nodes:
        group.refused_generations = frozenset()
    if any(pod.launch > job.generation for pod in pods.placed(cluster, job)):
        after_restore.mark_unconfirmed(cluster, job, cluster.start.known_until)
    cluster.work.jobs.add(job.id)
    if is_first or (old.unsuited, old.end) != (facts.unsuited, facts.end) or job.generation:
        cluster.work.queue_changed |= job.awaits_nodes
    if is_first or old.unsuited != facts.unsuited:
        for part in job.slices.values():
            cluster.work.spares.add(part.rack_id)


def _was_as(before: dict[str, Pod], pod: Pod) -> bool:
    return pod.id in before and before[pod.id].state is pod.state


def _note_restarts(group: GroupContact) -> None:
    seen = {
        pod.rank: (pod.launch, pod.id, pod.restarts)
        for pod in group.facts.pods
        if pod.state is PodState.RUNNING and pod.rank is not None
    }
    earlier = group.last_seen
    group.restarted |= {
        rank
        for rank, start in seen.items()
        if rank in earlier and earlier[rank] != start and earlier[rank][0] == start[0]
    }
    group.last_seen = {**earlier, **seen}


def review(cluster: Cluster, job: Job) -> bool:
    """Returns whether it is to be looked after as any job is."""
    if not cluster.has_groups:
        finish(cluster, job, JobReason.FORGOTTEN, "the controller no longer follows its scheduler")
        return False
    if (group := cluster.groups.get(job.id)) is None or _ends(cluster, job, group):
        return False
    _forget_refusals(cluster, job, group)
    if job.is_unconfirmed:
        found_groups.adopt(cluster, job, group)
        return False
    if job.state is JobState.RUNNING:
        _note_successes(cluster, job)
        _meet_again(cluster, job, group)
    return True


def _ends(cluster: Cluster, job: Job, group: GroupContact) -> bool:
    """Whether it has ended, or is only being given time to return."""
    if (end := group.facts.end) is None:
        return False
    may_return = job.group and job.group.may_return and end[0] is not JobReason.COMPLETED
    remaining = group.ended_at + _RETURN_SECONDS - cluster.now.serving if may_return else 0
    if cluster.work.jobs.has_elapsed(job.id, remaining):
        job.is_unconfirmed = False
        finish(cluster, job, *end)
    return True


def _forget_refusals(cluster: Cluster, job: Job, group: GroupContact) -> None:
    fresh = {
        name: until
        for name, until in group.refused_until.items()
        if not cluster.work.jobs.has_elapsed(job.id, until - cluster.now.serving)
    }
    if fresh != group.refused_until:
        group.refused_until, cluster.work.queue_changed = fresh, True


def _note_successes(cluster: Cluster, job: Job) -> None:
    """A rank whose pod has done its work needs no node, unless its owner makes another."""
    for rank, name in enumerate(job.ranks):
        if of_rank := pods.of_rank(cluster, job, rank):
            node, end = cluster.nodes[name], cluster.exit_of(job, rank)
            is_done = of_rank[-1].state is PodState.SUCCEEDED
            if is_done != bool(end and end.status == 0):
                node.exit = (
                    Exit(job.id, job.launches[rank], 0, cluster.now.unix) if is_done else None
                )
                cluster.save(node)


def _needs_own_pods(cluster: ClusterView, job: Job, *, is_disturbed: bool) -> bool:
    """Inherited pods run on, until there is a newcomer that they could not meet."""
    ranks = range(len(job.ranks))
    if not any((pod := pods.current(cluster, job, rank)) and pod.is_inherited for rank in ranks):
        return False
    is_disturbed = is_disturbed or any(pods.waiting(cluster, job, rank) for rank in ranks)
    return is_disturbed and not brakes.why_stopped(cluster)


def _meet_again(cluster: Cluster, job: Job, group: GroupContact) -> None:
    """Survivors wait for a new generation before they meet a member that has begun again."""
    told = max(cluster.contacts[name].generations.get(job.id, 0) for name in job.ranks)
    restarted, group.restarted = group.restarted, frozenset()
    if _needs_own_pods(cluster, job, is_disturbed=bool(restarted)):
        reason = "restarted: one pod was replaced, and the others were an earlier owner's"
        restart(cluster, job, JobReason.RECOVERY_FAILED, reason, Cause.START_UP)
        return
    if told > job.generation:
        job.generation = told
        code, reason = JobReason.FOUND_RUNNING, "met again: its record was out of date"
    elif restarted and job.reports_steps and job.spec.recovery is Recovery.IN_PLACE:
        code, reason = JobReason.POD_RESTARTED, f"met again: rank {min(restarted)} had begun afresh"
    else:
        return
    begin_generation(cluster, job, job.slices, code, reason, kept_launches=job.launches)
    cluster.log(EventKind.JOB_RESTARTED, f"{job.name} {reason}", job=job)
