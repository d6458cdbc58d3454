"""Memory that a worker has from its launcher, and that outlives the worker's process.

Its commits are kept there. So a worker that must be restarted alone costs the job none of them.
"""

import contextlib
import json
import mmap
import os
import struct
from typing import Any, Self

VARIABLE = "NVL_WORKER_MEMORY"
_NAME = "nvl-worker"
#: At the start of the file: the generation that the worker has last seen, and where its note is.
_GENERATION, _NOTE = struct.Struct("Q"), struct.Struct("QQ")


class WorkerMemory:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create(_NAME) if descriptor is None else descriptor
        self._end = os.fstat(self.descriptor).st_size
        if not self._end:
            self.clear()

    @classmethod
    def inherit(cls) -> Self:
        """A process that the launcher did not start itself gets a new one."""
        with contextlib.suppress(KeyError, OSError):
            number = os.environ.pop(VARIABLE)
            if os.readlink(f"/proc/self/fd/{number}").startswith(f"/memfd:{_NAME}"):
                os.set_inheritable(int(number), False)
                return cls(int(number))
        return cls()

    @property
    def generation(self) -> int:
        """0 unless its worker has promised to keep this up to date."""
        return int(_GENERATION.unpack(os.pread(self.descriptor, _GENERATION.size, 0))[0])

    @generation.setter
    def generation(self, number: int) -> None:
        os.pwrite(self.descriptor, _GENERATION.pack(number), 0)

    def extend(self, size: int) -> tuple[int, int]:
        """Returns the offset and the size of new room. It takes up nothing until it is used."""
        offset, size = self._end, size + -size % mmap.PAGESIZE
        self._end += size
        os.ftruncate(self.descriptor, self._end)
        return offset, size

    def leave_note(self, value: Any) -> None:
        """For the next process."""
        data = json.dumps(value).encode()
        offset, _ = self.extend(len(data))
        os.pwrite(self.descriptor, data, offset)
        os.pwrite(self.descriptor, _NOTE.pack(offset, len(data)), _GENERATION.size)

    def take_note(self) -> Any:
        """Without a note, nothing that is there can be trusted."""
        offset, size = _NOTE.unpack(os.pread(self.descriptor, _NOTE.size, _GENERATION.size))
        os.pwrite(self.descriptor, bytes(_NOTE.size), _GENERATION.size)
        if not size:
            self.clear()
        return json.loads(os.pread(self.descriptor, size, offset)) if size else None

    def clear(self) -> None:
        # The launcher may read the first page at any time.
        self._end = mmap.PAGESIZE
        os.ftruncate(self.descriptor, self._end)

    def close(self) -> None:
        os.close(self.descriptor)
