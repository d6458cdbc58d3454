"""Starting a supervisor process, which then waits to be given its run."""

import contextlib
import marshal
import os
import socket
import subprocess
import sys
from pathlib import Path

from nvl.agent.runs.supervisor_spec import SupervisorSpec

SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))


class WaitingSupervisor:
    """Python's start-up is most of what a start costs, so a spare does that beforehand."""

    def __init__(self, runs_folder: Path) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", SUPERVISOR, str(runs_folder)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                cwd="/",
            )

    @property
    def is_waiting(self) -> bool:
        return self.process.poll() is None

    def start_run(self, spec: SupervisorSpec, control: int, lease: int | None = None) -> None:
        # The environment travels through memory: never a file, never a command line.
        with self._socket, open(os.memfd_create("spec"), "w+b") as spec_file:
            spec_file.write(marshal.dumps(dict(spec)))
            spec_file.seek(0)
            descriptors = [spec_file.fileno(), control, *([] if lease is None else [lease])]
            socket.send_fds(self._socket, [b"."], descriptors)

    def kill(self) -> None:
        self._socket.close()
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        self.process.wait()
