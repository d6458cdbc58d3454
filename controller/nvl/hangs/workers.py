"""Telling a node's workers from its launchers and helpers, and which of them wait for peers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nvl.hangs import frames
from nvl.hangs.frames import Role, Stack
from nvl.proto.v1.stacks_pb2 import ProcessStack

MOST_PROCESSES = 64
_MOST_FRAMES, _MOST_FRAME_LENGTH = 64, 200
_BUSY_PERCENT = 10

#: As a group's state, and as the start of a suspect's evidence.
_DOINGS = {
    ProcessStack.SLEEP: ("sleeping", "sleeps"),
    ProcessStack.FUTEX: ("waiting on a lock", "waits on a lock"),
    ProcessStack.POLL: ("waiting on a socket or pipe", "waits on a socket or pipe"),
    ProcessStack.SOCKET: ("waiting on a socket", "waits on a socket"),
    ProcessStack.FILE: ("waiting on a file", "waits on a file"),
    ProcessStack.WRITE: ("writing a file", "writes a file"),
    ProcessStack.CHILD: ("waiting for a child process", "waits for a child process"),
}


@dataclass(eq=False, slots=True)
class Process:
    node: str
    seen: ProcessStack
    stack: Stack
    #: What it waits for its peers in, or empty.
    wait: str = ""
    is_rank_zero: bool = False

    @property
    def is_stopped(self) -> bool:
        return self.seen.state == ProcessStack.STOPPED

    @property
    def is_stuck(self) -> bool:
        return self.seen.state == ProcessStack.STUCK

    @property
    def is_running(self) -> bool:
        return self.seen.state == ProcessStack.RUNNING

    @property
    def is_helper(self) -> bool:
        if self.seen.has_collective_threads:
            return False
        return self.stack.role is Role.HELPER or self.seen.program == "pt_data_worker"

    @property
    def is_unread(self) -> bool:
        return self.seen.is_python and not self.stack.frames

    @property
    def is_still(self) -> bool:
        seen = self.seen
        if seen.HasField("gloo_wakeups") and seen.is_gloo_busy and not seen.has_gpu:
            return not seen.gloo_wakeups
        return not seen.wakeups and not seen.has_moved

    @property
    def is_polling(self) -> bool:
        return self.wait in frames.POLLING_WAITS or self.seen.wait == ProcessStack.SLEEP

    @property
    def is_advancing(self) -> bool:
        """Whether a waiter gets from one collective to the next."""
        seen = self.seen
        # Gloo wakes its caller only when a collective is over.
        is_in_gloo = self.stack.wait and seen.wait == ProcessStack.FUTEX and not seen.has_gpu
        is_woken = bool(is_in_gloo and seen.wakeups) and not self.stack.is_in_standard_library
        if self.is_still:
            return False
        return bool(seen.gloo_wakeups) or (not self.is_polling and (seen.has_moved or is_woken))

    @property
    def is_busy(self) -> bool:
        if self.is_running or self.seen.cpu_percent >= _BUSY_PERCENT:
            return True
        # A loop that retries or polls moves too, but mostly sleeps.
        return self.seen.has_moved and self.seen.wait != ProcessStack.SLEEP

    @property
    def doing(self) -> tuple[str, str]:
        if self.is_stopped:
            return "stopped by a signal", "is stopped by a signal"
        if self.is_stuck:
            return "in uninterruptible sleep", "is in uninterruptible sleep"
        if self.wait:
            return f"waiting in {self.wait}", f"waits in {self.wait}"
        if self.is_running:
            return "running", "keeps running"
        if self.seen.wait in (ProcessStack.POLL, ProcessStack.FUTEX) and self.stack.is_in_loader:
            return "waiting in the data loader", "waits in its data loader"
        return _DOINGS.get(self.seen.wait, ("blocked", "is blocked"))


@dataclass(eq=False)
class Node:
    name: str
    address: str
    has_exited: bool
    processes: list[Process]
    workers: list[Process] = field(default_factory=list)

    @property
    def is_unread(self) -> bool:
        unread = [worker.is_unread and not worker.wait for worker in self.workers]
        return not self.has_exited and (not unread or any(unread))

    @property
    def is_working(self) -> bool:
        own = [w for w in self.workers if not w.wait and not w.is_stopped]
        if any(w.is_busy or w.stack.is_solo or w.seen.wait == ProcessStack.WRITE for w in own):
            return True
        # A worker may leave the work to its loader, a pool or another program.
        others = (p for p in self.processes if p not in self.workers)
        return bool(own) and any(p.is_busy and p.stack.role is not Role.LAUNCHER for p in others)

    def ancestors(self, of: Iterable[Process]) -> set[int]:
        parents = {process.seen.pid: process.seen.parent for process in self.processes}
        found: set[int] = set()
        for process in of:
            pid = process.seen.parent
            while pid in parents and pid not in found:
                found.add(pid)
                pid = parents[pid]
        return found


class Stacks(dict[tuple[str, ...], Stack]):
    """Reads each distinct stack once."""

    def __missing__(self, key: tuple[str, ...]) -> Stack:
        stack = self[key] = frames.read(tuple(frame[:_MOST_FRAME_LENGTH] for frame in key))
        return stack

    def of(self, seen: ProcessStack) -> Stack:
        return self[tuple(seen.frames[:_MOST_FRAMES])]


def find_workers(nodes: Sequence[Node]) -> None:
    """`nodes` are in rank order."""
    for node in nodes:
        for process in node.processes:
            process.wait = _wait(process)
        node.workers = _workers(node)
        if not node.workers and any(p.stack.role is Role.FINISHED for p in node.processes):
            node.has_exited = True
        for worker in node.workers:
            worker.is_rank_zero = worker.seen.HasField("rank") and not worker.seen.rank
    if nodes and nodes[0].workers and not any(w.is_rank_zero for n in nodes for w in n.workers):
        min(nodes[0].workers, key=lambda worker: worker.seen.pid).is_rank_zero = True
    _presume_waits([worker for node in nodes for worker in node.workers])


def may_wait_unseen(worker: Process) -> bool:
    """Whether it may be in `loss.item()` or `work.wait()`, which have no frame of their own."""
    seen, stack = worker.seen, worker.stack
    if not (stack.frames and seen.has_collective_threads):
        return False
    if stack.is_in_standard_library or stack.is_in_loader or worker.is_stopped or worker.is_stuck:
        return False
    if worker.is_running:
        return seen.has_gpu
    return seen.wait == ProcessStack.FUTEX and (seen.has_gpu or not seen.HasField("is_gloo_busy"))


def _wait(process: Process) -> str:
    seen, wait = process.seen, process.stack.wait
    if process.is_stopped or process.is_stuck or process.is_helper:
        return ""
    if seen.is_gloo_busy:
        return wait or frames.SOME_COLLECTIVE
    is_computing = not seen.has_gpu and (process.is_running or seen.HasField("is_gloo_busy"))
    return "" if wait == frames.BACKWARD and is_computing else wait


def _workers(node: Node) -> list[Process]:
    rest = [p for p in node.processes if not p.is_helper and p.stack.role is not Role.FINISHED]
    workers = [p for p in rest if p.seen.has_collective_threads or p.wait]
    # Those that have yet to call init_process_group run the same script beside those that have.
    early = {(p.seen.parent, p.stack.calls[-1:]) for p in workers if p.wait == frames.RENDEZVOUS}
    if workers:
        return [p for p in rest if p in workers or (p.seen.parent, p.stack.calls[-1:]) in early]
    rest = [p for p in rest if p.seen.is_python] or rest
    parents = node.ancestors(rest)
    if any(process.stack.role is Role.FINISHED for process in node.processes):
        return []
    return [p for p in rest if p.seen.pid not in parents and p.stack.role is not Role.LAUNCHER]


def _presume_waits(workers: list[Process]) -> None:
    """If half of the workers or more may wait unseen at one place, they do."""
    unsure = [worker for worker in workers if not worker.wait and may_wait_unseen(worker)]
    places = Counter(worker.stack for worker in unsure if not worker.seen.has_moved)
    if not places:
        return
    # CUDA spins by default, so in a tie the futex is a lock.
    spinning = {worker.stack for worker in unsure if worker.is_running}
    weights = Counter({stack: 2 * count + (stack in spinning) for stack, count in places.items()})
    (stack, weight), *others = weights.most_common(2)
    most = places[stack]
    if 2 * most < len(workers) or (others and others[0][1] == weight):
        return
    # If one of two is known to wait, the other is what it waits for.
    if 2 * most == len(workers) and any(worker.wait for worker in workers):
        return
    for worker in unsure:
        if worker.stack is stack:
            worker.wait = frames.GPU if worker.is_running else frames.SOME_COLLECTIVE
