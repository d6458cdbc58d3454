"""Checking the IMEX daemon, and updating its list of nodes.

IMEX lets GPUs on different nodes share memory. The daemon reads its list of nodes only when it
starts, and a restart breaks the jobs that use it. So the list names the whole rack, spares and
failed nodes too, and changes only while none of the rack's GPUs is in use.
"""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import structlog

from nvl.agent.commands import output_of
from nvl.agent.config import COMMAND_PATH, ImexConfig
from nvl.agent.imex import node_list
from nvl.common.files import replace_file
from nvl.common.service import wait_for_event
from nvl.proto.v1 import control_pb2 as pb

log = structlog.get_logger()

_STATUS_SECONDS, _RESTART_SECONDS = 10, 60
#: A rack's agents join one by one, and that should cost one restart.
_SETTLE_SECONDS, _LONGEST_SETTLE_SECONDS = 1, 30
_RESTARTING = "IMEX is being given its list of nodes"


class Imex:
    def __init__(
        self,
        config: ImexConfig,
        is_node_idle: Callable[[], Awaitable[bool]],
        on_change: Callable[[], None],
    ) -> None:
        self._config, self._is_node_idle, self._on_change = config, is_node_idle, on_change
        self._rack: pb.RackPeers | None = None
        self._assigned = asyncio.Event()
        #: Why the node is not ready.
        self.problem = "IMEX has not been checked yet" if config.expected else ""
        #: Whether the daemon is up. None if the agent cannot tell.
        self.is_running: bool | None = None

    def assign(self, rack: pb.RackPeers | None) -> None:
        """`rack` is None while the controller has not described it. It then counts as busy."""
        if rack != self._rack:
            self._rack = rack
            self._assigned.set()

    async def run(self) -> None:
        config = self._config
        while True:
            problem = await self._update_list(config.nodes_file) if config.nodes_file else ""
            is_running, cause = None, ""
            if config.status_command:
                cause = await self._why_down()
                is_running = not cause
            if config.expected:
                problem = problem or cause or self._why_no_channel()
            self._note(problem, is_running)
            if await wait_for_event(self._assigned, config.check_seconds):
                await self._settle()

    async def _settle(self) -> None:
        """A rack whose jobs come and go all the time must not put the checks off for ever."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_SETTLE_SECONDS):
                while await wait_for_event(self._assigned, _SETTLE_SECONDS):
                    pass

    def _note(self, problem: str, is_running: bool | None) -> None:
        if problem != self.problem:
            log.info("imex_changed", ready=not problem, cause=problem)
        if (problem, is_running) != (self.problem, self.is_running):
            self.problem, self.is_running = problem, is_running
            self._on_change()

    async def _why_down(self) -> str:
        command = self._config.status_command
        # The default comes in one package with the daemon.
        if not shutil.which(command[0], path=COMMAND_PATH):
            return f"IMEX is not up: {command[0]} is not installed"
        try:
            words = (await _run(command, _STATUS_SECONDS)).split()
        except OSError as error:
            return f"IMEX is not up: {command[0]} {error}"
        if b"READY" not in words or b"NOT" in words:
            said = b" ".join(words)[:80].decode(errors="replace") or "nothing"
            return f"IMEX is not up: {command[0]} says {said}"
        return ""

    def _why_no_channel(self) -> str:
        channels = self._config.channels
        has_one = channels.is_dir() and any(channels.glob("channel[0-9]*"))
        return "" if has_one else f"IMEX has no channel in {channels}"

    async def _update_list(self, path: Path) -> str:
        # This file exists until the daemon has read the list, so a restart that is due survives
        # a crash of the agent.
        unread_marker = path.with_name(f".{path.name}.unread")
        try:
            listed = node_list.parse(path.read_text(errors="replace")) if path.exists() else []
            wanted = list(self._config.nodes)
            if not wanted and (rack := self._rack):
                wanted = node_list.wanted(await node_list.addresses_of(listed), rack)
            is_stale = bool(wanted) and wanted != listed
            is_idle = (is_stale or unread_marker.exists()) and await self._is_idle()
            # A daemon that crashed now would come back with a list that its peers do not have.
            if is_stale and (is_idle or not listed):
                unread_marker.touch()
                replace_file(path, "".join(f"{a}\n" for a in wanted).encode(), mode=0o644)
                log.info("imex_list_written", nodes=len(wanted))
            if is_idle:
                return await self._restart(unread_marker)
        except OSError as error:
            return f"IMEX's list of nodes cannot be updated in {path}: {error.strerror}"
        return ""

    async def _is_idle(self) -> bool:
        rack = self._rack
        # A new assignment may arrive while the GPUs are read.
        return bool(rack and not rack.is_busy and await self._is_node_idle() and rack is self._rack)

    async def _restart(self, unread_marker: Path) -> str:
        if command := self._config.restart_command:
            self._note(self.problem or _RESTARTING, self.is_running)
            try:
                await _run(command, _RESTART_SECONDS)
            except OSError as error:
                return f"IMEX was not restarted with its list of nodes: {command[0]} {error}"
        unread_marker.unlink()
        return ""


async def _run(command: Sequence[str], seconds: float) -> bytes:
    inherited = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    return await output_of(command, seconds, environment=inherited | {"PATH": COMMAND_PATH})
