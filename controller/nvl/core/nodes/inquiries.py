"""Having agents read their hardware afresh, and knowing when they have."""

from collections.abc import Collection

from nvl.core.state.cluster import Cluster
from nvl.core.state.view import ClusterView


def ask(cluster: Cluster, names: Collection[str], *, urgent: bool = False) -> int:
    """Returns the inquiry's number, which an earlier controller will not have used."""
    contacts = [cluster.contacts[name] for name in names]
    number = max([int(cluster.now.unix * 1e6), *(contact.inquiry for contact in contacts)]) + 1
    for contact in contacts:
        contact.inquiry = number
    cluster.reassign(names, urgent=urgent)
    return number


def has_answered(cluster: ClusterView, name: str, number: int) -> bool:
    """The answer to a later inquiry will do."""
    contact = cluster.contacts[name]
    return number <= contact.answered_inquiry <= contact.inquiry
