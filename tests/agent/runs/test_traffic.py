from array import array

from nvl.agent.runs.traffic import TrafficWatch
from nvl.common.tables import BLIND, MISSING, Table
from nvl.proto.v1 import control_pb2 as pb


class Node:
    def __init__(self):
        self.watch, self.now, self.totals = TrafficWatch(60), 0, {"links": 0, "ports": 0}

    def send(self, seconds, links, ports):
        """Each is bytes a second, or what its counter shows instead. Returns the seconds idle."""
        for _ in range(seconds // 5):
            self.now += 5
            tables = {}
            for kind, rate in (("links", links), ("ports", ports)):
                self.totals[kind] += 0 if rate >= BLIND else int(5 * rate)
                values = array("Q", [rate if rate >= BLIND else self.totals[kind]])
                tables[kind] = Table(("0",), ("tx_bytes",), values, self.now)
            self.progress = pb.Progress()
            self.watch.describe(tables, self.now, self.progress)
        return self.progress.idle_seconds if self.progress.HasField("idle_seconds") else None


def test_only_usual_traffic_can_collapse():
    node = Node()
    assert node.send(1000, 0, 1e5) is None
    assert node.send(30, 1e11, 1e10) is None
    assert node.send(1000, 0, 0) is None
    assert node.send(60, 1e11, 1e10) == 0
    assert node.send(100, 1e8, 1e5) == 100


def test_either_network_is_a_sign_of_work_and_pauses_are_remembered():
    node = Node()
    node.send(100, 1e11, 1e10)
    assert node.send(500, 0, 1e9) == node.send(500, 1e10, 0) == 0
    assert node.send(40, 0, 0) == 40
    assert node.send(5, 1e11, 0) == 0
    assert node.progress.longest_idle_seconds == 45


def test_a_counter_that_cannot_be_read_is_not_a_quiet_one():
    node = Node()
    node.send(100, 1e11, 1e10)
    assert node.send(500, MISSING, 0) is None
    assert node.send(500, 0, BLIND) is None
    assert node.send(30, 0, 0) < 30

    never_had_any = Node()
    never_had_any.send(100, MISSING, 1e10)
    assert never_had_any.send(30, MISSING, 0) == 30


def test_a_run_that_has_shown_no_usual_traffic_is_quiet_only_while_its_counters_can_be_read():
    node = Node()
    node.send(30, 1e11, 0)
    node.send(100, 0, 0)
    assert node.progress.quiet_seconds == 100
    node.send(100, MISSING, 0)
    assert not node.progress.HasField("quiet_seconds")
    node.send(100, 1e11, 0)
    assert not node.progress.HasField("quiet_seconds")


def test_the_load_is_that_of_the_slowest_gpu_and_the_slowest_active_port():
    watch, progress = TrafficWatch(60), pb.Progress()
    of_gpus = ("clock_mhz", "power_milliwatts", "utilization_percent", "clock_events")
    gpus = array("Q", [1900, 900_000, MISSING, 4, 1300, 700_000, MISSING, 0x20])
    for now in (1, 2):
        ports = array("Q", [4, 50, 10 * now, 4, 25, 10 * now, 1, 10, 0])
        tables = {
            "gpus": Table(("0", "1"), of_gpus, gpus, now),
            "ports": Table(
                ("a", "b", "c"), ("state", "rate_bytes_per_second", "tx_bytes"), ports, now
            ),
        }
        watch.describe(tables, now, progress)
    gpu_load = {"clock_mhz": 1300, "power_watts": 800, "is_throttled": True}
    port_load = {"bytes_per_second": 20, "port_capacity": 50, "port_utilization": 0.4}
    assert progress.load == pb.Load(**gpu_load, **port_load)
