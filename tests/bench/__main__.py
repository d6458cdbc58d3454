"""`make bench`: each figure beside its peer or floor. docs/performance.md has the method."""

import argparse
import os
import platform
import time

from tests.bench import (
    bmc,
    busy,
    core_scale,
    fabric_accuracy,
    fabric_cost,
    fabric_import,
    failover,
    faults,
    fleet,
    floods,
    footprint,
    full_queue,
    history,
    incidents,
    kubernetes,
    memory,
    own_loop,
    planning,
    recovery,
    replay_groups,
    replays,
    scrape,
    shells,
    slurm,
    slurm_poll,
    slurm_recovery,
    start_up,
    step_cost,
    suspects,
    swap,
)
from tests.bench.comparison import TINY, Size
from tests.bench.printing import row, scratch
from tests.support import forked


def report_incidents(count=1000):
    print(f"{count:,} seeded incidents on simulated racks")
    tallies = incidents.measure(range(count))
    for name, tally in zip(("nvlctl", "failing a node on any Xid"), tallies, strict=True):
        share = f"{tally['named'] / tally['causes']:.1%} of {tally['causes']:,} causes named"
        row(
            name,
            f"{share}, {tally['healthy_failed']:,} healthy nodes failed",
        )
        missed = [f"{key} {number}" for key, number in sorted(tally.items()) if "missed" in key]
        row("", "; ".join([f"{tally['alerts']:,} alerts", *missed]))


def report_floods(count=100_000):
    print("Floods of kernel log lines")
    with scratch() as folder:
        sizes, seconds = floods.through_the_agent(folder, count)
    row(
        f"the agent's MiB, after each tenth of {count:,}",
        " ".join(f"{s / 2**20:.1f}" for s in sizes),
    )
    row("a fatal line at their end, until its node is failed", f"{seconds * 1e3:.0f} ms")
    for lines in (0, count, 10 * count):
        with scratch() as folder:
            seconds, peak = floods.through_explain(folder, lines)
        row(f"xid explain, {lines:,} lines", f"{seconds:.1f} s of CPU, {peak / 2**20:.1f} MiB")


REPEATED = {
    "slurm": slurm.report,
    "slurm-poll": slurm_poll.report,
    "slurm-recovery": slurm_recovery.report,
    "kubernetes": kubernetes.report,
    "swap": swap.report,
    "swap-under-test": swap.report_under_test,
    "full-queue": full_queue.report,
    "busy": busy.report,
    "memory": memory.report,
    "faults": faults.report,
    "bmc": bmc.report,
    "scrape": scrape.report,
    "shells": shells.report,
    "start-up": start_up.report,
    "history": history.report,
    "cp-sat": planning.against_cp_sat,
    "core": core_scale.report,
    "footprint": footprint.report,
    "recovery": recovery.report,
    "recoverable": own_loop.report,
    "step-cost": step_cost.report,
}
REPORTS = REPEATED | {
    "cpu": fleet.report_cpu,
    "core-memory": core_scale.report_memory,
    "failover": failover.report,
    "incidents": report_incidents,
    "suspects": suspects.report,
    "floods": report_floods,
    "fabric-accuracy": fabric_accuracy.report,
    "fabric-cost": fabric_cost.report,
    "fabric-import": fabric_import.report,
    "planning": planning.report,
    "replays": replays.report,
    "replay-groups": replay_groups.report,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(REPORTS)}; default: all"
    )
    repeated = ", ".join(REPEATED)
    parser.add_argument("--runs", type=int, help=f"of {repeated}; default: {Size().runs}")
    parser.add_argument("--tiny", action="store_true", help="only to see that those work")
    options = parser.parse_args()
    names, size = options.names or REPORTS, TINY if options.tiny else Size()
    if options.runs is not None:
        size = size._replace(runs=options.runs)
    if size.runs < 1:
        parser.error("--runs must be at least 1")
    if unknown := set(names) - REPORTS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}", flush=True)
    forked.is_wanted = False
    for name in names:
        began = time.monotonic()
        REPORTS[name](*[size] * (name in REPEATED))
        print(f"\n{name} took {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
