"""Naming a job's suspects, under any scheduler, and asking for its stacks when it stalls."""

from collections.abc import Mapping, Sequence

from nvl.core.nodes import chosen_last
from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import StacksGathered
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_SUSPECTS
from nvl.core.state.suspects import Diagnosis, Stacks, Suspect, SuspectKind
from nvl.core.state.transient import Gathering
from nvl.core.state.work_lists import Agenda

#: The longest that an alert or a restart waits for a job's stacks.
GATHER_SECONDS = 20
_VERBS = {SuspectKind.HANG: "hang", SuspectKind.STRAGGLER: "slow"}


def agenda_of(cluster: Cluster, job: Job | OutsideJob) -> Agenda:
    return cluster.work.jobs if isinstance(job, Job) else cluster.work.outside_jobs


def name(
    cluster: Cluster,
    job: Job | OutsideJob,
    nodes: Sequence[str],
    kind: SuspectKind,
    evidence: Mapping[str, str],
) -> list[Suspect]:
    """`nodes` are the job's, in rank order. Returns the new suspects."""
    earlier = {s.rank: s for s in job.suspects if s.kind is kind}
    named: list[Suspect] = []
    for rank, node in enumerate(nodes):
        if node not in evidence or node not in cluster.nodes or len(named) == MAX_SUSPECTS:
            continue
        text, before = evidence[node], earlier.get(rank)
        follows = before is not None and (before.node != node or before.follows_rank)
        if before and follows:
            text += ". Its rank did the same on another node, so the cause may be in the job"
            _withdraw(cluster, job, before.node)
        else:
            why = f"it is suspected of making {job.name} {_VERBS[kind]}"
            chosen_last.suspect(cluster, cluster.nodes[node], why, job.id)
        named.append(Suspect(node, kind, text, cluster.now.unix, rank, follows))
    ranks = {suspect.rank for suspect in named}
    # A job has the suspects of one stall, and each of its stragglers.
    kept = [
        suspect
        for suspect in job.suspects
        if suspect.kind is not kind or (kind is SuspectKind.STRAGGLER and suspect.rank not in ranks)
    ]
    job.suspects = [*kept, *named][-MAX_SUSPECTS:]
    cluster.save(job)
    return named


def of_hang(job: Job | OutsideJob) -> list[Suspect]:
    return [suspect for suspect in job.suspects if suspect.kind is SuspectKind.HANG]


def acquit(cluster: Cluster, job: Job | OutsideJob) -> None:
    """A job that had shown no work has gone on by itself, so it was only slow to show any."""
    for suspect in of_hang(job):
        _withdraw(cluster, job, suspect.node)
    job.suspects = [suspect for suspect in job.suspects if suspect.kind is not SuspectKind.HANG]


def _withdraw(cluster: Cluster, job: Job | OutsideJob, name: str) -> None:
    node = cluster.nodes.get(name)
    if node and node.suspicion and node.suspicion.job_id == job.id:
        chosen_last.end_suspicion(cluster, node)


def describe(suspects: Sequence[Suspect]) -> str:
    more = f"; and {len(suspects) - 3} more" if len(suspects) > 3 else ""
    return "; ".join(f"{suspect.node} {suspect.evidence}" for suspect in suspects[:3]) + more


def diagnose(
    cluster: Cluster, job: Job | OutsideJob, generation: int, *, is_stalled: bool
) -> Diagnosis | None:
    """What the job's stacks show, once they have come. The first call asks for them.

    Unless `is_stalled`, a job that turns out to be working has none, and is looked at again later.
    """
    agenda, now, asked = (
        agenda_of(cluster, job),
        cluster.now.serving,
        cluster.gatherings.get(job.id),
    )
    if asked is None or (asked.generation, asked.is_stalled) != (generation, is_stalled):
        asked = cluster.transient.gatherings[job.id] = Gathering(generation, now, is_stalled)
    if asked.diagnosis is None:
        if not agenda.has_elapsed(job.id, asked.asked_at + GATHER_SECONDS - now):
            return None
        asked.diagnosis = Diagnosis(remark="its stacks could not be gathered in time")
    diagnosis = asked.diagnosis
    if is_stalled or diagnosis.suspects or (diagnosis.groups and not diagnosis.is_working):
        del cluster.transient.gatherings[job.id]
        cluster.save(Stacks(job.id, generation, cluster.now.unix, diagnosis))
        return diagnosis
    if agenda.has_elapsed(job.id, asked.asked_at + cluster.policy.stall_seconds - now):
        cluster.transient.gatherings[job.id] = Gathering(generation, now, is_stalled)
    return None


def take_stacks(cluster: Cluster, news: StacksGathered) -> None:
    asked = cluster.gatherings.get(news.job_id)
    job = cluster.jobs.get(news.job_id) or cluster.outside_jobs.get(news.job_id)
    if job and asked and asked.asked_at == news.asked_at:
        asked.diagnosis = news.diagnosis
        agenda_of(cluster, job).add(job.id)


def notes_on_stall(cluster: Cluster, job: Job | OutsideJob, summary: str) -> dict[str, str]:
    """For `JobStalled`."""
    stacks = cluster.stacks.get(job.id)
    see = f"`nvlctl job stacks {job.name} --saved` shows where each process was."
    if named := of_hang(job):
        nodes = ", ".join(suspect.node for suspect in named)
        return {
            "summary": f"{summary}. Suspected: {nodes}",
            "suspects": nodes,
            "evidence": describe(named),
            "action": see,
        }
    remark = f": {stacks.diagnosis.remark}" if stacks and stacks.diagnosis.remark else ""
    return {"summary": summary, "action": f"No node stands out{remark}. {see}"}
