"""Deciding from an assignment which runs to start and stop. It touches no process or file.

Runs come oldest first.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nvl.agent.runs.run import Run, RunRecord
from nvl.proto.v1 import control_pb2 as pb

Stamp = tuple[int, int, int]


class Orders(NamedTuple):
    #: The run that is wanted, if it lives.
    keep: Run | None
    stop: list[Run]
    #: The wanted run has yet to begin, and the node is empty.
    start: bool


def newer_stamp(assignment: pb.Assignment, last: Stamp) -> Stamp | None:
    """None for one that must be ignored: it is out of date, or its sender no longer leads."""
    stamp = assignment.stamp.epoch, assignment.stamp.term, assignment.stamp.revision
    return stamp if stamp >= last else None


def job_of(assignment: pb.Assignment) -> pb.JobPlan:
    """The plan has no id if the node should run nothing."""
    return assignment.member.job if assignment.HasField("member") else assignment.standby


def wanted_run(assignment: pb.Assignment, runs: Sequence[Run], boot_id: str) -> Run | None:
    if not assignment.HasField("member"):
        return standby(assignment.standby.id, runs, boot_id)
    key = assignment.member.job.id, assignment.member.launch
    return next((run for run in runs if (run.record.job_id, run.record.launch) == key), None)


def standby(job_id: str, runs: Sequence[Run], boot_id: str) -> Run | None:
    """One that has ended by itself still counts, so that it is not started over and over."""
    run = runs[-1] if runs else None
    if run and (run.record.job_id, run.record.launch) == (job_id, 0) and not run.is_stopping:
        return run if run.end is None or run.record.boot_id == boot_id else None
    return None


def to_promote(assignment: pb.Assignment, runs: Sequence[Run], boot_id: str) -> Run | None:
    if not assignment.HasField("member") or wanted_run(assignment, runs, boot_id):
        return None
    run = standby(assignment.member.job.id, runs, boot_id)
    return run if run and run.end is None else None


def decide(
    assignment: pb.Assignment, runs: Sequence[Run], boot_id: str, *, awaits_gpus: bool
) -> Orders:
    """Call after any promotion. `awaits_gpus` while an ended run may still be on them."""
    wanted, live = wanted_run(assignment, runs, boot_id), [run for run in runs if run.end is None]
    stop = [run for run in live if run is not wanted and _is_answered_for(assignment, run)]
    start = bool(job_of(assignment).id) and wanted is None and not (live or awaits_gpus)
    return Orders(wanted if wanted in live else None, stop, start)


def _is_answered_for(assignment: pb.Assignment, run: Run) -> bool:
    """A controller whose store is lost, or has gone back in time, must not kill what it forgot."""
    is_named = run.record.job_id in (assignment.member.job.id, *assignment.known_jobs)
    gives_way = run.record.is_check or not run.record.launch
    return is_named or gives_way or run.started_for == term_of(assignment)


def term_of(assignment: pb.Assignment) -> tuple[int, int]:
    return assignment.stamp.epoch, assignment.stamp.term


def new_run(
    assignment: pb.Assignment, runs: Sequence[Run], boot_id: str, folder: Path, gpu_users: list[int]
) -> Run:
    """The run that the assignment wants started, in a folder of its own under `folder`."""
    job, launch = job_of(assignment), assignment.member.launch
    number = runs[-1].record.number + 1 if runs else 1
    grace = job.stop_grace_seconds if job.HasField("stop_grace_seconds") else None
    record = RunRecord(
        *(number, job.id, launch, assignment.stamp.epoch, boot_id, gpu_users, grace),
        job_name=job.name,
        user=job.user,
        job_number=job.number,
        nodes=len(job.members),
        is_check=job.HasField("check"),
    )
    run = Run(folder / f"{job.id}.{launch or f'standby-{number}'}", record)
    run.generation, run.started_for = job.generation, term_of(assignment)
    return run


def report(runs: Sequence[Run]) -> list[pb.Run]:
    """A standby is left out: it gives way at once, so its node is as good as idle."""
    return [
        pb.Run(
            job_id=run.record.job_id,
            launch=run.record.launch,
            end=run.end,
            holds_gpus=run.end is not None and run.holds_gpus,
            generation=run.generation,
            job_name=run.record.job_name,
            user=run.record.user,
            job_number=run.record.job_number,
            nodes=run.record.nodes,
            was_stopped=run.was_stopped,
            was_warned=run.was_warned,
            is_over_limit=run.is_over_limit,
        )
        for run in runs
        if run.record.launch and (run.end is None or run.holds_gpus or run is runs[-1])
    ]
