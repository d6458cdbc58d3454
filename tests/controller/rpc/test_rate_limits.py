"""Shedding counters when the loop is late."""

import asyncio
import time

import pytest

from nvl.controller.rpc.rate_limits import Overload


@pytest.mark.parametrize(("samples", "is_shed"), [(1000, True), (1, False)])
async def test_a_late_loop_sheds_a_share_of_many_samples_and_none_of_a_few(samples, is_shed):
    overload, answers = Overload(), []
    watching = asyncio.create_task(overload.watch())
    for _ in range(12):
        await asyncio.sleep(0)
        answers += [overload.must_shed() for _ in range(samples)]
        time.sleep(0.25)
    watching.cancel()
    assert any(answers) == is_shed
    assert sum(answers) < len(answers) / 2
