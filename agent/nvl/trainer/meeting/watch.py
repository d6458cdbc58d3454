"""A thread that watches the membership file while the script's own thread trains or is stuck."""

import threading
import time
from collections.abc import Callable

from nvl.trainer.errors import TrainerError
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.meeting.reports import Reports
from nvl.trainer.membership import Membership, MembershipFile

#: Each poll takes the interpreter's lock from training, so polls are rare while all is well.
_SLOW_POLL_SECONDS, _FAST_POLL_SECONDS = 0.05, 0.002


class Watch:
    def __init__(self, path: str, reports: Reports) -> None:
        self._file = MembershipFile(path)
        self._reports = reports
        self._membership = self._file.read()
        self._error: TrainerError | None = None
        self._guarded: tuple[Mesh, int] | None = None
        self._deadline: float | None = None
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._is_closed = False
        #: Called at each look, with the generation and the mesh that is guarded.
        self.on_look: Callable[[int, Mesh | None], None] = lambda *_: None
        self._thread = threading.Thread(target=self._run, name="nvl-watch", daemon=True)
        self._thread.start()

    @property
    def membership(self) -> Membership:
        if self._error:
            raise self._error
        return self._membership

    def guard(self, mesh: Mesh, generation: int) -> None:
        """Sever the mesh once its generation is over, or the deadline has passed."""
        with self._changed:
            self._guarded = mesh, generation

    def release(self) -> None:
        with self._changed:
            self._guarded = None

    def set_deadline(self, deadline: float | None) -> None:
        with self._changed:
            self._deadline = deadline
        self._wake.set()

    def after(self, generation: int, seconds: float) -> Membership | None:
        with self._changed:
            is_newer = self._changed.wait_for(
                lambda: self.membership.generation > generation, seconds
            )
        return self.membership if is_newer else None

    def await_withdrawal(self, generation: int, request: int, seconds: float) -> bool:
        """Whether the generation, or its request for a checkpoint, has ended."""
        with self._changed:
            return self._changed.wait_for(
                lambda: (
                    (self.membership.generation, self.membership.checkpoint_request)
                    != (generation, request)
                ),
                seconds,
            )

    def look(self) -> None:
        with self._changed:
            self._look()
            self._changed.notify_all()
            self.on_look(self._membership.generation, self._guarded and self._guarded[0])

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        pause = _FAST_POLL_SECONDS
        while not self._is_closed:
            if self._wake.wait(pause):
                self._wake.clear()
                pause = _FAST_POLL_SECONDS
            pause = min(pause * 1.05, _SLOW_POLL_SECONDS if self._deadline is None else 0.01)
            self.look()
            self._reports.send_if_due()

    def _look(self) -> None:
        try:
            self._membership = self._file.read()
        except TrainerError as error:
            self._error = error
        if self._guarded:
            mesh, generation = self._guarded
            is_late = self._deadline is not None and time.monotonic() >= self._deadline
            if self._error or is_late or self._membership.generation > generation:
                mesh.transport.sever()
            elif nodes := mesh.lost_nodes():
                self._reports.note_lost(nodes)
