"""One generation's commits.

A commit holds up its step only to copy the state to host memory. Then, beside the next step, the
workers vote, and each one's holder fetches a copy. The commit before it is kept until all that is
done, and the next commit waits for it. So at any moment some commit is whole.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from nvl.trainer.commits import snapshots
from nvl.trainer.commits.absence import Absence, skipped
from nvl.trainer.commits.copies import Copies
from nvl.trainer.commits.folder import Folder
from nvl.trainer.commits.pace import Measures, Pace, Plan
from nvl.trainer.commits.snapshots import Packed, Snapshot, Tag
from nvl.trainer.commits.writer import Writer
from nvl.trainer.errors import STOPPED_STATUS, log
from nvl.trainer.meeting.group import SideControl, communicating
from nvl.trainer.meeting.job import Job
from nvl.trainer.meeting.mesh import Mesh

_MICROSECONDS = 1e6


class Ballot(NamedTuple):
    """One worker's, or the largest of each over all of them."""

    step: int = 0
    #: Of its snapshot, if it has taken one.
    signature: int = 0
    saves: int = False
    is_writing: int = False
    #: nvlctl has told it to stop, or made this request for a checkpoint.
    stops: int = False
    request: int = 0
    #: It has heard of either, and waits for the outcome.
    waits: int = False
    #: Its function has returned, after this step.
    has_left: int = False


