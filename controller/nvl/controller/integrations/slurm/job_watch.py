"""Following Slurm's jobs. The core is told only of those whose rows have changed."""

import asyncio
import itertools
import re

from nvl.controller.integrations.slurm.commands import Commands, SlurmError
from nvl.controller.integrations.slurm.job_rows import PREFIX, ROWS_PER_TURN, JobRow, read_rows
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import OutsideJobs
from nvl.core.state.outside_job import JobFacts

_ID = re.compile(rf"{PREFIX}([0-9]{{1,10}})")
#: Of the jobs in one input, so that no step is long.
_JOBS_PER_REPORT, _NODES_PER_REPORT = 32, 256
_MOST_READS = 4
#: As many numbers as surely fit in one argument.
_JOBS_PER_READ = 10_000


class JobWatch:
    def __init__(self, commands: Commands, writer: Writer) -> None:
        self._commands, self._writer = commands, writer
        #: By id, the hash of the row that the core was last told of.
        self._told: dict[str, int] = {}
        #: Reads overlap. By id, the latest one of that job alone, which no earlier one may undo.
        self._read_by: dict[str, int] = {}
        self._reads = itertools.count(1)
        self._node_count = 0
        self._turns = asyncio.Semaphore(_MOST_READS)

    async def poll(self) -> None:
        """A row that cannot be read is raised as an error after the rest have been taken."""
        number = next(self._reads)
        rows = await read_rows(self._commands)
        async with self._writer.reading() as cluster:
            absent = cluster.outside_jobs.keys() - rows.keys()
            gone = sorted(key for key in absent if not cluster.outside_jobs[key].is_finished)
            tasks = [key for key in gone if "_" in cluster.outside_jobs[key].name]
            # The core passes over jobs none of whose nodes it knows.
            if len(cluster.nodes) > self._node_count:
                self._told.clear()
            self._node_count = len(cluster.nodes)
        # squeue's list folds a requeued task of an array into the row of those still waiting.
        for start in range(0, len(tasks), _JOBS_PER_READ):
            named = (key.removeprefix(PREFIX) for key in tasks[start : start + _JOBS_PER_READ])
            rows |= await read_rows(self._commands, ",".join(named))
        for job_id in self._told.keys() - rows.keys():
            del self._told[job_id]
        news: dict[str, JobFacts | None] = {}
        nodes, errors = 0, []
        for count, job_id in enumerate(dict.fromkeys([*gone, *rows]), 1):
            if job_id not in rows or self._told.get(job_id) != hash(rows[job_id]):
                try:
                    facts = JobRow.parse(rows[job_id]).facts if job_id in rows else None
                    news[job_id], nodes = facts, nodes + (len(facts.nodes) if facts else 0)
                except SlurmError as error:
                    errors.append(error)
            if len(news) >= _JOBS_PER_REPORT or nodes >= _NODES_PER_REPORT:
                await self._tell(number, news, rows)
                news, nodes = {}, 0
            elif count % ROWS_PER_TURN == 0:
                await asyncio.sleep(0)
        await self._tell(number, news, rows)
        self._read_by = {job_id: read for job_id, read in self._read_by.items() if read > number}
        if errors:
            raise errors[0]

    async def refresh(self, job_id: str) -> JobRow | None:
        """Ask about one job now, and tell the core. None if Slurm does not have it."""
        if (found := _ID.fullmatch(job_id)) is None:
            return None
        async with self._turns:
            number = next(self._reads)
            rows = await read_rows(self._commands, found[1])
        row = JobRow.parse(rows[job_id]) if job_id in rows else None
        if self._read_by.get(job_id, 0) < number:
            self._read_by[job_id] = number
            await self._tell(number, {job_id: row.facts if row else None}, rows)
        return row

    async def _tell(
        self, number: int, news: dict[str, JobFacts | None], rows: dict[str, str]
    ) -> None:
        news = {key: facts for key, facts in news.items() if self._read_by.get(key, 0) <= number}
        if news:
            await self._writer.apply(OutsideJobs(news))
            self._told |= {key: hash(rows[key]) for key in news if key in rows}
