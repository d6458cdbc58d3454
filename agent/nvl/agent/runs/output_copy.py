"""Copying a run's output to its job's output file.

A separate process does the writing, since it needs the user's rights and the file system may hang.
It is not a descendant of the supervisor, so it gets none of the job's signals and delays no run.
The supervisor imports this module, so it may import only built-in modules.
"""

import _socket
import collections
import contextlib
import ctypes
import marshal
import os
import select
import stat
import time

from nvl.agent.runs.spawn import switch_user

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nvl.agent.runs.supervisor_spec import CopySpec

#: In a run's folder: `START WHOLE_BYTES PROBLEM`, as in OutputCopy, with -1 for what is unset.
STATUS_FILE = "copy"
_STATUS_BYTES = 256
#: With this much queued, the job waits for the file, unless no write succeeds for _STALL_SECONDS.
_BEHIND_BYTES, _STALL_SECONDS = 1 << 20, 5
_MOST_WAITING_BYTES = 16 << 20
_MESSAGE_BYTES, _OVERHEAD_BYTES = 1 << 17, 64
_SYNC_SECONDS = 5


class Copier:
    """The supervisor's end. Make it before becoming a subreaper. Only `finish` ever blocks."""

    def __init__(self) -> None:
        self._socket, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            try:
                if not os.fork():
                    self._socket.close()
                    os.close(0)
                    _serve(theirs)
            finally:
                os._exit(0)
        theirs.close()
        self._socket.setblocking(False)
        self._settings: CopySpec | None = None
        self._folder = ""
        self._waiting: collections.deque[bytes] = collections.deque()
        self._waiting_bytes = self._offset = 0
        self._is_allowed = self._has_begun = False
        self._moved_at = 0.0

    def prepare(self, settings: "CopySpec | None", folder: str) -> None:
        """Output waits from now until there is a path, and `allow` has been called."""
        self._settings, self._folder = settings, folder
        if settings is None:
            self._socket.close()

    def name(self, path: str) -> None:
        """A standby has no path until it has a rank."""
        if self._settings and not self._settings["path"]:
            self._settings["path"] = path
            self._begin()

    def allow(self) -> None:
        self._is_allowed = True
        self._begin()

    def _begin(self) -> None:
        if self._is_allowed and self._settings and self._settings["path"]:
            self._has_begun = True
            self._waiting.appendleft(opening := marshal.dumps((self._folder, dict(self._settings))))
            self._waiting_bytes += len(opening) + _OVERHEAD_BYTES
            self.send()

    def write(self, data: bytes) -> None:
        # Each message has its offset, by which the other end sees what was dropped.
        if self._settings and (self._waiting_bytes < _MOST_WAITING_BYTES or not data):
            self._waiting.append(message := self._offset.to_bytes(8) + data)
            self._waiting_bytes += len(message) + _OVERHEAD_BYTES
            self.send()
        self._offset += len(data)

    @property
    def descriptor(self) -> int | None:
        """Set while there is something to `send` once this can be written."""
        return self._socket.fileno() if self._has_begun and self._waiting else None

    @property
    def is_behind(self) -> bool:
        return self._waiting_bytes > _BEHIND_BYTES and self._seconds_until_stalled() > 0

    def send(self) -> None:
        try:
            while self.descriptor is not None:
                self._socket.send(self._waiting[0])
                self._waiting_bytes -= len(self._waiting.popleft()) + _OVERHEAD_BYTES
                self._moved_at = time.monotonic()
        except BlockingIOError:
            pass
        except OSError:
            self._give_up("the process that wrote it was killed")

    def finish(self) -> None:
        """Wait until the file is whole and closed. Later output does not go there."""
        self.write(b"")
        while self.descriptor is not None:
            if select.select([], [self._socket], [], self._seconds_until_stalled())[1]:
                self.send()
            else:
                self._give_up("its file system did not answer")
        if self._settings and self._has_begun:
            with contextlib.suppress(OSError):
                self._socket.shutdown(_socket.SHUT_WR)
                select.select([self._socket], [], [], self._seconds_until_stalled())
        self._settings = None

    def _seconds_until_stalled(self) -> float:
        return max(0, self._moved_at + _STALL_SECONDS - time.monotonic())

    def _give_up(self, problem: str) -> None:
        with contextlib.suppress(OSError):
            _StatusFile(self._folder).write(problem=problem)
        self._waiting.clear()
        self._settings, self._waiting_bytes = None, 0


