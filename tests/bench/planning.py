"""Defragmentation beside its peers, and placement at two scales. See docs/performance.md."""

import dataclasses
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nvl.core.scheduling.packing.search import Search, solve
from tests.bench.comparison import Pair, contest, pair, table
from tests.bench.printing import row
from tests.bench.processes import run_measured
from tests.support import packing_problems

ORTOOLS = "ortools==9.15.6755"
SLICE_STEPS, LIMIT_SECONDS = 2000, 10
#: How full the racks are, and how many slices of 16 are wanted.
LOADS = [(0.8, 4), (0.8, 16), (0.9, 8), (0.94, 6)]
#: The search's constants were tuned on the seeds below this.
FIRST_SEED = 10


def met(is_met):
    return "met" if is_met else "MISSED"


def against_exhaustive(count):
    equal = proven = impossible = 0
    for problem in map(packing_problems.small, range(count)):
        outcome, least = solve(problem), packing_problems.exhaustive(problem)
        if outcome.plan:
            packing_problems.check(problem, outcome.plan)
            equal += least is not None and math.isclose(outcome.plan.cost, least)
        else:
            equal += least is None
        proven += outcome.proven
        impossible += least is None
    print(f"Defragmentation of {count:,} small clusters, {impossible} of them without a plan")
    row("the same cost as an exhaustive search", f"{equal:,}: {met(equal == count)}")
    row("proven", f"{proven:,}")


def cp_sat_python():
    """ortools needs an older protobuf than ours, so it gets an environment of its own."""
    folder = Path(sys.prefix, "cp-sat")
    python, installed = folder / "bin/python", folder / ORTOOLS
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "--quiet", "install", ORTOOLS], check=True)
        installed.touch()
    return python


@dataclasses.dataclass
class Match:
    #: Our cost over CP-SAT's best, less one.
    excess: float
    seconds: float
    #: CP-SAT's time to the end, and to its first plan that is as good as ours.
    peer_seconds: float
    peer_equal_seconds: float
    peer_proved: bool
    slices: list


def play(solver, problem, to_proof):
    search, slices, outcome = Search(problem), [], None
    while outcome is None:
        start = time.process_time()
        outcome = search.advance(SLICE_STEPS)
        slices.append(time.process_time() - start)
    if outcome.plan:
        packing_problems.check(problem, outcome.plan)
    ours = outcome.plan.cost if outcome.plan else math.inf
    question = dataclasses.asdict(problem), -1 if to_proof else ours
    print(json.dumps(question), file=solver.stdin, flush=True)
    peer = json.loads(solver.stdout.readline())
    best = min((cost for _, cost in peer["plans"]), default=math.inf)
    assert outcome.bound <= best, "the lower bound is above a plan of CP-SAT's"
    equal = min((at for at, cost in peer["plans"] if cost <= ours), default=peer["seconds"])
    excess = 0 if ours == best else ours / best - 1 if best else math.inf
    return Match(excess, sum(slices), peer["seconds"], equal, peer["proven"], slices)


def _whole_run(size, to_proof):
    command = [cp_sat_python(), Path(__file__).with_name("cp_sat.py"), str(LIMIT_SECONDS)]
    kinds = [*itertools.product(range(2), packing_problems.MIXES, LOADS, (False, True))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:
        return [
            play(p, packing_problems.large(FIRST_SEED + seed, mix, *load, weighted), to_proof)
            for seed, mix, load, weighted in kinds[: size.scaled(len(kinds))]
        ]


def _figures(matches):
    """A row's two times are those of one cluster, or the means over all."""
    by_lead = sorted(matches, key=lambda match: match.peer_equal_seconds / match.seconds)
    middle, worst = by_lead[len(by_lead) // 2], by_lead[0]
    ours = statistics.fmean(match.seconds for match in matches)
    return {
        "To a plan as good as ours, mean": Pair(
            ours, statistics.fmean(match.peer_equal_seconds for match in matches)
        ),
        "The same, on the median cluster": Pair(middle.seconds, middle.peer_equal_seconds),
        "The same, on our worst cluster": Pair(worst.seconds, worst.peer_equal_seconds),
        f"One time slice of {SLICE_STEPS:,} steps, median": pair(
            [seconds for match in matches for seconds in match.slices]
        ),
    }


def against_cp_sat(size):
    print(f"\nDefragmentation beside CP-SAT ({ORTOOLS}); whole runs: {size.runs}\n", flush=True)
    # With one worker its plans come in the same order each time, so one proof is enough.
    played = [_whole_run(size, to_proof=number == 0) for number in range(size.runs)]
    print(table(("nvlctl", "CP-SAT", "nvlctl is"), [*map(_figures, played)], contest))
    matches = played[0]
    lost = sorted(sum(m.peer_equal_seconds < m.seconds for m in run) for run in played)
    worst, mean = max(m.excess for m in matches), statistics.mean(m.excess for m in matches)
    print(
        f"\nCP-SAT had a plan as good sooner on at most {lost[-1]} of the {len(matches)} "
        f"clusters. Left to run on, it proved\n{sum(m.peer_proved for m in matches)} optima, in "
        f"{statistics.fmean(m.peer_seconds for m in matches):.1f} s on average. Our plans cost "
        f"{mean:.1%} more than its best on average, and {worst:.1%} at worst."
    )


def run_place(sketch, nodes):
    """The answer, the whole command's seconds, and its peak memory in MiB."""
    arguments = ["place", "--cluster", sketch, "--nodes", str(nodes), "--slice", "16", "-o", "json"]
    start = time.perf_counter()
    with open(sketch.with_name("answer.json"), "w+") as answer:
        _, peak, _ = run_measured(
            [sys.executable, "-m", "nvl.cli.main", "plan", *arguments], answer
        )
        seconds = time.perf_counter() - start
        answer.seek(0)
        return json.load(answer), seconds, peak / 2**20


def placement():
    print("`plan place`, with a 4-node job in every other rack")
    for racks, nodes in ((128, 512), (23_300, 512), (23_300, 160_000), (23_300, 320_000)):
        names = [f"r{n:05}" for n in range(racks)]
        jobs = [{"name": rack, "slices": [{"rack": rack, "nodes": 4}]} for rack in names[::2]]
        with tempfile.TemporaryDirectory(prefix="nvlctl-bench-") as folder:
            sketch = Path(folder, "sketch.json")
            sketch.write_text(json.dumps({"racks": dict.fromkeys(names, 18), "jobs": jobs}))
            answer, seconds, memory = run_place(sketch, nodes)
        row(
            f"{nodes:,} nodes in {racks:,} racks: {'fits' if answer['feasible'] else 'waits'}",
            f"planning {answer['planning_seconds'] * 1e3:.2f} ms; "
            f"the command {seconds:.2f} s, {memory:.0f} MiB",
        )


def report():
    placement()
    against_exhaustive(1000)
