"""An outside scheduler, which places the jobs on its own racks. None of this is stored."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class OutsideScheduler:
    #: As programs know it.
    name: str
    #: As people do.
    title: str
    #: The names of the only racks that are not its.
    nvlctl_racks: frozenset[str] = frozenset()
    #: Whether it is asked to take its jobs off nodes that they must leave.
    evicts: bool = False

    @property
    def owner_prefix(self) -> str:
        """Starts the owner of each hold that mirrors one of its drains. No person's has a colon."""
        return f"{self.name}:"


@dataclass(frozen=True, slots=True)
class OutsideDrain:
    user: str
    reason: str


@dataclass(frozen=True, slots=True)
class OutsideNode:
    """What an outside scheduler says of a node."""

    #: One of its jobs is running there, or is still ending.
    is_busy: bool
    #: It will start nothing there until somebody undrains the node.
    is_drained: bool
    #: Set if the node was taken out of service there, by anyone but nvlctl.
    others_drain: OutsideDrain | None = None
