"""Floods of kernel log lines, through the real agent and through `nvlctl xid explain`."""

import time

import psutil

from nvl.sim.gpu_faults import xid_line
from tests.bench.footprint import connected_agent
from tests.bench.processes import run_measured
from tests.support.lab import BIN, XID_79
from tests.support.waiting import until


def lines(count, first=0):
    """Mostly one application's error over and over, and every tenth of a kind never seen before."""
    for number in range(first, first + count):
        code = 1000 + number if number % 10 == 0 else 13
        yield xid_line(number % 4, code, f"pid={number}, name=python, Graphics Exception")


def through_the_agent(folder, count):
    """Returns its resident bytes after each tenth, and how long the last, fatal line took."""
    with connected_agent(folder) as (agent, health), open(folder / "kmsg", "w") as kernel:
        sizes = [psutil.Process(agent.pid).memory_info().rss]
        for first in range(0, count, count // 10):
            numbered = enumerate(lines(count // 10, first), first)
            kernel.writelines(f"4,{sequence},0,-;{line}\n" for sequence, line in numbered)
            sizes.append(psutil.Process(agent.pid).memory_info().rss)
        began = time.perf_counter()
        print(f"4,{count},0,-;{XID_79}", file=kernel, flush=True)
        until(lambda: health() == "failed")
        return sizes, time.perf_counter() - began


def through_explain(folder, count):
    """Returns its seconds of CPU, and its peak resident bytes."""
    with open(folder / "log", "w") as log:
        log.writelines(f"[ 1108.858286] {line}\n" for line in lines(count))
    command = [BIN / "nvlctl", "xid", "explain", folder / "log", "-o", "json"]
    seconds, peak, status = run_measured(command)
    assert status == 0
    return seconds, peak
