"""The rules that name nodes. A wrong name is worse than none, so each rule can also decline."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nvl.core.state.words import counted
from nvl.hangs import design, frames, progress
from nvl.hangs.workers import Node, Process, may_wait_unseen
from nvl.proto.v1.collectives_pb2 import NcclReport
from nvl.proto.v1.stacks_pb2 import ProcessStack

MOST_SUSPECTS = 32
#: Weaker evidence names at most one node in this many.
_HANDFUL = 16
#: Their root and their other ranks often call them from different lines.
_ROOTED = ("broadcast", "gather", "scatter", "reduce")
_PIPELINE = "the ranks differ as the stages of a pipeline do"


class Verdict(NamedTuple):
    suspects: dict[str, str]
    remark: str = ""


def _nobody(remark: str) -> Verdict:
    return Verdict({}, remark)


class Judge:
    def __init__(self, nodes: Sequence[Node], nccl: Sequence[NcclReport], is_stalled: bool) -> None:
        self._nodes, self._is_stalled = nodes, is_stalled
        self._live = [node for node in nodes if not node.has_exited]
        self._unread = {node.name for node in nodes if node.is_unread}
        self._workers = [worker for node in self._live for worker in node.workers]
        self._waiters = [worker for worker in self._workers if worker.wait]
        self._outside = self._find_outside()
        self._is_pipeline = design.is_pipeline(self._workers)
        self._is_held = self._are_waiters_held()
        self._behind = progress.behind_in_recorder(self._live)
        self._nccl = progress.odd_to_nccl(self._live, nccl)
        places = Counter((waiter.wait, waiter.stack.site) for waiter in self._waiters)
        place = max(places, key=places.__getitem__, default=None)
        #: The waiters at the commonest call site.
        self._usual = [w for w in self._waiters if (w.wait, w.stack.site) == place]

    def verdict(self) -> Verdict:
        if not self._workers and not any(node.processes for node in self._live):
            return _nobody("no process of the job could be read")
        if len(self._nodes) == 1:
            return _nobody("the job has only one node")
        verdict = self._stopped() or self._exited() or self._unheld() or self._among_waiters()
        if len(verdict.suspects) > MOST_SUSPECTS:
            return _nobody(f"{len(verdict.suspects):,} nodes stand out, so they share a cause")
        counts = {w.node: text for w, text in self._behind.items()}
        counts |= {node.name: text for node, text in self._nccl.items()}
        for node, evidence in verdict.suspects.items():
            if node in counts and counts[node] not in evidence:
                verdict.suspects[node] += f"; it {counts[node]}"
        return verdict

    def _find_outside(self) -> list[Process]:
        outside = [w for w in self._workers if not w.wait and (w.is_stuck or not w.is_unread)]
        if any(
            w.seen.has_collective_threads and w.wait != frames.RENDEZVOUS for w in self._waiters
        ):
            # The groups have formed without it, so it is a server or the like.
            outside = [worker for worker in outside if worker.seen.has_collective_threads]
        # GPUs wait at many places that no frame shows, so those come second.
        return [w for w in outside if w.seen.has_moved or not may_wait_unseen(w)] or outside

    def _are_waiters_held(self) -> bool:
        """Whether the waiters get nowhere. A few may have been woken by a signal."""
        is_quiet = bool(self._outside) and all(worker.is_still for worker in self._outside)

        def is_held(waiter: Process) -> bool:
            if waiter.is_still or (waiter.is_polling and is_quiet):
                return True
            return self._is_stalled and not waiter.is_advancing

        return bool(self._waiters) and 4 * sum(map(is_held, self._waiters)) > 3 * len(self._waiters)

    def _stopped(self) -> Verdict | None:
        stopped = {}
        for node in self._live:
            if found := [process for process in node.processes if process.is_stopped]:
                needed = node.ancestors(node.workers) | {w.seen.pid for w in node.workers}
                is_needed = not node.workers or any(p.seen.pid in needed for p in found)
                if is_needed or self._is_stalled or self._is_held:
                    stopped[node.name] = "has a process that is stopped by a signal"
        if not stopped:
            return None
        if 2 * len(stopped) > len(self._nodes) - len(self._unread - stopped.keys()):
            return _nobody(f"processes are stopped on {counted(len(stopped), 'node')}")
        return Verdict(stopped)

    def _exited(self) -> Verdict | None:
        exited = [node.name for node in self._nodes if node.has_exited]
        if not exited:
            return None
        if self._is_held and not self._outside and self._are_few(exited):
            if self._is_pipeline:
                return _nobody(_PIPELINE)
            return Verdict(dict.fromkeys(exited, f"has exited, while {self._others(exited)}"))
        if len(exited) < len(self._live) or (len(exited) == len(self._live) > 1):
            return None
        if self._unread or any(node.is_working for node in self._live):
            return _nobody("the other nodes have exited, and the rest may be finishing their work")
        if self._waiters and not self._is_held:
            return None
        left = [worker for worker in self._workers if not worker.wait] or self._workers
        if design.share_a_cause(left):
            return _nobody("the nodes that have not exited wait alike")
        after = f"after {counted(len(exited), 'other node')} exited"
        return Verdict({worker.node: f"{worker.doing[1]}, {after}" for worker in left})

    def _unheld(self) -> Verdict | None:
        if self._is_held:
            return None
        if self._waiters or any(node.is_working for node in self._live):
            return _nobody("the workers are running")
        if self._is_stalled and (counted_out := self._by_counts()):
            return counted_out
        if not any(worker.stack.frames for worker in self._workers):
            return _nobody("no worker is stopped, and there are no Python stacks to compare")
        if len({worker.stack for worker in self._workers if worker.stack.frames}) == 1:
            return _nobody("all workers wait alike, outside any collective")
        return _nobody("no worker waits in a collective")

    def _among_waiters(self) -> Verdict:
        if self._is_pipeline:
            return self._in_pipeline()
        if self._outside:
            return self._outsiders()
        if verdict := self._by_counts():
            return verdict
        # Those at another site may be waiting there for a node that is unread.
        verdict = self._at_other_sites()
        if len(self._unread) > (len(self._nodes) // _HANDFUL if verdict.suspects else 0):
            unread = counted(len(self._unread), "node")
            return _nobody(f"the workers wait for their peers, and {unread} could not be read")
        return verdict

    def _in_pipeline(self) -> Verdict:
        """The first and last stages also load, log and save, so only a middle one is named."""
        odd = {worker.node for worker in self._outside}
        middle = {node.name for node in self._nodes[1:-1] if not node.is_working}
        if self._is_stalled and len(odd) == 1 and odd <= middle and not self._unread:
            return self._outsiders()
        return _nobody(_PIPELINE)

    def _outsiders(self) -> Verdict:
        odd = [worker for worker in self._outside if not self._excuse(worker)]
        if not odd:
            return _nobody(self._excuse(self._outside[0]))
        nodes = {worker.node for worker in self._outside}
        if not self._are_few(nodes):
            return _nobody("too many nodes are outside any collective for one to stand out")
        if not design.have_one_program(self._waiters):
            return _nobody("the ranks all differ")
        if design.share_a_cause(self._outside):
            return _nobody(f"{len(nodes):,} nodes wait alike, so they probably share a cause")
        # The others may be waiting for the rank that has an excuse, and these with them.
        if len(odd) < len(self._outside):
            odd = [worker for worker in odd if worker.is_stuck]
        others = self._others(nodes)
        suspects = {
            w.node: f"{w.doing[1]}{' outside any collective' * (not w.is_stuck)}, while {others}"
            for w in odd
        }
        return Verdict(suspects, "" if suspects else "a rank works alone, as it may by design")

    def _by_counts(self) -> Verdict | None:
        odd = {worker.node: text for worker, text in self._behind.items()}
        odd = odd or {node.name: text for node, text in self._nccl.items()}
        if not odd or self._is_pipeline or not self._is_handful(odd):
            return None
        for worker in self._workers:
            if worker.node not in odd:
                continue
            if self._usual and (excuse := self._excuse(worker)):
                return _nobody(excuse)
            # If nobody is seen to wait, it may just be the first to need a dead server.
            if not self._usual and worker.seen.wait in (ProcessStack.SOCKET, ProcessStack.POLL):
                return None
        return Verdict(odd)

    def _at_other_sites(self) -> Verdict:
        usual, ordinary = self._usual[0], {*self._usual}
        odd = [w for w in self._waiters if w not in ordinary and self._differs(w, usual)]
        if not odd:
            return _nobody(f"all workers wait alike, in {usual.wait}")
        if len(self._nodes) == 2 and usual.wait == frames.SHUTDOWN != odd[0].wait:
            usual, odd = odd[0], self._usual
        nodes = {worker.node for worker in odd}
        is_clear = 2 * len(ordinary) > len(self._waiters) or odd[0].wait == frames.SHUTDOWN
        if not is_clear or not self._is_handful(nodes):
            return _nobody("the workers wait in different collectives, and no few stand out")
        if excuse := next(filter(None, map(self._excuse, odd)), ""):
            return _nobody(excuse)
        others = self._others(nodes, usual.wait)
        places = {w.node: w.wait + " at another place" * (w.wait == usual.wait) for w in odd}
        return Verdict({node: f"waits in {at}, while {others}" for node, at in places.items()})

    def _differs(self, waiter: Process, usual: Process) -> bool:
        waits = {waiter.wait, usual.wait}
        if not (waiter.stack.frames and usual.stack.frames) or waits & {*frames.POLLING_WAITS}:
            return False
        # A CPU runs ahead of its GPU, so where it waits for it says little.
        if frames.GPU in waits or (waiter.seen.has_gpu and frames.BACKWARD in waits):
            return waiter.wait in ("barrier", frames.SHUTDOWN)
        return len(waits) > 1 or not (waiter.is_rank_zero or waiter.wait in _ROOTED)

    def _excuse(self, worker: Process) -> str:
        return design.excuse(worker, self._usual[0], is_stalled=self._is_stalled)

    def _are_few(self, odd: Collection[str]) -> bool:
        """Whether waiting nodes outnumber these and the unread ones, or one faces one."""
        waiting = {waiter.node for waiter in self._waiters}.difference(odd)
        rest = self._unread.union(odd) - waiting
        return len(waiting) > len(rest) or len(waiting) == len(rest) == 1

    def _is_handful(self, odd: Collection[str]) -> bool:
        return len(odd) <= max(1, len(self._nodes) // _HANDFUL)

    def _others(self, odd: Collection[str], wait: str = "") -> str:
        waiters = [waiter for waiter in self._waiters if waiter.node not in odd]
        waits = Counter(waiter.wait for waiter in waiters)
        where = wait or (next(iter(waits)) if len(waits) == 1 else "collectives")
        count = len({waiter.node for waiter in waiters})
        article = "the other " if count + len(odd) == len(self._nodes) else ""
        if count == 1:
            return f"{article or 'another '}node waits in {where}"
        return f"{article}{count:,} nodes wait in {where}"
