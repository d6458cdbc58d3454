"""When each BMC is asked: at once about a node that is not heard, and otherwise now and then."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

import aiohttp

from nvl.controller.config.bmc import BmcConfig
from nvl.controller.integrations.devices import Device, new_session
from nvl.controller.integrations.redfish.client import Bmc
from nvl.controller.integrations.redfish.tray import Shared, TrayBmc
from nvl.controller.store.paced_reads import in_turns
from nvl.controller.store.writer import Writer
from nvl.core.alerts import alerts
from nvl.core.nodes import power
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.inputs import RaiseAlert, ResolveAlert
from nvl.core.state.node import Node
from nvl.core.state.records import Changes
from nvl.core.state.transient import PowerOrder
from nvl.core.state.view import ClusterView
from nvl.core.state.work_lists import Agenda

_LOOK_SECONDS = 0.25
#: A BMC counts as lost once it has missed this many polls in a row.
_MISSES = 2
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
    misses: int = 0
    under_way: set[_Work] = field(default_factory=set)


class Bmcs:
    """With no config it asks nothing."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._shared = writer, Shared(writer)
        #: By node, its latest order. None is sent twice, even under another config.
        self._taken: dict[str, PowerOrder] = {}
        #: By node that has a BMC.
        self._entries: dict[str, _Entry] = {}
        self._turns = {work: asyncio.Semaphore(count) for work, count in _AT_ONCE.items()}
        #: The nodes whose records have changed, and those for which something may be due.
        self._changed: set[str] = set()
        self._agenda = Agenda()

    def of(self, node: str) -> TrayBmc | None:
        entry = self._entries.get(node)
        return entry.bmc if entry else None

    @property
    def problem(self) -> str:
        troubled = [(n, e.bmc.problem) for n, e in self._entries.items() if e.bmc.problem]
        more = f"; and {len(troubled) - 1:,} more" if len(troubled) > 1 else ""
        return "the BMC of {}: {}".format(*troubled[0]) + more if troubled else ""

    async def run(self, config: BmcConfig | None) -> None:
        self._entries, self._shared = {}, Shared(self._writer)
        if config is None:
            await self._review_alert(is_answering=True)
            await asyncio.Event().wait()
            return
        async with self._writer.reading() as cluster:
            self._changed.update(cluster.nodes)
            self._writer.watchers.append(self._watch)
        session = new_session(config.ca_file, config.timeout_seconds)
        try:
            async with session, asyncio.TaskGroup() as tasks:
                while True:
                    await self._enlist(config, session)
                    await self._start_due(config, tasks)
                    await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self._writer.watchers.remove(self._watch)

    def _watch(self, _: ClusterView, changes: Changes) -> None:
        self._changed.update(name for kind, name in changes.records if kind is Node)
        # A stream that closes changes no record, but does change its node's assignment.
        for name in changes.reassigned:
            self._agenda.add(name)

    async def _enlist(self, config: BmcConfig, session: aiohttp.ClientSession) -> None:
        def look(cluster: ClusterView, name: str) -> None:
            self._shared.identities.update(name, node := cluster.nodes.get(name))
            if node is None:
                self._entries.pop(name, None)
                self._taken.pop(name, None)
            elif name not in self._entries and (url := config.url_of(name)):
                bmc = Bmc(session, url, Device(config.credentials_file))
                first_poll = cluster.now.serving + random.uniform(0, config.poll_seconds)
                self._entries[name] = _Entry(TrayBmc(name, bmc, self._shared), first_poll)
                self._agenda.add(name)

        changed, self._changed = self._changed, set()
        await in_turns(self._writer, changed, look)

    async def _start_due(self, config: BmcConfig, tasks: asyncio.TaskGroup) -> None:
        def look(cluster: ClusterView, name: str) -> None:
            if (entry := self._entries.get(name)) and (node := cluster.nodes.get(name)):
                for work, action in self._due(cluster, node, entry, config.poll_seconds):
                    entry.under_way.add(work)
                    tasks.create_task(self._do(entry, work, action))
                self._agenda.add_in(name, _next_look(cluster, node, entry) - self._agenda.now)

        async with self._writer.reading() as cluster:
            self._agenda.now = cluster.now.serving
        self._agenda.advance()
        await in_turns(self._writer, self._agenda.take(), look)

    def _due(
        self, cluster: ClusterView, node: Node, entry: _Entry, poll_seconds: float
    ) -> Iterator[tuple[_Work, _Action]]:
        now, bmc, busy = cluster.now.serving, entry.bmc, entry.under_way
        order = cluster.power_orders.get(node.name)
        if order and order is not self._taken.get(node.name):
            self._taken[node.name] = order
            yield _Work.ORDER, partial(bmc.carry_out, order)
        if _Work.POWER not in busy and _is_in_doubt(cluster, node, entry.asked_at, order):
            entry.asked_at = now
            yield _Work.POWER, bmc.ask_power
        if now >= entry.poll_at:
            entry.poll_at = now + poll_seconds
            if _Work.FIRMWARE not in busy and bmc.lacks_firmware(node.boot_id):
                yield _Work.FIRMWARE, partial(bmc.read_firmware, node.boot_id)
            if _Work.POLL not in busy:
                yield _Work.POLL, partial(self._poll, entry)

    async def _do(self, entry: _Entry, work: _Work, action: _Action) -> None:
        async with self._turns[work]:
            await action()
        entry.under_way.discard(work)

    async def _poll(self, entry: _Entry) -> None:
        entry.misses = 0 if await entry.bmc.poll() else entry.misses + 1
        await self._review_alert(is_answering=not entry.misses)

    async def _review_alert(self, *, is_answering: bool) -> None:
        """A large fleet always has a BMC in trouble. If all are, its leaks would go unseen."""
        name = AlertName.BMCS_UNREADABLE
        async with self._writer.reading() as cluster:
            is_firing = alerts.is_firing(cluster, name, {})
        if is_firing and is_answering:
            await self._shared.tell(ResolveAlert(name, {}))
        elif not (is_firing or is_answering) and self._are_all_lost():
            notes = {
                "summary": "no BMC can be read",
                "evidence": self.problem,
                "impact": "No leak is noticed, and a node that is off only looks silent.",
                "action": "Check the login and the authority under [bmc], and the BMCs' network.",
            }
            await self._shared.tell(RaiseAlert(name, {}, Severity.WARNING, notes))

    def _are_all_lost(self) -> bool:
        entries = self._entries.values()
        return bool(entries) and all(entry.misses >= _MISSES for entry in entries)


def _next_look(cluster: ClusterView, node: Node, entry: _Entry) -> float:
    """On the serving clock. A node that is not heard is looked at each time."""
    if not cluster.is_heard(node.name):
        return cluster.now.serving
    missed_at = cluster.contacts[node.name].heard_at + cluster.policy.silence_seconds / 2
    return min(entry.poll_at, missed_at)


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
