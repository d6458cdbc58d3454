"""Stragglers: watching a running job's pace under any scheduler, and telling of what slows it."""

from collections.abc import Collection, Iterable, Sequence

from nvl.core.alerts import alerts
from nvl.core.jobs import outliers, suspects
from nvl.core.jobs.outliers import Reading
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_SUSPECTS, STRAGGLER_LOOKS
from nvl.core.state.progress import Load, Progress, TrainingPhase
from nvl.core.state.suspects import Suspect, SuspectKind
from nvl.core.state.transient import Pace


def review(
    cluster: Cluster,
    job: Job | OutsideJob,
    generation: int,
    nodes: Sequence[str],
    reports: Iterable[Progress],
) -> None:
    """`nodes` are the job's, in rank order. `reports` are of those that have equal work."""
    pace, now = cluster.transient.paces.get(job.id), cluster.now.serving
    if pace is None or pace.generation != generation:
        scores = {suspect.node: STRAGGLER_LOOKS for suspect in among(job, nodes)}
        pace = cluster.transient.paces[job.id] = Pace(generation, now, scores)
    if now - pace.looked_at >= cluster.policy.look_seconds - 1e-6:
        pace.looked_at = now
        readings = {report.node: _reading(report, generation) for report in reports}
        _take(cluster, job, nodes, pace, outliers.look(pace, readings, nodes[0]))
    _review_alert(cluster, job, nodes)


def _reading(report: Progress, generation: int) -> Reading:
    load, training = report.load or Load(), report.training
    if training is None or training.has_untimed_waits or not training.step_seconds:
        return Reading(load)
    if training.generation != generation or training.phase is TrainingPhase.DONE:
        return Reading(load)
    return Reading(load, training.busy_seconds, training.step_seconds[0])


def _take(
    cluster: Cluster, job: Job | OutsideJob, nodes: Sequence[str], pace: Pace, slow: dict[str, str]
) -> None:
    known = among(job, nodes)
    if mended := [suspect for suspect in known if not pace.scores.get(suspect.node)]:
        job.suspects = [suspect for suspect in job.suspects if suspect not in mended]
        cluster.save(job)
    names = {suspect.node for suspect in known}
    unnamed = [item for item in slow.items() if item[0] not in names]
    if new := dict(unnamed[: max(0, MAX_SUSPECTS - len(known))]):
        for suspect in suspects.name(cluster, job, nodes, SuspectKind.STRAGGLER, new):
            message, evidence = (
                f"{suspect.node} is slowing {job.name}",
                suspects.describe([suspect]),
            )
            cluster.log(
                EventKind.JOB_SLOWED, message, evidence=evidence, job=job, nodes=[suspect.node]
            )


def among(job: Job | OutsideJob, nodes: Collection[str]) -> list[Suspect]:
    return [s for s in job.suspects if s.kind is SuspectKind.STRAGGLER and s.node in nodes]


def _review_alert(cluster: Cluster, job: Job | OutsideJob, nodes: Collection[str]) -> None:
    subject, slow = {"job": job.name}, among(job, nodes)
    if not slow:
        alerts.resolve(cluster, AlertName.JOB_SLOWED, subject)
        return
    names = ", ".join(suspect.node for suspect in slow)
    notes = {
        "summary": f"{job.name} is being slowed by {names}",
        "user": job.spec.user if isinstance(job, Job) else job.facts.user,
        "suspects": names,
        "evidence": suspects.describe(slow),
        "action": f"`nvlctl node drain {slow[0].node} --at-checkpoint --reason slow` takes the job "
        "off it. Then test it with `nvlctl check run`.",
    }
    alerts.fire(cluster, AlertName.JOB_SLOWED, subject, Severity.WARNING, notes, jobs=[job])


def stop_watching(cluster: Cluster, job: Job | OutsideJob) -> None:
    """Call when the job leaves its nodes."""
    cluster.transient.paces.pop(job.id, None)
    cluster.transient.gatherings.pop(job.id, None)
    if any(suspect.kind is SuspectKind.STRAGGLER for suspect in job.suspects):
        alerts.resolve(cluster, AlertName.JOB_SLOWED, {"job": job.name})
