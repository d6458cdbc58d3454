"""100,000 jobs through a real controller: its memory, its history, and a swap during a query."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

from nvl.proto.v1 import hardware_pb2
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.reasons_pb2 import JOB_REASON_SWAPPED
from tests.bench import fleet
from tests.bench.comparison import Pair, compare, pair
from tests.bench.printing import row, scratch

JOBS = 100_000
_RACKS, _GPUS_PER_NODE = 12, 4
_CALLERS, _RUNNING_EACH = 12, 2
_SWAPS = 18


def _seconds(stamp):
    return stamp.ToMilliseconds() / 1000


def _run_jobs(client, numbers, seed):
    """Returns the GPU-seconds that they had, by the answers to their own calls."""
    rng, running, total = random.Random(seed), deque(), Counter()

    def end_oldest():
        job_id, size, spares = running.popleft()
        job = client.cancel(job_id)
        seconds = _seconds(job.finished_at) - _seconds(job.started_at)
        total["gpu_seconds"] += (size + spares) * _GPUS_PER_NODE * seconds
        total["spare_gpu_seconds"] += spares * _GPUS_PER_NODE * seconds

    for number in numbers:
        size, spares = rng.choices([(1, 0), (2, 0), (2, 1)], [16, 3, 1])[0]
        command = ["python", "train.py", f"--seed={rng.random()}"]
        job = client.submit(f"job{number}", nodes=size, spares=spares, command=command)
        assert job.state == pb.JOB_STATE_RUNNING, job.reason
        assert len(job.slices[0].spares) == spares
        running.append((job.id, size, spares))
        if len(running) > _RUNNING_EACH:
            end_oldest()
    while running:
        end_oldest()
    return total


def _swaps(client, count):
    """The seconds from a fatal report's call until its swap has been committed."""
    seconds = []
    for _ in range(count):
        job = client.submit("swapped", nodes=2, spares=1, command=["true"])
        report = {"nodes": job.slices[0].nodes[:1], "code": "bench", "evidence": "x"}
        fatal = pb.ReportFindingRequest(verdict=hardware_pb2.VERDICT_FATAL, **report)
        time.sleep(0.2)
        began = time.perf_counter()
        client.operator.ReportFinding(fatal)
        seconds.append(time.perf_counter() - began)
        assert client.cancel(job.id).history[-1].reason_code == JOB_REASON_SWAPPED
    return seconds


@contextlib.contextmanager
def _back_to_back(query):
    stop = threading.Event()

    def ask():
        while not stop.is_set():
            query()

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield
        finally:
            stop.set()
        asking.result()


def whole_run(size):
    count, total, mebibytes = size.scaled(JOBS), Counter(), {}
    with (
        scratch() as folder,
        fleet.loaded(folder, racks=_RACKS) as (lab, client),
        ThreadPoolExecutor(_CALLERS) as callers,
    ):
        fleet.settle()
        controller = lab.cluster.controller.process()
        # The window of 10,000 events is full only after about 3,400 jobs.
        for first, end in itertools.pairwise([0, 1000, 5000, count // 2 + 2500, count]):
            shares = [range(first + n, end, _CALLERS) for n in range(_CALLERS)]
            for part in callers.map(lambda some: _run_jobs(client, some, some.start), shares):
                total += part
            mebibytes[end] = controller.memory_info().rss / 2**20
            row(f"memory after {end:,} jobs", f"{mebibytes[end]:.1f} MiB")

        began = time.perf_counter()
        (usage,) = client.history.usage(0)
        usage_seconds = time.perf_counter() - began
        own_sum = total["gpu_seconds"] / 3600
        row(
            "GPU-hours by `usage`; by the callers' own sum", f"{usage.gpu_hours:.4f}; {own_sum:.4f}"
        )
        row("jobs by `usage`", f"{usage.jobs:,}")
        spares = f"{usage.spare_gpu_hours:.4f}; {total['spare_gpu_seconds'] / 3600:.4f}"
        row("of those GPU-hours, the spares'", spares)
        # Answers give times to the millisecond.
        assert abs(usage.gpu_hours / own_sum - 1) < 1e-3
        assert usage.jobs == count
        on_disk = sum(path.stat().st_size for path in folder.rglob("history.sqlite*"))
        began = time.perf_counter()
        assert client.job("job0").state == pb.JOB_STATE_CANCELLED
        look_up_seconds = time.perf_counter() - began

        swaps = size.scaled(_SWAPS)
        calm = _swaps(client, swaps)
        with _back_to_back(lambda: client.history.usage(0)):
            busy = _swaps(client, swaps)
        after_queries = controller.memory_info().rss / 2**20

    return {
        "Memory, against that after 1,000 jobs": Pair(mebibytes[count], mebibytes[1000], " MiB"),
        "Memory, against that after 5,000 jobs": Pair(mebibytes[count], mebibytes[5000], " MiB"),
        "Memory after the queries, against before": Pair(after_queries, mebibytes[count], " MiB"),
        "The history on disk": Pair(on_disk / 2**20, unit=" MiB"),
        "`usage` of all the jobs": Pair(usage_seconds),
        "`job show` of the oldest job": Pair(look_up_seconds),
        "The median swap under `usage`, against a calm one": pair(busy, calm),
        "The slowest swap, likewise": Pair(max(busy), max(calm)),
    }


def report(size):
    title = f"The history of {size.scaled(JOBS):,} jobs, on {_RACKS} racks of stand-in agents"
    compare(title, ("Measured", "Against", "Ratio"), whole_run, size)
