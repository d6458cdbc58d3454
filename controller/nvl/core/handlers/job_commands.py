"""What people ask of jobs. Each command checks everything before it changes anything."""

import re
from collections.abc import Iterable
from dataclasses import replace

from nvl.core.alerts import alerts
from nvl.core.jobs import progress
from nvl.core.jobs.lifecycle import finish
from nvl.core.scheduling import quotas
from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import Cancel, Checkpointed, Invalid, Refused, Release, Submit, Update
from nvl.core.state.job import Job, JobSpec, JobState, Recovery
from nvl.core.state.policy import MAX_NODES, MAX_SECONDS, MAX_UNFINISHED_JOBS, USUAL_SPARES
from nvl.core.state.records import AlertName

DEFAULT_SLICE = 16
MAX_RETRIES = 1000
MAX_LAUNCH_BYTES = 256 * 1024
#: Those that a job can catch, and that mean nothing else to it.
WARNING_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGURG")

JOB_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
# A leading dash would make it one of the launch wrapper's options.
_IMAGE = re.compile(r"(?!-)[^\x00-\x20\x7f]{1,1024}")
_OUTPUT_PATTERN = re.compile(r"(?:[^%\x00]|%[0-9]?[%xjuNtng]){1,1024}")
JOB_ID = re.compile(r"[0-9a-f]{32}")


def check_spec(spec: JobSpec) -> None:
    """What can be refused without a look at the cluster."""
    if not JOB_NAME.fullmatch(spec.name):
        raise Invalid(
            f"bad job name {spec.name[:80]!r}: use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    for what, value, low, high in (
        ("nodes", spec.nodes, 1, MAX_NODES),
        ("slice", spec.slice_size, 1, MAX_NODES),
        ("spares", spec.spares, 0, MAX_NODES),
        ("retries", spec.retries, 0, MAX_RETRIES),
        ("priority", spec.priority, -1_000_000, 1_000_000),
        ("tensor-parallel", spec.tensor_parallel, 1, MAX_NODES),
        ("umask", spec.umask, 0, 0o777),
    ):
        if value is not None and not low <= value <= high:
            raise Invalid(f"{what} must be from {low:,} to {high:,}, not {value}")
    if spec.time_limit_seconds is not None and not 1 <= spec.time_limit_seconds <= MAX_SECONDS:
        raise Invalid(f"a time limit must be from 1 to {MAX_SECONDS:,} s")
    if spec.warning_signal:
        warning_signal(spec.warning_signal)
    if spec.slice_size and spec.nodes % spec.slice_size:
        raise Invalid(f"a slice of {spec.slice_size} does not divide {spec.nodes} nodes")
    if spec.tensor_parallel and not spec.degradable:
        raise Invalid("--tensor-parallel shapes the shard map of a job that is --degradable")
    if spec.warm_spares and spec.recovery is not Recovery.IN_PLACE:
        raise Invalid("--warm-spares needs --recovery in-place")
    _check_launch(spec)


def warning_signal(name: str) -> str:
    """As it is stored, from any case, with or without its SIG."""
    full = "SIG" + name.strip().upper().removeprefix("SIG")
    if full not in WARNING_SIGNALS:
        raise Invalid(f"{name[:80]!r} cannot warn a job; use {', '.join(WARNING_SIGNALS)}")
    return full


def _check_launch(spec: JobSpec) -> None:
    if not spec.command or not spec.command[0]:
        raise Invalid("the job has no command; give it after --")
    if not spec.directory.startswith("/"):
        raise Invalid(f"the directory {spec.directory[:80]!r} is not an absolute path")
    if any(not name or "=" in name for name in spec.environment):
        raise Invalid("an environment variable's name is empty or holds '='")
    if spec.image and not _IMAGE.fullmatch(spec.image):
        raise Invalid(
            f"the image {spec.image[:80]!r} has a space or a leading dash, or is too long"
        )
    if spec.output_pattern and not _OUTPUT_PATTERN.fullmatch(spec.output_pattern):
        raise Invalid(
            f"bad output pattern {spec.output_pattern[:80]!r}: use up to 1,024 characters, with "
            "%x, %j, %u, %N, %t, %g and %%"
        )
    launch = "".join([*spec.command, spec.directory, *spec.environment, *spec.environment.values()])
    if "\0" in launch:
        raise Invalid("the command, directory or environment holds a NUL character")
    if len(launch.encode(errors="replace")) > MAX_LAUNCH_BYTES:
        raise Invalid(f"the command and environment are over {MAX_LAUNCH_BYTES // 1024} KiB")