class Commits:
    def __init__(
        self,
        job: Job,
        mesh: Mesh,
        control: SideControl,
        copies: Copies,
        pace: Pace,
        folder: Folder | None,
        *,
        answers_nvlctl: bool,
    ) -> None:
        self._job, self._mesh, self._control, self.copies = job, mesh, control, copies
        self.pace, self._answers_nvlctl = pace, answers_nvlctl
        self._absence = Absence(mesh)
        #: This worker's, and those of the last vote.
        self._own = self._measures = pace.measures
        self._blocked = 0.0
        self._writer: Writer | None = None
        _, (token, job.answered_request) = self._gather(
            [secrets.randbits(32), job.answered_request]
        )
        pace.measures = self._own = self._measures
        self._writer = Writer(folder, job, mesh, control, token) if folder else None
        self._pending: Future[None] | None = None
        self._outcome, self._do_all_wait = Ballot(), False
        #: The last commit, every worker's signature of it, and when it was taken.
        self._last: tuple[Snapshot, list[int], float] | None = None
        #: The step and the time of the last vote.
        self._voted: tuple[int, float] | None = None
        self._step_seconds = deque[float](maxlen=3)
        copies.join(mesh)

    def begin_at(self, snapshot: Snapshot, saved_step: int) -> None:
        """Every worker has this commit. It gets new holders, and is saved if a save was lost."""
        step = self.pace.committed = snapshot.tag.step
        self.copies.keep(self._mesh, snapshot)
        signatures = [each for (each,) in self._control.gather([snapshot.signature])]
        self._last, self.pace.saved = (snapshot, signatures, time.monotonic()), saved_step
        if self._writer and snapshot.last_save > saved_step:
            self._writer.start(*self._last)
            self.pace.saved = step
        self._pending = self._mesh.start(lambda: self._spread(snapshot, signatures))

    def offer(self, step: int, state: Callable[[], Packed], *, saves: bool = False) -> None:
        """Call after each step. It exits if the job must stop.

        All workers call `state` at the same steps, so it may use collectives.
        """
        self._mesh.transport.check()
        if not (saves or self.pace.is_vote_due(step)):
            return
        self._time_steps(step)
        self._await_pending()
        # Only here, where every worker has heard the same votes.
        self.pace.measures, began = self._measures, time.monotonic()
        ballot, plan = self._ballot(step, saves=saves)
        if self._writer and (plan.saves or ballot.waits):
            self._writer.finish()
        self._cast(ballot, state if plan.commits else None)
        if ballot.waits:
            self._await_pending()
        if ballot.waits and self._do_all_wait:
            if not plan.commits:
                self._cast(ballot, state)
                self._await_pending()
            plan = Plan(commits=True, saves=self._writer is not None)
            self._answer(began)
        self.pace.note(step, plan)
        self._voted = step, time.monotonic()

    def confirm(self) -> None:
        """All call this. It returns only if no collective so far has ended with rubbish."""
        self._await_pending()
        self._settle()
        self._control.barrier()

    def finish(self, step: int, state: Callable[[], Packed] | None) -> None:
        """Returns once every worker has called it, and the last commit is on disk.

        If all give a `state`, that is a commit of `step`.
        """
        self._await_pending()
        self._settle()
        self._absence.note_vote(step)
        # No worker counts as absent here, since it may take any time over its last work.
        self._mesh.in_thread(lambda: self._vote(Ballot(step, has_left=True), None, 0))
        if self._writer:
            self._writer.finish()
            lacks_state = [True] in self._control.gather([state is None])
            if step > self.pace.committed and not lacks_state:
                self.pace.committed = step
                self._cast(Ballot(step), state)
                self._await_pending()
            if self._last and self._last[0].tag.step > self.pace.saved:
                self._job.reports.enter("saving")
                self._writer.start(*self._last)
                self._writer.finish()
            self._control.barrier()

    def _ballot(self, step: int, *, saves: bool) -> tuple[Ballot, Plan]:
        job, heard = self._job, self._outcome
        plan = self.pace.plan(step, is_writing=bool(heard.is_writing))
        if saves:
            plan = Plan(commits=True, saves=True)
        is_writing = plan.saves or bool(self._writer and self._writer.is_busy)
        ballot = Ballot(step, 0, plan.saves, is_writing)
        if self._answers_nvlctl:
            stops = job.is_told_to_stop or heard.stops
            request = max(job.checkpoint_request, heard.request)
            waits = stops or request > job.answered_request
            ballot = ballot._replace(stops=stops, request=request, waits=waits)
        return ballot, plan

    def _time_steps(self, step: int) -> None:
        if self._voted:
            last_step, at = self._voted
            # One slow stretch, as for an evaluation, is no reason to commit more often.
            self._step_seconds.append((time.monotonic() - at) / (step - last_step))
            self._own = self._own._replace(step=min(self._step_seconds))

    def _cast(self, ballot: Ballot, state: Callable[[], Packed] | None) -> None:
        taken_at, snapshot = time.monotonic(), self._take(ballot.step, state) if state else None
        if snapshot:
            snapshot.last_save = ballot.step if ballot.saves else self.pace.saved
        self._absence.note_vote(ballot.step)
        self._pending = self._mesh.start(lambda: self._vote(ballot, snapshot, taken_at))

    def _take(self, step: int, state: Callable[[], Packed]) -> Snapshot:
        mesh, buffers = self._mesh, self.copies.buffers
        # The step's own work on the device is no cost of the commit.
        self._settle()
        began = time.perf_counter() - buffers.allocating_seconds
        tag = Tag(self._job.generation, step)
        snapshot = snapshots.take(state(), tag, mesh.me, mesh.size, buffers)
        self._settle()
        self._blocked = time.perf_counter() - buffers.allocating_seconds - began
        self._job.reports.note_saving(self._blocked)
        return snapshot

    def _settle(self) -> None:
        with communicating():
            self._mesh.transport.settle()

    def _await_pending(self) -> None:
        if self._pending:
            self._absence.begin_wait()
            self._mesh.finish(self._pending, self._absence.check)
            self._pending = None

    def _vote(self, ballot: Ballot, snapshot: Snapshot | None, taken_at: float) -> None:
        mesh, began, used = self._mesh, time.monotonic(), time.thread_time()
        if snapshot:
            snapshot.add_digests(mesh.transport.check)
            self.copies.keep(mesh, snapshot)
            ballot = ballot._replace(signature=snapshot.signature)
        hashing = time.monotonic() - began
        table, largest = self._gather(ballot)
        ballots, began = [Ballot(*row) for row in table], time.monotonic()
        _check_agreement(ballots)
        self._outcome, self._do_all_wait = Ballot(*largest), all(each.waits for each in ballots)
        signatures = [each.signature for each in ballots]
        if snapshot is None:
            return
        self._last = snapshot, signatures, taken_at
        if self._writer and (ballot.saves or self._do_all_wait):
            self._writer.start(*self._last)
        allocating = self.copies.buffers.allocating_seconds
        self._spread(snapshot, signatures)
        allocating = self.copies.buffers.allocating_seconds - allocating
        # On a CPU, the copying takes its time from training too.
        is_on_cpu = mesh.transport.device.type == "cpu"
        taken = max(0, time.thread_time() - used - allocating) if is_on_cpu else 0
        copying = hashing + time.monotonic() - began - allocating
        self._own = self._own._replace(cost=self._blocked + taken, copying=copying)

    def _spread(self, snapshot: Snapshot, signatures: list[int]) -> None:
        self.copies.spread(self._mesh, self._control, snapshot, signatures)

    def _gather(self, numbers: Sequence[int]) -> tuple[list[list[int]], list[int]]:
        """Everyone's numbers, and the largest of each. The workers' measures go with them."""
        own = self._own
        if self._writer and self._writer.seconds:
            own = own._replace(writing=self._writer.seconds)
        table = self._control.gather([*numbers, *(round(each * _MICROSECONDS) for each in own)])
        largest, count = [max(column) for column in zip(*table, strict=True)], len(numbers)
        self._measures = Measures(*(each / _MICROSECONDS for each in largest[count:]))
        return [row[:count] for row in table], largest[:count]

    def _answer(self, began: float) -> None:
        """Every worker has heard from nvlctl, and has committed this step."""
        job, outcome = self._job, self._outcome
        job.answered_request = outcome.request
        if self._writer:
            job.reports.enter("saving")
            self._writer.finish()
            self._control.barrier()
            job.reports.note_checkpoint(outcome.request, time.monotonic() - began - self._blocked)
        elif self._mesh.me == 0:
            log.warning("nvlctl asked for a checkpoint, but recoverable has no `checkpoints`")
        if outcome.stops:
            job.leave_together()
            raise SystemExit(STOPPED_STATUS)
        if self._writer:
            job.pause_after_checkpoint(outcome.request)
            self._mesh.transport.check()


def _check_agreement(ballots: list[Ballot]) -> None:
    def did(ballot: Ballot) -> str:
        if ballot.has_left:
            return f"had left its function after step {ballot.step}"
        return f"{'saved' if ballot.saves else 'committed'} step {ballot.step}"

    for rank, ballot in enumerate(ballots):
        if did(ballot) != did(ballots[0]):
            raise skipped(f"rank 0 {did(ballots[0])} where rank {rank} {did(ballot)}")
