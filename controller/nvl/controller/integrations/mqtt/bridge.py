"""The MQTT bridge: stays connected to the broker, publishes to it, and takes facility signals.

Alerts wait for it in the outbox and events in the writer's own history, so both are bounded and
survive a restart. State needs no buffer: all of it is sent afresh on each connection.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import time
from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import aiomqtt
import structlog

from nvl.common.files import replace_file
from nvl.common.service import run_together, wait_for_event
from nvl.controller.config.mqtt import MqttConfig
from nvl.controller.config.receivers import MQTT
from nvl.controller.integrations.metrics.page import Metric, Page
from nvl.controller.integrations.mqtt import messages
from nvl.controller.integrations.mqtt.messages import Message
from nvl.controller.integrations.mqtt.signals import MAX_PAYLOAD_BYTES, Signals
from nvl.controller.store.writer import Writer

log = structlog.get_logger()

T = TypeVar("T")

_CURSOR_FILE = "mqtt-cursor"
_WINDOW = 20
_MAX_INCOMING = 20_000
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 5
_LOOK_SECONDS = 0.2
# A change that logs no event, such as an agent's reconnecting, shows within this time.
_SURVEY_SECONDS = 5
_STATE = ("nodes/", "racks/")
# The library would log each failure again, in a format of its own.
_UNHEARD = logging.Logger(__name__, logging.CRITICAL)

IGNORED = Metric("nvl_mqtt_ignored_messages_total", "Signals with a bad payload or unknown rack.")
WAITING = Metric("nvl_mqtt_unpublished_events", "Events that wait for the broker.")
LOST = Metric("nvl_mqtt_dropped_events_total", "Events that left the history unpublished.")


class Bridge:
    def __init__(
        self, config: MqttConfig, writer: Writer, state_dir: Path, *, has_peers: bool
    ) -> None:
        """With `has_peers`, another controller may have led before this one."""
        self._config, self._writer = config, writer
        self._password, self._tls = config.password(), config.ssl_context()
        self._signals = Signals(config.signals, writer)
        self._alerts = writer.outbox.queues[MQTT]
        self._cursor_file = state_dir / _CURSOR_FILE
        #: The sequence of the last event published.
        self._cursor = self._stored_cursor(has_peers=has_peers)
        self._lost = 0
        #: By topic, what the broker retains. None is for what it had before this connection.
        self._retained: dict[str, str | None] = {}
        # Outlasts a connection, so that losing the broker loses no signal that has arrived.
        self._heard = asyncio.Queue[tuple[str, bytes]](_MAX_INCOMING)
        self._wait_seconds = _FIRST_WAIT_SECONDS
        self.problem = ""

    def describe(self, page: Page) -> None:
        page.add(IGNORED, self._signals.ignored)
        page.add(WAITING, min(self._writer.last_event - self._cursor, len(self._writer.events)))
        page.add(LOST, self._lost)

    async def run(self) -> None:
        await self._store_cursor()
        await run_together(self._stay_connected(), self._take_signals())

    async def _take_signals(self) -> None:
        while True:
            await self._signals.take(*await self._heard.get())
            await asyncio.sleep(0)

    async def _stay_connected(self) -> None:
        while True:
            try:
                async with self._client() as client:
                    await self._use_connection(client)
            except (aiomqtt.MqttError, OSError) as error:
                _stop_if_cancelled()
                problem = f"the MQTT broker {self._config.url} is failing: {error}"
                if problem != self.problem:
                    log.warning("mqtt_failed", broker=self._config.url, cause=str(error))
                self.problem = problem
            await asyncio.sleep(self._wait_seconds * random.uniform(0.5, 1))
            self._wait_seconds = min(2 * self._wait_seconds, _LONGEST_WAIT_SECONDS)

    def _client(self) -> aiomqtt.Client:
        config, broker = self._config, urlsplit(self._config.url)
        return aiomqtt.Client(
            str(broker.hostname),
            broker.port or 0,
            username=config.username,
            password=self._password,
            identifier=config.client_id or f"{config.prefix.replace('/', '-')}-controller",
            will=aiomqtt.Will(f"{config.prefix}/status", "offline", qos=1, retain=True),
            keepalive=config.keepalive_seconds,
            tls_context=self._tls,
            max_queued_incoming_messages=_MAX_INCOMING,
            logger=_UNHEARD,
        )

    async def _use_connection(self, client: aiomqtt.Client) -> None:
        _stop_if_cancelled()
        self._retained = {}
        try:
            await run_together(self._listen(client), self._subscribe_and_publish(client))
        except (asyncio.CancelledError, aiomqtt.MqttError):
            # The broker drops the will of a client that leaves in good order.
            with contextlib.suppress(aiomqtt.MqttError):
                status = f"{self._config.prefix}/status"
                await client.publish(status, "offline", qos=1, retain=True, timeout=1)
            raise

    async def _listen(self, client: aiomqtt.Client) -> None:
        prefix = f"{self._config.prefix}/"
        ours = tuple(prefix + kind for kind in _STATE)
        async for message in client.messages:
            topic = message.topic.value
            if not topic.startswith(ours):
                await self._heard.put((topic, message.payload[: MAX_PAYLOAD_BYTES + 1]))
            elif message.retain:
                self._retained.setdefault(topic.removeprefix(prefix), None)

    async def _subscribe_and_publish(self, client: aiomqtt.Client) -> None:
        refused = []
        for topic in self._signals.filters:
            (answer,) = await _all([client.subscribe(topic, qos=1)])
            refused += [topic for code in answer if getattr(code, "is_failure", False)]
        # A moment's subscription shows what is still retained of nodes and racks that have gone.
        ours = [f"{self._config.prefix}/{kind}+" for kind in _STATE]
        await _all([client.subscribe([(topic, 0) for topic in ours])])
        await _all([client.unsubscribe(ours)])
        await self._publish_state(client)
        await self._publish(client, [Message("status", "online")], retain=True)
        self._wait_seconds = _FIRST_WAIT_SECONDS
        self.problem = f"the MQTT broker refuses to let us hear {refused[0]}" if refused else ""
        log.info("mqtt_connected", broker=self._config.url)
        await run_together(self._publish_news(client), self._follow_state(client))

    async def _publish_news(self, client: aiomqtt.Client) -> None:
        while True:
            alerts, history = self._alerts.oldest(_WINDOW), self._writer.events
            unsent = self._writer.last_event - self._cursor
            first = max(0, len(history) - unsent)
            events = list(itertools.islice(history, first, first + _WINDOW)) if unsent else []
            if not (alerts or events):
                await wait_for_event(self._alerts.arrived, _LOOK_SECONDS)
                continue
            await self._publish(
                client, [*map(messages.alert, alerts), *map(messages.event, events)]
            )
            self._alerts.finish(alerts)
            if events:
                if lost := events[0].sequence - self._cursor - 1:
                    self._lost += lost
                    log.warning("mqtt_events_dropped", count=lost)
                self._cursor = events[-1].sequence
                await self._store_cursor()

    async def _follow_state(self, client: aiomqtt.Client) -> None:
        seen, due = 0, 0.0
        while True:
            if seen != self._writer.last_event or time.monotonic() > due:
                seen, began = self._writer.last_event, time.monotonic()
                await self._publish_state(client)
                due = time.monotonic() + _SURVEY_SECONDS
                # A large fleet takes longer to look at, and so is looked at less often.
                await asyncio.sleep(min(10 * (time.monotonic() - began), _SURVEY_SECONDS))
            await asyncio.sleep(_LOOK_SECONDS)

    async def _publish_state(self, client: aiomqtt.Client) -> None:
        wanted = await messages.state(self._writer)
        changes = [Message(t, body) for t, body in wanted.items() if self._retained.get(t) != body]
        changes += [Message(topic, "") for topic in self._retained.keys() - wanted.keys()]
        self._retained = {**wanted}
        for start in range(0, len(changes), _WINDOW):
            await self._publish(client, changes[start : start + _WINDOW], retain=True)

    async def _publish(
        self, client: aiomqtt.Client, batch: list[Message], *, retain: bool = False
    ) -> None:
        prefix = self._config.prefix
        await _all(client.publish(f"{prefix}/{m.topic}", m.payload, 1, retain) for m in batch)

    def _stored_cursor(self, *, has_peers: bool) -> int:
        # There is no telling how far another leader got, so events are repeated and not skipped.
        before_all = self._writer.last_event - len(self._writer.events)
        with contextlib.suppress(OSError, ValueError):
            epoch, sequence = map(int, self._cursor_file.read_text().split())
            if epoch == self._writer.epoch and 0 <= sequence <= self._writer.last_event:
                return max(sequence, before_all) if has_peers else sequence
        return before_all if has_peers else self._writer.last_event

    async def _store_cursor(self) -> None:
        """One that lags only makes a later controller repeat some events."""
        text = f"{self._writer.epoch} {self._cursor}\n"
        with contextlib.suppress(OSError):
            await asyncio.to_thread(replace_file, self._cursor_file, text.encode())


# aiomqtt waits with asyncio.wait_for, which in Python 3.11 swallows a cancellation that comes
# together with the answer. asyncio.gather passes it on regardless.


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    return await asyncio.gather(*calls)


def _stop_if_cancelled() -> None:
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
