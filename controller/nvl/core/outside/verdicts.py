"""Was it the hardware, or the job's own code? The answer for an outside scheduler's job."""

from enum import StrEnum, auto
from typing import NamedTuple

from nvl.core.state.job import Job
from nvl.core.state.outside_job import HarmKind, OutsideJob, OutsideState
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView

_MAX_QUOTED = 3


class Blame(StrEnum):
    """operator.proto explains each."""

    NONE = auto()
    HARDWARE = auto()
    APPLICATION = auto()
    UNKNOWN = auto()


class JobVerdict(NamedTuple):
    blame: Blame
    summary: str


def verdict_of(cluster: ClusterView, job: OutsideJob) -> JobVerdict:
    """Why it failed. For a job that has not, whether hardware has cost it anything."""
    run = cluster.run_of(job)
    fatal = [harm for harm in job.harms if harm.kind is HarmKind.FATAL]
    if unmet := [h for h in fatal if h.attempt == job.facts.attempt and not h.is_in_run]:
        summary, end = _quote([harm.summary for harm in unmet]), job.facts.ended_at
        if not (end and all(job.is_after(harm, end) for harm in unmet)):
            return JobVerdict(Blame.HARDWARE, summary)
        if job.has_failed:
            summary = f"while no controller was listening, it failed and {summary}"
            return JobVerdict(Blame.UNKNOWN, summary)
        fatal = [harm for harm in fatal if harm not in unmet]
    if run and run.is_finished and (found := _of_run(run, was_hit=bool(fatal))):
        return found
    if job.facts.state is OutsideState.LOST_NODE:
        return JobVerdict(Blame.HARDWARE, "its scheduler lost contact with one of its nodes")
    if job.has_failed:
        return _of_failure(job)
    if fatal:
        summary = _quote([harm.summary for harm in fatal])
        return JobVerdict(Blame.HARDWARE, f"it carried on after this: {summary}")
    return JobVerdict(Blame.NONE, "no fatal hardware fault has been seen on its nodes")


def _of_run(run: Job, *, was_hit: bool) -> JobVerdict | None:
    if run.reason_code is JobReason.CRASHED:
        return JobVerdict(Blame.APPLICATION, f"{run.reason}, and no hardware fault explains that")
    if run.reason_code in (JobReason.NODE_FAULT, JobReason.NO_REPLACEMENT, JobReason.START_FAILED):
        return JobVerdict(Blame.HARDWARE if was_hit else Blame.UNKNOWN, run.reason)
    return None


def _of_failure(job: OutsideJob) -> JobVerdict:
    def said(kind: HarmKind) -> str:
        return _quote([harm.summary for harm in job.present_harms if harm.kind is kind])

    if unseen := said(HarmKind.UNSEEN):
        return JobVerdict(Blame.UNKNOWN, f"no hardware fault explains its failure, but {unseen}")
    summary = "no fatal hardware fault explains its failure"
    if own := said(HarmKind.APPLICATION):
        summary += f", and it had a GPU error of the kind that programs cause ({own})"
    return JobVerdict(Blame.APPLICATION, summary)


def _quote(summaries: list[str]) -> str:
    """The latest first."""
    more = len(summaries) - _MAX_QUOTED
    return "; ".join(summaries[::-1][:_MAX_QUOTED]) + f"; and {more} more" * (more > 0)
