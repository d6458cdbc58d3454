"""Looking at a whole fleet in short turns, so that a swap never waits long behind the reader."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TypeVar

from nvl.controller.store.writer import Writer
from nvl.core.state.view import ClusterView

T = TypeVar("T")

_PER_TURN = 18


async def survey(
    writer: Writer,
    index: Callable[[ClusterView], Mapping[str, T]],
    look: Callable[[ClusterView, T], object],
    per_turn: int = _PER_TURN,
) -> None:
    """Steps happen in between, so what is seen is of no single moment."""
    async with writer.reading() as cluster:
        keys = list(index(cluster))
    for start in range(0, len(keys), per_turn):
        async with writer.reading() as cluster:
            records = index(cluster)
            for key in keys[start : start + per_turn]:
                if key in records:
                    look(cluster, records[key])
        await asyncio.sleep(0)
