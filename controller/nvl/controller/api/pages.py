"""Answering a long list in pages, and in short turns between which steps go on."""

import bisect
from collections.abc import Callable
from itertools import takewhile
from typing import Literal, Protocol, TypeVar

from nvl.controller.store.paced_reads import in_turns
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
) -> str:
    """Add a page's items, in the order of their keys. `add` returns the bytes that one took.

    Returns the next page's token. That is the last key that was sent, so a change between pages
    repeats and skips nothing.
    """
    keys, size, last = sorted(placed), 0, ""

    def has_room(_: str) -> bool:
        return size < _PAGE_BYTES or not request.HasField("page_token")

    def look(cluster: ClusterView, key: str) -> None:
        nonlocal size, last
        size, last = size + add(cluster, placed[key]), key

    later = keys[bisect.bisect_right(keys, request.page_token) :]
    await in_turns(writer, takewhile(has_room, later), look)
    return last if later and last != later[-1] else ""
