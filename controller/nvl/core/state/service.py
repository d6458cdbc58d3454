"""Services, and the commands about them.

The fields of `Service` and `Revision` are the stored format: add only fields that have defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nvl.core.state.job import Choice
from nvl.options.spec import JobSpec


@dataclass(slots=True)
class Revision:
    """What a replica runs."""

    number: int
    made_at: float
    spec: JobSpec
    ready_path: str = ""
    #: One of its replicas has been ready.
    has_served: bool = False


@dataclass(slots=True)
class Service:
    id: str
    latest: Revision
    replicas: int
    submitted_at: float
    #: Of each replica, as they were worked out at submission.
    spares: int
    choice: Choice | None
    #: How long a replica may take to become ready, and the most that it may take to leave.
    ready_seconds: float
    linger_seconds: float
    #: During an update, the revision that is known to work.
    previous: Revision | None = None
    #: Why the update has stopped, or why no replica can be added.
    update_problem: str = ""
    problem: str = ""
    #: The most replicas that have been ready at once, up to `replicas`. With fewer, it is short.
    most_ready: int = 0
    #: Since when fewer have been ready than it should have.
    short_since: float | None = None
    #: The last number that was given to a replica.
    serial: int = 0
    stopped_at: float | None = None
    #: It may have been changed since its record was made, so no replica is added unasked.
    is_held: bool = False

    @property
    def name(self) -> str:
        return self.latest.spec.name

    @property
    def user(self) -> str:
        return self.latest.spec.user

    @property
    def trusted(self) -> Revision:
        """For every new replica but the one with which an update goes forward."""
        is_good = self.latest.has_served and not self.update_problem
        return self.latest if is_good else self.previous or self.latest


@dataclass(frozen=True, slots=True)
class SubmitService:
    service_id: str
    spec: JobSpec
    replicas: int
    ready_path: str = ""
    ready_seconds: float | None = None
    linger_seconds: float | None = None
    is_by_operator: bool = True


@dataclass(frozen=True, slots=True)
class ScaleService:
    name: str
    replicas: int
    actor: str


@dataclass(frozen=True, slots=True)
class UpdateService:
    """What is empty or None stays as it is."""

    name: str
    command: tuple[str, ...] = ()
    #: It adds to the service's.
    environment: Mapping[str, str] = field(default_factory=dict)
    directory: str = ""
    image: str | None = None
    memory_bytes: int | None = None
    ready_path: str | None = None
    ready_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class StopService:
    name: str
    actor: str
