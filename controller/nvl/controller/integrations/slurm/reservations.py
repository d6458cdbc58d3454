"""The reservations that keep a rack for a requeued job.

Each is FLEX, so the job may outlast it and is not confined to it; and it expires without holding
the job. So one that no controller comes back to remove does no lasting harm.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from nvl.common.hostlist import compress, expand
from nvl.controller.integrations.slurm.commands import Commands
from nvl.controller.integrations.slurm.job_rows import PREFIX

_COMMENT = "keeps a rack for a requeued job (nvlctl)"
_ROW = re.compile(r"^ReservationName=(.+?) StartTime=(\S+) EndTime=(\S+) .*? Nodes=(\S*) .*", re.M)
_NAME = re.compile(r"nvlctl-([0-9]+)-([0-9]+)")


class Reservation(NamedTuple):
    name: str
    starts_at: float
    ends_at: float
    nodes: list[str]
    #: The id of the job for which nvlctl made it. Empty for anyone else's.
    job_id: str


def name_for(job_id: str, attempt: int) -> str:
    return f"nvlctl-{job_id.removeprefix(PREFIX)}-{attempt}"


async def read(commands: Commands) -> list[Reservation]:
    found = []
    for row in _ROW.finditer(await commands.run("scontrol", "--oneliner", "show", "reservation")):
        name = _NAME.fullmatch(row[1]) if row[0].rstrip().endswith(f"={_COMMENT}") else None
        start, end = (float(at) if at.isdecimal() else math.inf for at in (row[2], row[3]))
        nodes = [] if row[4] in ("", "(null)") else expand(row[4])
        found.append(Reservation(row[1], start, end, nodes, PREFIX + name[1] if name else ""))
    return found


async def create(
    commands: Commands, name: str, uid: int, nodes: Sequence[str], seconds: float
) -> None:
    await commands.run(
        *("scontrol", "create", "reservation", f"ReservationName={name}", f"Users={uid}"),
        *(f"Nodes={compress(nodes)}", "StartTime=now", f"Duration={math.ceil(seconds / 60) or 1}"),
        *("Flags=FLEX,IGNORE_JOBS,NO_HOLD_JOBS_AFTER", f"Comment={_COMMENT}"),
    )


async def remove(commands: Commands, name: str) -> None:
    """Slurm refuses while any job is in it."""
    flags = "--noheader", "--all", "--array", "--Format=JobArrayID:", f"--reservation={name}"
    for job in (await commands.run("squeue", *flags, "--states=PENDING,RUNNING")).split():
        await commands.update(f"JobId={job}", "ReservationName=")
    await commands.run("scontrol", "delete", f"ReservationName={name}")
