"""Reading records from /dev/kmsg, from the oldest that the kernel still holds."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from nvl.agent.kernel import xid

# The device gives one record for each read, and refuses a buffer that it would not fit in.
_READ_BYTES = 16384
_RECORD = re.compile(rb"\d+,(\d{1,19}),\d+,[^;]*;(.*)")
_CLUES = re.compile(xid.CLUES.encode())


class KernelLog:
    """Also reads a FIFO that carries records in the same form."""

    def __init__(self, path: Path) -> None:
        mode = os.stat(path).st_mode
        if not (stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)):
            raise OSError(0, "it is neither a device nor a FIFO")
        # Holding a FIFO's write end too keeps it from reading as ended between writers.
        access = os.O_RDWR if stat.S_ISFIFO(mode) else os.O_RDONLY
        self._descriptor = os.open(path, access | os.O_NONBLOCK)
        self._partial = b""
        #: Every record that was there at the start has been read.
        self.is_caught_up = False

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def driver_records(self, max_reads: int) -> Iterator[tuple[int, str]]:
        """The sequence and text of each waiting record that may report a hardware error."""
        for _ in range(max_reads):
            try:
                data = os.read(self._descriptor, _READ_BYTES)
            except BlockingIOError:
                self.is_caught_up = True
                return
            except BrokenPipeError:
                # Records were overwritten before we got to them. The next read carries on.
                continue
            *lines, partial = (self._partial + data).split(b"\n")
            self._partial = partial[:_READ_BYTES]
            for line in lines:
                if _CLUES.search(line) and (record := _RECORD.match(line)):
                    yield int(record[1]), record[2].decode(errors="replace")
