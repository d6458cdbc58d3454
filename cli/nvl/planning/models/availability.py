"""How many nodes slices can use, when each node is down on its own with the same chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, lgamma, log, log1p

#: A larger slice keeps more traffic on NVLink, which is worth this share of the usable nodes.
TOLERANCE = 0.01


@dataclass(frozen=True)
class Fleet:
    racks: int
    rack_nodes: int
    #: The mean time between one node's interruptions.
    node_days: float

    @property
    def nodes(self) -> int:
        return self.racks * self.rack_nodes

    def usable_nodes(self, size: int, unavailable: float) -> float:
        """The mean: each rack holds as many whole slices as its healthy nodes allow."""
        return self.racks * sum(
            healthy // size * size * _chance(healthy, self.rack_nodes, unavailable)
            for healthy in range(size, self.rack_nodes + 1)
        )

    def recommended_slice(self, sizes: Sequence[int], unavailable: float) -> int:
        """The largest that comes within the tolerance of the best."""
        usable = {size: self.usable_nodes(size, unavailable) for size in sizes}
        enough = max(usable.values()) * (1 - TOLERANCE)
        return max(size for size in sizes if usable[size] >= enough)

    def hours_between_interruptions(self, nodes: int) -> float:
        return self.node_days * 24 / nodes


def _chance(healthy: int, nodes: int, unavailable: float) -> float:
    """The binomial, in logarithms so that a large rack overflows nothing."""
    down = nodes - healthy
    if unavailable in (0, 1):
        return float(down == nodes * unavailable)
    ways = lgamma(nodes + 1) - lgamma(healthy + 1) - lgamma(down + 1)
    return exp(ways + down * log(unavailable) + healthy * log1p(-unavailable))
