"""The one Slurm step of `nvlctl run`, which has a host on every node."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence

from nvl.agent.outside import host
from nvl.cli.slurm import resources
from nvl.common.errors import NvlError
from nvl.common.hostlist import compress

#: With `--label`, srun begins the line with the task's number.
_NOTE = re.compile(rb"(?m)(?:^ *\d+: )?%s(\d+) (\d+|-)\n" % re.escape(host.NOTE.encode()))
_LONGEST_NOTE_BYTES = 64
_PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
#: A node that is lost, or whose task ends, must not end the step.
_FLAGS = (
    *("--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--input=all"),
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--quit-on-interrupt"),
)
#: With these, srun would take the step for another shape, or send its notes elsewhere.
_UNSET = ("SLURM_HOSTFILE", "SLURM_DISTRIBUTION", "SRUN_ERROR", "SLURM_STDERRMODE")


class Step:
    def __init__(
        self,
        nodes: Sequence[str],
        flags: Sequence[str],
        task: Sequence[str],
        on_news: Callable[[], object],
    ) -> None:
        """`on_news` is called from another thread, when a member or srun itself has ended."""
        #: By rank, how its latest member ended, unless it is running or was stopped.
        self.statuses: dict[int, int] = {}
        #: Of srun, once it has ended.
        self.status: int | None = None
        self._on_news = on_news
        shape = f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={compress(nodes)}"
        shares = resources.shares()
        # The command still sees them, since scripts size their thread pools by them.
        restore = ["/usr/bin/env", *map("=".join, shares.items())] * bool(shares)
        hidden = {*_UNSET, *shares}
        try:
            # In a session of its own it gets a terminal's Ctrl-C only once, from this process.
            self._srun = subprocess.Popen(
                ["srun", *_FLAGS, *resources.flags(), *flags, *shape, *restore, *task],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if name not in hidden},
                start_new_session=True,
            )
        except OSError as error:
            raise NvlError(f"cannot run srun: {error.strerror}") from None
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: self._srun.send_signal(number))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def close(self, seconds: float | None) -> None:
        """End the hosts, and wait for their output. srun would wait for a host on a dead node until
        Slurm gave that node up, so it is stopped after `seconds`.
        """
        assert self._srun.stdin
        self._srun.stdin.close()
        for end in (self._srun.terminate, self._srun.kill):
            self._reader.join(seconds)
            if self._reader.is_alive():
                end()
            seconds = 3

    def _read(self) -> None:
        assert self._srun.stderr
        rest = b""
        while piece := os.read(self._srun.stderr.fileno(), 1 << 16):
            text, rest = _NOTE.sub(self._take_note, rest + piece), b""
            # What may be the start of a note waits for its end.
            start = text.rfind(host.NOTE[0].encode(), max(0, len(text) - _LONGEST_NOTE_BYTES))
            if start >= 0 and b"\n" not in text[start:]:
                text, rest = text[:start], text[start:]
            _write(text)
        _write(rest)
        status = self._srun.wait()
        self.status = status if status >= 0 else 128 - status
        self._on_news()

    def _take_note(self, note: re.Match[bytes]) -> bytes:
        if note[2] == b"-":
            self.statuses.pop(int(note[1]), None)
        else:
            self.statuses[int(note[1])] = int(note[2])
            self._on_news()
        return b""


def _write(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]
