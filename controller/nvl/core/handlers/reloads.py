"""Taking up a new policy."""

from nvl.core.alerts import brakes
from nvl.core.nodes import racks
from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import NewPolicy


def take_policy(cluster: Cluster, news: NewPolicy) -> None:
    old, new = cluster.policy, news.policy
    cluster.set_policy(new)
    brakes.note_mode(cluster)
    # Whose a rack is follows from its name, and no step may see that half changed.
    if new.rack_names != old.rack_names:
        for node in [*cluster.nodes.values()]:
            racks.locate(cluster, node)
    if new.outside != old.outside:
        cluster.follow_schedulers()
