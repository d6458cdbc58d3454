"""Reading the output files that a run's supervisor writes."""

import contextlib
from pathlib import Path

CHUNK_BYTES = 65536


class RunOutput:
    """Offsets count from the start of the run, although its oldest output may be gone."""

    def __init__(self, folder: Path) -> None:
        self._files: list[tuple[int, int, Path]] = []
        for path in folder.glob("output.*"):
            with contextlib.suppress(OSError, ValueError):
                start = int(path.suffix[1:])
                self._files.append((start, start + path.stat().st_size, path))
        self._files.sort()
        self.start = self._files[0][0] if self._files else 0
        self.end = self._files[-1][1] if self._files else 0

    def read(self, offset: int, limit_bytes: int = CHUNK_BYTES) -> bytes:
        """`offset` must not be before `start`."""
        data = b""
        # The supervisor may drop a file at any moment. The caller's next look will skip it.
        with contextlib.suppress(OSError):
            for start, end, path in self._files:
                position = offset + len(data)
                if start <= position < end and len(data) < limit_bytes:
                    with path.open("rb") as file:
                        file.seek(position - start)
                        data += file.read(min(limit_bytes - len(data), end - position))
        return data

    def offset_of_last(self, lines: int) -> int:
        if lines == 0:
            return self.end
        # The final newline ends the last line. It does not begin another.
        end = self.end - 1
        while end > self.start:
            begin = max(self.start, end - CHUNK_BYTES)
            block = self.read(begin, end - begin)
            if (count := block.count(b"\n")) >= lines:
                return begin + len(block.rsplit(b"\n", lines)[0]) + 1
            end, lines = begin, lines - count
        return self.start

    def last_lines(self, lines: int, limit_bytes: int) -> str:
        offset = max(self.offset_of_last(lines), self.end - limit_bytes)
        return self.read(offset).decode(errors="replace")
