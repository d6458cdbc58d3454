"""Turning a facility's messages into inputs. Nothing else that arrives over MQTT has any effect."""

import asyncio
import json
import time
from collections.abc import Mapping

import structlog

from nvl.common.text import shorten
from nvl.controller.config.mqtt import RACK, SignalConfig, word
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import FacilitySignal, Refused

log = structlog.get_logger()

MAX_PAYLOAD_BYTES = 16384
_LOG_SECONDS = 10


def is_on(signal: SignalConfig, payload: bytes) -> bool:
    """Raises ValueError unless the payload is plainly one or the other."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"it is over {MAX_PAYLOAD_BYTES:,} bytes")
    text = payload.decode("utf-8-sig", "replace")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    if isinstance(value, dict):
        if signal.field not in value:
            raise ValueError(f"it has no field {signal.field!r}")
        value = value[signal.field]
    if isinstance(value, list | dict) or word(value) not in (*signal.on, *signal.off):
        raise ValueError(f"it says none of {', '.join((*signal.on, *signal.off))}")
    return word(value) in signal.on


class Signals:
    def __init__(self, signals: Mapping[str, SignalConfig], writer: Writer) -> None:
        self._signals, self._writer = signals, writer
        self.filters = sorted({signal.topic.replace(RACK, "+") for signal in signals.values()})
        self.ignored = 0
        self._logged_at = float("-inf")

    async def take(self, topic: str, payload: bytes) -> None:
        for name, signal in self._signals.items():
            if racks := signal.racks_of(topic):
                try:
                    state = is_on(signal, payload)
                except ValueError as error:
                    self._ignore(topic, error)
                    continue
                evidence = shorten(f"{topic}: {payload[:300].decode(errors='replace')}", 300)
                # Together, so that no job moves from one of these racks to another.
                items = (FacilitySignal(name, rack, state, evidence) for rack in racks)
                await asyncio.gather(*(self._put(topic, item) for item in items))

    async def _put(self, topic: str, item: FacilitySignal) -> None:
        """Keeps trying while the store is unwritable. The writer paces the attempts."""
        while True:
            try:
                await self._writer.apply(item)
            except StoreError:
                continue
            except Refused as refusal:
                self._ignore(topic, refusal)
            return

    def _ignore(self, topic: str, cause: Exception) -> None:
        self.ignored += 1
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("mqtt_ignored", topic=topic[:300], cause=str(cause), so_far=self.ignored)
