"""Answering a long list in pages, and in short turns between which steps go on."""

import asyncio
import bisect
from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

from nvl.controller.store.writer import Writer
from nvl.core.state.view import ClusterView

T = TypeVar("T")

_PAGE_BYTES = 1 << 20


class PagedRequest(Protocol):
    page_token: str

    def HasField(self, field_name: Literal["page_token"], /) -> bool: ...


async def fill_page(
    writer: Writer,
    request: PagedRequest,
    placed: dict[str, T],
    add: Callable[[ClusterView, T], int],
    per_turn: int = 18,
) -> str:
    """Add a page's items, in the order of their keys. `add` returns the bytes that one took.

    Returns the next page's token. That is the last key that was sent, so a change between pages
    repeats and skips nothing.
    """
    keys, size = sorted(placed), 0
    for start in range(bisect.bisect_right(keys, request.page_token), len(keys), per_turn):
        async with writer.reading() as cluster:
            for key in keys[start : start + per_turn]:
                size += add(cluster, placed[key])
                if size >= _PAGE_BYTES and request.HasField("page_token"):
                    return "" if key == keys[-1] else key
        # A swap may be waiting.
        await asyncio.sleep(0)
    return ""
