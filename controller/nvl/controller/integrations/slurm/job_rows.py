"""Asking squeue for jobs, and reading what it prints.

A job's name is its user's text, and may hold anything. So fields are parted by a random word, which
no user can know.
"""

import asyncio
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from nvl.common.errors import BadInput
from nvl.common.hostlist import expand
from nvl.controller.integrations.slurm.commands import Commands, SlurmError
from nvl.controller.integrations.slurm.orders import SlurmNode
from nvl.core.state.outside_job import JobFacts, OutsideState

PREFIX = "slurm/"
#: So that a swap never waits long.
ROWS_PER_TURN = 256

#: squeue leaves a field that it does not know empty: ExcNodes before 24.05, and SegmentSize before
#: 25.05.
_FIELDS = (
    *("JobID", "State", "RestartCnt", "JobArrayID", "UserName", "UserID", "NodeList", "SubmitTime"),
    *("StartTime", "EndTime", "exit_code", "BatchFlag", "Requeue", "Reason", "Reservation", "Name"),
    *("Partition", "ReqNodes", "ExcNodes", "SegmentSize"),
)
_MAX_TITLE_LENGTH = 200
#: In any other state, a job has its nodes.
_STATES = {
    "COMPLETING": OutsideState.ENDING,
    "STAGE_OUT": OutsideState.ENDING,
    "COMPLETED": OutsideState.SUCCEEDED,
    "NODE_FAIL": OutsideState.LOST_NODE,
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"), OutsideState.FAILED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), OutsideState.TIMED_OUT),
    **dict.fromkeys(("CANCELLED", "PREEMPTED", "REVOKED"), OutsideState.CANCELLED),
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"), OutsideState.PENDING),
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"), OutsideState.PENDING),
}
_HELD = re.compile("JobHeld|JobHold|JobArrayTaskLimit|requeued (?:in|held)")


@dataclass(frozen=True, slots=True)
class JobRow:
    facts: JobFacts
    #: Empty if it is in none.
    reservation: str
    partitions: frozenset[str]
    #: Hostlists, from --nodelist and --exclude.
    required: str
    excluded: str

    @property
    def handle(self) -> str:
        """What names it to scontrol. The number of an array's last task would mean the whole array,
        and a heterogeneous job is requeued as one.
        """
        return self.facts.name.removeprefix(PREFIX).partition("+")[0]

    @property
    def is_heterogeneous(self) -> bool:
        return "+" in self.facts.name

    def could_use(self, nodes: Mapping[str, SlurmNode], had: Collection[str]) -> set[str]:
        """Which of these nodes may be reserved for it, given those that it `had`."""
        state = self.facts.state
        if state is OutsideState.PENDING and all(nodes[n].takes_jobs for n in nodes.keys() & had):
            # Slurm has lost none of them. It may have preempted the job, to give them to another.
            return set()
        try:
            required, excluded = (
                {*expand(n)} if n else set() for n in (self.required, self.excluded)
            )
        except BadInput:
            return set()
        usable = {
            n for n, seen in nodes.items() if seen.takes_jobs and seen.partitions & self.partitions
        }
        if not required & nodes.keys() <= usable:
            return set()
        # Once the job has left one of its nodes, another may fill it.
        is_there = state in (OutsideState.RUNNING, OutsideState.ENDING)
        own = {n for n in usable & {*had} if is_there or "ALLOCATED" not in nodes[n].states}
        return {n for n in usable - excluded if n in own or not nodes[n].is_busy}

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `SlurmError`."""
        values = text.split("\0")
        row = dict(zip(_FIELDS, values, strict=False))
        try:
            reservation, partitions = row["Reservation"], frozenset(row["Partition"].split(","))
            limits = row["ReqNodes"], row["ExcNodes"]
            return cls(_facts(row), reservation.removesuffix("(null)"), partitions, *limits)
        except (KeyError, ValueError, BadInput) as error:
            raise SlurmError(
                f"cannot read squeue's row for job {values[0][:20]}: {error}"
            ) from None


def _facts(row: dict[str, str]) -> JobFacts:
    state = _STATES.get(row["State"], OutsideState.RUNNING)
    is_queued = state is OutsideState.PENDING
    has_ended = not is_queued and state not in (OutsideState.RUNNING, OutsideState.ENDING)
    status, _, signal = row["exit_code"].partition(":")
    return JobFacts(
        id=PREFIX + row["JobID"],
        name=PREFIX + row["JobArrayID"],
        user=row["UserName"],
        uid=int(row["UserID"]),
        state=state,
        nodes=tuple(expand(row["NodeList"])) if row["NodeList"] and not is_queued else (),
        attempt=int(row["RestartCnt"]),
        submitted_at=_number(row["SubmitTime"]),
        started_at=0 if is_queued else _number(row["StartTime"]),
        ended_at=_number(row["EndTime"]) or None if has_ended else None,
        status=(_number(status) or -_number(signal)) * has_ended,
        title=row["Name"][:_MAX_TITLE_LENGTH],
        is_batch=row["BatchFlag"] != "0",
        may_requeue=row["BatchFlag"] != "0" and row["Requeue"] == "1",
        is_held=is_queued and bool(_HELD.search(row["Reason"]) or row["State"].endswith("HOLD")),
        segment=_number(row["SegmentSize"]),
    )


def _number(text: str) -> int:
    """Slurm has several words for none."""
    return int(text) if text.isdecimal() else 0


async def read_rows(commands: Commands, numbers: str = "") -> dict[str, str]:
    """By id, the row of every job that has ever started, or of these. NULs part its fields."""
    # squeue takes what follows a field's colon as its width, so the word has no digit.
    word = "".join(secrets.choice("bcdfghjklmnpqrstvwxz") for _ in range(12))
    columns = ",".join(f"{field}:{word}" for field in _FIELDS)
    flags = ["--all", "--noheader", "--states=all", f"--Format={columns}."]
    try:
        text = await commands.run("squeue", *flags, *[f"--jobs={numbers}"] * bool(numbers))
    except SlurmError as error:
        if numbers and "Invalid job id" in str(error):
            return {}
        raise
    rows = {}
    for count, line in enumerate(text.split(f"{word}.\n")[:-1], 1):
        job, _, rest = (row := line.replace(word, "\0")).partition("\0")
        if not rest.startswith("PENDING\x000\0"):
            rows[PREFIX + job] = row
        if count % ROWS_PER_TURN == 0:
            await asyncio.sleep(0)
    return rows
