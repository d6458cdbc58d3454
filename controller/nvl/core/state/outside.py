"""An outside scheduler, which places the jobs on its own racks. None of this is stored."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class OutsideScheduler:
    #: Its name in codes and in the owners of holds.
    name: str
    #: Its name in messages.
    title: str
    #: The racks, by name, that nvlctl schedules. All others belong to this scheduler.
    nvlctl_racks: frozenset[str] = frozenset()
    #: Whether it is asked to take its jobs off nodes that they must leave.
    evicts: bool = False

    @property
    def owner_prefix(self) -> str:
        """The prefix of the owner of each hold that mirrors one of its drains.

        A person's name never has a colon.
        """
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
