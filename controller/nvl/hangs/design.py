"""The ways in which a job's ranks differ by design, or wait for something that is not a node."""

from collections import Counter
from collections.abc import Sequence

from nvl.hangs.workers import Process
from nvl.proto.v1.stacks_pb2 import ProcessStack

#: The others wait in these for what rank 0 does alone.
_WAITS_FOR_RANK_ZERO = ("barrier", "broadcast", "scatter")
_INPUT_WAITS = (ProcessStack.SOCKET, ProcessStack.POLL, ProcessStack.FILE, ProcessStack.WRITE)
_MOST_ALIKE = 2


def is_pipeline(workers: Sequence[Process]) -> bool:
    stacks = {worker.stack for worker in workers}
    stages = {stack.stages for stack in stacks if stack.stages}
    return any(stack.is_pipeline for stack in stacks) or len(stages) > 1


def have_one_program(waiters: Sequence[Process]) -> bool:
    """False if nearly each one waits in a function of its own, as a pipeline's stages may."""
    places = Counter[object]()
    for stack, count in Counter(waiter.stack for waiter in waiters).items():
        if stack.frames:
            places[stack.calls[len(stack.calls) - len(stack.site) :]] += count
    return len(places) <= 1 or max(places.values()) > 1


def excuse(odd: Process, waiter: Process, *, is_stalled: bool) -> str:
    """Why the worker may differ from a typical waiter, as a remark. Empty if it may not."""
    if odd.stack.is_compiling and odd.is_busy and not is_stalled:
        return "a rank is compiling, and the others wait for it"
    own, fork = odd.stack.apart_from(waiter.stack)
    is_solo = any(call.is_solo for call in own) or odd.seen.wait == ProcessStack.WRITE
    if odd.is_rank_zero:
        if is_solo or any(call.is_saving for call in fork):
            return "rank 0 is saving or evaluating, and the others wait for it"
        if waiter.wait in _WAITS_FOR_RANK_ZERO and not odd.wait:
            return f"the others wait in {waiter.wait} for rank 0, which often works alone by design"
        return ""
    theirs, _ = waiter.stack.apart_from(odd.stack)
    is_shared = any(call.is_solo for call in (*theirs, *fork))
    # When all save, one is always the last to finish.
    if is_solo and (not is_shared or (not is_stalled and not odd.is_still) or odd.is_busy):
        return "a rank is saving or evaluating, and the others wait for it"
    return ""


def share_a_cause(odd: Sequence[Process]) -> bool:
    """Nodes seldom fail alike at once, but they do wait on the same server or file system."""
    for_input = {w.node for w in odd if w.is_stuck or w.seen.wait in _INPUT_WAITS}
    alike = Counter(stack for stack, _ in {(worker.stack, worker.node) for worker in odd})
    return len(for_input) > 1 or any(count > _MOST_ALIKE for count in alike.values())
