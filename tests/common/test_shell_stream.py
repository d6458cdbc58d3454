"""Pipes deliver every byte in order, and one that is stuck holds a window and delays no other."""

import asyncio
import io
import random

from hypothesis import given
from hypothesis import strategies as st

from nvl.common.service import run_together
from nvl.common.shell_stream import ShellStream
from nvl.proto.v1.shells_pb2 import ShellPlan


class Wire:
    """One end of a call."""

    def __init__(self, inbox, outbox):
        self._inbox, self.write = inbox, outbox.put

    async def __aiter__(self):
        while True:
            yield await self._inbox.get()


def reader(source, chance):
    async def read(most):
        return source.read(chance.randint(1, most))

    return read


async def play(sizes, chance):
    there, back, plan = asyncio.Queue(1), asyncio.Queue(1), ShellPlan(port=1)
    ends = ShellStream(Wire(back, there), plan), ShellStream(Wire(there, back), plan)
    stuck = [end.add_pipe(99) for end in ends]
    plenty = io.BytesIO(bytes(2 * ends[0].window_bytes))

    async def pass_on(sender, receiver, size):
        data, sink = chance.randbytes(size), io.BytesIO()

        async def write(data):
            for _ in range(chance.randrange(20)):
                await asyncio.sleep(0)
            sink.write(data)

        sending = sender.send_from(reader(io.BytesIO(data), chance))
        await asyncio.gather(sending, receiver.deliver_to(write))
        assert sink.getvalue() == data

    async def pass_all():
        transfers = []
        for number, (out, home) in enumerate(sizes):
            near, far = (end.add_pipe(number) for end in ends)
            transfers += [pass_on(near, far, out), pass_on(far, near, home)]
        await asyncio.gather(*transfers)
        while plenty.tell() < ends[0].window_bytes:
            await asyncio.sleep(0)
        return True

    done = asyncio.create_task(pass_all())
    await run_together(
        asyncio.wait([done]),
        stuck[0].send_from(reader(plenty, chance)),
        *(end.keep_sending() for end in ends),
        *(asyncio.wait_for(anext(end.messages()), 60) for end in ends),
    )
    assert done.result()
    assert plenty.tell() == ends[0].window_bytes


SIZES = st.integers(0, 600_000) | st.sampled_from([64 << 10, 256 << 10])


@given(st.lists(st.tuples(SIZES, SIZES), max_size=3), st.integers())
def test_pipes_keep_their_bytes_and_their_windows(sizes, seed):
    asyncio.run(play(sizes, random.Random(seed)))
