"""Keeping the records of an outside scheduler's jobs up to date with what it says."""

from dataclasses import replace
from itertools import islice

from nvl.core.nodes import outside_scheduler
from nvl.core.outside import harms, requeues, runs, stalls
from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import OutsideJobs
from nvl.core.state.outside_job import JobFacts, OutsideJob, OutsideState
from nvl.core.state.policy import MAX_FINISHED_OUTSIDE_JOBS, MAX_OUTSIDE_JOBS
from nvl.core.state.view import ClusterView


def take_facts(cluster: Cluster, news: OutsideJobs) -> None:
    for job_id, facts in news.facts.items():
        job = cluster.outside_jobs.get(job_id)
        if job and facts and not is_another_job(job, facts):
            _update(cluster, job, facts)
            continue
        if job and not job.is_finished:
            _update(cluster, job, replace(job.facts, state=OutsideState.FORGOTTEN))
        if facts and _is_worth_following(cluster, facts):
            if job:
                stalls.review(cluster, job)
                cluster.delete(job)
            job = OutsideJob(facts)
            job.had_nodes_until = facts.ended_at if job.is_finished else None
            _note_stay(cluster, job)
            cluster.save(job)
    for ended in (cluster.outside.ended_badly, cluster.outside.ended_well):
        for old in [*islice(ended.values(), max(0, len(ended) - MAX_FINISHED_OUTSIDE_JOBS))]:
            cluster.delete(old)


def review(cluster: Cluster, job: OutsideJob) -> None:
    run = cluster.run_of(job)
    scheduler = cluster.policy.outside
    is_followed = scheduler and job.id.startswith(f"{scheduler.name}/")
    if not is_followed and not job.is_finished and (not run or run.is_finished):
        outside_scheduler.hold_for(cluster, job)
        _update(cluster, job, replace(job.facts, state=OutsideState.FORGOTTEN))
    runs.find_lost(cluster, job)
    harms.review(cluster, job)
    requeues.review(cluster, job)
    stalls.review(cluster, job)


def is_another_job(job: OutsideJob, facts: JobFacts) -> bool:
    """A scheduler gives out an id again when its numbers wrap, or its own state is lost."""
    old = job.facts
    is_same_attempt = facts.attempt == old.attempt and old.state is not OutsideState.PENDING
    is_later = is_same_attempt and facts.submitted_at > max(old.submitted_at, old.started_at)
    return facts.uid != old.uid or facts.attempt < old.attempt or is_later


def _is_worth_following(cluster: ClusterView, facts: JobFacts) -> bool:
    """Of a job that was over before this controller began, nothing was seen."""
    finished = len(cluster.outside.ended_badly) + len(cluster.outside.ended_well)
    if len(cluster.outside_jobs) - finished >= MAX_OUTSIDE_JOBS:
        return False
    is_over = facts.ended_at is not None and facts.ended_at < cluster.start.at
    is_between = facts.state in (OutsideState.PENDING, OutsideState.ENDING)
    return not (is_over or is_between) and not cluster.nodes.keys().isdisjoint(facts.nodes)


def _update(cluster: Cluster, job: OutsideJob, facts: JobFacts) -> None:
    old, is_requeued = job.facts, facts.attempt > job.facts.attempt
    if facts.state is OutsideState.ENDING:
        # Meanwhile the scheduler lists only the nodes that it has yet to clear.
        is_queued = is_requeued or old.state is OutsideState.PENDING
        facts = replace(facts, state=OutsideState.PENDING if is_queued else facts.state)
        facts = replace(facts, nodes=() if is_queued else old.nodes)
    if facts == old:
        return
    if is_requeued:
        harms.note_unseen(cluster, job)
        requeues.take_requeue(cluster, job)
    was_finished, job.facts = job.is_finished, facts
    if is_requeued or job.is_finished:
        runs.take_end(cluster, job, is_requeued=is_requeued)
    if not job.is_finished:
        job.had_nodes_until = None
    elif not was_finished or is_requeued:
        harms.take_end(cluster, job)
    _note_stay(cluster, job)
    cluster.save(job)


def _note_stay(cluster: ClusterView, job: OutsideJob) -> None:
    facts, now = job.facts, cluster.now.unix
    gpus = {node.name: len(node.hardware.gpus) for node in cluster.known_nodes(facts.nodes)}
    if facts.started_at and facts.state is not OutsideState.PENDING:
        job.stays.begin(facts.attempt, facts.started_at, gpus)
    if not job.has_nodes:
        job.stays.end(facts.ended_at or now)
