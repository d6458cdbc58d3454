"""How a job's training goes, as the Operator API shows it."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from nvl.common.tables import SLOWDOWNS
from nvl.core.jobs import progress, shards
from nvl.core.jobs.shards import Replica
from nvl.core.state.findings import Verdict
from nvl.core.state.job import Job, JobState, Sharding
from nvl.core.state.progress import Training, TrainingPhase
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import operator_pb2 as pb

#: Above this share of a step, communication deserves a look.
HIGH_COMMUNICATION = 0.25


def fill(cluster: ClusterView, job: Job, view: pb.Job, *, with_output: bool) -> None:
    if job.reports_steps or job.goodput.saved_seconds is not None:
        view.goodput.CopyFrom(_goodput(cluster, job))
    if job.state is not JobState.RUNNING:
        return
    view.gpus = sum(len([*shards.gpus_of(cluster, job, name)]) for name in job.ranks)
    view.awaits_checkpoint = bool(job.checkpoint_request)
    if (idle := progress.activity_of(cluster, job).idle_seconds) is not None:
        view.idle_seconds = round(idle, 3)
    if job.sharding:
        view.shard_map.CopyFrom(_shard_map(cluster, job, job.sharding))
    if steps := _steps(cluster, job):
        view.steps.CopyFrom(steps)
    for part in job.slices.values() if job.spec.warm_spares else ():
        for name in part.spares:
            view.standbys[name] = _standby(cluster, job, name, with_output=with_output)


def _goodput(cluster: ClusterView, job: Job) -> pb.Goodput:
    is_idle = job.reports_steps and job.stepped_generation != job.generation
    until = job.finished_at or cluster.now.unix
    if job.reports_steps and job.state is JobState.RUNNING and not is_idle:
        # Nothing is known of the time in which no member has been heard.
        heard_at = max(cluster.contacts[name].progress_at for name in job.ranks)
        until -= max(0, cluster.now.serving - heard_at - cluster.policy.silence_seconds)
    kept, lost = job.goodput.as_of(until, is_idle=is_idle)
    return pb.Goodput(
        share=round(kept / ((kept + sum(lost.values())) or 1), 4),
        kept_seconds=round(kept, 3),
        lost_seconds={
            cause: round(seconds, 3) for cause, seconds in lost.items() if seconds >= 1e-3
        },
    )


def _standby(cluster: ClusterView, job: Job, name: str, *, with_output: bool) -> str:
    reported = cluster.contacts[name].progress
    if name in cluster.members:
        return "cold: it is lent"
    if not job.reports_steps:
        return "cold: the job has not reported through nvl.trainer"
    if reported is None or (reported.job_id, reported.launch) != (job.id, 0):
        return "warming"
    if reported.problem and with_output:
        return ": ".join(filter(None, ["cold", reported.problem, reported.standby_output]))
    if reported.problem:
        return f"cold: {'it has ended' if reported.standby_output is None else reported.problem}"
    return (
        "warm" if reported.training and reported.training.phase is TrainingPhase.WARM else "warming"
    )


def _steps(cluster: ClusterView, job: Job) -> pb.Steps | None:
    heard = {rank: p.training for rank, p in progress.fresh_progress(cluster, job) if p.training}
    if not heard:
        return None
    front = max(heard.values(), key=lambda training: (training.generation, training.step))
    phase = front.phase if front.generation == job.generation else TrainingPhase.JOINING
    view = pb.Steps(step=front.step, phase="stalled" if job.stalled_generation else phase)
    timed = {r: t for r, t in heard.items() if t.generation == job.generation and t.step_seconds}
    if timed:
        rank = max(timed, key=lambda rank: timed[rank].busy_seconds)
        slowest = timed[rank]
        view.p50_seconds, view.p90_seconds, view.p99_seconds = slowest.step_seconds
    if timed and not slowest.has_untimed_waits:
        view.communication_share = round(slowest.communication_share, 4)
        view.is_communication_high = slowest.communication_share > HIGH_COMMUNICATION
        view.slowest.CopyFrom(_slowest(cluster, job, rank, timed))
    return view


def _slowest(
    cluster: ClusterView, job: Job, rank: int, timed: dict[int, Training]
) -> pb.SlowestRank:
    node = cluster.nodes[job.ranks[rank]]
    evidence = [str(finding) for finding in node.findings if finding.verdict is not Verdict.IGNORE]
    evidence += [
        f"{alert.name}: {alert.annotations.get('summary', '')}"
        for alert in cluster.alerts.values()
        if alert.subject.get("node") == node.name
    ]
    return pb.SlowestRank(
        rank=rank,
        node=node.name,
        gpu=timed[rank].slowest_gpu,
        busy_seconds=round(timed[rank].busy_seconds, 6),
        usual_busy_seconds=round(statistics.median_low(t.busy_seconds for t in timed.values()), 6),
        evidence=dict.fromkeys(evidence),
    )


def throttling(gpus: Iterable[pb.Reading]) -> Iterator[str]:
    for gpu in gpus:
        events, degrees = (
            int(gpu.values.get("clock_events", 0)),
            gpu.values.get("temperature_celsius"),
        )
        if reasons := [reason for bit, reason in SLOWDOWNS.items() if events & bit]:
            at = "" if degrees is None else f" at {degrees:g} C"
            yield f"GPU {gpu.name} shows {' and '.join(reasons)}{at}"


def _shard_map(cluster: ClusterView, job: Job, sharding: Sharding) -> pb.ShardMap:
    replicas = shards.replicas(cluster, job)
    view = pb.ShardMap(tensor_parallel=sharding.tensor_parallel, replicas=len(replicas))
    for replica in replicas:
        if replica.missing:
            view.reduced.append(_reduced(cluster, job, sharding, replica))
    count, rest = divmod(sharding.gpus_per_node * len(job.ranks), sharding.tensor_parallel)
    if rest:
        view.megatron_problem = f"its GPUs do not divide into groups of {sharding.tensor_parallel}"
    elif len(replicas) < count:
        view.megatron_problem = "a replica has lost all its GPUs, and Megatron cannot drop one"
    else:
        view.megatron.CopyFrom(_megatron(sharding.tensor_parallel, replicas))
    return view


def _reduced(
    cluster: ClusterView, job: Job, sharding: Sharding, replica: Replica
) -> pb.ReducedReplica:
    ranks = dict.fromkeys(slot // sharding.gpus_per_node for slot in replica.slots)
    view = pb.ReducedReplica(
        index=replica.number,
        nodes=[job.ranks[rank] for rank in ranks],
        missing=replica.missing,
        share=replica.share,
    )
    if boost := sharding.boosts.get(replica.number):
        reports = (progress.progress_of(cluster, job, rank) for rank in ranks)
        problem = next(
            (reported.problem for reported in reports if reported and reported.problem), ""
        )
        view.boost_watts, view.remark = (0, problem) if problem else (boost.watts, boost.remark)
    return view


def _megatron(size: int, replicas: Sequence[Replica]) -> pb.NonuniformTpConfig:
    """It has one size for all reduced replicas, so some give up their highest sound slots too."""
    reduced = [replica for replica in replicas if replica.missing]
    spares = max((len(replica.missing) for replica in reduced), default=0)
    config = pb.NonuniformTpConfig(
        tp_base=size,
        tp_spares=spares,
        num_reduced_tp_dp_ranks=len(reduced),
        first_replicas=[replica.number for replica in reduced],
    )
    for replica in reduced:
        sound = [slot for slot in reversed(range(size)) if slot not in replica.missing]
        padding = sound[: spares - len(replica.missing)]
        config.non_active_ranks_per_dp.add(slots=sorted([*replica.missing, *padding]))
    return config
