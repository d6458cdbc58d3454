"""Checking the host at regular intervals, so that nothing which hangs holds up the agent."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from nvl.agent.config import HostConfig
from nvl.agent.deadlines import Reader
from nvl.agent.findings import Finding
from nvl.agent.host import parts
from nvl.agent.host.site_check import SiteCheck
from nvl.agent.host.system import System
from nvl.agent.host.volumes import Volume
from nvl.agent.nics.sysfs import Sysfs
from nvl.common.service import run_together
from nvl.proto.v1.control_pb2 import HostFault

#: The part that the site's check is about. Every other is a path.
_SITE_CHECK = "check_command"


class HostWatch:
    def __init__(
        self, config: HostConfig, system: System, sysfs: Sysfs, on_change: Callable[[], None]
    ) -> None:
        self._config, self._system, self._sysfs, self._on_change = config, system, sysfs, on_change
        self._reader = Reader(config.timeout_seconds, blocks=system.blocks or sysfs.blocks)
        volumes = [
            *(Volume(path) for path in config.disks),
            *(Volume(path, is_mount=True, must_be_writable=True) for path in config.mounts),
            *(Volume(path, is_mount=True, is_only_read=True) for path in config.read_only_mounts),
        ]
        self._volumes = {volume.path: volume for volume in volumes}
        self._memory = parts.Memory(config.corrected_errors_per_day)
        #: Faults of this host alone.
        self.conditions: list[Finding] = []
        #: By part, what may be other nodes' fault too. None until the part has been checked.
        self._faults: dict[str, list[Finding] | None] = dict.fromkeys(
            [*self._volumes, *[_SITE_CHECK] * bool(config.check_command)]
        )
        #: Set once all but the site's command have been checked.
        self.is_read = asyncio.Event()

    @property
    def unchecked(self) -> list[str]:
        return [part for part, found in self._faults.items() if found is None]

    @property
    def findings(self) -> list[Finding]:
        return [*self.conditions, *(f for found in self._faults.values() for f in found or ())]

    def faults(self) -> list[HostFault]:
        config = self._config
        # Mounts that hang are found one after another.
        mounts = len(config.mounts) + len(config.read_only_mounts)
        of_volumes = 2 * config.poll_seconds + config.timeout_seconds * max(1, mounts)
        of_check = 1.2 * config.check_seconds + 2 * config.check_timeout_seconds
        return [
            HostFault(
                part=part,
                finding=finding.to_proto(),
                settle_seconds=of_check if part == _SITE_CHECK else of_volumes,
            )
            for part, found in self._faults.items()
            for finding in found or ()
        ]

    async def run(self, node: str, nics: Callable[[], Sequence[str]]) -> None:
        """`nics` gives the RDMA devices that carry jobs' traffic."""
        await run_together(self._poll(nics), self._run_site_check(node))

    def close(self) -> None:
        self._reader.close()

    async def check(self, nics: Sequence[str]) -> None:
        """All but the site's command, once."""
        system, sysfs, volumes = self._system, self._sysfs, self._volumes
        found = await self._reader.read(
            [
                *((each.name(system), partial(each.check, system)) for each in volumes.values()),
                ("memory", partial(self._memory.check, sysfs, time.monotonic())),
                *((nic, partial(parts.check_nic, sysfs, nic)) for nic in nics),
            ]
        )
        for volume, own in zip(volumes.values(), found, strict=False):
            seconds = self._config.timeout_seconds
            self._put(volume.path, [volume.hung(system, seconds)] if own is None else own)
        conditions = [finding for own in found[len(volumes) :] for finding in own or ()]
        if conditions != self.conditions:
            self.conditions = conditions
            self._on_change()
        self.is_read.set()

    async def _poll(self, nics: Callable[[], Sequence[str]]) -> None:
        while True:
            await self.check(nics())
            await _pause(self._config.poll_seconds)

    async def _run_site_check(self, node: str) -> None:
        config = self._config
        command = SiteCheck(config.check_command, config.check_timeout_seconds, node)
        while config.check_command:
            found, known = await command.check(), self._faults[_SITE_CHECK]
            # Its output may differ each time, and each change would be stored.
            if not (found and known and found[0].summary == known[0].summary):
                self._put(_SITE_CHECK, found)
            await _pause(config.check_seconds)
        await asyncio.Event().wait()

    def _put(self, part: str, found: list[Finding]) -> None:
        if found != self._faults[part]:
            self._faults[part] = found
            self._on_change()


async def _pause(seconds: float) -> None:
    """Uneven, so that a fleet does not ask its file server all at once."""
    await asyncio.sleep(seconds * random.uniform(0.9, 1.1))
