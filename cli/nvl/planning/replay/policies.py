"""The choices of `replay --policy`, kept apart so that its help loads no scheduler."""

from enum import StrEnum


class PlacementPolicy(StrEnum):
    """How a replay places jobs. docs/planning.md explains each."""

    BLIND = "blind"
    RACKS = "racks"
    SLICES = "slices"
    DEFRAG = "defrag"
    LENDING = "lending"


class GroupPolicy(StrEnum):
    """What a replayed replica does when it loses a GPU, and has no spare."""

    DROP = "drop"
    REDUCE = "reduce"
    BOOST = "boost"
