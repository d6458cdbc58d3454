"""Running scontrol and squeue, with no shell and a deadline, and reading what they print.

Their JSON is not used: it differs between releases, and 24.11's reports no error when slurmctld
is down.
"""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from nvl.common.hostlist import compress
from nvl.common.text import shorten
from nvl.controller.config.slurm import SlurmConfig
from nvl.controller.integrations.slurm import settings
from nvl.controller.integrations.slurm.orders import RESUMED, SlurmNode

MAX_OUTPUT_BYTES = 128 << 20
# These change what the commands print, or which nodes and jobs they show.
_SETTINGS = ("SCONTROL_", "SQUEUE_", "SLURM_JSON", "SLURM_YAML")

# A field's line is indented by three, and the further lines of a reason by more.
_NODE = re.compile(r"^NodeName=(\S+).*(?:\n .*)*", re.MULTILINE)
_STATE = re.compile(r"\n   State=(\S+)")
_PARTITIONS = re.compile(r"\n   Partitions=(\S+)")
_REASON = re.compile(r"\n   Reason=(.*?)(?: \[([^\s\[]*)@[^\s@]*\])?(?=\n|\Z)((?:\n    .*)*)")


class SlurmError(Exception):
    pass


def read_nodes(text: str) -> Iterator[tuple[str, SlurmNode]]:
    for record in _NODE.finditer(text):
        state, reason = _STATE.search(record[0]), _REASON.search(record[0])
        if state is None:
            raise SlurmError(f"scontrol shows no state for {record[1][:80]}")
        first, user, rest = reason.groups("") if reason else ("", "", "")
        said = "\n".join([first, *map(str.strip, rest.splitlines()[1:])])
        states = frozenset(re.findall("[A-Z_]+", state[1]))
        partitions = frozenset(",".join(_PARTITIONS.findall(record[0])[:1]).split(",")) - {""}
        yield record[1], SlurmNode(states, said, user[:64], partitions)


class Commands:
    def __init__(self, config: SlurmConfig) -> None:
        self._config = config
        #: From slurm.conf, as of the last time that all nodes were read.
        self.settings: dict[str, str] = {}
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)}
        self._environment["SLURM_TIME_FORMAT"] = "%s"
        if config.conf:
            self._environment["SLURM_CONF"] = str(config.conf)

    async def nodes(self, names: Sequence[str] = ()) -> dict[str, SlurmNode]:
        """All that Slurm has, unless some are named."""
        which = [compress(names)] if names else []
        text = await self.run("scontrol", "--all", "show", "node", *which)
        if not names:
            # Failing that, what it said last will do.
            with contextlib.suppress(SlurmError):
                self.settings = settings.read(await self.run("scontrol", "show", "config"))
        found: dict[str, SlurmNode] = {}
        for name, node in read_nodes(text):
            found[name] = replace(node, has_epilog="Epilog" in self.settings)
            if len(found) % 32 == 0:
                await asyncio.sleep(0)
        if not found:
            raise SlurmError(f"scontrol shows no node: {shorten(text.strip(), 200)!r}")
        return found

    async def drain(self, names: Iterable[str], reason: str, state: str) -> None:
        # scontrol takes one pair of quotes off, which must not be the reason's own.
        await self.update(f"NodeName={compress(names)}", f"State={state}", f'Reason="{reason}"')

    async def resume(self, names: Iterable[str]) -> None:
        await self.update(f"NodeName={compress(names)}", "State=RESUME", f"Reason={RESUMED}")

    async def update(self, *changes: str) -> None:
        await self.run("scontrol", "update", *changes)

    async def run(self, program: str, *arguments: str) -> str:
        path = self._config.bin_dir / program if self._config.bin_dir else program
        try:
            process = await asyncio.create_subprocess_exec(
                path,
                *arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._environment,
                start_new_session=True,
            )
        except OSError as error:
            raise SlurmError(f"cannot run {path} ({error.strerror}); set slurm.bin_dir") from None
        seconds = self._config.timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                out, errors = await asyncio.gather(_read(process.stdout), _read(process.stderr))
                await process.wait()
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            # One that hangs on a dead file system cannot be killed, and is not waited for.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await process.wait()
            if isinstance(error, TimeoutError):
                raise SlurmError(f"{program} gave no answer in {seconds:g} s") from None
            raise
        if process.returncode:
            said = (errors.strip() or out.strip()).rpartition("\n")[2]
            raise SlurmError(f"{program} failed: {shorten(said, 200) or process.returncode}")
        return out


async def _read(stream: asyncio.StreamReader | None) -> str:
    data = bytearray()
    while stream and (piece := await stream.read(1 << 16)):
        data += piece
        if len(data) > MAX_OUTPUT_BYTES:
            raise SlurmError(f"a command printed over {MAX_OUTPUT_BYTES >> 20} MiB")
    return data.decode(errors="replace")
