"""Starting a shell's supervisor, and making sure that it leaves nothing."""

import asyncio
import contextlib
import marshal
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nvl.agent.runs.processes import kill_strays
from nvl.agent.shells.spec import ShellSpec

#: In a shell's environment, a path in its folder.
SHELL_VARIABLE = "NVL_SHELL"
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))


def clean_up(folder: Path) -> None:
    """After a supervisor that did not live to do it."""
    kill_strays(str(folder), SHELL_VARIABLE)
    shutil.rmtree(folder, ignore_errors=True)


class ShellProcess:
    def __init__(self, spec: ShellSpec, streams: Sequence[int]) -> None:
        """`streams` are the command's input, output and errors. Raises OSError."""
        self._folder = Path(spec["folder"])
        self._socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo, open(os.memfd_create("spec"), "w+b") as file:
            undo.enter_context(self._socket)
            self._folder.mkdir(parents=True)
            undo.callback(self._folder.rmdir)
            file.write(marshal.dumps(dict(spec)))
            file.seek(0)
            socket.send_fds(self._socket, [b"."], [file.fileno(), *streams])
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", _SUPERVISOR, str(self._folder.parent)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                cwd="/",
            )
            undo.pop_all()
        self._socket.setblocking(False)
        self.pid = self._child.pid
        #: Done once no process is left: the command's status, or None if the supervisor died.
        self.status = asyncio.create_task(self._follow())

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def _follow(self) -> int | None:
        with self._socket:
            try:
                said = await asyncio.get_running_loop().sock_recv(self._socket, 1)
            except OSError:
                said = b""
        await asyncio.to_thread(self._reap, is_clean=bool(said))
        return said[0] if said else None

    def _reap(self, *, is_clean: bool) -> None:
        self._child.wait()
        if is_clean:
            shutil.rmtree(self._folder, ignore_errors=True)
        else:
            clean_up(self._folder)
