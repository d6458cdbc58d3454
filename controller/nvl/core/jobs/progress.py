"""Taking in how runs are getting on, and what that says of their job.

A pulse costs the same however large its job is. It is stored only if it tells of a generation's
first step or of a checkpoint, and has its job looked at only if something is amiss.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Job, JobState
from nvl.core.state.progress import Phase, Progress, Training
from nvl.core.state.view import ClusterView

#: A job that has paused for a while, to evaluate or to save, may do so for this much longer.
_PAUSE_FACTOR = 3
#: Every member tells of each checkpoint. Those closer together than this are stored as one.
_CHECKPOINT_SECONDS = 5


@dataclass
class Signs:
    """What the members that can be heard say, taken together."""

    #: Whether the next two are of steps, or of traffic.
    has_steps: bool
    #: On the member that worked last. None if none can tell.
    idle_seconds: float | None = None
    longest_idle_seconds: float = 0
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
        return f"{what} for {self.idle_seconds or 0:,.0f} s"

    def is_stalled(self, least_seconds: float) -> bool:
        allowed = max(least_seconds, _PAUSE_FACTOR * self.longest_idle_seconds)
        return self.idle_seconds is not None and self.idle_seconds >= allowed


def take_progress(cluster: Cluster, pulse: Progress) -> None:
    if (contact := cluster.contacts.get(pulse.node)) is None:
        return
    contact.pulse, contact.progress_at = pulse, cluster.now.serving
    running = cluster.running_rank(pulse.node)
    if running is None or not _is_current(pulse, *running):
        return
    job, training = running[0], pulse.training
    if training and training.generation == job.generation:
        _take_training(cluster, job, training)
    elif training and training.phase is Phase.DONE:
        cluster.work.jobs.add(job.id)
    if job.stalled_generation or (pulse.idle_seconds or 0) >= cluster.policy.stall_seconds:
        # However many members say so, one look a second is enough.
        cluster.work.jobs.add_in(job.id, 1)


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
        cluster.save(job)
    is_answer = training.checkpoint_request == job.checkpoint_request != 0
    if (age := training.checkpoint_age_seconds) is not None:
        # Its last checkpoint before a stop decides how much the stop costs, so that one counts.
        is_last = is_answer or job.is_warned or training.phase is Phase.DONE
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


def _is_current(pulse: Progress, job: Job, rank: int) -> bool:
    return (pulse.job_id, pulse.launch) == (job.id, job.launches[rank])


def progress_of(cluster: ClusterView, job: Job, rank: int) -> Progress | None:
    """The last word of the rank's present run, however old."""
    contact = cluster.contacts.get(job.ranks[rank])
    pulse = contact.pulse if contact else None
    return pulse if pulse and _is_current(pulse, job, rank) else None


def training_of(cluster: ClusterView, job: Job, rank: int) -> Training | None:
    pulse = progress_of(cluster, job, rank)
    return pulse.training if pulse else None


def has_left_loop(cluster: ClusterView, job: Job, rank: int) -> bool:
    """Its workers will join no further generation, so a replacement would wait in vain."""
    training, end = training_of(cluster, job, rank), cluster.exit_of(job, rank)
    is_done = bool(training and training.phase is Phase.DONE)
    return job.reports_steps and (end.status == 0 if end else is_done)


def fresh_progress(cluster: ClusterView, job: Job) -> Iterator[tuple[int, Progress]]:
    """By rank, of the runs that live and can be heard."""
    oldest = cluster.now.serving - cluster.policy.silence_seconds
    for rank, name in enumerate(job.ranks):
        contact = cluster.contacts[name]
        pulse = contact.pulse
        is_fresh = pulse and contact.connected and contact.progress_at > oldest
        if pulse and is_fresh and _is_current(pulse, job, rank) and not cluster.exit_of(job, rank):
            yield rank, pulse


def signs(cluster: ClusterView, job: Job) -> Signs:
    """Idleness is as a member told it. No news never adds up to a stall."""
    found = Signs(job.reports_steps)
    for _, pulse in fresh_progress(cluster, job):
        training = pulse.training
        if job.reports_steps:
            if training is None or training.generation != job.generation:
                continue
            found.lost |= dict.fromkeys(training.lost, pulse.node)
            found.is_saving |= training.phase is Phase.SAVING
        if (idle := pulse.idle_seconds) is not None:
            found.idle_seconds = (
                idle if found.idle_seconds is None else min(idle, found.idle_seconds)
            )
            found.longest_idle_seconds = max(found.longest_idle_seconds, pulse.longest_idle_seconds)
    return found


def worked_until(cluster: ClusterView, job: Job) -> float:
    """When the job last got anything done, as far as is known."""
    now = cluster.now
    if not job.reports_steps or job.state is not JobState.RUNNING:
        return now.unix
    if job.stepped_generation != job.generation:
        return job.goodput.since or now.unix
    # A member that has not spoken since may have stepped on. So take the last to have spoken.
    heard = [
        (cluster.contacts[pulse.node].progress_at, pulse.idle_seconds)
        for rank in range(len(job.ranks))
        if (pulse := progress_of(cluster, job, rank)) and pulse.idle_seconds is not None
    ]
    _, idle = max(heard, default=(0, 0))
    return now.unix - idle


def is_recovering(job: Job) -> bool:
    """Its survivors were left running, and it has not made a step since."""
    has_survivors = min(job.launches) < job.generation
    return job.reports_steps and has_survivors and job.stepped_generation != job.generation
