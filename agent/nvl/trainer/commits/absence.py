"""Noticing that some workers do not commit, which would otherwise leave all of them waiting."""

import contextlib
import time

from torch.distributed.distributed_c10d import _world

from nvl.trainer.errors import TrainerError
from nvl.trainer.meeting.group import communicating
from nvl.trainer.meeting.mesh import Mesh

_LOOK_SECONDS, _MOST_ASKED = 10, 4


class Absence:
    """Each worker asks only the next few, so that a late vote costs a large job no more time."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._votes = self._step = 0
        self._collectives: dict[str, int] = {}
        self._began = self._looked_at = 0.0
        if mesh.size > 1:
            with communicating():
                # In this order, a collective that follows a vote is never seen without it.
                mesh.serve("progress", lambda channel: channel.send([_collectives(), self._votes]))

    def note_vote(self, step: int) -> None:
        self._votes, self._step, self._collectives = self._votes + 1, step, _collectives()

    def begin_wait(self) -> None:
        self._began = self._looked_at = time.monotonic()

    def check(self) -> None:
        """A worker that has not cast the last vote may only be late."""
        mesh = self._mesh
        if (now := time.monotonic()) < self._looked_at + _LOOK_SECONDS or not self._votes:
            return
        self._looked_at, counts = now, _collectives()
        is_overdue = now - self._began > mesh.transport.timeout.total_seconds()
        used = {name: n for name, n in counts.items() if n > self._collectives.get(name, 0)}

        def is_absent(rank: int) -> bool:
            with contextlib.closing(mesh.call("progress", rank)) as channel:
                theirs, votes = channel.receive()
            # It waits in a collective that this worker will begin only after its own wait.
            is_stuck = any(theirs.get(name, 0) > count for name, count in used.items())
            return votes < self._votes and (is_overdue or is_stuck)

        others = [(mesh.me + n) % mesh.size for n in range(1, mesh.size)[:_MOST_ASKED]]
        if (rank := mesh.in_thread(lambda: next(filter(is_absent, others), None))) is not None:
            raise skipped(f"rank {mesh.me} committed step {self._step}, and rank {rank} has not")


def skipped(what: str) -> TrainerError:
    return TrainerError(f"{what}; every rank must call run.commit for the same steps")


def _collectives() -> dict[str, int]:
    """By group, how many this worker has begun."""
    counts: dict[str, int] = {}
    for group, name in [*_world.pg_names.items()]:
        # Only torch's own backends count them.
        with contextlib.suppress(RuntimeError):
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts
