"""Raising the power limits of a reduced replica's GPUs, and always putting them back.

The usual limits are on disk before any is raised, and stay there until each is seen to be back.
"""

import asyncio
import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import structlog

from nvl.agent import state
from nvl.agent.commands import output_of
from nvl.agent.gpus.readings import Limit
from nvl.common.service import wait_for_event

log = structlog.get_logger()

_CALL_SECONDS = 30
_RETRY_SECONDS = 30


class PowerSource(Protocol):
    async def apply(self, watts: Mapping[str, float]) -> list[Limit]:
        """As `apply_limits`. Raises OSError."""


class NvmlPower:
    """A process for each call, since they are rare and the driver may hang."""

    async def apply(self, watts: Mapping[str, float]) -> list[Limit]:
        command = sys.executable, "-P", "-m", "nvl.agent.gpus.nvml_power"
        try:
            answer = await output_of(command, _CALL_SECONDS, json.dumps(watts).encode())
        except OSError as error:
            raise OSError(f"the process that calls NVML {error}") from None
        return [Limit(*fields) for fields in json.loads(answer)]


class Boost:
    def __init__(
        self, state_dir: Path, boot_id: str, source: PowerSource, on_change: Callable[[], None]
    ) -> None:
        self._path, self._boot_id = state_dir / "power.json", boot_id
        self._source, self._on_change = source, on_change
        stored = state.load(self._path) or {}
        #: By UUID, of each GPU that may be raised. A reboot puts them back by itself.
        self._usual: dict[str, float] = stored["usual"] if stored.get("boot_id") == boot_id else {}
        self._wanted: dict[int, float] = {}
        self._may_boost = False
        self._asked = asyncio.Event()
        #: The GPUs' usual limit and their maximum, or zeros while no job may have a boost.
        self.limits = 0.0, 0.0
        self.problem = ""

    def want(self, watts: Mapping[int, float], *, may_boost: bool) -> None:
        if (watts, may_boost) != (self._wanted, self._may_boost):
            self._wanted, self._may_boost = dict(watts), may_boost
            self._asked.set()

    async def run(self) -> None:
        """It begins by putting back what a crash left raised, and ends by putting back its own."""
        try:
            while True:
                self._asked.clear()
                await self._try()
                await wait_for_event(self._asked, _RETRY_SECONDS if self.problem else None)
        finally:
            self._wanted, self._may_boost = {}, False
            await self._try()

    async def _try(self) -> None:
        problem, limits = "", (0.0, 0.0)
        if self._usual or self._wanted or self._may_boost:
            try:
                problem, limits = await self._converge(self._wanted)
            except OSError as error:
                problem = f"power limits cannot be set: {error.strerror or error}"
        if problem and problem != self.problem:
            log.warning("power_limit_not_set", cause=problem)
        self.problem, self.limits = problem, limits
        self._on_change()

    async def _converge(self, wanted: Mapping[int, float]) -> tuple[str, tuple[float, float]]:
        found = await self._source.apply({})
        usual = {limit.uuid: self._usual.get(limit.uuid, limit.watts) for limit in found}
        raised = {
            limit.uuid: watts
            for limit in found
            if (watts := min(wanted.get(limit.gpu, 0), limit.most_watts)) > usual[limit.uuid]
        }
        if raised.keys() - self._usual.keys():
            self._remember(self._usual | {uuid: usual[uuid] for uuid in raised})
        targets = self._usual | raised
        if targets:
            found = await self._source.apply(targets)
            log.info("power_limits", watts={limit.gpu: limit.watts for limit in found})
        done = {x.uuid for x in found if abs(x.watts - targets.get(x.uuid, 0)) < 0.5}
        if put_back := done - raised.keys():
            with contextlib.suppress(OSError):
                self._remember({u: watts for u, watts in self._usual.items() if u not in put_back})
        stuck = sorted(targets.keys() - done)
        problem = f"{stuck[0]} did not take a limit of {targets[stuck[0]]:g} W" if stuck else ""
        most = min((limit.most_watts for limit in found), default=0)
        return problem, (max(usual.values(), default=0), most)

    def _remember(self, usual: dict[str, float]) -> None:
        state.save(self._path, {"boot_id": self._boot_id, "usual": usual}, durable=True)
        self._usual = usual
