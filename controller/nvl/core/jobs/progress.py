"""Progress reports from runs, and what they show of a job: its steps, checkpoints and stalls.

A report costs the same however large its job is. Something is stored only for a generation's first
step or a checkpoint, and the job is reviewed only now and then unless something is wrong.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Job, JobState
from nvl.core.state.progress import Progress, Training, TrainingPhase
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words

#: A job that has paused for a while, to evaluate or to save, may pause for this many times as long.
_PAUSE_FACTOR = 3
#: Every member tells of each checkpoint. Those closer together than this are stored as one.
_CHECKPOINT_SECONDS = 5


class Stall(NamedTuple):
    symptom: str
    seconds: float
    #: Otherwise the job may be doing work that only its stacks can show.
    is_certain: bool = False


@dataclass
class Activity:
    """What a job's progress reports show, over all the members that can be heard."""

    #: Whether the next two are of steps, or of traffic.
    has_steps: bool
    #: On the member that worked last. None if none can tell.
    idle_seconds: float | None = None
    longest_idle_seconds: float = 0
    #: The same, of the members that have yet to show their usual work, and how many those are.
    quiet_seconds: float = math.inf
    quiet_members: int = 0
    is_saving: bool = False
    #: By node, a member that saw its processes die.
    lost: dict[str, str] = field(default_factory=dict)

    @property
    def is_stepping(self) -> bool:
        """Unless it `is_stalled`."""
        return self.has_steps and self.idle_seconds is not None

    @property
    def symptom(self) -> str:
        what = "steps had stopped" if self.has_steps else "NVLink and NIC traffic had collapsed"
        return f"{what} for {in_words(round(self.idle_seconds or 0))}"

    def add(self, progress: Progress) -> None:
        if (idle := progress.idle_seconds) is not None:
            self.idle_seconds = idle if self.idle_seconds is None else min(idle, self.idle_seconds)
            longest = progress.longest_idle_seconds
            self.longest_idle_seconds = max(self.longest_idle_seconds, longest)

    def add_quiet(self, progress: Progress) -> None:
        if progress.quiet_seconds is not None:
            self.quiet_members += 1
            self.quiet_seconds = min(self.quiet_seconds, progress.quiet_seconds)

    def stall(self, least_seconds: float, members: int) -> Stall | None:
        """`members` are those that should be working."""
        if self.is_stalled(least_seconds):
            return Stall(f"its {self.symptom}", self.idle_seconds or 0, is_certain=True)
        if self.quiet_members == members > 0 and self.quiet_seconds >= least_seconds:
            seconds = round(self.quiet_seconds)
            return Stall(
                f"it had shown no step, traffic or output for {in_words(seconds)}", seconds
            )
        return None

    def is_stalled(self, least_seconds: float) -> bool:
        allowed = max(least_seconds, _PAUSE_FACTOR * self.longest_idle_seconds)
        return self.idle_seconds is not None and self.idle_seconds >= allowed


def take_progress(cluster: Cluster, progress: Progress) -> None:
    if (contact := cluster.contacts.get(progress.node)) is None:
        return
    contact.progress, contact.progress_at = progress, cluster.now.serving
    running = cluster.running_rank(progress.node)
    policy = cluster.policy
    is_idle = (progress.idle_seconds or progress.quiet_seconds or 0) >= policy.stall_seconds
    for outside in cluster.outside.on(progress.node) if running is None else ():
        if is_idle or outside.is_stalled or len(outside.facts.nodes) > 1:
            seconds = 1 if is_idle or outside.is_stalled else policy.look_seconds
            cluster.work.outside_jobs.add_in(outside.id, seconds)
    if running is None or not _is_current(progress, *running):
        return
    job, training = running[0], progress.training
    if training and training.generation == job.generation:
        _take_training(cluster, job, training)
    elif training and training.phase is TrainingPhase.DONE:
        cluster.work.jobs.add(job.id)
    if job.stalled_generation or is_idle:
        # However many members say so, one look a second is enough.
        cluster.work.jobs.add_in(job.id, 1)
    elif len(job.ranks) > 1:
        cluster.work.jobs.add_in(job.id, policy.look_seconds)


