"""Reading the whole fleet in short turns, so that a swap never waits long for a reader."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from nvl.controller.store.writer import Writer
from nvl.core.state.node import Rack
from nvl.core.state.view import ClusterView

T = TypeVar("T")

#: A swap waits for about ten turns, on its way from one agent to another.
_TURN_SECONDS = 0.0003


async def in_turns(
    writer: Writer, items: Iterable[T], look: Callable[[ClusterView, T], object]
) -> None:
    """Steps happen in between, so what is seen is of no single moment."""
    remaining = iter(items)
    while True:
        async with writer.reading() as cluster:
            ends_at = time.monotonic() + _TURN_SECONDS
            for item in remaining:
                look(cluster, item)
                if time.monotonic() > ends_at:
                    break
            else:
                return
        await asyncio.sleep(0)


async def read_in_turns(
    writer: Writer,
    index: Callable[[ClusterView], Mapping[str, T]],
    look: Callable[[ClusterView, T], object],
) -> None:
    """Each record that the index has at the start, unless it has gone by its turn."""

    def look_up(cluster: ClusterView, key: str) -> None:
        if (record := index(cluster).get(key)) is not None:
            look(cluster, record)

    async with writer.reading() as cluster:
        keys = [*index(cluster)]
    await in_turns(writer, keys, look_up)


async def read_racks(writer: Writer, look: Callable[[ClusterView, Rack], object]) -> None:
    """Once for each name, however many NVLink domains share it."""
    await read_in_turns(
        writer, lambda c: c.racks, lambda c, rack: c.rack(rack.name) is rack and look(c, rack)
    )
