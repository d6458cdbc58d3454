"""How often the right node is named for a hang, among jobs that are healthy or uneven by design.

All the jobs are made up, and each kind's share is a guess. Alone: python -m tests.bench.hangs
"""

import random
from collections import Counter

from nvl.hangs.diagnosis import diagnose
from nvl.proto.v1.stacks_pb2 import ProcessStack as P
from tests.hangs import shapes
from tests.hangs.shapes import c10d, helper, own, running, waiter, worker

#: Kinds with a node to blame, and their shares. The last five are hard or impossible to see.
HANGS = {
    "sleeps in its loader": 16,
    "its loader's child sleeps": 14,
    "deadlocks": 12,
    "spins": 10,
    "is stopped": 10,
    "is stuck in the kernel": 12,
    "skips a collective": 8,
    "is late to start": 6,
    "exits early": 4,
    "two hang at once": 3,
    "a stage hangs": 2,
    "its GPU hangs": 2,
    "hangs while saving": 1,
    "trains in a thread": 0.5,
    "its node freezes": 0.5,
}
#: Kinds with none. The last three look like hangs.
INNOCENT = {
    "healthy": 25,
    "slightly slow rank": 15,
    "rank 0 saves": 15,
    "rank 0 evaluates": 8,
    "rank 0 prepares data": 5,
    "all save": 6,
    "pipeline": 10,
    "dead server": 8,
    "dead file system": 3,
    "dead network": 3,
    "rank 0 saves under another name": 1,
    "one rank meets the dead server": 0.5,
    "one rank has a long task": 0.5,
}
SIZES = (2, 2, 3, 4, 4, 8, 8, 16, 18, 32, 64, 128, 256)
#: The chances for each node, each process and each process.
ABSENT_AGENT, UNREADABLE, TORN = 0.003, 0.005, 0.02
#: The chance that the node that hangs was also the slowest before.
SLOW_FIRST = 0.15


