"""IMEX's list of nodes, its restarts and its state, with stand-ins for its commands."""

import asyncio
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent.agent import Agent
from nvl.agent.config import AgentConfig, ImexConfig
from nvl.agent.gpus.readings import GpuIdentity, GpuReading, NvmlReading
from nvl.agent.health.monitor import Machine
from nvl.agent.imex import node_list
from nvl.agent.imex.daemon import Imex
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.common.config import check_config
from nvl.common.identity import Identity, Role
from nvl.pki.authority import Authority, tls_table
from nvl.proto.v1.control_pb2 import Assignment, RackPeers

RACK = [f"10.0.0.{n}" for n in range(1, 19)]


def wanted(listed, addresses, removed=()):
    rack = RackPeers(addresses=addresses, removed=removed)
    return node_list.wanted({entry: {entry} for entry in listed}, rack)


@given(st.permutations(RACK), st.sets(st.sampled_from(RACK), max_size=17))
def test_a_sites_list_is_untouched_while_agents_join(listed, joined):
    assert wanted(listed, sorted(joined)) == listed


def test_the_list_shrinks_only_by_removal():
    assert wanted(RACK, RACK[:3], [RACK[9]]) == RACK[:9] + RACK[10:]
    assert wanted(RACK, RACK[:3], [RACK[0]]) == RACK


@given(st.integers(1, 17), st.permutations(RACK), st.sets(st.integers(1, 17)))
def test_agents_that_hear_of_nodes_at_different_times_agree(size, order, moments):
    joined = [node for node in order if node != RACK[0]]
    lists = []
    for heard in (sorted(moments), []):
        listed = RACK[:size][::-1]
        for count in (*heard, 17):
            listed = wanted(listed, joined[:count])
        lists.append(listed)
    assert lists == [RACK] * 2


async def test_a_node_that_is_listed_by_name_is_not_listed_twice():
    listed = await node_list.addresses_of(["localhost", "no..name", "10.0.0.3"])
    rack = RackPeers(addresses=["127.0.0.1", "10.0.0.2"])
    assert node_list.wanted(listed, rack) == list(listed)


class Node:
    def __init__(self, folder):
        self.folder, self.is_idle = folder, True
        self.list, self.status = folder / "nodes.cfg", folder / "status"
        self.status.write_text("READY\n")
        self.ctl = folder / "nvidia-imex-ctl"
        self.ctl.write_text(f"#!/bin/sh\ncd '{folder}'; echo >> checks; cat status\n")
        self.ctl.chmod(0o755)
        self.table = {
            "check_seconds": 0.1,
            "status_command": [str(self.ctl)],
            "restart_command": ["sh", "-c", f"echo >> '{folder}/restarts'"],
        }

    def start(self, **settings):
        async def is_idle():
            return self.is_idle

        config = check_config(
            self.table | settings, ImexConfig, source="agent.toml", folder=self.folder
        )
        self.imex = Imex(config, is_idle, lambda: None)
        self.is_running = lambda: self.imex.is_running
        self.task = asyncio.create_task(self.imex.run())

    def count(self, name):
        return (self.folder / name).stat().st_size if (self.folder / name).exists() else 0

    async def checked(self):
        """Until a whole round has begun and ended."""
        due = self.count("checks") + 2
        async with asyncio.timeout(30):
            while self.count("checks") < due:
                await asyncio.sleep(0.02)

    async def state(self):
        await self.checked()
        return node_list.parse(self.list.read_text()), self.count("restarts")


@pytest.fixture
async def node(tmp_path):
    yield (node := Node(tmp_path))
    # With nothing left to run, no command outlives the loop.
    node.ctl.unlink()
    async with asyncio.timeout(30):
        while node.is_running() is not False:
            await asyncio.sleep(0.02)
    node.task.cancel()
    await asyncio.gather(node.task, return_exceptions=True)


async def test_the_first_agents_to_join_change_nothing(node):
    node.list.write_bytes(
        saved := "\ufeff# rack 1\r\n\r\n{}\r\n".format("\r\n".join(RACK)).encode()
    )
    node.start(nodes_file="nodes.cfg")
    node.imex.assign(RackPeers(addresses=RACK[:3]))
    assert await node.state() == (RACK, 0)
    assert node.list.read_bytes() == saved


@pytest.mark.parametrize("settings", [{}, {"nodes": RACK[1:]}])
async def test_imex_restarts_only_while_no_gpu_of_the_rack_is_in_use(node, settings):
    node.list.write_text("\n".join(RACK))
    node.start(nodes_file="nodes.cfg", **settings)
    assert await node.state() == (RACK, 0)
    node.imex.assign(RackPeers(addresses=RACK[1:3], removed=RACK[:1], is_busy=True))
    assert await node.state() == (RACK, 0)
    node.is_idle = False
    node.imex.assign(RackPeers(addresses=RACK[1:3], removed=RACK[:1]))
    assert await node.state() == (RACK, 0)
    node.is_idle = True
    assert await node.state() == (RACK[1:], 1)


async def test_a_first_list_is_written_at_once_and_its_restart_waits(node):
    node.start(nodes_file="nodes.cfg")
    node.imex.assign(RackPeers(addresses=RACK, is_busy=True))
    assert await node.state() == (RACK, 0)
    node.imex.assign(RackPeers(addresses=RACK))
    assert await node.state() == (RACK, 1)


async def test_the_daemon_is_watched_even_where_it_is_not_expected(node):
    node.start()
    for status, is_running in (("READY", True), ("NOT READY", False), ("READY", True)):
        node.status.write_text(status)
        await node.checked()
        await node.checked()
        assert (node.imex.is_running, node.imex.problem) == (is_running, "")


class Gpus:
    users = (1,)

    async def read(self):
        return NvmlReading(time.monotonic(), "580", [GpuReading(GpuIdentity(0), users=self.users)])

    async def close(self):
        pass


async def test_an_agent_tells_of_a_strangers_process_and_waits_for_it(node, tmp_path):
    Authority.create(tmp_path).issue(Identity(Role.AGENT, "n1"), tmp_path / "tls", days=1)
    os.mkfifo(tmp_path / "kmsg")
    (tmp_path / "state").mkdir()
    node.list.write_text("\n".join(RACK))
    table = {"controller": "127.0.0.1", "node": "n1", "state_dir": "state", "tls": tls_table("tls")}
    table |= {"gpus": {"kernel_log": "kmsg"}, "imex": node.table | {"nodes_file": "nodes.cfg"}}
    config, gpus = check_config(table, AgentConfig, source="agent.toml", folder=tmp_path), Gpus()
    agent = Agent(config, Machine("boot", gpus, SysfsFolder(tmp_path)))
    assignment = Assignment(
        stamp={"revision": 1}, rack={"addresses": RACK[1:], "removed": RACK[:1]}
    )
    agent.assign(assignment)
    node.is_running = lambda: agent.report().imex_running
    node.task = asyncio.create_task(agent.run())
    assert await node.state() == (RACK, 0)
    assert (agent.report().gpus_in_use, agent.report().imex_running) == (True, True)
    agent.lose_controller()
    gpus.users = ()
    assert await node.state() == (RACK, 0)
    assignment.stamp.revision = 2
    agent.assign(assignment)
    assert await node.state() == (RACK[1:], 1)
    assert not agent.report().gpus_in_use
