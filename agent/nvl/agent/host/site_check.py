"""Running the site's own health check, such as NHC, with a deadline."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Sequence

from nvl.agent import commands
from nvl.agent.config import COMMAND_PATH
from nvl.agent.findings import Finding, Verdict
from nvl.common.codes import Code
from nvl.common.text import shorten

_KEPT_BYTES = 1000


class SiteCheck:
    def __init__(self, command: Sequence[str], timeout_seconds: float, node: str) -> None:
        self._command, self._seconds = command, timeout_seconds
        self._environment = {"PATH": COMMAND_PATH, "NVL_NODE": node}
        self._child: asyncio.subprocess.Process | None = None

    async def check(self) -> list[Finding]:
        """At most one."""
        problem, output = await self._run()
        if not problem:
            return []
        lines = output.decode(errors="replace").strip().splitlines()
        name = os.path.basename(self._command[0])
        return [
            Finding(
                Code.SITE_CHECK.value,
                Verdict.DEGRADED,
                shorten(": ".join([f"{name} {problem}", *lines[-1:]]), 200),
                evidence="\n".join(lines) or "it printed nothing",
                action="Mend what it reports. The node returns once the check passes.",
                drains=True,
            )
        ]

    async def _run(self) -> tuple[str, bytes]:
        """Why it failed, if it did, and the end of its output."""
        late = f"did not finish within {self._seconds:g} s"
        # One that is stuck on a dead mount outlives SIGKILL, and a second would only join it.
        if self._child and self._child.returncode is None:
            return late, b""
        loop, output = asyncio.get_running_loop(), bytearray()
        # A pipe of asyncio's would be waited for until everything that the check started had ended.
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)

        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                output[:] = (output + os.read(ours, 1 << 16))[-_KEPT_BYTES:]

        loop.add_reader(ours, read)
        try:
            status = await self._wait(theirs)
            problem = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
            problem *= status != 0
        except TimeoutError:
            problem = late
        except OSError as error:
            problem = str(error)
        finally:
            read()
            loop.remove_reader(ours)
            os.close(ours)
            os.close(theirs)
        return problem, bytes(output)

    async def _wait(self, output: int) -> int:
        async with commands.running(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            env=self._environment,
        ) as child:
            self._child = child
            return await asyncio.wait_for(child.wait(), self._seconds)
