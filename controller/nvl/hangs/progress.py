"""Who is behind, by the counts of collectives that torch's flight recorder and NCCL keep."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from nvl.core.state.words import counted
from nvl.hangs.workers import Node, Process
from nvl.proto.v1.collectives_pb2 import NcclReport

_MOST_GROUPS, _MOST_ODD_RANKS, _MOST_LINES = 32, 64, 16


def behind_in_recorder(nodes: Sequence[Node]) -> dict[Process, str]:
    """One that is ahead in another group is left out, since it is waiting there."""
    behind, ahead = {}, set()
    for counts in _counts(nodes).values():
        least, most = min(counts.values()), max(counts.values())
        for worker, count in counts.items():
            if count > least:
                ahead.add(worker)
            elif count < most:
                behind[worker] = f"is {counted(most - count, 'collective')} behind its group"
    return {worker: evidence for worker, evidence in behind.items() if worker not in ahead}


def recorder_summary(nodes: Sequence[Node]) -> list[str]:
    """A line for each group, the uneven ones first."""
    tallies = {name[:64]: Counter(counts.values()) for name, counts in _counts(nodes).items()}
    lines = []
    for name in sorted(tallies, key=lambda name: -len(tallies[name]))[:_MOST_LINES]:
        usual = tallies[name].most_common(4)
        parts = (f"{count:,} by {counted(ranks, 'rank')}" for count, ranks in usual)
        lines.append(f"Collectives begun in group {name}: {', '.join(parts)}")
    if len(tallies) > _MOST_LINES:
        lines.append(f"Left out: {counted(len(tallies) - _MOST_LINES, 'group')}")
    return lines


def odd_to_nccl(nodes: Sequence[Node], reports: Sequence[NcclReport]) -> dict[Node, str]:
    """Every node's NCCL reports on the whole job, so a rank counts if most reports have it."""
    votes = Counter(
        odd
        for report in reports
        for odd in {
            (r.address, r.pid, r.is_unresponsive) for r in report.odd_ranks[:_MOST_ODD_RANKS]
        }
    )
    at_address = defaultdict(list)
    for node in nodes:
        at_address[node.address].append(node)
    lost, behind = {}, {}
    for (address, pid, is_unresponsive), count in votes.items():
        if not address or 2 * count <= len(reports):
            continue
        found = at_address[address]
        if len(found) > 1:
            found = [n for n in found if any(pid == p.seen.inner_pid for p in n.processes)]
        if len(found) == 1 and is_unresponsive:
            lost[found[0]] = "has a rank that does not answer NCCL"
        elif len(found) == 1:
            behind[found[0]] = "has a rank that NCCL finds behind in collectives"
    return lost or behind


def _counts(nodes: Sequence[Node]) -> dict[str, dict[Process, int]]:
    counts = defaultdict[str, dict[Process, int]](dict)
    for node in nodes:
        for worker in node.workers:
            for progress in worker.seen.groups[:_MOST_GROUPS]:
                counts[progress.group][worker] = progress.enqueued
    return counts
