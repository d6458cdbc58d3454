"""`nvlctl backup` and `nvlctl restore`: copy the store and the history to a file, and back."""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, cast

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.files import outputs
from nvl.cli.render.output import Format, Output, count, emit, line, note, plain
from nvl.common.errors import BadInput, NvlError
from nvl.common.files import replacing
from nvl.formats import backup_file
from nvl.proto.v1 import backups_pb2 as pb
from nvl.proto.v1.backups_pb2_grpc import BackupsStub

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE")]

_TIMEOUT_SECONDS = 3600


class _Upload:
    """Read from the start each time, since a call that is cut off is made again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def pieces(self) -> Iterator[bytes]:
        read, at = functools.partial(os.pread, self._file.fileno(), backup_file.PIECE_BYTES), 0
        while piece := read(at):
            at += len(piece)
            yield piece

    def __iter__(self) -> Iterator[pb.BackupPiece]:
        return (pb.BackupPiece(data=piece) for piece in self.pieces())


@contextlib.contextmanager
def _checked(path: Path) -> Iterator[_Upload]:
    """A pipe can be read only once, so what comes through one is kept in a file with no name."""
    with contextlib.ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
            backup_file.check((upload := _Upload(file)).pieces())
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        yield upload


def _written(pieces: Iterable[pb.BackupPiece], file: BinaryIO) -> Iterator[bytes]:
    for piece in pieces:
        if piece.history_problem:
            note(f"The backup has the store, but not all of the history: {piece.history_problem}")
        file.write(piece.data)
        yield piece.data


@app.command(epilog=examples("nvlctl backup nvlctl-$(date +%F).backup"))
def backup(file: File, output: Output = Format.TABLE) -> None:
    """Copy the running controller's store and history to a file.

    It replaces an earlier backup of that name, and no other file. A backup holds the environment
    variables of jobs, so keep it private.
    """
    outputs.check_replaceable(file, outputs.BACKUP)
    with connect() as client, replacing(file, durable=True) as copy:
        pieces = BackupsStub(client.channel).Backup(pb.BackupRequest(), timeout=_TIMEOUT_SECONDS)
        records = backup_file.check(_written(pieces, copy))
        made = {"file": str(file), "records": records, "bytes": copy.tell()}
    emit(output, made, lambda _: line(f"Wrote {count(records, 'record')} to {file}."))


@app.command(epilog=examples("nvlctl restore nvlctl-2026-03-01.backup"))
def restore(
    file: File,
    force: Annotated[
        bool, typer.Option("--force", help="Restore even if the controller has unfinished jobs.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Restore the records and the history that a backup has and the controller lacks.

    No running job is stopped.
    """
    with _checked(file) as upload, connect() as client:
        jobs = client.status().jobs
        if (unfinished := jobs.get("running", 0) + jobs.get("pending", 0)) and not force:
            raise NvlError(
                f"the controller has {count(unfinished, 'unfinished job')} on record, so its "
                "store is not lost; to add the records that only the backup has, run this again "
                "with --force"
            )
        done = plain(
            BackupsStub(client.channel).Restore(cast("Any", upload), timeout=_TIMEOUT_SECONDS)
        )
        time.sleep(0.5)
        client.patiently(client.status)
    what = f"{count(done['nodes'], 'node')} and {count(done['unfinished_jobs'], 'unfinished job')}"
    said = (
        f"Restored {what}. `nvlctl events` shows what the controller finds on the nodes. If a "
        "waiting job was cancelled after the backup was made, it may be waiting again, so check "
        "`nvlctl job list`."
    )
    if done["was_current"]:
        said = f"The store is newer than the backup and lacks nothing, so it keeps its {what}."
    if problem := done["history_problem"]:
        note(f"Not all of the backup's history was restored: {problem}")
    else:
        said += " The history is merged in the background, which `nvlctl status` shows until done."
    emit(output, done, lambda _: line(said))
