"""Warnings at submission about mistakes that would otherwise show only when the job starts.

They refuse nothing: the nodes may see other files, and a script can be fixed while its job waits.
"""

import contextlib
import os

from nvl.agent.runs.spawn import script_flaw
from nvl.cli.render.output import note
from nvl.common import output_files
from nvl.options.spec import JobSpec

_SHELLS = {"sh", "bash", "dash", "ksh", "zsh"}


def print_warnings(spec: JobSpec) -> None:
    program, *arguments = spec.command
    if flaw := script_flaw(program, spec.directory, spec.environment.get("PATH", "")):
        note(f"{program} cannot run as it is: {flaw}")
    script = next((word for word in arguments if not word.startswith("-")), "")
    if os.path.basename(program) in _SHELLS and _has_crlf(os.path.join(spec.directory, script)):
        note(
            f"{script} has Windows line endings (CRLF), which a shell misreads; run dos2unix on it"
        )
    used = output_files.settle(spec.output_pattern, spec.directory, spec.nodes)
    if spec.output_pattern not in ("", used):
        note(f"Each rank needs a file of its own, so output goes to {used}")


def _has_crlf(path: str) -> bool:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.readline(4096).endswith(b"\r\n")
    return False
