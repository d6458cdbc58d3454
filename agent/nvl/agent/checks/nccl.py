"""nccl-tests' `all_reduce_perf`, as one process on each node, which drives all of its GPUs."""

import os
import re
import shlex
import statistics
from collections.abc import Sequence

from nvl.agent.checks import tool, trial
from nvl.agent.checks.verdicts import CheckBroken, NodeFailed

MPIRUN = "mpirun -np {nodes} --host {hosts} --bind-to none"

_SIZES = ("-b", "1G", "-e", "8G", "-f", "2")
_PASSED_ON = ("NCCL_", "LD_LIBRARY_PATH")
_RANK = re.compile(r"^# +Rank +(\d+) .*?Pid +\d+ on +(\S+) device", re.MULTILINE)
_WRONG = re.compile(r"^# Out of bounds values *: (\d+) (?:OK|FAILED)", re.MULTILINE)


def check(program: str, extra: Sequence[str], mpirun: str) -> str:
    if trial.rank():
        return "Rank 0 runs this node's part through MPI."
    command = [tool.find(program), *_SIZES, "-g", str(trial.gpus_per_node()), "-c", "1", *extra]
    if trial.size() > 1:
        command = [*_launcher(mpirun), *command]
    output = tool.run(command)
    output.fail_on_gpu_fault()
    verdicts = _WRONG.findall(output.text)
    if any(map(int, verdicts)):
        raise NodeFailed("NCCL's all-reduce returned wrong values")
    if output.status or not verdicts:
        raise output.no_result(_cause(output))
    ranks = _RANK.findall(output.text)
    if len(verdicts) > 1 or len({host for _, host in ranks}) != trial.size():
        raise CheckBroken(
            f"the all-reduce did not span the trial's {trial.size()} node(s); build nccl-tests "
            "with MPI=1, and start one process on each node"
        )
    if len(ranks) < 2:
        raise CheckBroken("an all-reduce needs at least two GPUs")
    rates = _bus_bandwidths(output.text)
    if not rates or not all(rates[size := max(rates)]):
        raise output.no_result("its table has no bus bandwidth at the largest size")
    figure = statistics.mean(rates[size])
    return f"Bus bandwidth of {len(ranks)} GPUs at {size:,} bytes, in GB/s:\n{figure:.2f}"


def _launcher(template: str) -> list[str]:
    hosts, nodes = ",".join(trial.node_names()), str(trial.size())
    words = [w.replace("{hosts}", hosts).replace("{nodes}", nodes) for w in shlex.split(template)]
    # Each MPI has its own flag for passing variables on, and `env` works with them all.
    variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_PASSED_ON)]
    return [tool.find(words[0], "--mpirun"), *words[1:], "env", *variables]


def _cause(output: tool.Output) -> str:
    """Open MPI follows the first error with pages of advice, each part between rules."""
    if line := output.line_with("Test (NCCL|CUDA) failure|^ssh:|^Host key|Permission denied"):
        return line
    advice = re.search(r"^-{20,}\n(.+)", output.text, re.MULTILINE)
    return advice[1] if advice else ""


def _bus_bandwidths(text: str) -> dict[int, list[float]]:
    """By size, out of place and in place. The columns vary with the version and the flags."""
    rates: dict[int, list[float]] = {}
    columns: list[int] = []
    for line in text.splitlines():
        cells = line.removeprefix("#").split()
        if cells[:1] == ["size"]:
            columns = [index for index, name in enumerate(cells) if name == "busbw"]
        elif columns and (row := re.match(r" *(\d+) +\d+ +[a-z]", line)):
            # NCCL's own log can break into a row, which then counts as no result.
            picked = [cell for index, cell in enumerate(cells) if index in columns]
            is_whole = len(picked) == len(columns) and "NCCL" not in line
            is_whole = is_whole and all(re.fullmatch(r"\d+(\.\d+)?", cell) for cell in picked)
            rates.setdefault(int(row[1]), []).extend(map(float, picked) if is_whole else [0])
    return rates
