"""The core alone, at 2,304 nodes and at ten times as many."""

import gc
import time
import tracemalloc
from dataclasses import replace

from nvl.core.state import inputs
from nvl.core.state.cluster import Cluster
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.hardware import Gpu, Hardware
from nvl.core.state.policy import Mode, Policy
from nvl.core.step import step, step_to_rest
from nvl.options.spec import JobSpec
from tests.bench.comparison import compare, pair
from tests.bench.printing import row

_FAULT = Finding("xid_79", Verdict.FATAL, "Xid 79")
_NOW = inputs.Instant(1.8e9, 10)


def _report(rack, tray):
    gpus = tuple(Gpu(n, f"{rack}/{tray}/{n}", serial=f"{rack}/{tray}/{n}") for n in range(4))
    hardware = Hardware(f"domain-{rack}", False, f"serial-{rack}", tray, gpus=gpus)
    return inputs.Report(f"r{rack}-n{tray}", "boot", hardware)


def _submit(number, nodes):
    return inputs.Submit(f"{number:032x}", JobSpec(f"job{number}", "ana", nodes, ("x",)))


def build(racks, full=0.9):
    cluster = Cluster(Policy(mode=Mode.ENFORCE, budget_nodes=10**6), _NOW)
    for rack in range(racks):
        step_to_rest(cluster, [_report(rack, tray) for tray in range(18)], _NOW)
    for number in range(int(racks * full)):
        step_to_rest(cluster, [_submit(number, 16)], _NOW)
    return cluster


def _timed(cluster, *batch):
    began = time.perf_counter()
    outcome = step(cluster, batch, _NOW)
    seconds = time.perf_counter() - began
    assert not any(outcome.refusals)
    return seconds, [event.kind for event in outcome.changes.events]


def _turn(cluster, number):
    """The seconds of each kind of step."""
    submission = _submit(10**6 + number, 32)
    placing, kinds = _timed(cluster, submission)
    assert "job_started" in kinds
    ending, _ = _timed(cluster, inputs.Cancel(submission.job_id, "ana"))
    node = cluster.nodes[cluster.job(f"job{number}").ranks[3]]
    report = replace(_report(0, 0), node=node.name, hardware=node.hardware, conditions=(_FAULT,))
    swapping, kinds = _timed(cluster, report)
    assert "member_swapped" in kinds
    hearing, _ = _timed(cluster, *(inputs.Heartbeat(f"r{number}-n{tray}") for tray in range(18)))
    return placing, ending, swapping, hearing


def whole_run(size):
    clusters = [build(racks) for racks in (10 * size.racks, size.racks)]
    turns = [[_turn(each, number) for each in clusters] for number in range(size.scaled(100))]
    kinds = "Placing 32 nodes", "Ending that job", "A swap", "18 heartbeats"
    return {
        name: pair(*([turn[which][kind] for turn in turns] for which in (0, 1)))
        for kind, name in enumerate(kinds)
    }


def report(size):
    heads = f"{10 * size.nodes:,} nodes", f"{size.nodes:,} nodes", "Ratio"
    compare("A step of the core alone, 90% full", heads, whole_run, size)


def report_memory():
    print("The memory of the core alone, 90% full")
    for racks in (128, 1280):
        tracemalloc.start()
        cluster = build(racks)
        gc.collect()
        row(f"{len(cluster.nodes):,} nodes", f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB")
        tracemalloc.stop()
