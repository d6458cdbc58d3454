"""Reading the output files that a run's supervisor writes."""

import contextlib
from pathlib import Path

from nvl.agent.runs import output_copy
from nvl.common.output_files import CHUNK_BYTES, start_of_last
from nvl.proto.v1.control_pb2 import OutputCopy


class RunOutput:
    """Offsets count from the start of the run, although some of its output may be gone."""

    def __init__(self, folder: Path) -> None:
        self._files: list[tuple[int, int, Path]] = []
        for path in folder.glob("output.*"):
            with contextlib.suppress(OSError, ValueError):
                start = int(path.suffix[1:])
                self._files.append((start, start + path.stat().st_size, path))
        self._files.sort()
        self.start = self._files[0][0] if self._files else 0
        self.end = self._files[-1][1] if self._files else 0

    def first_retained(self, offset: int) -> int:
        """The first offset from this one on at which there is output, or will be."""
        later = (max(start, offset) for start, end, _ in self._files if max(start, offset) < end)
        return next(later, max(offset, self.end))

    def read(self, offset: int, limit_bytes: int = CHUNK_BYTES) -> bytes:
        """As far as the first gap."""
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
        return start_of_last(lines, self.read, self.start, self.end)

    def last_lines(self, lines: int, limit_bytes: int) -> str:
        offset = max(self.offset_of_last(lines), self.end - limit_bytes)
        return self.read(offset, self.end - offset).decode(errors="replace")


def copy_of(folder: Path) -> OutputCopy | None:
    try:
        start, whole_bytes, *problem = (folder / output_copy.STATUS_FILE).read_text().split()
        known = [None if number == "-1" else int(number) for number in (start, whole_bytes)]
    except (OSError, ValueError):
        return None
    return OutputCopy(start=known[0], whole_bytes=known[1], problem=" ".join(problem))
