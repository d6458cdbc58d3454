"""After a restore: asking the agents what became of jobs whose records are out of date.

Until then such a job owns nothing and is assigned nowhere. Agents leave alone a run whose job is
not named to them, and a node with a run takes no other, so nothing is stopped or run twice.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nvl.core.jobs import shards
from nvl.core.jobs.lifecycle import begin_generation, finish, leave_plan, requeue
from nvl.core.recovery import stop_warnings
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job, JobState, Slice
from nvl.core.state.node import Contact, Node, PastRun
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.options.spec import Recovery

_LOOK_SECONDS = 0.5
_OUT_OF_DATE = "its record may be out of date"

#: By rank, the node with the latest run.
_Found = Mapping[int, tuple[str, PastRun]]


def mark_unconfirmed(cluster: Cluster, job: Job, known_until: float) -> None:
    """Call for an unfinished job whose record was last true at that time."""
    if job.is_in_doubt:
        return
    leave_plan(cluster, job)
    job.is_unconfirmed, job.known_until = True, known_until
    job.was_running = job.state is JobState.RUNNING
    if not job.is_held:
        job.set_reason(JobReason.UNCONFIRMED, f"{_OUT_OF_DATE}; asking the agents")
    job.holdings.note(known_until, 0, 0)
    goes_first = job.was_running or job.requeued_at is not None
    requeue(cluster, job, {}, job.reason_code, job.reason, goes_first=goes_first)
    if len(cluster.unconfirmed) == 1:
        cluster.reassign(cluster.nodes)


def review(cluster: Cluster) -> None:
    if not cluster.unconfirmed or cluster.now.serving < cluster.work.confirm_at:
        return
    cluster.work.confirm_at = cluster.now.serving + _LOOK_SECONDS
    found, live = _past_runs(cluster)
    # A node that has joined since the record was made is not missed, so it is given time to call.
    is_complete = cluster.now.serving >= cluster.policy.reconnect_seconds and all(
        contact.run_history is not None or name in cluster.silent
        for name, contact in cluster.contacts.items()
    )
    history_starts = sorted(
        contact.run_history.complete_since if contact.run_history else math.inf
        for name, contact in cluster.contacts.items()
        if not cluster.nodes[name].is_outside
    )
    reported = _reported_generations(cluster)
    # A group is looked for among its pods.
    for job in [job for job in cluster.unconfirmed.values() if not job.group or job.is_finished]:
        runs = found.get(job.id, {})
        if job.is_finished:
            _confirm(cluster, job)
        elif _is_running(job, runs):
            _adopt_if_all_found(cluster, job, runs)
        elif is_complete and reported[job.id] > max(job.generation, _generation(runs)):
            # A node has run it since, and can say no more than that.
            job.was_running = True
            _catch_up(cluster, job, reported[job.id])
        elif is_complete:
            _settle_not_running(cluster, job, runs, history_starts)
        if not job.is_unconfirmed:
            cluster.reassign(live.get(job.id, ()))
    if not cluster.unconfirmed:
        cluster.reassign(cluster.nodes)


def _past_runs(cluster: ClusterView) -> tuple[Mapping[str, _Found], Mapping[str, list[str]]]:
    """By job: its runs, and the nodes on which it has processes."""
    found: dict[str, dict[int, tuple[str, PastRun]]] = {}
    live: dict[str, list[str]] = {}
    for name, contact in cluster.contacts.items():
        for job_id in contact.live_jobs:
            live.setdefault(job_id, []).append(name)
        runs = contact.run_history.runs if contact.run_history else {}
        for seen in map(runs.__getitem__, runs.keys() & cluster.unconfirmed.keys()):
            ranks = found.setdefault(seen.job_id, {})
            if seen.rank not in ranks or ranks[seen.rank][1].generation < seen.generation:
                ranks[seen.rank] = name, seen
    return found, live


def _reported_generations(cluster: ClusterView) -> Counter[str]:
    reported = Counter[str]()
    for contact in cluster.contacts.values():
        for job_id, generation in contact.generations.items():
            reported[job_id] = max(reported[job_id], generation)
    return reported


def _generation(found: _Found) -> int:
    return max((seen.generation for _, seen in found.values()), default=0)


def _has_run_since(job: Job, found: _Found) -> bool:
    return (job.was_running and job.generation > 0) or _generation(found) > job.generation


def _last_generation(job: Job, found: _Found) -> _Found:
    """A member of an in-place job that has finished is told of no later generation."""
    generation, keeps_ends = _generation(found), job.spec.recovery is Recovery.IN_PLACE
    if generation < job.generation or not _has_run_since(job, found):
        return {}
    return {
        rank: (name, seen)
        for rank, (name, seen) in found.items()
        if seen.generation == generation or (keeps_ends and _is_done(seen))
    }


def _is_done(seen: PastRun) -> bool:
    is_clean = seen.exit is not None and seen.exit.status == 0
    return is_clean and not (seen.was_warned or seen.was_stopped)


def _is_running(job: Job, found: _Found) -> bool:
    """A generation that someone has begun to stop is over, whatever is left of it."""
    runs = [seen for _, seen in _last_generation(job, found).values()]
    return any(seen.exit is None for seen in runs) and not any(seen.was_stopped for seen in runs)


def _confirm(cluster: Cluster, job: Job) -> None:
    job.is_unconfirmed = False
    cluster.save(job)


def _explain(cluster: Cluster, job: Job, why: str) -> None:
    if not job.is_held and job.reason != (reason := f"{_OUT_OF_DATE}; {why}"):
        job.set_reason(JobReason.UNCONFIRMED, reason)
        cluster.save(job)


def _adopt_if_all_found(cluster: Cluster, job: Job, found: _Found) -> None:
    runs, generation = _last_generation(job, found), _generation(found)
    names = _as_recorded(cluster, job) if generation == job.generation else {}
    names |= {rank: name for rank, (name, _) in runs.items()}
    names = {rank: name for rank, name in names.items() if cluster.seat(name) is None}
    slices, size = {}, job.slice_size
    for index in range(job.slice_count):
        members = [names.get(rank, "") for rank in range(index * size, (index + 1) * size)]
        rack_ids = {cluster.nodes[name].rack_id if name else None for name in members}
        rack_id = rack_ids.pop()
        if rack_id is None or rack_ids or len({*names.values()}) < len(names):
            count = f"{len(names)} of its {job.spec.nodes} members"
            _explain(cluster, job, f"it is left running, and only {count} have been found")
            return
        slices[index] = Slice(rack_id, (*members,))
    _confirm(cluster, job)
    _adopt(cluster, job, slices, runs)


def _as_recorded(cluster: ClusterView, job: Job) -> dict[int, str]:
    """The members that are silent, and so left to the usual recovery, or have yet to begin."""
    if not job.history or job.history[-1].number != job.generation:
        return {}

    def has_yet_to_begin(rank: int, contact: Contact) -> bool:
        run_history, began_at = contact.run_history, job.history[-1].at
        if (
            run_history is None
            or run_history.complete_since > began_at
            or contact.live_jobs - {job.id}
        ):
            return False
        seen = run_history.runs.get(job.id)
        return job.launches[rank] == job.generation > (seen.launch if seen else 0)

    return {
        rank: name
        for rank, name in enumerate(job.ranks)
        if (contact := cluster.contacts.get(name))
        and (name in cluster.silent or has_yet_to_begin(rank, contact))
    }


def _adopt(cluster: Cluster, job: Job, slices: Mapping[int, Slice], runs: _Found) -> None:
    """Record it as running, but change nothing that its processes were told."""
    remaining = {
        name: seen.gpus
        for name, seen in runs.values()
        if job.spec.degradable and seen.gpus != tuple(shards.gpus_of(cluster, job, name))
    }
    latest = max((seen for _, seen in runs.values()), key=lambda seen: seen.generation)
    for name, seen in runs.values():
        if seen.launch > job.generation and name not in remaining:
            _drop_outdated_faults(cluster, cluster.nodes[name], job.known_until)
        if reserved_for := cluster.reserved.get(name):
            leave_plan(cluster, reserved_for)
    saved_at, launches = job.saved_at, dict(enumerate(job.launches))
    job.generation, job.is_held = latest.generation - 1, False
    job.history = [entry for entry in job.history if entry.number < latest.generation]
    reason = "found running after a restore"
    if job.was_running:
        job.holdings.prolong(cluster.now.unix)
    begin_generation(
        cluster, job, slices, JobReason.FOUND_RUNNING, reason, remaining_gpus=remaining
    )
    job.saved_at = saved_at
    job.master_addr, job.master_port = latest.master_addr, latest.master_port
    launches |= {rank: seen.launch for rank, (_, seen) in runs.items()}
    job.launches = [launches[rank] for rank in range(job.spec.nodes)]
    for name, seen in runs.values():
        end = seen.exit
        if end and end.status:
            # Any fault that caused it may have been mended and forgotten, so it spends no retry.
            end = replace(end, status=None, last_lines="had crashed before its job was found")
        cluster.nodes[name].exit = end
    for node in map(cluster.nodes.__getitem__, job.ranks):
        cluster.contacts[node.name].missed_launch = False
        cluster.save(node)
    for part in slices.values():
        cluster.work.spares.add(part.rack_id)
    cluster.log(EventKind.JOB_FOUND, f"{job.name} {job.reason}", job=job, nodes=job.ranks)
    if warned := [rank for rank, (_, seen) in runs.items() if seen.was_warned]:
        until = cluster.now.unix + cluster.policy.warning_seconds
        stop_warnings.give(cluster, job, warned, until, "before its record was lost")


def _drop_outdated_faults(cluster: Cluster, node: Node, known_until: float) -> None:
    """The node has had work since, so the faults in its old record must have been repaired."""
    if node.failure and node.failure.cause.at <= known_until:
        node.failure, node.logged = None, [noted for noted in node.logged if noted.at > known_until]
    for key, hold in node.holds.items():
        if hold.since <= known_until:
            node.holds[key] = replace(hold, deadline=None, at_checkpoint=False)
    rack = cluster.racks.get(node.rack_id or "")
    if rack and rack.fault and rack.fault.since <= known_until:
        rack.fault = None
        cluster.save(rack)


def _settle_not_running(
    cluster: Cluster, job: Job, found: _Found, history_starts: list[float]
) -> None:
    """It runs nowhere that has answered. One that may have run is never started again unasked.

    `history_starts` has, for each node, the time since which it can tell all that has run there.
    """
    runs = _last_generation(job, found)
    unheard = [n for n in job.ranks if n in cluster.silent and not cluster.nodes[n].marked_down]
    if job.was_running and unheard and not runs and _generation(found) <= job.generation:
        _explain(cluster, job, f"it may be running on {unheard[0]}, which is silent")
        return
    _confirm(cluster, job)
    has_run = _has_run_since(job, found)
    if job.was_running and (ends := [seen.exit.at for _, seen in runs.values() if seen.exit]):
        job.holdings.prolong(min(max(ends), cluster.now.unix))
    _catch_up(cluster, job, _generation(found))
    if sum(_is_done(seen) for _, seen in runs.values()) == job.spec.nodes:
        finish(cluster, job, JobReason.COMPLETED, "every member had exited with status 0")
    elif job.is_held:
        return
    elif has_run:
        why = "it has stopped since its record was made, and why is not known"
        hold(cluster, job, JobReason.MAY_HAVE_RUN, why)
    elif (
        job.spec.nodes <= len(history_starts) and history_starts[-job.spec.nodes] > job.known_until
    ):
        hold(cluster, job, JobReason.MAY_HAVE_RUN, "it may have run since its record was made")
    else:
        job.set_reason(JobReason.RELEASED, "waiting as before" if job.generation else "")
        cluster.save(job)


def _catch_up(cluster: Cluster, job: Job, generation: int) -> None:
    """Its next generation must be one that no node has seen."""
    job.generation = max(job.generation, generation)
    cluster.save(job)


def hold(cluster: Cluster, job: Job, code: JobReason, why: str) -> None:
    name = job.name if cluster.latest_by_name.get(job.name) is job else job.id
    job.is_held = True
    job.set_reason(code, f"held: {why}; `nvlctl job release {name}` lets it run")
    cluster.save(job)
    cluster.log(EventKind.JOB_HELD, f"{job.name} is {job.reason}", job=job)
