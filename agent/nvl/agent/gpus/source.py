"""Getting NVML readings from a child process, so that a hung driver cannot hang the agent."""

import asyncio
import contextlib
import os
import pickle
import sys
import time
from typing import Protocol

from nvl.agent.gpus.nvml_lock import NvmlLock
from nvl.agent.gpus.readings import NvmlCode, NvmlReading

_CHILD = "nvl.agent.gpus.nvml_child"


class GpuSource(Protocol):
    async def read(self) -> NvmlReading:
        """One call at a time. A failure is a reading with `problem` set."""

    async def close(self) -> None:
        """Close NVML until the next `read`."""


class NvmlProcess:
    """Runs NVML in a child, which is killed and replaced if a call hangs."""

    def __init__(
        self, timeout_seconds: float, lock: NvmlLock | None = None, module: str = _CHILD
    ) -> None:
        self._timeout_seconds, self._lock, self._module = timeout_seconds, lock, module
        self._child: asyncio.subprocess.Process | None = None
        self._problem, self._problem_code = "", 0

    async def read(self) -> NvmlReading:
        # A child stuck inside the driver outlives SIGKILL, and a second one would only join it.
        if self._problem and self._child and self._child.returncode is None:
            return NvmlReading(
                time.monotonic(), problem=self._problem, problem_code=self._problem_code
            )
        try:
            async with asyncio.timeout(self._timeout_seconds):
                reading = await self._ask()
            if reading.problem_code == NvmlCode.DRIVER_MISMATCH:
                # A process keeps the library that it first loaded, whatever is installed later.
                await self.close()
            return reading
        except BlockingIOError:
            self._problem = "NVML is closed while `nvl-agent without-nvml` runs"
            self._problem_code = NvmlCode.CLOSED
        except TimeoutError:
            self._problem = f"an NVML call did not return within {self._timeout_seconds:g} s"
            self._problem_code = NvmlCode.TIMEOUT
        except (OSError, asyncio.IncompleteReadError):
            self._problem, self._problem_code = "the process that reads NVML crashed", 0
        await self.close()
        return NvmlReading(time.monotonic(), problem=self._problem, problem_code=self._problem_code)

    async def close(self) -> None:
        if self._child and self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                self._child.kill()
                await asyncio.wait_for(self._child.wait(), 1)

    async def _ask(self) -> NvmlReading:
        if self._lock and self._lock.is_wanted():
            raise BlockingIOError
        if self._child is None or self._child.returncode is not None:
            self._problem = ""
            self._child = await self._start()
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(b"?")
        size = int.from_bytes(await self._child.stdout.readexactly(4))
        reading: NvmlReading = pickle.loads(await self._child.stdout.readexactly(size))
        return reading

    async def _start(self) -> asyncio.subprocess.Process:
        locks = [self._lock.for_child()] if self._lock else []
        try:
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", self._module),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=locks,
            )
        finally:
            for descriptor in locks:
                os.close(descriptor)


async def read_once(timeout_seconds: float, module: str = _CHILD) -> NvmlReading:
    gpus = NvmlProcess(timeout_seconds, module=module)
    try:
        return await gpus.read()
    finally:
        await gpus.close()
