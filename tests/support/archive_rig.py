"""A real writer, store and history in the test's own loop, with the calls that read the history."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

from nvl.common.identity import Identity, Role
from nvl.controller.api.archive_calls import ArchiveCalls
from nvl.controller.store.archive.in_backups import Export, Spool
from nvl.controller.store.archive.keeper import Archive
from nvl.controller.store.etcd import EtcdStore
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.store.writer import Writer
from nvl.core.state import inputs
from nvl.formats import backup_file
from nvl.options.spec import JobSpec
from nvl.proto.v1 import history_pb2 as pb
from tests.support.in_process_controller import certified_rig
from tests.support.waiting import eventually

OPERATOR = Identity(Role.OPERATOR, "sam")


def period(since=0, until=None):
    chosen = pb.Period()
    chosen.since.FromMicroseconds(round(since * 1e6))
    if until is not None:
        chosen.until.FromMicroseconds(round(until * 1e6))
    return chosen


async def _nobody(*_):
    pass


class ArchiveRig:
    def __init__(self, folder, history=None, **table):
        folder.mkdir(exist_ok=True)
        self.path = folder / "history.sqlite"
        # Virtual clocks start at a fixed date, which must never grow too old.
        self.config = certified_rig(folder).config(
            history={"days": 36500} | (history or {}), **table
        )

    @contextlib.asynccontextmanager
    async def standing_by(self):
        with contextlib.closing(Archive(lambda: self.config)) as self.archive:
            async with _beside(self.archive.run()):
                yield self

    @contextlib.asynccontextmanager
    async def leading(self, records=None, *, archives=True):
        """It stops as a crash would, with nothing flushed. `records` replace the store's own."""
        config = self.config
        async with contextlib.AsyncExitStack() as stack:
            if config.etcd:
                store = EtcdStore(config.etcd, str(config.state_dir))
            else:
                store = SqliteStore(config.state_dir / "store.sqlite")
                stack.callback(store.close)
            await stack.enter_async_context(store.leading(lambda _: None))
            if records is not None:
                await store.commit(dict.fromkeys(store.load()) | records)
            self.writer = Writer(store, config.policy(), notify=False, archive=True)
            if archives:
                await stack.enter_async_context(self.standing_by())
                await stack.enter_async_context(_beside(self.archive.follow(self.writer)))
                self.calls = ArchiveCalls(self.writer, self.archive)
            # The records of a `Fleet` are of another time, and are only to be read.
            if records is None:
                await stack.enter_async_context(_beside(self.writer.run(_nobody)))
            await asyncio.sleep(0)
            yield self

    async def submit_and_cancel(self, numbers, command=lambda _: "x"):
        """They are submitted and cancelled in the same steps, as many as a step takes."""
        batch = []
        for number in numbers:
            spec = JobSpec(f"j{number}", "ana", 1, (command(number),), environment={"K": "hunter2"})
            batch += [inputs.Submit(f"{number:032x}", spec), inputs.Cancel(spec.name, "ana")]
        await asyncio.gather(*map(self.writer.apply, batch))

    async def backup(self):
        """Of the history alone."""
        await self.archive.settle()
        return [*backup_file.pack(backup_file.Backup(time.time(), {}), Export(self.archive.file))]

    def begin_merge(self, pieces=None):
        """By default, of a backup that has no history."""
        pieces = pieces or backup_file.pack(backup_file.Backup(time.time(), {}), [b"{}"])
        with contextlib.closing(Spool(self.archive.file)) as spool:
            spool.finish(backup_file.unpack(pieces, on_history=spool.add))
            self.archive.merge(spool)
        return spool.problem

    async def merge(self, pieces=None):
        assert not self.begin_merge(pieces)
        await eventually(lambda: not self.archive.is_merging)

    async def _all(self, call, request, field, reader=OPERATOR):
        context, found = SimpleNamespace(peer_identities=lambda: [reader.uri.encode()]), []
        while True:
            page = await call(request, context)
            found += getattr(page, field)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    async def jobs(self, *times, reader=OPERATOR, **more):
        request = pb.ListPastJobsRequest(period=period(*times), **more)
        return await self._all(self.calls.ListPastJobs, request, "jobs", reader)

    async def events(self, *times, **more):
        request = pb.ListPastEventsRequest(period=period(*times), **more)
        return await self._all(self.calls.ListPastEvents, request, "events")

    async def incidents(self, *times):
        request = pb.ListPastIncidentsRequest(period=period(*times))
        return await self._all(self.calls.ListPastIncidents, request, "incidents")

    async def usage(self, *times):
        return await self.calls.GetUsage(pb.GetUsageRequest(period=period(*times)), None)

    async def gpu_seconds(self, *times):
        return {each.user: each.gpu_hours * 3600 for each in (await self.usage(*times)).users}

    async def failures(self, *times):
        request = pb.GetFailureReportRequest(period=period(*times))
        return (await self.calls.GetFailureReport(request, None)).parts


@contextlib.asynccontextmanager
async def _beside(part):
    task = asyncio.create_task(part)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
