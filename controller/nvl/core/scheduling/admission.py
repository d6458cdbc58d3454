"""Admitting a job to the queue: the checks, and the defaults that depend on the cluster."""

from dataclasses import replace

from nvl.core.alerts import alerts
from nvl.core.jobs import dependencies, interactive
from nvl.core.scheduling import chosen_nodes, quotas
from nvl.core.scheduling.placement import DEFAULT_SLICE
from nvl.core.state.alert import AlertName
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.group import Group
from nvl.core.state.inputs import Invalid, Refused
from nvl.core.state.job import Job
from nvl.core.state.policy import MAX_UNFINISHED_JOBS, USUAL_SPARES
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted
from nvl.options.spec import BadOption, JobSpec, check_spec, warning_signal


def check_options(spec: JobSpec) -> None:
    try:
        check_spec(spec)
    except BadOption as error:
        raise Invalid(str(error)) from None


def default_spares(slice_size: int) -> int:
    return USUAL_SPARES if slice_size >= DEFAULT_SLICE else 0


def check_room(cluster: ClusterView) -> None:
    if len(cluster.jobs) - len(cluster.finished) >= MAX_UNFINISHED_JOBS:
        raise Refused(f"the queue is at its limit of {MAX_UNFINISHED_JOBS:,} jobs; try later")


def new_job(
    cluster: ClusterView,
    job_id: str,
    spec: JobSpec,
    *,
    is_by_operator: bool,
    group: Group | None = None,
) -> Job:
    """Raises `Refused`."""
    outside = cluster.policy.outside
    if outside and outside.has_groups and not (group or outside.nvlctl_racks):
        raise Refused(
            f"every rack belongs to {outside.title}; run this there as a group of pods, or keep "
            f"racks for nvlctl's own jobs with {outside.name}.nvlctl_racks"
        )
    quotas.check(cluster, spec, is_by_operator=is_by_operator)
    interactive.check_stays(spec, is_by_operator=is_by_operator)
    choice = chosen_nodes.choice_of(cluster, spec, is_by_operator=is_by_operator)
    size = chosen_nodes.slice_size(cluster, spec, choice)
    spares = default_spares(size) if spec.spares is None else spec.spares
    if spec.warm_spares and not spares:
        raise Invalid("--warm-spares needs a spare to keep warm; add --spares 1")
    warning = spec.warning_signal and warning_signal(spec.warning_signal)
    spec = replace(spec, restartable=spec.restartable or spec.preemptible, warning_signal=warning)
    number, awaits = cluster.counters.job + 1, dependencies.awaited(cluster, spec.after)
    now = cluster.now.unix
    return Job(job_id, number, spec, size, spares, now, choice=choice, awaits=awaits, group=group)


def enqueue(cluster: Cluster, job: Job) -> None:
    alerts.resolve(cluster, AlertName.JOB_FAILED, {"job": job.name})
    cluster.counters.job = job.number
    cluster.save(job)
    cluster.save(cluster.counters)
    size = f"{counted(job.spec.nodes, 'node')} in slices of {job.slice_size}"
    cluster.log(
        EventKind.JOB_SUBMITTED, f"{job.name} submitted: {size}", actor=job.spec.user, job=job
    )
