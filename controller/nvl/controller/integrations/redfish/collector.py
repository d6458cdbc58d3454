"""When each BMC is asked: at once about a node that is not heard, and otherwise now and then."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

import aiohttp

from nvl.common.service import run_together
from nvl.controller.config.bmc import BmcConfig
from nvl.controller.integrations.devices import Device, new_session
from nvl.controller.integrations.redfish.client import Bmc
from nvl.controller.integrations.redfish.tray import Shared, TrayBmc
from nvl.controller.store.writer import Writer
from nvl.core.nodes import power
from nvl.core.state.node import Node
from nvl.core.state.transient import PowerOrder
from nvl.core.state.view import ClusterView

_LOOK_SECONDS = 0.25
_IDENTITY_SECONDS = 10
#: A node that is shutting down is still on when its stream closes. So it is asked about again,
#: after this share of the time for which it has not been heard, and at most once a second.
_PATIENCE_SHARE = 0.1


class _Work(Enum):
    """Each kind waits its turn apart, so that no poll delays a question about power."""

    POWER = auto()
    ORDER = auto()
    POLL = auto()
    FIRMWARE = auto()


_AT_ONCE = {_Work.POWER: 64, _Work.ORDER: 64, _Work.POLL: 64, _Work.FIRMWARE: 8}
_Action = Callable[[], Awaitable[object]]


@dataclass
class _Entry:
    bmc: TrayBmc
    #: These two are on the serving clock.
    poll_at: float
    asked_at: float = -math.inf
    last_order: PowerOrder | None = None
    under_way: set[_Work] = field(default_factory=set)


class Bmcs:
    """With no config it asks nothing."""

    def __init__(self, config: BmcConfig | None, writer: Writer) -> None:
        self._config, self._writer, self._shared = config, writer, Shared(writer)
        #: By node. None for one that has no BMC.
        self._entries: dict[str, _Entry | None] = {}
        self._turns = {work: asyncio.Semaphore(count) for work, count in _AT_ONCE.items()}

    def of(self, node: str) -> TrayBmc | None:
        entry = self._entries.get(node)
        return entry.bmc if entry else None

    @property
    def problem(self) -> str:
        troubled = [(n, e.bmc.problem) for n, e in self._entries.items() if e and e.bmc.problem]
        more = f"; and {len(troubled) - 1:,} more" if len(troubled) > 1 else ""
        return "the BMC of {}: {}".format(*troubled[0]) + more if troubled else ""

    async def run(self) -> None:
        if (config := self._config) is None:
            await asyncio.Event().wait()
            return
        await self._shared.identities.refresh(self._writer)
        async with new_session(config.ca_file, config.timeout_seconds) as session:
            await run_together(self._follow(config, session), self._refresh_identities())

    async def _refresh_identities(self) -> None:
        while True:
            await asyncio.sleep(_IDENTITY_SECONDS)
            await self._shared.identities.refresh(self._writer)

    async def _follow(self, config: BmcConfig, session: aiohttp.ClientSession) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                async with self._writer.reading() as cluster:
                    self._enlist(cluster, config, session)
                    for entry, work, action in self._due(cluster, config.poll_seconds):
                        entry.under_way.add(work)
                        tasks.create_task(self._do(entry, work, action))
                await asyncio.sleep(_LOOK_SECONDS)

    def _enlist(
        self, cluster: ClusterView, config: BmcConfig, session: aiohttp.ClientSession
    ) -> None:
        if self._entries.keys() == cluster.nodes.keys():
            return
        self._entries = {name: self._entries[name] for name in cluster.nodes.keys() & self._entries}
        for name in cluster.nodes.keys() - self._entries:
            self._entries[name] = None
            if url := config.url_of(name):
                bmc = Bmc(session, url, Device(config.credentials_file))
                first_poll = cluster.now.serving + random.uniform(0, config.poll_seconds)
                self._entries[name] = _Entry(TrayBmc(name, bmc, self._shared), first_poll)

    def _due(
        self, cluster: ClusterView, poll_seconds: float
    ) -> Iterator[tuple[_Entry, _Work, _Action]]:
        now = cluster.now.serving
        for name, entry in self._entries.items():
            if entry is None or (now < entry.poll_at and cluster.is_heard(name)):
                continue
            node, bmc, busy = cluster.nodes[name], entry.bmc, entry.under_way
            order = cluster.power_orders.get(name)
            if order and order is not entry.last_order:
                entry.last_order = order
                yield entry, _Work.ORDER, partial(bmc.carry_out, order)
            if _Work.POWER not in busy and _is_in_doubt(cluster, node, entry.asked_at, order):
                entry.asked_at = now
                yield entry, _Work.POWER, bmc.ask_power
            if now >= entry.poll_at:
                entry.poll_at = now + poll_seconds
                if _Work.FIRMWARE not in busy and bmc.lacks_firmware(node.boot_id):
                    yield entry, _Work.FIRMWARE, partial(bmc.read_firmware, node.boot_id)
                if _Work.POLL not in busy:
                    yield entry, _Work.POLL, bmc.poll

    async def _do(self, entry: _Entry, work: _Work, action: _Action) -> None:
        async with self._turns[work]:
            await action()
        entry.under_way.discard(work)


def _is_in_doubt(
    cluster: ClusterView, node: Node, asked_at: float, order: PowerOrder | None
) -> bool:
    """Whether it is time to ask if the node is still on."""
    now, heard_at = cluster.now.serving, cluster.contacts[node.name].heard_at
    if node.marked_down or not power.is_missed(cluster, node.name):
        return False
    is_awaited = order is not None and now < order.deadline
    pause = 1 if is_awaited else max(1, _PATIENCE_SHARE * (now - heard_at))
    return asked_at < heard_at or now >= asked_at + pause
