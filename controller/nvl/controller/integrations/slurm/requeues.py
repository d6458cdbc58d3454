"""Carrying out the core's requeues: reserve the rack, requeue, start at once, and tidy up.

Each job has a task of its own, which goes by what Slurm shows and not by what it has done. So it
can be killed at any moment, and its successor carries on.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from nvl.common.hostlist import compress
from nvl.controller.integrations.slurm import reservations
from nvl.controller.integrations.slurm.commands import Commands, SlurmError
from nvl.controller.integrations.slurm.comments import Comments
from nvl.controller.integrations.slurm.job_rows import JobRow
from nvl.controller.integrations.slurm.job_watch import JobWatch
from nvl.controller.integrations.slurm.reservations import Reservation
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.nodes import outside_scheduler
from nvl.core.outside.requeues import nodes_to_keep
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import OutsideChange
from nvl.core.state.outside_job import OutsideState, Requeue

#: A job is looked at this often at first, and then after a tenth of the time that it has waited.
_LOOK_SECONDS = 0.2
_RETRY_SECONDS = 5
#: slurmd refuses a launch in the same second in which it revoked the job's last credential.
_CREDENTIAL_SECONDS = 1.05
_TO_REQUEUE = (OutsideState.RUNNING, OutsideState.FAILED, OutsideState.LOST_NODE)


class Requeues:
    def __init__(
        self,
        commands: Commands,
        writer: Writer,
        jobs: JobWatch,
        comments: Comments,
    ) -> None:
        self._commands, self._writer, self._jobs = commands, writer, jobs
        self._comments = comments
        self._tasks: dict[str, asyncio.Task[None]] = {}
        #: Two jobs must not be given the same idle node.
        self._reserving = asyncio.Lock()
        #: By job id.
        self.failures: dict[str, str] = {}

    async def run(self) -> None:
        try:
            while True:
                async with self._writer.reading() as cluster:
                    for job_id in cluster.outside.requeuing:
                        self._attend_to(job_id)
                await asyncio.sleep(_LOOK_SECONDS / 2)
        finally:
            for task in (tasks := [*self._tasks.values()]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def find_leftovers(self) -> None:
        for reservation in await reservations.read(self._commands):
            if reservation.job_id:
                self._attend_to(reservation.job_id)

    def _attend_to(self, job_id: str) -> None:
        task = self._tasks.get(job_id)
        if task and task.done():
            # Only a bug leaves a finished task here, and it must not go unnoticed.
            task.result()
        elif task is None:
            self._tasks[job_id] = asyncio.create_task(self._see_through(job_id))

    async def _see_through(self, job_id: str) -> None:
        while True:
            try:
                await self._requeue(job_id)
                await self._unreserve(job_id)
                break
            except SlurmError as error:
                self.failures[job_id] = f"{error}, on trying to requeue {job_id}"
            except StoreError:
                pass
            await asyncio.sleep(_RETRY_SECONDS)
        self.failures.pop(job_id, None)
        del self._tasks[job_id]

    async def _requeue(self, job_id: str) -> None:
        """Returns when the core no longer wants that."""
        began, released = time.monotonic(), -1
        while (row := await self._jobs.refresh(job_id)) and (wanted := await self._wanted(job_id)):
            facts = row.facts
            if facts.attempt == wanted.attempt:
                await self._take_off(row, wanted)
            elif facts.state is OutsideState.PENDING and released != facts.attempt:
                await self._release(row, wanted)
                began, released = time.monotonic(), facts.attempt
            self.failures.pop(job_id, None)
            await asyncio.sleep(max(_LOOK_SECONDS, min(time.monotonic() - began, 30) / 10))

    async def _wanted(self, job_id: str) -> Requeue | None:
        async with self._writer.reading() as cluster:
            job = cluster.outside_jobs.get(job_id)
            return job.requeue if job else None

    async def _take_off(self, row: JobRow, wanted: Requeue) -> None:
        """The rack is kept even while the job is ending, since it may turn out to have failed."""
        facts = row.facts
        if await self._could_return(wanted):
            return
        await self._reserve(row, wanted)
        if facts.state not in _TO_REQUEUE:
            return
        with contextlib.suppress(SlurmError):
            await self._comments.write(facts.id)
        # It may have been requeued meanwhile, and be running again.
        latest = await self._jobs.refresh(facts.id)
        state = latest.facts.state if latest else None
        if state not in _TO_REQUEUE or await self._wanted(facts.id) != wanted:
            return
        # With this word, Slurm passes over a job that has just been cancelled or has finished.
        condition = ["Incomplete"] * (state is OutsideState.RUNNING)
        await self._commands.run("scontrol", "requeue", *condition, row.handle)
        if (latest := await self._jobs.refresh(facts.id)) and latest.facts.attempt > wanted.attempt:
            message = f"{facts.name} requeued in Slurm: {wanted.cause}"
            await self._record(EventKind.SLURM_REQUEUED, facts.id, message)

    async def _could_return(self, wanted: Requeue) -> bool:
        """Whether Slurm could still give it a node that it is to leave."""
        async with self._writer.reading() as cluster:
            nodes = filter(None, map(cluster.nodes.get, wanted.nodes))
            demands = {node.name: outside_scheduler.demand(cluster, node) for node in nodes}
        out = [name for name, demand in demands.items() if demand and demand.cause]
        return bool(out) and any(n.takes_jobs for n in (await self._commands.nodes(out)).values())

    async def _release(self, row: JobRow, wanted: Requeue) -> None:
        """Slurm makes a requeued job wait two minutes, counted from when its nodes are clear."""
        ready_at = time.monotonic() + _CREDENTIAL_SECONDS
        name = await self._reserve(row, wanted)
        with contextlib.suppress(SlurmError):
            await self._comments.write(row.facts.id)
        await asyncio.sleep(ready_at - time.monotonic())
        changes = [f"ReservationName={name}"] * bool(name)
        await self._commands.update(f"JobId={row.handle}", "StartTime=now", *changes)

    async def _reserve(self, row: JobRow, wanted: Requeue) -> str:
        """Returns the reservation's name, if the job has one now. It can do without."""
        name = reservations.name_for(row.facts.id, wanted.attempt)
        # A job that is in someone's reservation stays in it.
        if row.is_heterogeneous or row.reservation not in ("", name):
            return ""
        async with self._reserving:
            existing = await reservations.read(self._commands)
            if same := next((each for each in existing if each.name == name), None):
                return name if same.job_id else ""
            nodes, seconds = await self._choose(row, wanted, existing)
            if not (nodes and seconds):
                return ""
            try:
                await reservations.create(self._commands, name, row.facts.uid, nodes, seconds)
            except SlurmError as error:
                message = f"Slurm refused to keep {compress(nodes)} for {row.facts.name}: {error}"
                await self._record(EventKind.RECOVERY_WITHHELD, row.facts.id, message)
                return ""
        message = f"{compress(nodes)} reserved in Slurm for {row.facts.name}"
        await self._record(EventKind.SLURM_RESERVED, row.facts.id, message)
        return name

    async def _choose(
        self, row: JobRow, wanted: Requeue, existing: Sequence[Reservation]
    ) -> tuple[list[str], float]:
        """The nodes to reserve, and for how long. Slurm says which of them the job could have."""
        async with self._writer.reading() as cluster:
            seconds, now = cluster.policy.keep_slices_seconds, time.time()
            racks = {node.rack_id for node in map(cluster.nodes.get, wanted.nodes) if node}
            near = [name for rack in filter(None, racks) for name in cluster.rack_nodes[rack]]
            near = [name for name in near if cluster.contacts[name].outside]
        seen = await self._commands.nodes([*{*near, *wanted.nodes}])
        usable = row.could_use(seen, wanted.nodes)
        for other in existing:
            # A reservation's length is rounded up to whole minutes.
            if now < other.ends_at and other.starts_at < now + seconds + 60:
                usable.difference_update(other.nodes)
        async with self._writer.reading() as cluster:
            return nodes_to_keep(cluster, wanted, usable), seconds

    async def _unreserve(self, job_id: str) -> None:
        for reservation in await reservations.read(self._commands):
            if reservation.job_id == job_id:
                await reservations.remove(self._commands, reservation.name)
                message = f"the reservation {reservation.name} removed from Slurm"
                await self._record(EventKind.SLURM_UNRESERVED, job_id, message)

    async def _record(self, kind: EventKind, job_id: str, message: str) -> None:
        """It goes on the timelines of the nodes that the job had to leave."""
        async with self._writer.reading() as cluster:
            job = cluster.outside_jobs.get(job_id)
            names = job.requeue.nodes if job and job.requeue else ()
            unfit = [n.name for n in map(cluster.nodes.get, names) if n and not n.is_fit]
        await self._writer.apply(OutsideChange(kind, (*unfit,), message, job_id))
