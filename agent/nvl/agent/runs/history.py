"""The run history: the node's recent runs, for a controller whose records are out of date."""

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

from nvl.agent import state
from nvl.agent.runs.run import Run
from nvl.proto.v1 import control_pb2 as pb

_MOST_JOBS = 200


class RunHistory:
    """Runs come oldest first."""

    def __init__(self, path: Path, node: str) -> None:
        self._path, self._node = path, node
        stored = state.load(path) or {}
        #: Every run that has begun here since then is still on record.
        self._complete_since: float = stored.get("complete_since", 0)
        if not self._complete_since:
            self._advance_to(time.time())

    def forget(self, run: Run) -> None:
        """Call before its folder is removed."""
        self._advance_to(_ended_at(run))

    def report(self, runs: Sequence[Run]) -> pb.Census:
        latest = {run.record.job_id: run for run in runs[-_MOST_JOBS:] if run.record.launch}
        unreported_ends = [_ended_at(run) for run in runs[:-_MOST_JOBS]]
        found = pb.Census()
        for run in latest.values():
            try:
                found.runs.append(self._describe(run))
            except (OSError, ValueError, KeyError, StopIteration):
                unreported_ends.append(_ended_at(run))
        found.complete_since = max([self._complete_since, *unreported_ends])
        return found

    def _describe(self, run: Run) -> pb.Sighting:
        membership = json.loads(run.membership_path.read_bytes())
        me = next(member for member in membership["members"] if member["node"] == self._node)
        seen = pb.Run(job_id=run.record.job_id, launch=run.record.launch, end=run.end)
        seen.was_stopped, seen.was_warned = run.was_stopped, run.was_warned
        if run.end:
            seen.end.ClearField("last_lines")
        return pb.Sighting(
            run=seen,
            rank=me["rank"],
            gpus=me["gpus"],
            **{key: membership[key] for key in ("generation", "master_addr", "master_port")},
        )

    def _advance_to(self, unix: float) -> None:
        self._complete_since = max(self._complete_since, unix)
        try:
            state.save(self._path, {"complete_since": self._complete_since})
        except OSError:
            # The next agent must not believe the older time.
            with contextlib.suppress(OSError):
                self._path.unlink()


def _ended_at(run: Run) -> float:
    return run.end.at if run.end else time.time()
