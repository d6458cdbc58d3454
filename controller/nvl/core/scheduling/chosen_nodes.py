"""What a job's `--rack`, `--nodelist` and `--exclude` come to, when it is submitted."""

from collections import Counter
from collections.abc import Collection

from nvl.core.scheduling.placement import DEFAULT_SLICE, by_rack, default_slice, slices_among
from nvl.core.state.inputs import Invalid
from nvl.core.state.job import Choice
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted
from nvl.options.spec import JobSpec


def choice_of(cluster: ClusterView, spec: JobSpec, *, is_by_operator: bool) -> Choice | None:
    """Racks become nodes here, so that a rack's new name strands no job. Raises `Refused`."""
    never = frozenset(cluster.node(name).name for name in spec.exclude)
    named = [*map(cluster.node, dict.fromkeys(spec.nodelist))]
    racks = [cluster.nodes_in(name) for name in dict.fromkeys(spec.racks)]
    if not (named or racks):
        return Choice(never=never) if never else None
    in_racks = [node for rack in racks for node in rack]
    allowed = {node.name for node in in_racks or named} - never
    nodes = [node for node in named or in_racks if node.name in allowed]
    if outside := next((node for node in nodes if node.is_outside), None):
        title = (scheduler := cluster.scheduler_of(outside)) and scheduler.title
        raise Invalid(f"{outside.name} belongs to {title}, which starts the jobs there")
    if len(nodes) < spec.nodes:
        raise Invalid(
            f"the job needs {counted(spec.nodes, 'node')}, and --rack, --nodelist and --exclude "
            f"leave it {len(nodes):,}"
        )
    meant = named or [node for rack in racks for node in _drained_together(rack)]
    drained = (node.name for node in meant if node.holds and is_by_operator)
    only = frozenset(node.name for node in nodes)
    return Choice(only, drained=only.intersection(drained))


def _drained_together(rack: list[Node]) -> list[Node]:
    """A drain that few of the rack's nodes have is for a fault of their own, and is not meant."""
    reasons = {node.name: {hold.reason for _, hold in node.owned_holds} for node in rack}
    counts = Counter(reason for own in reasons.values() for reason in own)
    shared = {reason for reason, count in counts.items() if 2 * count > len(rack)}
    return [node for node in rack if reasons[node.name] <= shared] if all(reasons.values()) else []


def slice_size(cluster: ClusterView, spec: JobSpec, choice: Choice | None) -> int:
    """By default, the usual size if the chosen nodes hold it, or else the largest that they do."""
    nodes: Collection[str] = choice.only if choice else ()
    if not nodes:
        size = spec.slice_size or default_slice(map(len, cluster.rack_nodes.values()), spec.nodes)
        # One that is too large for the cluster waits, whatever it excludes.
        if not (choice and _holds(cluster, cluster.nodes, spec, size)):
            return size
        nodes = cluster.nodes.keys() - choice.never
        if _holds(cluster, nodes, spec, size):
            return size
    most = max(map(len, by_rack(cluster, nodes).values()), default=1)
    usual = [size for size in (spec.nodes, DEFAULT_SLICE) if size <= most]
    sizes = [spec.slice_size] if spec.slice_size else [*usual, *range(most, 0, -1)]
    for size in sizes:
        if _holds(cluster, nodes, spec, size):
            return size
    raise Invalid(
        f"the nodes that the job chose do not hold {counted(spec.nodes, 'node')} in slices of "
        f"{sizes[-1]}, each in one rack; choose other nodes, or a smaller --slice"
    )


def _holds(cluster: ClusterView, nodes: Collection[str], spec: JobSpec, size: int) -> bool:
    return not spec.nodes % size and slices_among(cluster, nodes, size) * size >= spec.nodes
