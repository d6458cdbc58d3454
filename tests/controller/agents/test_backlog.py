"""Assignments wait for their turn, but never for long."""

import asyncio
import contextlib

import pytest

from nvl.controller.agents.backlog import Backlog
from nvl.controller.store.interface import StoreError
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import Pause
from nvl.core.state.policy import Policy
from nvl.core.state.records import Changes
from tests.support.waiting import eventually

FLEET = [f"n{number}" for number in range(2304)]


def owing_all():
    (backlog := Backlog()).add(Changes(reassigned=dict.fromkeys(FLEET)))
    return backlog


def test_a_swap_goes_ahead_of_what_a_whole_fleet_is_owed():
    backlog = owing_all()
    assert backlog.take(len(FLEET), 0) == FLEET[:32]
    backlog.add(Changes(reassigned=dict.fromkeys(["n900", "n7"]), is_urgent=True))
    assert backlog.take(len(FLEET), 0)[:3] == ["n900", "n7", "n32"]


@pytest.mark.parametrize("turn_seconds", [0.001, 0.04, 0.5, 5])
def test_a_fleet_is_told_in_two_seconds_however_slowly_turns_come(turn_seconds):
    backlog, told, now = owing_all(), [], 0
    while backlog:
        assert now <= 2 + turn_seconds
        told += backlog.take(len(FLEET), now)
        now += turn_seconds
    assert told == FLEET


class FullStore(SqliteStore):
    async def commit(self, _):
        raise StoreError("the disk is full")


async def test_what_is_owed_goes_out_while_commits_fail(tmp_path):
    backlog = owing_all()

    async def send_owed(*_):
        backlog.take(len(FLEET), 0)
        return bool(backlog)

    async def keep_asking():
        while True:
            with pytest.raises(StoreError):
                await writer.apply(Pause("", "sam"))

    with contextlib.closing(FullStore(tmp_path / "store")) as store:
        writer = Writer(store, Policy(), notify=False)
        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(keep_asking()), group.create_task(writer.run(send_owed))
            await eventually(lambda: not backlog)
            for task in tasks:
                task.cancel()