class _StatusFile:
    """It records only the first problem."""

    def __init__(self, folder: str) -> None:
        self._file = os.open(f"{folder}/{STATUS_FILE}", os.O_RDWR | os.O_CREAT, 0o600)

    def write(self, start: int = -1, whole_bytes: int = -1, problem: str = "") -> None:
        with contextlib.suppress(OSError):
            old = os.pread(self._file, _STATUS_BYTES, 0).split(maxsplit=2)
            if len(old) < 3:
                text = f"{int(old[0]) if old else start} {whole_bytes} {problem}"
                os.pwrite(self._file, text.encode().ljust(_STATUS_BYTES), 0)


class _File:
    def __init__(self, settings: "CopySpec", note: _StatusFile | None) -> None:
        path = settings["path"]
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # A named pipe that nobody reads must be an error, and not a wait.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
        self._file = os.open(path, flags, 0o666)
        os.set_blocking(self._file, True)
        status = os.fstat(self._file)
        self._limit_bytes, self._cut_short = settings["limit_bytes"], settings["cut_short"]
        self._note = note
        #: The offset in the run's output up to which the file has it, or says that it lacks it.
        self._offset = 0
        self._is_full = False
        if note and stat.S_ISREG(status.st_mode):
            note.write(start=status.st_size)

    def append(self, offset: int, data: bytes) -> None:
        try:
            if offset > self._offset:
                self._note_gap("its file system was too slow")
            if data and os.fstat(self._file).st_size >= self._limit_bytes:
                raise OSError(0, "it has reached jobs.output_file_limit_mib")
            if offset > self._offset and (data or not self._is_full):
                missing = offset - self._offset
                os.write(self._file, b"\nnvl-agent: %d bytes are missing here\n" % missing)
                self._offset = offset
            while data:
                written = os.write(self._file, data)
                data, self._offset, self._is_full = data[written:], self._offset + written, False
        except OSError as error:
            self._note_gap(str(error.strerror))
            if not self._is_full:
                self._is_full = True
                with contextlib.suppress(OSError):
                    os.write(self._file, b"\n" + self._cut_short + f"{error.strerror}\n".encode())

    def sync(self) -> None:
        with contextlib.suppress(OSError):
            os.fdatasync(self._file)

    def close(self) -> None:
        """NFS sends what it has held back, and only now reports a full quota."""
        try:
            os.close(self._file)
        except OSError as error:
            self._note_gap(str(error.strerror))

    def _note_gap(self, problem: str) -> None:
        if self._note:
            self._note.write(whole_bytes=self._offset, problem=problem)
            self._note = None


def _serve(supervisor: _socket.socket) -> None:
    _set_process_title(b"nvl-output")
    if not (opening := supervisor.recv(_MESSAGE_BYTES)):
        return None
    settings: CopySpec
    folder, settings = marshal.loads(opening)
    note = None
    with contextlib.suppress(OSError):
        note = _StatusFile(folder)
    try:
        switch_user(settings["user"], allow_root=settings["allow_root"])
        # The job's directory is never made: its absence may be that of a mount.
        os.stat(settings["directory"])
        os.umask(settings["umask"])
        file = _File(settings, note)
    except OSError as error:
        if note:
            note.write(whole_bytes=0, problem=str(error.strerror))
        return None
    # What only this node's memory holds is lost with the node, when it is most wanted.
    sync_at = None
    while True:
        if sync_at is not None:
            left = sync_at - time.monotonic()
            if left <= 0 or not select.select([supervisor], [], [], left)[0]:
                file.sync()
                sync_at = None
        if not (message := supervisor.recv(_MESSAGE_BYTES)):
            return file.close()
        file.append(int.from_bytes(message[:8]), message[8:])
        sync_at = sync_at or time.monotonic() + _SYNC_SECONDS


def _set_process_title(title: bytes) -> None:
    """So that `ps` shows one supervisor for a run."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
        if end - start > len(title):
            ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
