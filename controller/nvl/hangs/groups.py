"""Grouping processes that do the same thing, for people and scripts to read."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from nvl.common.text import printable, shorten
from nvl.core.state.suspects import StackGroup
from nvl.hangs.frames import Role, Stack
from nvl.hangs.workers import Node, Process

MOST_GROUPS, MOST_FRAMES, MOST_LENGTH = 12, 32, 200
#: Of a deeper stack these outermost frames are kept, since they are the job's own.
_OUTER_FRAMES = 8


def line(text: str) -> str:
    return shorten(printable(text[: 2 * MOST_LENGTH]), MOST_LENGTH)


def group(nodes: Sequence[Node], suspects: Collection[str]) -> tuple[tuple[StackGroup, ...], int]:
    """The groups, and how many more were left out."""
    alike = defaultdict[tuple[Stack, str, str], list[str]](list)
    for node in nodes:
        for process in _shown(node, node.name in suspects):
            program = "" if process.stack.frames else process.seen.program
            alike[process.stack, program, _state(process)].append(node.name)
    ordered = sorted(alike.items(), key=lambda item: -len(item[1]))
    odd = [item for item in ordered if all(name in suspects for name in item[1])]
    rest = [item for item in ordered if not all(name in suspects for name in item[1])]
    # The largest of the rest is what the suspects are compared with.
    kept = (odd[: MOST_GROUPS - bool(rest)] + rest)[:MOST_GROUPS]
    groups = tuple(
        StackGroup(tuple(dict.fromkeys(names)), len(names), line(state), _frames(stack, program))
        for (stack, program, state), names in kept
    )
    return groups, len(ordered) - len(kept)


def _shown(node: Node, is_suspect: bool) -> Iterator[Process]:
    yield from node.workers or (p for p in node.processes if not p.is_helper)
    is_late = is_suspect and any(worker.stack.is_in_loader for worker in node.workers)
    for process in node.processes:
        if process in node.workers or not (node.workers or process.is_helper):
            continue
        if process.is_stopped or process.is_stuck or (is_late and _is_loading(process)):
            yield process


def _is_loading(process: Process) -> bool:
    """Whether it is a DataLoader's child in the middle of a batch."""
    stack = process.stack
    return stack.role is Role.HELPER and any(c.file.endswith("/fetch.py") for c in stack.calls)


def _state(process: Process) -> str:
    place = process.seen.kernel_function
    return f"{process.doing[0]}, in {place}" if place and process.is_stuck else process.doing[0]


def _frames(stack: Stack, program: str) -> tuple[str, ...]:
    frames = [*stack.frames] or [program]
    if len(frames) > MOST_FRAMES:
        frames[MOST_FRAMES - _OUTER_FRAMES - 1 : -_OUTER_FRAMES] = ["..."]
    return tuple(map(line, frames))
