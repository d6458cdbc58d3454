"""What the search is asked, and what it answers. Racks and jobs are any strings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class Movable:
    name: str
    #: The rack and the node count of each slice.
    slices: tuple[tuple[str, int], ...]
    #: What a move loses, however many of the slices change rack. Finite, and not negative.
    cost: float
    #: By rack, further nodes that its leaving frees. It needs none of them where it goes.
    spares: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Problem:
    """It must not change while a search of it is under way."""

    #: By rack. A full rack may be left out.
    free: Mapping[str, int]
    jobs: Sequence[Movable]
    #: The slices wanted: how many, and of how many nodes. Both are at least 1.
    count: int
    size: int

    def narrowed_by(self, plan: "Plan") -> "Problem | None":
        """What to search next, if the plan wants the spares of a job that stays put and keeps them.

        Those spares are left out, so the answer proves nothing about this problem.
        """
        staying = {
            job.name
            for job in self.jobs
            if job.spares and plan.moves.get(job.name) == tuple(rack for rack, _ in job.slices)
        }
        if not staying:
            return None
        jobs = [replace(job, spares={}) if job.name in staying else job for job in self.jobs]
        return replace(self, jobs=jobs)


@dataclass(frozen=True, slots=True)
class Plan:
    #: By job, the rack of each slice afterwards. Any may be as before: all are, for a job that is
    #: wanted only for its spares.
    moves: dict[str, tuple[str, ...]]
    #: The rack of each wanted slice.
    racks: tuple[str, ...]
    cost: float


@dataclass(frozen=True, slots=True)
class Outcome:
    plan: Plan | None
    #: No plan is cheaper; or, without a plan, there is none.
    proven: bool
    #: No plan costs less than this. Infinite once it is proven that there is none.
    bound: float
    steps: int
