import asyncio
import time

PATIENCE_SECONDS = 60


def until(look, seconds=PATIENCE_SECONDS):
    """Returns the first true thing that `look` returns."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"still {found!r} after {seconds} s"
        time.sleep(0.05)
    return found


async def eventually(look):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (found := look()):
            await asyncio.sleep(0.01)
    return found
