"""Collecting garbage in pauses too short for a swap to notice.

Left alone, Python looks at all that thousands of streams have lately made in one go, which takes a
tenth of a second.
"""

import asyncio
import gc
import sys
from collections import deque
from typing import NoReturn

_YOUNG_SECONDS = 0.1
_LOOK_SECONDS, _LOOKS = 60, 5
_MOST_GROWTH = 1.5
_NEVER = 2**31 - 1


async def collect_young() -> NoReturn:
    gc.set_threshold(2000, 2, _NEVER)
    while True:
        await asyncio.sleep(_YOUNG_SECONDS)
        gc.collect(1)


async def collect_old() -> NoReturn:
    """That is a long pause, and seldom finds anything. So it waits for a heap that stays larger."""
    least, sizes = sys.maxsize, deque[int](maxlen=_LOOKS)
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        sizes.append(sys.getallocatedblocks())
        if len(sizes) == _LOOKS and min(sizes) > _MOST_GROWTH * least:
            gc.collect()
            least = sys.getallocatedblocks()
            sizes.clear()
        elif len(sizes) == _LOOKS:
            least = min(least, *sizes)
