"""What the core has yet to be told of Kubernetes's nodes, groups and other pods."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from nvl.controller.config.kubernetes import NAME
from nvl.controller.integrations.kubernetes import group_facts, node_facts
from nvl.controller.integrations.kubernetes.group_facts import Reading
from nvl.controller.integrations.kubernetes.inventory import Inventory
from nvl.core.outside import groups
from nvl.core.state.inputs import GroupReport, Input, OutsideJobs, OutsideReport
from nvl.core.state.outside import OutsideNode
from nvl.core.state.outside_job import JobFacts
from nvl.core.state.view import ClusterView


def read_group(cluster: ClusterView, inventory: Inventory, job_id: str) -> Reading:
    inventory.drop_if_empty(job_id)
    if (group := inventory.groups.get(job_id)) is None:
        return group_facts.VANISHED
    why_refused = partial(groups.why_refused, cluster, cluster.jobs.get(job_id))
    return group_facts.read(inventory, group, why_refused)


def gather(
    cluster: ClusterView,
    inventory: Inventory,
    names: list[str],
    uids: set[str],
    readings: Mapping[str, Reading],
) -> Iterator[Input]:
    """Of these nodes, other pods and groups."""
    if nodes := dict(_of_nodes(cluster, inventory, names)):
        yield OutsideReport(nodes)
    uids = uids.union(pod.metadata.uid for name in names for pod in inventory.others_on(name))
    if others := dict(_of_others(cluster, inventory, uids)):
        yield OutsideJobs(others)
    reports = (GroupReport(job_id, reading.facts) for job_id, reading in readings.items())
    yield from (report for report in reports if groups.is_news(cluster, report))


def _of_nodes(
    cluster: ClusterView, inventory: Inventory, names: Iterable[str]
) -> Iterator[tuple[str, OutsideNode]]:
    for node in cluster.known_nodes(names):
        if node.is_outside:
            told = cluster.contacts[node.name].outside
            seen = node_facts.of_node(inventory, node.name)
            is_mirrored = any(owner.startswith(f"{NAME}:") for owner in node.holds)
            if seen != told or is_mirrored != bool(seen.others_drain):
                yield node.name, seen


def _of_others(
    cluster: ClusterView, inventory: Inventory, uids: Iterable[str]
) -> Iterator[tuple[str, JobFacts | None]]:
    for uid in uids:
        pod, job_id = inventory.others.get(uid), node_facts.id_of_other(uid)
        node = cluster.nodes.get(inventory.own_name(pod.spec.node_name)) if pod else None
        facts = node_facts.of_other(pod, node.name) if pod and node and node.is_outside else None
        if job := cluster.outside_jobs.get(job_id):
            if not job.is_finished and facts != job.facts:
                yield job_id, facts
        elif pod and facts and not pod.has_ended:
            yield job_id, facts
