"""Carrying out a command once, although a caller who got no answer sends it again."""

from collections.abc import Callable
from typing import Any

from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import Once

#: A repeat follows within seconds, as soon as there is a leader again.
MAX_RECEIPTS = 256


def once(cluster: Cluster, item: Once, take: Callable[[Cluster, Any], None]) -> None:
    """The receipt is stored with what the command did, so the next leader has both or neither."""
    site = cluster.site
    if item.receipt not in site.receipts:
        take(cluster, item.command)
        site.receipts = [*site.receipts, item.receipt][-MAX_RECEIPTS:]
        cluster.save(site)
