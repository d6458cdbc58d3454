"""Telemetry workers, and agents that flood, come from another release or have the wrong time."""

import contextlib
import itertools
import queue
import time

import psutil

from nvl.common.identity import Role
from nvl.controller.agents.relay import TelemetryWorkers
from nvl.proto.v1 import control_pb2 as pb
from nvl.proto.v1 import telemetry_pb2
from tests.e2e.test_access import METHODS, channel_as
from tests.support.free_ports import free_port
from tests.support.lab import XID_79
from tests.support.services import service, write_config
from tests.support.waiting import until


def test_a_cause_that_spans_workers_is_named_once_and_outlasts_them(start_lab):
    lab = start_lab(2, **{"scale_out.fire_after_seconds": 3})
    leader = lab.cluster.client_config.controller
    with contextlib.ExitStack() as stack:
        workers = []
        # Which worker a rack goes to follows from their addresses.
        addresses = (f"127.0.0.1:{free_port()}" for _ in itertools.count())
        for address in one_for_each_rack(lab, addresses):
            keys = {"controller": leader, "listen": address, "address": address}
            config = write_config(lab.folder / "pki", "controller", **keys)
            workers.append(stack.enter_context(service("nvl-telemetry", config))[0])
        until(lambda: min(map(agents_of, workers)) >= 18)
        assert len(lab.status()["telemetry_workers"]) == 2
        lab.inject("r[001-002]-n[01-18]", "--nic-stall", "0.4", "--nic", "mlx5_2")
        until(lambda: lab.firing() == [("ScaleOutCongestion", "2")])
        until(lambda: lab.json("node", "show", "r002-n01")["link_readings"])
    until(lambda: not lab.status()["telemetry_workers"])
    lab.inject("r001-n05", "--nic-loss", "0.01", "--nic", "mlx5_0")
    until(lambda: len(lab.firing()) == 2)
    assert ("ScaleOutCongestion", "2") in lab.firing()


def one_for_each_rack(lab, addresses):
    racks = [rack["id"] for rack in lab.json("topology")["racks"]]
    for pair in itertools.pairwise(addresses):
        (workers := TelemetryWorkers()).streams.update(pair)
        if len({*map(workers.address_for, racks)}) == 2:
            return pair
    raise AssertionError


def agents_of(worker):
    connections = psutil.Process(worker.pid).net_connections()
    (port,) = {each.laddr.port for each in connections if each.status == "LISTEN"}
    return sum(each.status == "ESTABLISHED" and each.laddr.port == port for each in connections)


def greeting(node, version, **fields):
    hello = pb.Hello(node=node, address="127.0.0.1", version=version)
    return pb.AgentMessage(report=pb.Report(hello=hello, boot_id="boot"), **fields)


def test_an_agent_that_floods_is_slowed_and_counted_and_holds_up_no_swap(lab):
    lab.run_job("run", 2, "--spares", "1")
    with channel_as(lab, Role.AGENT, "loud") as loud:
        reports = (
            pb.AgentMessage(report=pb.Report(boot_id=f"boot-{n}")).SerializeToString()
            for n in itertools.count()
        )
        first = [greeting("loud", "").SerializeToString()]
        began = time.monotonic()
        call = loud.stream_stream(METHODS["Attach"])(itertools.chain(first, reports))
        answer = loud.stream_unary(METHODS["Publish"])(itertools.repeat(b""), timeout=60)
        assert telemetry_pb2.PublishResponse.FromString(answer).pause_seconds >= 15
        # Each of these streams is well within a burst. Together they are not.
        publish = loud.stream_unary(METHODS["Publish"])
        until(lambda: publish(iter([b""] * 50), timeout=60))
        lab.inject("r001-n01", "--kmsg", XID_79)
        lab.await_starts("run", 2, 2)
        until(lambda: len(lab.json("events", "--node", "loud")) > 200)
        assert len(lab.json("events", "--node", "loud")) <= 205 + 20 * (time.monotonic() - began)
        assert call.is_active()
    assert lab.status()["telemetry_shed"] == 2
    # Or the next test would find its empty version too.
    until(lambda: not lab.node("loud")["connected"])


def test_agents_of_other_releases_and_times_are_served_and_named(lab):
    # Field 1000 of the message and of its report, which only a later release could know.
    unknown = b"\xc2\x3e\x03new"
    later = greeting("later", "9.0.0", sent_at=time.time() + 5 * 3600).SerializeToString()
    later += unknown + b"\x0a\x06" + unknown
    with contextlib.ExitStack() as stack:
        for name, message in (
            ("later", later),
            ("earlier", greeting("earlier", "0.0.1").SerializeToString()),
        ):
            (outbox := queue.SimpleQueue()).put(message)
            outbox.put(unknown)
            stack.callback(outbox.put, None)
            channel = stack.enter_context(channel_as(lab, Role.AGENT, name))
            call = channel.stream_stream(METHODS["Attach"])(iter(outbox.get, None), timeout=60)
            assert pb.ControllerMessage.FromString(next(call)).assignment.stamp.epoch
            stack.callback(call.cancel)
        found = {each["check"]: each["detail"] for each in lab.json("doctor", expect=1)}
    assert found["versions"].startswith("later: 9.0.0")
    assert found["clocks"].startswith(("later: up to 5h", "later: up to 4h59m"))