def submit(cluster: Cluster, command: Submit) -> None:
    spec = command.spec
    check_spec(spec)
    if not JOB_ID.fullmatch(command.job_id):
        raise Invalid("a job's id must be 32 lower-case hexadecimal digits")
    if same := cluster.jobs.get(command.job_id):
        if (same.name, same.spec.user) != (spec.name, spec.user):
            raise Refused(f"the id {command.job_id} belongs to another job")
        return
    namesake = cluster.latest_by_name.get(spec.name)
    if namesake and not namesake.is_finished:
        state = namesake.shown_state
        raise Refused(f"a job named {spec.name} is {state}; cancel it or pick another name")
    if len(cluster.jobs) - len(cluster.finished) >= MAX_UNFINISHED_JOBS:
        raise Refused(f"the queue is at its limit of {MAX_UNFINISHED_JOBS:,} jobs; try later")
    quotas.check(cluster, spec, is_by_operator=command.is_by_operator)
    size = spec.slice_size or default_slice(map(len, cluster.rack_nodes.values()), spec.nodes)
    spares = default_spares(size) if spec.spares is None else spec.spares
    if spec.warm_spares and not spares:
        raise Invalid("--warm-spares needs a spare to keep warm; add --spares 1")
    warning = spec.warning_signal and warning_signal(spec.warning_signal)
    spec = replace(spec, restartable=spec.restartable or spec.preemptible, warning_signal=warning)

    alerts.resolve(cluster, AlertName.JOB_FAILED, {"job": spec.name})
    cluster.counters.job += 1
    job = Job(command.job_id, cluster.counters.job, spec, size, spares, cluster.now.unix)
    cluster.add_job(job)
    cluster.save(job)
    cluster.save(cluster.counters)
    message = f"{job.name} submitted: {spec.nodes} nodes in slices of {size}"
    cluster.log("job_submitted", message, actor=spec.user, job=job)


def default_spares(slice_size: int) -> int:
    return USUAL_SPARES if slice_size >= DEFAULT_SLICE else 0


def default_slice(rack_sizes: Iterable[int], nodes: int) -> int:
    if nodes <= DEFAULT_SLICE:
        return nodes
    sizes = list(rack_sizes)
    if nodes <= max(sizes, default=0):
        return nodes
    if nodes % DEFAULT_SLICE == 0:
        return DEFAULT_SLICE
    divisor = max(size for size in range(1, DEFAULT_SLICE) if nodes % size == 0)
    if nodes > sum(sizes):
        # It waits as too large for the cluster, which is more use to know than the remainder.
        return divisor
    raise Invalid(
        f"no rack holds {nodes} nodes, and the default slice of {DEFAULT_SLICE} does not divide "
        f"them; choose one that does, such as --slice {divisor}"
    )


def cancel(cluster: Cluster, command: Cancel) -> None:
    job = cluster.job(command.job_id)
    if job.state is JobState.CANCELLED:
        return
    if job.is_finished:
        raise Refused(f"{job.name} has already {job.state}")
    finish(cluster, job, JobState.CANCELLED, f"at the request of {command.actor}", command.actor)


def release(cluster: Cluster, command: Release) -> None:
    job = cluster.job(command.job_id)
    if job.is_finished:
        raise Refused(f"{job.name} has already {job.state}")
    if job.is_held:
        job.is_held, job.reason = False, f"released by {command.actor}"
        cluster.add_job(job)
        cluster.save(job)
        cluster.log("job_released", f"{job.name} released", actor=command.actor, job=job)


def update(cluster: Cluster, command: Update) -> None:
    job = cluster.job(command.job_id)
    if job.is_finished:
        raise Refused(f"{job.name} has already {job.state}")
    if job.is_unrecorded:
        raise Refused(f"the store has no record of {job.name}, so it can only be cancelled")
    if command.restartable is False and job.spec.preemptible:
        raise Refused(f"{job.name} is preemptible, and so stays restartable")
    spec, changes = job.spec, []
    if command.restartable is not None:
        spec = replace(spec, restartable=command.restartable)
        changes.append("it may be moved" if command.restartable else "it stays put")
    if command.priority is not None:
        spec = replace(spec, priority=command.priority)
        changes.append(f"priority {command.priority}")
    if (seconds := command.time_limit_seconds) is not None:
        spec = replace(spec, time_limit_seconds=seconds or None)
        changes.append(f"a time limit of {seconds:,.0f} s" if seconds else "no time limit")
    if not changes:
        return
    check_spec(spec)
    if command.actor == spec.user and spec.priority > job.spec.priority:
        quotas.check(cluster, spec, is_by_operator=command.is_by_operator)
    job.spec = spec
    cluster.add_job(job)
    cluster.job_changed(job)
    cluster.jobs_to_review.add(job.id)
    cluster.queue_changed = True
    cluster.log("job_updated", f"{job.name}: {', '.join(changes)}", actor=command.actor, job=job)


def take_checkpoint(cluster: Cluster, news: Checkpointed) -> None:
    job = cluster.job(news.job_id)
    if job.state is not JobState.RUNNING:
        raise Refused(f"{job.name} is {job.state}, and so has no checkpoint to tell of")
    progress.note_checkpoint(cluster, job, min(news.at, cluster.now.unix))
    if any(cluster.nodes[name].holds for name in job.ranks):
        cluster.jobs_to_review.add(job.id)
