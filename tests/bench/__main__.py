"""`make bench`: each figure beside its floor, from one run. docs/performance.md has the method."""

import argparse
import os
import platform
import statistics
import tempfile
from pathlib import Path

from tests.bench import footprint, swap


def spread(seconds):
    low, *_, high = statistics.quantiles(seconds, n=10)
    return f"{statistics.median(seconds) * 1e3:.2f} ms (p10 {low * 1e3:.2f}, p90 {high * 1e3:.2f})"


def row(label, figure):
    print(f"  {label:<58}{figure}", flush=True)


def verdict(value, limit, unit):
    return f"{value:.2f}{unit}, target {limit:g}{unit}: {'met' if value <= limit else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench")
    parser.add_argument("--swaps", type=int, default=40)
    parser.add_argument("--idle-seconds", type=float, default=60)
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")

    with tempfile.TemporaryDirectory(prefix="nvlctl-bench-") as folder:
        ours, floor = swap.measure(Path(folder), arguments.swaps)
    print(f"Swap, median of {arguments.swaps}, on one simulated rack")
    row("kernel log line to the spare's assignment", spread(ours))
    row("floor: two bare gRPC messages and one durable commit", spread(floor))
    row("ratio", verdict(statistics.median(ours) / statistics.median(floor), 5, "x"))

    with tempfile.TemporaryDirectory(prefix="nvlctl-bench-") as folder:
        used = footprint.measure(Path(folder), arguments.idle_seconds)
    total = used.agent_bytes + used.child_bytes
    print(f"Idle agent, for {arguments.idle_seconds:g} s, with 4 GPUs, 72 NVLinks and 4 ports")
    parts = f"{used.agent_bytes / 2**20:.1f} + {used.child_bytes / 2**20:.1f}"
    row("resident memory, with the NVML child", f"{total / 2**20:.1f} MiB ({parts})")
    row(
        "floor: a process that only imports its dependencies", f"{used.floor_bytes / 2**20:.1f} MiB"
    )
    row("ratio", verdict(total / used.floor_bytes, 2.5, "x"))
    row("share of one core, with the NVML child", verdict(used.core_share * 100, 1, "%"))


main()
