"""The core's one entry point."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from nvl.core import alerts, commands, health, inputs, recovery, reports, scheduler
from nvl.core.cluster import Cluster
from nvl.core.job import JobState
from nvl.core.records import Changes


class Outcome(NamedTuple):
    changes: Changes
    #: For each input in turn, why it was refused, or None.
    refusals: list[inputs.Refused | None]


def step(cluster: Cluster, batch: Sequence[inputs.Input], now: inputs.Instant) -> Outcome:
    """Take a batch of inputs, then do whatever they and the time call for.

    The cluster is updated in place. If the changes cannot be stored, the caller must let none of
    them out and must rebuild the cluster from its store. An empty batch lets time pass.
    """
    cluster.now = now
    refusals: list[inputs.Refused | None] = []
    for item in batch:
        try:
            _take(cluster, item)
            refusals.append(None)
        except inputs.Refused as refusal:
            refusals.append(refusal)
    _settle(cluster)
    changes, cluster.changes = cluster.changes, Changes()
    return Outcome(changes, refusals)


def _take(cluster: Cluster, item: inputs.Input) -> None:
    match item:
        case inputs.Heartbeat():
            reports.heard(cluster, item.node)
        case inputs.Report():
            reports.take_report(cluster, item)
        case inputs.Disconnected():
            reports.disconnected(cluster, item.node)
        case inputs.Submit():
            commands.submit(cluster, item)
        case inputs.Cancel():
            commands.cancel(cluster, item)
        case inputs.Drain():
            commands.drain(cluster, item)
        case inputs.Undrain():
            commands.undrain(cluster, item)
        case inputs.RaiseAlert():
            alerts.fire(cluster, item.name, item.subject, item.severity, item.annotations)
        case inputs.ResolveAlert():
            alerts.resolve(cluster, item.name, item.subject)
        case _:
            assert_never(item)


def _settle(cluster: Cluster) -> None:
    """Nodes first, then running jobs, then the queue: recovery has first call on free nodes."""
    cluster.nodes_to_review.advance(cluster.now.serving)
    cluster.jobs_to_review.advance(cluster.now.serving)
    reviewed: dict[str, None] = {}
    while cluster.nodes_to_review or cluster.jobs_to_review:
        for name in cluster.nodes_to_review.take():
            reviewed[name] = None
            health.review_node(cluster, cluster.nodes[name])
        jobs = [cluster.jobs[i] for i in cluster.jobs_to_review.take() if i in cluster.jobs]
        for job in sorted(jobs, key=lambda job: (-job.spec.priority, job.number)):
            if not job.is_finished:
                scheduler.release_unfit_spares(cluster, job)
            if job.state is JobState.RUNNING:
                recovery.review_running(cluster, job)
            elif job.state is JobState.PENDING:
                scheduler.review_kept_slices(cluster, job)
            elif job.state is JobState.FAILED:
                recovery.review_failed(cluster, job)
    scheduler.schedule(cluster)
    for name in reviewed | cluster.displaced:
        health.review_alerts(cluster, cluster.nodes[name])
    cluster.displaced.clear()
