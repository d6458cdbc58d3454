"""A job's part in a service, and what its agent sees of its server.

The fields of `Replica` are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Replica:
    service_id: str
    revision: int
    ready_path: str
    #: The generation that passes its probe, or 0.
    ready_generation: int = 0
    #: As of its service's last review. `replicas.is_ready` says whether it is now.
    is_ready: bool = False
    #: While it runs and is not ready, since when.
    unready_since: float | None = None
    has_served: bool = False
    #: Until it is first ready, the id of the replica whose place it takes.
    replaces: str = ""
    #: When it left the endpoints for good, and why.
    left_at: float | None = None
    left_for: str = ""


@dataclass(frozen=True, slots=True)
class Serving:
    """What the agent of a replica's rank 0 sees."""

    job_id: str
    launch: int
    is_ready: bool
    #: No connection to its port is open. Only known of a replica that is leaving.
    is_idle: bool = False
    #: Why it is not ready.
    problem: str = ""
