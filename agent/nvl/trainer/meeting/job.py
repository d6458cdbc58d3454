"""Joining each generation of the job, and waiting for the next one after a failure."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from nvl.trainer import signals
from nvl.trainer.errors import STOPPED_STATUS, GenerationBroken, TrainerError, log
from nvl.trainer.meeting import layout
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.meeting.reports import Reports
from nvl.trainer.meeting.watch import Watch
from nvl.trainer.membership import WORKERS_VARIABLE, Membership, own_node
from nvl.trainer.transport import Transport

_CLEANUP_SECONDS = 5
#: The longest that training pauses after a checkpoint that was asked for.
_PAUSE_SECONDS = 30


def local_rank() -> int:
    """The index of this worker's GPU among those that it can see."""
    return _variable("LOCAL_RANK", 0)


class Job:
    def __init__(
        self,
        new_transport: Callable[[], Transport],
        tensor_parallel: int | None,
        recovery_seconds: float,
    ) -> None:
        """There is no `tensor_parallel` where the script lays out its own model."""
        self._new_transport, self._tensor_parallel = new_transport, tensor_parallel or 1
        self._recovery_seconds = recovery_seconds
        path = os.environ.get("NVL_MEMBERSHIP")
        # Torchrun numbers its workers itself, and holds the master port.
        self.is_elastic = bool(path) and "TORCHELASTIC_RUN_ID" not in os.environ
        gpu = "NVL_GPU" if self.is_elastic else "LOCAL_RANK"
        self._me = layout.Worker(
            own_node() if path else "", _variable(gpu, 0) if gpu in os.environ else None
        )
        self.generation = 0
        #: The last of nvlctl's requests for a checkpoint that was answered.
        self.answered_request = 0
        self.reports = Reports(self._me.gpu, tensor_parallel, is_elastic=self.is_elastic)
        self._watch = Watch(path, self.reports) if path else None
        self._mesh: Mesh | None = None
        self._deadline: float | None = None
        self._cleanups: list[threading.Thread] = []

    @property
    def checkpoint_request(self) -> int:
        return self._watch.membership.checkpoint_request if self._watch else 0

    @property
    def latest_generation(self) -> int:
        return self._watch.membership.generation if self._watch else 0

    @property
    def is_degradable(self) -> bool:
        return bool(self._watch and self.is_elastic and self._watch.membership.replicas)

    @property
    def id(self) -> str:
        return self._watch.membership.job_id if self._watch else ""

    @property
    def name(self) -> str:
        return os.environ.get("NVL_JOB", "")

    @property
    def is_told_to_stop(self) -> bool:
        return signals.warned.is_set()

    @property
    def is_standby(self) -> bool:
        return (
            self._watch is not None
            and os.environ.get("NVL_STANDBY") == "1"
            and self._watch.membership.gpus_of(self._me.node) is None
        )

    def on_look(self, listener: Callable[[int, Mesh | None], None]) -> None:
        """The watching thread calls it often, with the generation and the mesh that is in use."""
        if self._watch and self.is_elastic:
            self._watch.on_look = listener

    def stand_by(self) -> None:
        assert self._watch
        membership = self._watch.membership
        self.reports.enter("warm")
        # Without a deadline the watch looks seldom, and this is the wait that must be short.
        self._watch.set_deadline(float("inf"))
        while membership.gpus_of(self._me.node) is None:
            if self.is_told_to_stop:
                raise SystemExit(STOPPED_STATUS)
            membership = self._watch.after(membership.generation, 0.2) or self._watch.membership

    def join_generation(self) -> Mesh:
        """Meet the newest generation's workers."""
        if self.is_elastic and not self.generation and "NVL_SECRET" not in os.environ:
            log.warning(
                "NVL_SECRET is not set, so anyone who knows the job's id can join its group"
            )
        deadline = self._start_clock()
        latest = self._watch.membership if self._watch else None
        membership = latest if self.is_elastic else None
        self.generation = latest.generation if latest else 0
        self.reports.enter("joining", self.generation)
        if membership and self._me.gpu is not None and (most := _variable(WORKERS_VARIABLE, 0)):
            membership = membership.with_first_gpus(most)
        places, me = self._place(membership)
        mesh = self._mesh = Mesh(places, me, self._new_transport(), membership)
        if self._watch and membership:
            self._watch.guard(mesh, self.generation)
        mesh.form(max(deadline - time.monotonic(), 0) + 1)
        return mesh

    def mark_recovered(self) -> None:
        self._deadline = None
        if self._watch:
            self._watch.set_deadline(None)

    def pause_after_checkpoint(self, request: int) -> None:
        """Whoever asked for a checkpoint is about to act, and would undo any further step."""
        deadline = time.monotonic() + _PAUSE_SECONDS
        while self._watch and not self.is_told_to_stop and time.monotonic() < deadline:
            if self._watch.await_withdrawal(self.generation, request, 0.2):
                return

    def report_losses(self) -> None:
        """After a failure, and before anything slow: nvlctl may be waiting for this word."""
        if self._watch:
            self._watch.set_deadline(self._deadline or float("inf"))
            self._watch.look()

    def has_next_generation(self, seconds: float) -> bool:
        """Whether one begins within that time."""
        return bool(self._watch and self.is_elastic and self._watch.after(self.generation, seconds))

    def await_next_generation(self, broken: GenerationBroken) -> None:
        """Returns when there is a new generation to join."""
        if not (self._watch and self.is_elastic):
            raise TrainerError(f"a collective failed: {broken}") from None
        deadline = self._start_clock()
        log.warning("generation %d broke off: %s", self.generation, broken)
        self.reports.enter("joining")
        # The mesh stays open meanwhile, or our neighbours would report this node lost too.
        seconds = deadline - time.monotonic()
        if not self._watch.after(self.generation, max(seconds, 0)) or seconds <= 0:
            cause = "not every worker arrived in time" if seconds <= 0 else broken
            raise TrainerError(
                f"gave up after {self._recovery_seconds:g} s without a working group, at "
                f"generation {self.generation}: {cause}"
            ) from None
        self._leave()

    def leave_together(self) -> None:
        """Wait for the others, so that none loses a socket early or reports this node lost."""
        if self._watch:
            self._watch.release()
        if self._mesh:
            with contextlib.suppress(GenerationBroken):
                self._mesh.control.barrier()

    def leave_early(self) -> None:
        """For a script that has left its loop. The others may not have, so there is no barrier."""
        if self._watch:
            self._watch.release()
        if self._mesh:
            self._mesh.wait_for_all_to_leave(_CLEANUP_SECONDS)

    def close(self) -> None:
        self._leave()
        if self._watch:
            self._watch.close()
        self.reports.close()
        # A thread that returns from torch while Python shuts down aborts the process.
        deadline = time.monotonic() + _CLEANUP_SECONDS
        for thread in self._cleanups:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start_clock(self) -> float:
        """Further failures do not extend the deadline, so a job that never steps again does end."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._recovery_seconds
        if self._watch:
            self._watch.set_deadline(self._deadline)
        return self._deadline

    def _leave(self) -> None:
        if self._watch:
            self._watch.release()
        if self._mesh:
            self._cleanups = [
                *filter(threading.Thread.is_alive, self._cleanups),
                self._mesh.close(),
            ]
            self._mesh = None

    def _place(self, membership: Membership | None) -> tuple[layout.Layout, int]:
        if membership is None:
            rank, size = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
            unset = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
            if rank >= size or (size > 1 and unset):
                cause = f"RANK is {rank}" if rank >= size else f"{unset[0]} is not set"
                raise TrainerError(f"WORLD_SIZE is {size}, but {cause}")
            return layout.by_node([str(n) for n in range(size)], self._tensor_parallel), rank
        node, gpu = self._me
        if gpu is None:
            places = layout.by_node([m.node for m in membership.members], self._tensor_parallel)
        else:
            places = layout.by_gpu(membership, self._tensor_parallel)
        if self._me not in places.workers:
            who = node if gpu is None else f"GPU {gpu} of {node}"
            raise TrainerError(f"{who} is not a member of generation {membership.generation}")
        return places, places.workers.index(self._me)


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise TrainerError(f"{name} must be a whole number, not {text!r}")
    return int(text)
