"""The child process that reads a job's processes, so that no read can block the agent.

It takes a request as JSON on its input, and prints the fields of a NodeStacks as one line of JSON.
"""

import contextlib
import json
import os
import sys
import time
from collections import Counter
from typing import Any

from nvl.agent.runs import processes
from nvl.agent.stacks import flight_recorder, procfs, ras
from nvl.agent.stacks.threads import for_each
from nvl.agent.stacks.watch import Watch

MOST_PROCESSES = 64
_MOST_CONSIDERED = 2048
_SAMPLES = 3
#: A rank that is late by less than this is slow, and its peers are seen to move.
_WATCH_SECONDS = 3
#: For each pass over /proc, which takes milliseconds unless a read blocks.
_PASS_SECONDS = 1.5
_SOURCE_SECONDS = 2
_MOST_GROUPS = 32


class Reader:
    def __init__(self, target: dict[str, Any], deadline: float) -> None:
        self._target, self._deadline = target, deadline
        self._problems: list[str] = []

    def read(self) -> dict[str, Any]:
        watches = self._find()
        if watches:
            self._watch(watches)
        watches = {pid: watch for pid, watch in watches.items() if not watch.has_ended}
        # Asking wakes a process's threads, so it comes after the samples.
        groups, nccl = self._ask_libraries(watches)
        unread = Counter(w.problem for w in watches.values() if w.is_python and not w.stacks)
        for problem, count in unread.items():
            self._problems.append(f"no stack for {_processes(count)}: {problem}")
        return {
            "processes": [w.fields() | {"groups": groups.get(w.pid)} for w in watches.values()],
            "problems": [*dict.fromkeys(self._problems)],
            "nccl": nccl,
        }

    def _within(self, seconds: float) -> float:
        return min(time.monotonic() + seconds, self._deadline)

    def _find(self) -> dict[int, Watch]:
        """The most telling first."""
        parents = processes.parent_ids()
        parents.pop(os.getpid(), None)
        verdicts = for_each(self._is_picked, parents, self._within(2 * _PASS_SECONDS))
        picked = [pid for pid, is_picked in verdicts.items() if is_picked]
        pids = sorted({*picked, *processes.below(picked, parents)})
        if unknown := len(parents.keys() - verdicts.keys() - {*pids}):
            self._problems.append(f"could not tell in time whose {_processes(unknown)} may be")
        firsts = for_each(procfs.sample, pids[:_MOST_CONSIDERED], self._within(_PASS_SECONDS))
        watches = [Watch(pid, parents[pid], [first]) for pid, first in firsts.items()]
        watches = sorted(watches, key=lambda watch: watch.priority)[:MOST_PROCESSES]
        if left_out := sum(os.path.exists(f"/proc/{pid}") for pid in {*pids} - {*firsts}) + (
            len(firsts) - len(watches)
        ):
            self._problems.append(f"left out {_processes(left_out)}")
        if not pids:
            self._problems.append("found no process of the job")
        return {watch.pid: watch for watch in watches}

    def _is_picked(self, pid: int) -> bool:
        mark, pod, uid, wanted = (
            self._target[k] for k in ("mark", "pod_uid", "uid", "environment")
        )
        try:
            if mark is not None and processes.has_mark(pid, mark):
                return True
            if pod and procfs.is_in_pod(pid, pod):
                return True
            if not wanted or (uid is not None and procfs.user(pid) != uid):
                return False
            variables = procfs.environment(pid)
            # A shell beside the run has its variables, and would make this node look unlike others.
            is_shell = mark is not None and "NVL_SHELL" in variables
            return bool(wanted.items() <= variables.items()) and not is_shell
        except OSError:
            return False

    def _watch(self, watches: dict[int, Watch]) -> None:
        began, gap = time.monotonic(), _WATCH_SECONDS / (_SAMPLES - 1)
        for_each(lambda pid: watches[pid].read_surroundings(), watches, self._within(gap / 2))
        for index in range(_SAMPLES):
            # The last sample is taken even if py-spy has used up the time.
            due = min(began + index * gap, self._deadline - _PASS_SECONDS)
            time.sleep(max(due - time.monotonic(), 0))
            if index:
                for_each(lambda pid: watches[pid].sample(), watches, self._within(_PASS_SECONDS))
            until = min(time.monotonic() + gap, self._deadline - _PASS_SECONDS)
            for_each(lambda pid: watches[pid].read_stack(), watches, until)
        # One sample cannot show that a process is still.
        if unwatched := [p for p, w in watches.items() if len(w.samples) < 2 and not w.has_ended]:
            self._problems.append(f"could not watch {_processes(len(unwatched))} in time")
        for pid in unwatched:
            del watches[pid]

    def _ask_libraries(self, watches: dict[int, Watch]) -> tuple[dict[int, Any], Any]:
        known = {p: w.environment for p, w in watches.items() if w.environment and not w.is_loader}
        users = [pid for pid in known if watches[pid].has_gpu or "NCCL_RAS_ADDR" in known[pid]]
        workers = [pid for pid in known if watches[pid].samples[-1].has_collective_threads]
        deadline = self._within(_SOURCE_SECONDS + 0.5)
        seconds = max(deadline - time.monotonic() - 0.5, 0.1)

        def ask(pid: int) -> Any:
            """Process 0 stands for the node's NCCL."""
            try:
                if pid:
                    return flight_recorder.read(pid, known[pid], seconds)[:_MOST_GROUPS]
                return ras.read(known[users[0]], seconds)
            except OSError as error:
                self._problems.append(str(error))
                return None

        asked = [0] * bool(users) + workers
        answers = for_each(ask, asked, deadline)
        if len(answers) < len(asked):
            self._problems.append("NCCL or torch's flight recorder was not read in time")
        return answers, answers.get(0)


def _processes(count: int) -> str:
    return f"{count:,} process{'es' * (count != 1)}"


if __name__ == "__main__":
    # The agent may have stopped meanwhile.
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(Reader(**json.load(sys.stdin)).read()), flush=True)
    # Threads that are blocked in a read would hold up an orderly exit.
    os._exit(0)