def _take_training(cluster: Cluster, job: Job, training: Training) -> None:
    now = cluster.now.unix
    if job.trainer_parallel is None:
        job.trainer_parallel = training.tensor_parallel
        if job.sharding and not job.kept_gpus:
            # Among whole replicas this is the map that the workers have worked out already.
            job.sharding = replace(job.sharding, tensor_parallel=training.tensor_parallel)
        cluster.save(job)
    if training.working_seconds is not None and job.stepped_generation != job.generation:
        job.stepped_generation, job.goodput.saving_seconds = job.generation, 0
        job.goodput.resume(now - training.working_seconds, is_undone=not training.is_continued)
        job.goodput.undo(training.undone_seconds * training.is_continued)
        cluster.save(job)
    is_answer = training.checkpoint_request == job.checkpoint_request != 0
    if (age := training.checkpoint_age_seconds) is not None:
        # Its last checkpoint before a stop decides how much the stop costs, so that one counts.
        is_last = is_answer or job.is_warned or training.phase is TrainingPhase.DONE
        is_unseen = training.saving_seconds > job.goodput.saving_seconds
        if is_unseen and (is_last or now - age - (job.saved_at or 0) >= _CHECKPOINT_SECONDS):
            note_checkpoint(cluster, job, now - age, training.saving_seconds)
    if training.lost or is_answer:
        cluster.work.jobs.add(job.id)


def note_checkpoint(cluster: Cluster, job: Job, at: float, saving_seconds: float = 0) -> None:
    job.saved_at = max(job.saved_at or 0, at)
    job.goodput.save(at, saving_seconds)
    cluster.save(job)


def standby_for(cluster: ClusterView, node: str) -> Job | None:
    """Only a job that has shown that it knows how to wait is started on its spares."""
    job = cluster.lender(node)
    is_wanted = job and job.spec.warm_spares and job.reports_steps and node not in cluster.members
    return job if job and is_wanted and job.state is JobState.RUNNING else None


def _is_current(progress: Progress, job: Job, rank: int) -> bool:
    return (progress.job_id, progress.launch) == (job.id, job.launches[rank])


def progress_of(cluster: ClusterView, job: Job, rank: int) -> Progress | None:
    """The latest progress of the rank's present run, however old."""
    contact = cluster.contacts.get(job.ranks[rank])
    progress = contact.progress if contact else None
    return progress if progress and _is_current(progress, job, rank) else None


def training_of(cluster: ClusterView, job: Job, rank: int) -> Training | None:
    progress = progress_of(cluster, job, rank)
    return progress.training if progress else None


def has_left_loop(cluster: ClusterView, job: Job, rank: int) -> bool:
    """Its workers will join no further generation, so a replacement would wait in vain."""
    training, end = training_of(cluster, job, rank), cluster.exit_of(job, rank)
    is_done = bool(training and training.phase is TrainingPhase.DONE)
    return job.reports_steps and (end.status == 0 if end else is_done)


def fresh_progress(cluster: ClusterView, job: Job) -> Iterator[tuple[int, Progress]]:
    """By rank, of the runs that live and can be heard."""
    oldest = cluster.now.serving - cluster.policy.silence_seconds
    for rank, name in enumerate(job.ranks):
        contact = cluster.contacts[name]
        progress = contact.progress
        is_fresh = progress and contact.connected and contact.progress_at > oldest
        if (
            progress
            and is_fresh
            and _is_current(progress, job, rank)
            and not cluster.exit_of(job, rank)
        ):
            yield rank, progress


def activity_of(cluster: ClusterView, job: Job) -> Activity:
    """Idle time is only what a member reported. Missing reports never count as a stall."""
    found = Activity(job.reports_steps)
    for _, progress in fresh_progress(cluster, job):
        training = progress.training
        found.add_quiet(progress)
        if job.reports_steps:
            if training is None or training.generation != job.generation:
                continue
            found.lost |= dict.fromkeys(training.lost, progress.node)
            found.is_saving |= training.phase is TrainingPhase.SAVING
        found.add(progress)
    return found


def worked_until(cluster: ClusterView, job: Job) -> float:
    """When the job last got anything done, as far as is known."""
    now = cluster.now
    if not job.reports_steps or job.state is not JobState.RUNNING:
        return now.unix
    if job.stepped_generation != job.generation:
        return job.goodput.since or now.unix
    # A member may have made more steps since its last report, so use the most recent report.
    heard = [
        (cluster.contacts[progress.node].progress_at, progress.idle_seconds)
        for rank in range(len(job.ranks))
        if (progress := progress_of(cluster, job, rank)) and progress.idle_seconds is not None
    ]
    _, idle = max(heard, default=(0, 0))
    return now.unix - idle


def is_recovering(job: Job) -> bool:
    """Its survivors were left running, and it has not made a step since."""
    has_survivors = min(job.launches) < job.generation
    return job.reports_steps and has_survivors and job.stepped_generation != job.generation
