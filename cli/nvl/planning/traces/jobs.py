"""Reading a trace of jobs: when each was submitted, how long it ran, and on how many GPUs."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from nvl.common.errors import BadInput
from nvl.common.text import read_text
from nvl.planning.traces.sheets import (
    MAX_BYTES,
    Columns,
    Sheet,
    Skipped,
    Unreadable,
    cell,
    describe,
    read_sheet,
)
from nvl.planning.traces.times import Clock, Times, duration

_START: Columns = {"start": ("start_time",)}
# Of each of these a file needs one, and the first that it has is used.
_IDS: list[Columns] = [{"job_id": ("job", "jobid", "id")}, {"job_id": ("job_idraw", "jobidraw")}]
_SUBMISSIONS: list[Columns] = [
    {"submission_time": ("submit_time", "submitted")},
    {"submission_time": ("submit",)},
    {"submission_time": ("eligible",)},
    _START,
]
_LENGTHS: list[Columns] = [
    {"duration": ()},
    {"duration": ("elapsed_raw", "elapsedraw")},
    {"elapsed": ()},
    {**_START, "end": ("end_time",)},
]
_SIZES: list[Columns] = [
    {"num_gpu": ("num_gpus", "gpus")},
    {"num_gpu": ("gpu_num",)},
    {"alloc_tres": ("alloctres",)},
    {"req_tres": ("reqtres",)},
    {"nnodes": ()},
    {"nnodes": ("alloc_nodes", "allocnodes")},
]
_FORMS = [
    {**ids, **submissions, **lengths, **sizes}
    for ids, submissions, lengths, sizes in itertools.product(_IDS, _SUBMISSIONS, _LENGTHS, _SIZES)
]
_WANTED = (
    "job_id,submission_time,duration,num_gpu, or those of "
    "`sacct -P -o JobID,Submit,Elapsed,AllocTRES`"
)
#: Such as 7.batch, 7_2.extern and 7+1.0: a part of a job that has a row of its own.
_STEP = re.compile(r"\d+([_+]\d+)?\.\S+")
#: What sacct prints for a time that has not come.
_NO_TIME = ("unknown", "none")
#: Unless told not to, sacct writes 2,048 as 2K.
_COUNT = r"(\d{1,9}|\d{1,4}(?:\.\d+)?K)"
_GPUS = re.compile(rf"(?:^|,)gres/gpu(:[^=,]+)?={_COUNT}(?=,|$)")
_NODES = re.compile(rf"(?:^|,)node={_COUNT}(?=,|$)")


class TracedJob(NamedTuple):
    #: As the trace spells it: any text, and not always unique.
    id: str
    submitted_seconds: float
    duration_seconds: float
    gpus: int


class LeftOut(StrEnum):
    """Why a job that Slurm accounts for is not replayed."""

    NEVER_RAN = "never ran"
    NO_END = "had not ended"
    NO_GPUS = "had no GPUs"


@dataclass(frozen=True)
class JobTrace:
    """The caller must show its `remarks`."""

    #: In order of submission, and then of id, so that the order of the rows changes nothing.
    jobs: list[TracedJob]
    skipped: list[Skipped]
    left_out: Counter[LeftOut]
    #: The file counts no GPUs, so each job was given all those of its nodes.
    counts_nodes: bool
    #: The file has no times of submission, so each job's start stands for its own.
    has_only_starts: bool
    clock: Clock
    #: With dates, the Unix time of the first submission, from which the jobs' times count.
    origin_seconds: float

    def remarks(self) -> list[str]:
        """What was not taken as it was written."""
        remarks = [describe(self.skipped), _describe_left_out(self.left_out)]
        if self.counts_nodes:
            remarks.append("it counts no GPUs, so each job is given its number of nodes")
        if self.has_only_starts:
            remarks.append("it has no times of submission, so each job is submitted at its start")
        return [*filter(None, remarks)]


def read_jobs(path: Path, gpus_per_node: int = 4) -> JobTrace:
    text = read_text(path, MAX_BYTES)
    try:
        sheet = read_sheet(text, *_FORMS, optional=_START, wanted=_WANTED)
        return _Reader(sheet, gpus_per_node).trace()
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


class _Reader:
    def __init__(self, sheet: Sheet, gpus_per_node: int) -> None:
        self._sheet, self._gpus_per_node = sheet, gpus_per_node
        self._is_sacct = "num_gpu" not in sheet.columns
        if self._is_sacct:
            sheet.rows = [r for r in sheet.rows if not _STEP.fullmatch(r[1].get("job_id", ""))]
        sheet.find_decimal_mark(sheet.columns.keys() - {"job_id"})
        self._submitted = "submission_time" if "submission_time" in sheet.columns else "start"
        self._resources = "req_tres" if "req_tres" in sheet.columns else "alloc_tres"
        self._submissions = Times(sheet, (self._submitted,))
        self._runs = Times(sheet, ("start", "end") if "end" in sheet.columns else ())
        # Slurm accounts for GPUs only where AccountingStorageTRES names them.
        self._counts_nodes = self._is_sacct and not any(
            _GPUS.search(cells.get(self._resources, "")) for _, cells in sheet.rows
        )

    def trace(self) -> JobTrace:
        jobs, skipped, left_out = [], [], Counter[LeftOut]()
        for place, cells in self._sheet.rows:
            try:
                job = self._job(place, cells)
            except Unreadable as error:
                skipped.append(Skipped(place, str(error)))
                continue
            if isinstance(job, LeftOut):
                left_out[job] += 1
            else:
                jobs.append(job)
        if (skipped or left_out) and not jobs:
            causes = filter(None, (describe(skipped), _describe_left_out(left_out)))
            raise BadInput(f"no job could be read; {'; '.join(causes)}")
        jobs.sort(key=lambda job: (job.submitted_seconds, job))
        clock = self._submissions.clock
        origin = jobs[0].submitted_seconds if jobs and clock is not Clock.RELATIVE else 0
        jobs = [job._replace(submitted_seconds=job.submitted_seconds - origin) for job in jobs]
        has_only_starts = self._submitted == "start"
        return JobTrace(jobs, skipped, left_out, self._counts_nodes, has_only_starts, clock, origin)

    def _job(self, place: str, cells: dict[str, str]) -> TracedJob | LeftOut:
        times = (cells.get(column, "").lower() for column in ("submission_time", "start"))
        if any(time in _NO_TIME for time in times) or cells.get("alloc_tres") == "":
            return LeftOut.NEVER_RAN
        submitted = self._submissions.read(place, cells, self._submitted)
        if cells.get("end", "").lower() in _NO_TIME:
            return LeftOut.NO_END
        seconds = self._seconds(place, cells)
        # A job that still waits has these too: they are what it has asked for.
        if not seconds and cells.keys() & {"nnodes", "req_tres"}:
            return LeftOut.NEVER_RAN
        if not (gpus := self._gpus(place, cells)):
            return LeftOut.NO_GPUS
        return TracedJob(cell(cells, "job_id"), submitted, seconds, gpus)

    def _seconds(self, place: str, cells: dict[str, str]) -> float:
        for column in {"duration", "elapsed"} & self._sheet.columns.keys():
            return duration(self._sheet, place, cells, column)
        start, end = (self._runs.read(place, cells, column) for column in ("start", "end"))
        if end < start:
            raise Unreadable("it ends before it starts")
        return end - start

    def _gpus(self, place: str, cells: dict[str, str]) -> int:
        if not self._is_sacct:
            return self._count(place, cells, "num_gpu")
        if "nnodes" in self._sheet.columns:
            nodes = re.fullmatch(_COUNT, cell(cells, "nnodes"))
            number = _slurm_count(nodes[1]) if nodes else self._count(place, cells, "nnodes")
            return number * self._gpus_per_node
        resources = cell(cells, self._resources)
        # gres/gpu is the sum of those that name a model, and a site may account for either.
        if by_model := {model: _slurm_count(text) for model, text in _GPUS.findall(resources)}:
            return by_model.get("", sum(by_model.values()))
        if not self._counts_nodes and "=" in resources:
            return 0
        if not (nodes := _NODES.search(resources)):
            raise Unreadable(f"{self._resources} {resources[:40]!r} counts neither GPUs nor nodes")
        return _slurm_count(nodes[1]) * self._gpus_per_node

    def _count(self, place: str, cells: dict[str, str], column: str) -> int:
        number = self._sheet.number(place, cells, column)
        if number < 1 or not number.is_integer():
            raise Unreadable(f"{column} {number:g} is not a whole number above 0")
        return int(number)


def _slurm_count(text: str) -> int:
    return round(float(text[:-1]) * 1024) if text.endswith("K") else int(text)


def _describe_left_out(left_out: Counter[LeftOut]) -> str:
    """Empty if no job was."""
    causes = [f"{left_out[cause]:,} that {cause}" for cause in LeftOut if left_out[cause]]
    return f"jobs left out: {', '.join(causes)}" if causes else ""
