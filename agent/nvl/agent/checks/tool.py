"""Running the tool behind a check."""

import re
import shutil
import subprocess
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nvl.agent.checks.verdicts import CheckBroken, NodeFailed

_MOST_LINES = 20_000
_LONGEST_LINE = 4096
#: CUDA's words for the errors that no program or setting can cause.
_GPU_FAULT = r"uncorrectable (ECC|NVLink) error|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE"
_COMPLAINT = r"(?i)error|fail|unable|couldn't|cannot|invalid|denied|not found"


@dataclass(frozen=True)
class Output:
    program: str
    status: int
    text: str

    def line_with(self, pattern: str) -> str:
        """The first such line, or an empty string."""
        lines = (line for line in self.text.splitlines() if re.search(pattern, line))
        return " ".join(next(lines, "").split())

    @property
    def last_line(self) -> str:
        return self.text.strip().rpartition("\n")[2] or "it printed nothing"

    def fail_on_gpu_fault(self) -> None:
        if line := self.line_with(_GPU_FAULT):
            raise NodeFailed(line)

    def no_result(self, cause: str = "") -> CheckBroken:
        cause = cause or self.line_with(_COMPLAINT) or self.last_line
        end = f"signal {-self.status}" if self.status < 0 else f"status {self.status}"
        return CheckBroken(f"{self.program} ended with {end} and no usable result: {cause}")


def find(program: str, flag: str = "--program") -> str:
    if path := shutil.which(program):
        return path
    raise CheckBroken(f"{program} is missing or not executable; install it, or pass {flag} PATH")


def start(command: Sequence[str], given: IO[bytes] | None = None) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            command,
            stdin=given or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise CheckBroken(f"{command[0]} cannot be run: {error.strerror}") from None


def finish(child: subprocess.Popen[str], program: str) -> Output:
    """Echoes each line as it comes, so that the log of a check that hangs shows where."""
    lines: deque[str] = deque(maxlen=_MOST_LINES)
    with child:
        while child.stdout and (line := child.stdout.readline(_LONGEST_LINE)):
            print(line.rstrip(), flush=True)
            lines.append(line)
    return Output(Path(program).name, child.returncode, "".join(lines))


def run(command: Sequence[str], given: IO[bytes] | None = None) -> Output:
    return finish(start(command, given), command[0])
