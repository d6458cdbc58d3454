"""The Backups service: making a backup of the store and the history, and restoring one."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import NoReturn

import structlog

from nvl.common.errors import BadInput
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.store.archive.in_backups import Export, Spool
from nvl.controller.store.archive.keeper import Archive
from nvl.controller.store.interface import Deposed, Store, StoreError
from nvl.controller.store.restore import check, restored
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import Invalid
from nvl.formats import backup_file
from nvl.proto.v1 import backups_pb2 as pb
from nvl.proto.v1.backups_pb2_grpc import BackupsServicer

log = structlog.get_logger()


class Backups(BackupsServicer):
    def __init__(self, writer: Writer, store: Store, archive: Archive) -> None:
        self._writer, self._store, self._archive = writer, store, archive
        self._restores = asyncio.Queue[
            tuple[backup_file.Backup, Spool, str, asyncio.Future[pb.RestoreResponse]]
        ](1)
        # An upload that waits its turn takes no memory.
        self._one_restore = asyncio.Lock()

    async def Backup(self, _: pb.BackupRequest, context: Context) -> AsyncIterator[pb.BackupPiece]:
        backup = backup_file.Backup(time.time(), await self._store.dump())
        # The history is read second, so it has whatever had left the store by then.
        problem = ""
        try:
            await self._archive.settle()
        except StoreError as error:
            problem = str(error)
        history = await asyncio.to_thread(Export, self._archive.file, problem)
        pieces = backup_file.pack(backup, history)
        while piece := await asyncio.to_thread(next, pieces, b""):
            yield pb.BackupPiece(data=piece)
        if history.problem:
            yield pb.BackupPiece(history_problem=history.problem)
        log.info("backup_made", actor=caller(context).name, records=len(backup.records))

    async def Restore(
        self, pieces: AsyncIterator[pb.BackupPiece], context: Context
    ) -> pb.RestoreResponse:
        loop = asyncio.get_running_loop()

        async def receive() -> pb.BackupPiece | None:
            return await anext(pieces, None)

        def received() -> Iterator[bytes]:
            while piece := asyncio.run_coroutine_threadsafe(receive(), loop).result():
                yield piece.data

        try:
            async with self._one_restore:
                known = await self._store.dump()
                with contextlib.ExitStack() as on_failure:
                    spool = on_failure.enter_context(contextlib.closing(Spool(self._archive.file)))
                    unpack = backup_file.unpack
                    backup = await asyncio.to_thread(unpack, received(), known, spool.add)
                    await asyncio.to_thread(check, backup)
                    await asyncio.to_thread(spool.finish, backup)
                    # The merged store may have no room for all of this one's window.
                    await self._archive.try_to_settle()
                    outcome = asyncio.Future[pb.RestoreResponse]()
                    await self._restores.put((backup, spool, caller(context).name, outcome))
                    on_failure.pop_all()
                return await asyncio.shield(outcome)
        except BadInput as error:
            raise Invalid(str(error)) from None

    async def run(self) -> NoReturn:
        """Here and not in the call, which its caller could cancel halfway."""
        while True:
            backup, spool, actor, outcome = await self._restores.get()
            with contextlib.closing(spool):
                await self._restore(backup, spool, actor, outcome)
            del backup  # One that was refused must not stay in memory.

    async def _restore(
        self,
        backup: backup_file.Backup,
        spool: Spool,
        actor: str,
        outcome: asyncio.Future[pb.RestoreResponse],
    ) -> None:
        # No commit may fall between the reading of the live store and its replacement.
        async with self._writer.reading():
            try:
                live = await self._store.dump()
                records, answer = await asyncio.to_thread(restored, backup, live, actor)
                await self._store.replace(records)
            except (BadInput, StoreError) as error:
                outcome.set_exception(error)
                return
            except Deposed as error:
                # As a refusal, so that `nvlctl` does not fill etcd over and over.
                outcome.set_exception(StoreError(f"the restore was cut short: {error}"))
            else:
                self._archive.merge(spool)
                answer.history_problem = spool.problem
                outcome.set_result(answer)
            # The answer must leave before the term's calls are ended.
            await asyncio.sleep(0.1)
            raise Deposed("it is loading a restored store")