class Case:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        kinds = rng.choice((HANGS, INNOCENT))
        self.kind = rng.choices([*kinds], [*kinds.values()])[0]
        self.size, self.workers = rng.choice(SIZES), rng.choice((1, 4))
        if self.kind == "two hang at once":
            self.size = max(self.size, 8)
        self.has_gpu = rng.random() < 0.5 or self.kind == "its GPU hangs"
        self.has_launcher = self.workers > 1 or rng.random() < 0.5
        self.place = rng.choice(("all_reduce", "all_reduce", "backward", "unseen", "barrier"))
        self.is_moving = self.kind in ("healthy", "slightly slow rank") or (
            self.kind == "pipeline" and rng.random() < 0.5
        )
        self.is_stalled = not self.is_moving and rng.random() < 0.6
        self.odd = rng.sample(range(self.size), 1 + (self.kind == "two hang at once"))
        if self.kind.startswith("rank 0"):
            self.odd, self.place = [0], rng.choice(("barrier", self.place))
        self.guilty = {f"n{index}" for index in self.odd if kinds is HANGS}

    def members(self):
        return shapes.job(*map(self._node, range(self.size)))

    def slowest(self):
        is_telling = self.guilty and self.random.random() < SLOW_FIRST
        return f"n{self.odd[0] if is_telling else self.random.randrange(self.size)}"

    def _node(self, index):
        rng, is_odd = self.random, index in self.odd
        if is_odd and self.kind == "exits early":
            return {"has_exited": True}
        if rng.random() < ABSENT_AGENT or (is_odd and self.kind == "its node freezes"):
            return {"problem": "its agent is not connected"}
        local = 0 if self.kind.startswith("rank 0") else rng.randrange(self.workers)
        processes = [shapes.launcher()] * self.has_launcher
        for gpu in range(self.workers):
            process = self._odd(index) if is_odd and gpu == local else self._usual(index)
            process.pid, process.rank = 10 + gpu, index * self.workers + gpu
            if self.has_gpu:
                process.has_gpu = True
                process.ClearField("is_gloo_busy")
            if rng.random() < UNREADABLE:
                process.ClearField("frames")
            elif rng.random() < TORN and (process.wakeups or process.state == P.RUNNING):
                process.has_moved = True
            processes += [process, helper(shapes.QUEUE + shapes.LOADER_LOOP, parent=process.pid)]
        return processes

    def _usual(self, index):
        rng = self.random
        match self.kind:
            case "healthy":
                busy = running(own("forward", rng.randrange(9)), wakeups=300, has_moved=True)
                return rng.choice((busy, self._waiter(wakeups=300, has_moved=rng.random() < 0.7)))
            case "slightly slow rank":
                return self._waiter(wakeups=rng.randint(1, 30))
            case "pipeline" | "a stage hangs":
                return worker(
                    c10d(rng.choice(("recv", "send"))), P.FUTEX, wakeups=9 * self.is_moving
                )
            case "is late to start":
                fields = {"wakeups": 0 if index else 280, "has_collective_threads": False}
                return worker(c10d("init_process_group"), P.POLL, is_gloo_busy=None, **fields)
            case "dead server" if self.place == "unseen":
                return worker(own("connect", rng.choice((5, 8))), wakeups=15, has_moved=True)
            case "dead server":
                return worker(own("fetch"), P.SOCKET)
            case "dead file system" if rng.random() < 0.6:
                return self._stuck()
            case "all save":
                return waiter("gather_object", ("save (torch/distributed/checkpoint/api.py:9)",))
            case "trains in a thread":
                return self._joining(is_gloo_busy=True)
        return self._waiter()

    def _odd(self, index):
        rng = self.random
        loading = worker(shapes.FETCH + shapes.NEXT_BATCH)
        deadlocked = worker(own("update_cache"), P.FUTEX)
        saving = worker(shapes.TORCH_SAVE, P.WRITE, wakeups=90, cpu_percent=40)
        odd = {
            "sleeps in its loader": loading,
            "its loader's child sleeps": worker(
                shapes.QUEUE + shapes.NEXT_BATCH, P.POLL, wakeups=1
            ),
            "deadlocks": deadlocked,
            "spins": running(own("next_sample"), has_moved=rng.random() < 0.5),
            "is stopped": self._waiter(state=P.STOPPED),
            "is stuck in the kernel": self._stuck(),
            "skips a collective": waiter("barrier", under=own("train", 60) + shapes.MAIN[1:]),
            "is late to start": worker(has_collective_threads=False, is_gloo_busy=None),
            "two hang at once": rng.choice((loading, deadlocked)),
            "a stage hangs": loading,
            "hangs while saving": worker(shapes.TORCH_SAVE, P.WRITE, state=P.STUCK),
            "trains in a thread": self._joining(),
            "slightly slow rank": worker(shapes.FETCH + shapes.NEXT_BATCH, wakeups=20),
            "rank 0 saves": saving,
            "rank 0 evaluates": running(own("forward") + own("evaluate"), has_moved=True),
            "rank 0 prepares data": running(own("tokenize"), has_moved=True),
            "all save": saving,
            "pipeline": running(own("forward"), has_moved=True, wakeups=9),
            "rank 0 saves under another name": worker(own("push_weights"), P.SOCKET, wakeups=500),
            "one rank meets the dead server": worker(own("fetch"), P.SOCKET),
            "one rank has a long task": running(own("rebuild_index"), has_moved=True),
        }
        if self.kind == "rank 0 prepares data":
            self.place = "barrier"
        return odd.get(self.kind) or self._usual(index)

    def _waiter(self, **fields):
        if self.place == "backward":
            return worker(shapes.BACKWARD, P.FUTEX, is_gloo_busy=True, **fields)
        if self.has_gpu and self.place != "barrier":
            # NCCL's collectives return at once, and the wait comes at `loss.item()`.
            return running(**fields)
        if self.place == "unseen":
            return worker((), P.FUTEX, is_gloo_busy=True, **fields)
        return waiter(self.place, **fields)

    def _stuck(self):
        return worker(shapes.FETCH + shapes.NEXT_BATCH, P.FILE, state=P.STUCK)

    def _joining(self, **fields):
        return worker(("Thread.join (python3.11/threading.py:1119)",), P.FUTEX, **fields)


def measure(seeds):
    """Tallies of nodes, for nvlctl and for the slowest rank."""
    tallies = Counter(), Counter()
    for seed in seeds:
        case = Case(seed)
        ours = {*diagnose(case.members(), is_stalled=case.is_stalled).suspects}
        for tally, named in zip(tallies, (ours, {case.slowest()}), strict=True):
            wrong, missed = len(named - case.guilty), len(case.guilty - named)
            tally += Counter(named_right=len(named & case.guilty), named_wrong=wrong, missed=missed)
            tally += Counter({f"wrong {case.kind}": wrong, f"missed {case.kind}": missed})
    return tallies
