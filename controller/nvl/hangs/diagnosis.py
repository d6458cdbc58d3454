"""From the answers of a job's nodes to a diagnosis."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nvl.common.text import printable, shorten
from nvl.core.state.suspects import Diagnosis
from nvl.core.state.words import counted
from nvl.hangs import groups, progress
from nvl.hangs.rules import Judge
from nvl.hangs.workers import MOST_PROCESSES, Node, Process, Stacks, find_workers
from nvl.proto.v1 import stacks_pb2 as pb
from nvl.proto.v1.collectives_pb2 import NcclReport

MOST_PROBLEMS = 16
_MOST_PROBLEMS_OF_NODE = 10
_MOST_REPORT_LENGTH = 8192


@dataclass(frozen=True)
class Member:
    node: str
    #: As its agent gave it, for NCCL's report.
    address: str = ""
    #: None if it did not answer, or its run has ended.
    answer: pb.NodeStacks | None = None
    #: Why there is no answer, such as "its agent is not connected".
    problem: str = ""
    #: Its run has ended with status 0.
    has_exited: bool = False


def diagnose(members: Sequence[Member], *, is_stalled: bool) -> Diagnosis:
    """`members` are in rank order. `is_stalled`: the job's steps or traffic have stopped."""
    stacks = Stacks()
    nodes = [_node(member, stacks) for member in members]
    find_workers(nodes)
    nccl = [m.answer.nccl for m in members if m.answer and m.answer.HasField("nccl")]
    verdict = Judge(nodes, nccl, is_stalled).verdict()
    shown, left_out = groups.group(nodes, verdict.suspects)
    return Diagnosis(
        groups=shown,
        suspects=verdict.suspects,
        remark=verdict.remark,
        is_working=_is_working(nodes),
        problems=_problems(members, left_out),
        reports=_reports(nodes, nccl),
    )


def _node(member: Member, stacks: Stacks) -> Node:
    seen = member.answer.processes[:MOST_PROCESSES] if member.answer else []
    processes = [Process(member.node, each, stacks.of(each)) for each in seen]
    return Node(member.node, member.address, member.has_exited, processes)


def _is_working(nodes: Sequence[Node]) -> bool:
    advancing = [w.is_advancing for node in nodes for w in node.workers if w.wait]
    return 2 * sum(advancing) > len(advancing) or any(node.is_working for node in nodes)


def _problems(members: Sequence[Member], groups_left_out: int) -> tuple[str, ...]:
    nodes = defaultdict(list)
    for member in members:
        if member.answer:
            own = member.answer.problems[:_MOST_PROBLEMS_OF_NODE]
        else:
            own = [member.problem or "it did not answer"] * (not member.has_exited)
        for problem in dict.fromkeys(each[: groups.MOST_LENGTH] for each in own):
            nodes[problem].append(member.node)
    problems = [
        groups.line(f"{_some(names)}: {problem}")
        for problem, names in sorted(nodes.items(), key=lambda item: -len(item[1]))
    ]
    if groups_left_out:
        problems.insert(0, f"left out {counted(groups_left_out, 'smaller group')} of processes")
    if (excess := len(problems) - MOST_PROBLEMS + 1) > 1:
        problems[-excess:] = [f"left out {counted(excess, 'more problem')}"]
    return tuple(problems)


def _some(names: list[str]) -> str:
    if len(names) <= 3:
        return ", ".join(names)
    return f"{names[0]} and {counted(len(names) - 1, 'other node')}"


def _reports(nodes: Sequence[Node], nccl: Sequence[NcclReport]) -> dict[str, str]:
    fullest = max(nccl, key=lambda report: len(report.odd_ranks), default=NcclReport())
    lines = {
        "NCCL": fullest.text[:_MOST_REPORT_LENGTH].splitlines(),
        "flight recorder": progress.recorder_summary(nodes),
    }
    texts = {source: "\n".join(map(printable, each)) for source, each in lines.items() if each}
    return {source: shorten(text, _MOST_REPORT_LENGTH) for source, text in texts.items()}
