"""The single writer: feeds inputs to the core, commits its changes, and only then sends them."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

import structlog

from nvl.common.service import wait_for_event
from nvl.controller.store import codec, receipts
from nvl.controller.store.archive.unarchived import Unarchived
from nvl.controller.store.interface import Store, StoreError
from nvl.controller.store.outbox import Notification, Outbox, OutboxChange
from nvl.controller.store.rehearsal import Rehearsal
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import Event
from nvl.core.state.inputs import Heartbeat, Input, Instant
from nvl.core.state.policy import MAX_EVENTS, Policy
from nvl.core.state.progress import Progress
from nvl.core.state.records import Changes
from nvl.core.state.view import ClusterView
from nvl.core.step import step

log = structlog.get_logger()

T = TypeVar("T")

_MAX_BATCH = 256
_TICK_SECONDS, _REST_SECONDS = 0.1, 0.005
# A longer gap between steps means that this process was frozen or overloaded, and could not hear
# agents.
_MAX_SERVING_GAP_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_ANSWER_SECONDS = 0.001

#: Sends agents some of what they are owed, from committed state. Returns whether more is left.
Sender = Callable[[ClusterView, Changes], Awaitable[bool]]

_Queued = tuple[Input, asyncio.Future[None] | None]


class Writer:
    def __init__(
        self, store: Store, policy: Policy, *, notify: bool, archive: bool = False
    ) -> None:
        self._store = store
        self._notify = notify
        self._stored = store.load()
        self._cluster = Cluster(policy, Instant(time.time(), 0), codec.decode_core(self._stored))
        self.events = deque(codec.decode_all(Event, self._stored), MAX_EVENTS)
        self.outbox = Outbox(codec.decode_all(Notification, self._stored))
        #: With `archive`, its caller must see to it that an `Archive` takes these.
        self.unarchived = Unarchived(self._cluster, self.events, self._stored) if archive else None
        self.epoch, self.term = store.begin_term()
        self.revision = 0
        #: Why the last commit failed, until one succeeds.
        self.problem = ""
        #: Each is shown every committed step, and must be quick.
        self.watchers: list[Callable[[ClusterView, Changes], None]] = []

        # Every caller waits for its answer, so the inbox holds at most one input for each.
        self._inbox: deque[_Queued] = deque()
        self._latest: dict[tuple[type, str], Input] = {}
        self._wake = asyncio.Event()
        self._lock = asyncio.Lock()
        self._rehearsing = asyncio.Lock()
        self._stepped_at = time.monotonic()

    @property
    def backlog(self) -> int:
        return len(self._inbox)

    @property
    def stored(self) -> Mapping[str, bytes]:
        """Every committed record. It stands still only within `reading`."""
        return self._stored

    @property
    def last_event(self) -> int:
        return self.events[-1].sequence if self.events else 0

    async def apply(self, item: Input) -> None:
        """Returns once the input's effects are durable. Raises `Refused` or `StoreError`."""
        answer = asyncio.get_running_loop().create_future()
        self._inbox.append((receipts.once(item), answer))
        self._wake.set()
        await answer

    def post(self, item: Input) -> None:
        """For an input that is never stored, and so cannot fail."""
        self._inbox.append((item, None))
        self._wake.set()

    def post_latest(self, item: Heartbeat | Progress, *, is_urgent: bool = False) -> None:
        """Queue it for the start of the next step. A later one of its type and node replaces it."""
        self._latest[type(item), item.node] = item
        if is_urgent:
            self._wake.set()

    @contextlib.asynccontextmanager
    async def reading(self) -> AsyncIterator[ClusterView]:
        """The committed state. Await nothing while holding it."""
        async with self._lock:
            yield self._cluster

    async def rehearse(
        self, item: Input, show: Callable[[ClusterView], T]
    ) -> tuple[T, list[Event]]:
        """What the input would do, to a copy. That is made in a thread, since it takes a while."""
        async with self._rehearsing:
            async with self.reading() as live:
                rehearsal = Rehearsal(live, self._stored)
            self.watchers.append(rehearsal.watch)
            try:
                return await asyncio.to_thread(rehearsal.play, item, show)
            finally:
                self.watchers.remove(rehearsal.watch)

    async def run(self, send_owed: Sender) -> None:
        is_more_owed = False
        while True:
            if not (self._inbox or self._cluster.is_in_a_hurry or is_more_owed):
                has_more = self._cluster.has_more_to_do
                await wait_for_event(self._wake, _REST_SECONDS if has_more else _TICK_SECONDS)
            self._wake.clear()
            latest, self._latest = self._latest, {}
            batch: list[_Queued] = [(item, None) for item in latest.values()]
            batch += [self._inbox.popleft() for _ in range(min(len(self._inbox), _MAX_BATCH))]
            async with self._lock:
                changes, refusals = step(self._cluster, [item for item, _ in batch], self._now())
                try:
                    await self._commit(changes)
                    failure = None
                except StoreError as error:
                    self._roll_back(failure := error)
            # Only this loop changes a cluster, so readers need not wait for what follows.
            cluster = self._cluster
            for (_, answer), refusal in zip(batch, refusals, strict=True):
                _settle(answer, refusal or failure)
            if failure:
                while await send_owed(cluster, Changes()):
                    pass
                await asyncio.sleep(_RETRY_SECONDS)
                # Heartbeats queue up meanwhile, so this pause must not make their nodes count as
                # silent.
                self._stepped_at = time.monotonic()
                continue
            for watch in self.watchers:
                watch(cluster, changes)
            if changes.reassigned and not changes.is_urgent and any(a for _, a in batch):
                # Unless a job is waiting for them, a caller's answer leaves before its nodes are
                # told.
                await asyncio.sleep(_ANSWER_SECONDS)
            is_more_owed = await send_owed(cluster, changes)
            await asyncio.sleep(0)

    def _now(self) -> Instant:
        last, self._stepped_at = self._stepped_at, time.monotonic()
        served = min(self._stepped_at - last, _MAX_SERVING_GAP_SECONDS)
        return Instant(time.time(), self._cluster.now.serving + served)

    async def _commit(self, changes: Changes) -> None:
        mail = self.outbox.plan(changes.notices if self._notify else [])
        records = _encode(changes, mail)
        owed = self.unarchived and self.unarchived.plan(changes, records, self._stored)
        if owed:
            records |= owed.records
        if records:
            await self._store.commit(records)
            if self.problem:
                log.info("store_recovered")
                self.problem = ""
        for key, value in records.items():
            if value is None:
                self._stored.pop(key, None)
            else:
                self._stored[key] = value
        self.revision += 1
        self.events.extend(changes.events)
        self.outbox.apply(mail)
        if self.unarchived and owed:
            self.unarchived.apply(owed)
        if mail.dropped:
            log.warning("notifications_dropped", count=len(mail.dropped), cause="outbox full")

    def _roll_back(self, error: StoreError) -> None:
        if not self.problem:
            log.error("store_failed", cause=str(error))
        self.problem = str(error)
        old, records = self._cluster, codec.decode_core(self._stored)
        self._cluster = Cluster(old.policy, old.now, records, old.contacts, old.start, old.groups)
        self._cluster.reassign(self._cluster.nodes)


def _encode(changes: Changes, mail: OutboxChange) -> dict[str, bytes | None]:
    records = codec.encode_changes(changes)
    for notification in mail.added:
        records[codec.key(Notification, notification.sequence)] = codec.encode(notification)
    for sequence in mail.removed + mail.dropped:
        records[codec.key(Notification, sequence)] = None
    return records


def _settle(answer: asyncio.Future[None] | None, error: Exception | None) -> None:
    if answer is None or answer.done():
        return
    if error:
        answer.set_exception(error)
    else:
        answer.set_result(None)
