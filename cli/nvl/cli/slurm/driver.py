"""Starting a run, and staying with it until it is over. The controller decides everything."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Sequence

from nvl.agent.outside import host
from nvl.cli.render.output import note
from nvl.cli.slurm.calls import Call, NoAgent
from nvl.cli.slurm.step import Step
from nvl.common.errors import NvlError, Unreachable
from nvl.proto.v1 import operator_pb2
from nvl.proto.v1 import runs_pb2 as pb

#: How long to wait for the controller: to start, and to judge members that have all failed.
_PATIENCE_SECONDS = 300
#: An agent that is only restarting is back within this time.
_AGENT_SECONDS = 15
_RETRY_SECONDS = 0.5
#: Members that have finished are taken at their word if the controller says nothing for this long.
_QUIET_SECONDS = 5
#: For the hosts to end if a node may be lost: once all members have, and if some must be stopped.
_CLOSE_SECONDS, _STOP_SECONDS = 5, 30


class Driver:
    def __init__(self, call: Call, outside_id: str) -> None:
        self._call, self._outside_id = call, outside_id
        self._state = pb.RunState()
        self._is_in_contact = True
        self._news = queue.SimpleQueue[pb.RunState | NvlError | None]()

    def run(
        self,
        options: operator_pb2.SubmitJobRequest,
        command: Sequence[str],
        python: str,
        srun_flags: Sequence[str],
    ) -> int:
        """Returns the status to exit with."""
        started = self._start(options)
        self._state = pb.RunState(job_id=started.job_id, generation=started.generation)
        threading.Thread(target=self._follow, daemon=True).start()
        # Its hosts would be of no use to a run that is over already.
        if started.HasField("exit_status") or not started.nodes:
            return self._await_end(None, options.nodes)
        task = python, "-I", "-m", host.__name__, started.job_id, *command
        flags = f"--job-name={os.path.basename(command[0])}", *srun_flags
        try:
            step = Step(started.nodes, flags, task, lambda: self._news.put(None))
        except NvlError:
            self._stop()
            raise
        status = self._await_end(step, options.nodes)
        is_whole = self._state.HasField("exit_status") and not self._state.has_lost_node
        step.close(None if is_whole else _STOP_SECONDS if status else _CLOSE_SECONDS)
        return status

    def _start(self, options: operator_pb2.SubmitJobRequest) -> pb.RunState:
        began, request = (
            time.monotonic(),
            pb.RunRequest(outside_id=self._outside_id, options=options),
        )
        while True:
            try:
                state = self._call("StartRun", request)
                if not state.job_id:
                    raise Unreachable(state.reason)
            except Unreachable as error:
                patience = _AGENT_SECONDS if isinstance(error, NoAgent) else _PATIENCE_SECONDS
                if time.monotonic() > began + patience:
                    raise
                self._lose_contact(f"waiting to start: {error}")
                time.sleep(_RETRY_SECONDS)
            else:
                self._is_in_contact = True
                return state

    def _follow(self) -> None:
        known = self._state
        while not known.HasField("exit_status"):
            try:
                request = pb.RunRequest(outside_id=self._outside_id, known=known)
                self._news.put(known := self._call("FollowRun", request))
            except NvlError as error:
                self._news.put(error)
                time.sleep(_RETRY_SECONDS)

    def _await_end(self, step: Step | None, members: int) -> int:
        quiet_since = time.monotonic()
        while not self._state.HasField("exit_status"):
            if step and step.status is not None:
                return self._after_step(step.status)
            ended = [*step.statuses.values()] if step else []
            if len(ended) < members:
                quiet_since = time.monotonic()
            elif self._can_end_alone(max(ended), time.monotonic() - quiet_since):
                return max(ended)
            self._take_news()
        return self._state.exit_status

    def _can_end_alone(self, status: int, seconds: float) -> bool:
        """A failure may be a node's, so it waits much longer for the controller."""
        return not self._is_in_contact and seconds >= (
            _PATIENCE_SECONDS if status else _QUIET_SECONDS
        )

    def _after_step(self, status: int) -> int:
        """Were this to exit while its job is being requeued, the script would run on and end."""
        if state := self._stop():
            self._take(state)
        while state and self._is_in_contact and not self._state.HasField("exit_status"):
            self._take_news()
        return status

    def _stop(self) -> pb.RunState | None:
        with contextlib.suppress(NvlError):
            return self._call(
                "StopRun", pb.RunRequest(outside_id=self._outside_id, known=self._state)
            )
        return None

    def _take_news(self) -> None:
        with contextlib.suppress(queue.Empty):
            if isinstance(news := self._news.get(timeout=1), NvlError):
                self._lose_contact(f"the job runs on, but cannot be recovered for now: {news}")
            elif news:
                self._take(news)

    def _take(self, state: pb.RunState) -> None:
        if not self._is_in_contact:
            note("nvlctl run: in contact with the controller again")
        last, self._state, self._is_in_contact = self._state, state, True
        # As with srun, a run that goes well adds nothing to the output.
        is_routine = state.HasField("exit_status") and not state.exit_status
        is_routine |= not last.reason and not state.HasField("exit_status")
        is_routine |= state.generation == 1 and not last.generation
        if state.reason != last.reason and not is_routine:
            note(f"nvlctl run: {state.reason}")

    def _lose_contact(self, text: str) -> None:
        if self._is_in_contact:
            note(f"nvlctl run: {text}")
        self._is_in_contact = False
