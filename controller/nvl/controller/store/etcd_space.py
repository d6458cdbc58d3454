"""Keeping etcd within its quota.

History is dropped for a whole etcd or not at all, and other programs may be watching theirs. So by
default it is dropped only while etcd holds no key outside our prefix.
"""

import contextlib
import math
import time

import structlog
from aetcd import rpc

from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.store.etcd_client import Etcd, EtcdError

log = structlog.get_logger()

_ROOM_EVERY_SECONDS = 60
_DEFRAGMENT_SECONDS = 120
#: So long after a revision was made, whoever compacts a shared etcd should have dropped it.
HISTORY_SECONDS = 3 * 3600


class EtcdSpace:
    def __init__(self, config: EtcdConfig, etcd: Etcd) -> None:
        self._config, self._etcd = config, etcd
        self._room_at = self._marked_at = -math.inf
        self._marked = 0
        #: For `nvlctl status`.
        self.problem = ""

    async def compact(self, revision: int, history_seconds: float = HISTORY_SECONDS) -> None:
        with contextlib.suppress(EtcdError):
            if await self._may_compact():
                self.problem = ""
                await self._etcd.call("Compact", rpc.CompactionRequest(revision=revision), 0)
            elif self.problem or time.monotonic() >= self._marked_at + history_seconds:
                await self._look_at_history(revision)

    async def make_room(self) -> None:
        """A full etcd refuses writes until it has been shrunk, and its alarm has been lifted."""
        if time.monotonic() < self._room_at:
            return
        self._room_at = time.monotonic() + _ROOM_EVERY_SECONDS
        with contextlib.suppress(EtcdError):
            if not await self._may_compact():
                return
            alarms = await self._etcd.call("Alarm", rpc.AlarmRequest(), 5)
            request = rpc.CompactionRequest(revision=alarms.header.revision, physical=True)
            await self._etcd.call_each("Compact", request, _DEFRAGMENT_SECONDS)
            await self._etcd.call_each("Defragment", rpc.DefragmentRequest(), _DEFRAGMENT_SECONDS)
            for alarm in (each for each in alarms.alarms if each.alarm == rpc.NOSPACE):
                lift = rpc.AlarmRequest(
                    action=rpc.AlarmRequest.DEACTIVATE, memberID=alarm.memberID, alarm=alarm.alarm
                )
                await self._etcd.call("Alarm", lift, 5)
            log.warning("etcd_defragmented", cause="it was full")

    async def _may_compact(self) -> bool:
        if self._config.compact is not None:
            return self._config.compact
        prefix = self._config.prefix.rstrip("/").encode()
        for start, end in ((b"\0", prefix + b"/"), (prefix + b"0", b"\0")):
            request = rpc.RangeRequest(key=start, range_end=end, keys_only=True, limit=1)
            try:
                if (await self._etcd.call("Range", request, 0)).kvs:
                    return False
            except EtcdError:
                # An etcd that keeps us to our own keys is somebody else's.
                return False
        return True

    async def _look_at_history(self, revision: int) -> None:
        if self._marked:
            request = rpc.RangeRequest(key=self._config.key("sequence"), revision=self._marked)
            with contextlib.suppress(EtcdError):
                await self._etcd.call("Range", request, 0)
                self.problem = (
                    "nothing compacts etcd, so it will fill up, and it keeps ended jobs' "
                    "environments; start it with --auto-compaction-retention=10m"
                )
                return
        # An idle etcd keeps its latest revision, however often it is compacted.
        self._marked, self._marked_at, self.problem = revision - 1, time.monotonic(), ""
