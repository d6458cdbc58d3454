"""What a job asks for.

The fields of `JobSpec` are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass, field
from enum import StrEnum


class Recovery(StrEnum):
    RESTART = "restart"
    IN_PLACE = "in-place"


@dataclass(frozen=True, slots=True)
class JobSpec:
    name: str
    user: str
    nodes: int
    command: tuple[str, ...]
    #: None asks for the default, which is settled on submission.
    slice_size: int | None = None
    spares: int | None = None
    priority: int = 0
    restartable: bool = False
    recovery: Recovery = Recovery.RESTART
    retries: int = 0
    directory: str = "/"
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    #: It may borrow idle nodes, and gives way. Such a job is also `restartable`.
    preemptible: bool = False
    #: Of running, over all its generations.
    time_limit_seconds: float | None = None
    #: Such as "SIGUSR1". Empty for the site's.
    warning_signal: str = ""
    #: With no node to swap in, it goes on without the GPUs that have failed.
    degradable: bool = False
    #: The GPUs in a replica. None for a node's. What nvl.trainer reports goes before it.
    tensor_parallel: int | None = None
    warm_spares: bool = False
    image: str = ""
    output_pattern: str = ""
    #: None for the agent's default.
    umask: int | None = None
