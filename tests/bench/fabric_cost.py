"""What detection costs beside the decoding of the same counters, and how that grows with the fleet.

Alone: python -m tests.bench.fabric_cost.
"""

import gc
import statistics
import time
import tracemalloc
from typing import NamedTuple

from nvl.common.tables import pack, unpack
from nvl.proto.v1 import telemetry_pb2
from tests.support.scale_out_detector import Fabric, racks
from tests.support.scale_out_traffic import Workload

#: In each, every node reports once and the detector judges five times.
ROUND_SECONDS = 5


class Cost(NamedTuple):
    """For one round."""

    decode_seconds: float
    detect_seconds: float
    causes: int


class Fleet:
    def __init__(self, count, *, has_faults):
        self._fabric = fabric = Fabric(*racks(count))
        self._workload, self._has_faults = Workload(fabric), has_faults
        self._tables = {}
        self._nic = fabric.where(node="r001-n03", nic="mlx5_1")
        self._leaf, self._rail = fabric.where(leaf="r002-leaf0"), fabric.where(rail=2)

    def _second(self):
        """The wire form of what arrives. Errors are too rare here to make agents send early."""
        fabric = self._fabric
        self._workload.prepare()
        fabric.per_packet.clear()
        del fabric.per_second["symbol_error"]
        if self._has_faults:
            for column in ("port_rcv_errors", "packet_seq_err"):
                fabric.per_packet[column] = 0.0003 * self._nic + 0.001 * self._leaf
            fabric.per_second["stalled_microseconds"][self._rail] = 0.4e6
        return [
            (
                node,
                telemetry_pb2.Sample(ports=pack(table, self._tables.get(node))).SerializeToString(),
            )
            for node, table in fabric.step()
        ]

    def round(self):
        decode = detect = 0
        detector, tables = self._fabric.detector, self._tables
        for _ in range(ROUND_SECONDS):
            messages = self._second()
            gc.disable()
            began = time.process_time()
            for node, message in messages:
                tables[node] = unpack(
                    telemetry_pb2.Sample.FromString(message).ports, tables.get(node)
                )
            decoded = time.process_time()
            for node, _ in messages:
                detector.observe(node, tables[node])
            causes = detector.judge(self._fabric.now)
            decode, detect = decode + decoded - began, detect + time.process_time() - decoded
            gc.enable()
        return Cost(decode, detect, len(causes))


def measure(counts, *, has_faults, rounds=12):
    """Each fleet's median round, once the faults are found. They take turns, to share any noise."""
    fleets = [Fleet(count, has_faults=has_faults) for count in counts]
    turns = [[fleet.round() for fleet in fleets] for _ in range(5 + rounds)][5:]
    return [
        Cost(*map(statistics.median, zip(*costs, strict=True)))
        for costs in zip(*turns, strict=True)
    ]


def memory_bytes(count):
    """All that a detector holds once it has judged every node."""
    fabric = Fabric(*racks(count))
    samples = [fabric.step() for _ in range(2 * ROUND_SECONDS)]
    tracemalloc.start()
    fabric.restart()
    for now, arriving in enumerate(samples):
        for node, table in arriving:
            fabric.detector.observe(node, table)
        fabric.detector.judge(now)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held


def report(count=128):
    print(f"Scale-out detection: CPU for {ROUND_SECONDS} s of samples, judged each second")
    for has_faults in (False, True):
        small, large = measure((count, 10 * count), has_faults=has_faults)
        for size, cost in ((count, small), (10 * count, large)):
            print(
                f"  {size * 72:,} ports, {cost.causes:g} causes: "
                f"{cost.detect_seconds * 1e3:.1f} ms, "
                f"{cost.detect_seconds / cost.decode_seconds:.2f}x the "
                f"{cost.decode_seconds * 1e3:.1f} ms of decoding; target 3x"
            )
        print(f"  time grows {large.detect_seconds / small.detect_seconds:.1f}x; target 12x")
    small, large = memory_bytes(count), memory_bytes(10 * count)
    print(f"  memory grows {large / small:.1f}x, from {small / 2**20:.1f} MiB; target 12x")


if __name__ == "__main__":
    report()
