"""Commits for a model that has some part on only one node. Any other has its replicas."""

from nvl.trainer.commits.commits import Commits
from nvl.trainer.commits.copies import Copies, places_of
from nvl.trainer.commits.memory import available
from nvl.trainer.commits.pace import Measures, Pace
from nvl.trainer.commits.snapshots import Describer, Packed, Snapshot
from nvl.trainer.errors import TrainerError, log
from nvl.trainer.managed.state import State
from nvl.trainer.meeting.job import Job
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.worker_memory import WorkerMemory

#: Two commits of its own and two of another's, each with its weights and two moments of them.
_WEIGHTS_KEPT = 12


class SafetyNet:
    def __init__(self, state: State) -> None:
        self._state, self._copies = state, Copies(WorkerMemory())
        self._commits: Commits | None = None
        self._spans: object = None

    def join(self, job: Job, mesh: Mesh) -> Snapshot | None:
        """Returns the last commit, if it is whole and was made in this layout."""
        old, self._commits = self._commits, None
        if (spans := mesh.layout.spans()) != self._spans:
            self._spans = spans
            self._copies.close()
        if not (places_of(mesh) and _has_lone_part(mesh)):
            return None
        if _is_so_for_any(mesh, not self._copies.buffers.all and self._lacks_room(mesh)):
            return None
        control = mesh.side_control(is_apart=True)
        pace = Pace(None, None, False, True, measures=old.pace.measures if old else Measures())
        self._commits = Commits(job, mesh, control, self._copies, pace, None, answers_nvlctl=False)
        commit = self._copies.recover(mesh, control)
        if commit is None or _is_so_for_any(mesh, commit.skeleton is None):
            return None
        self._commits.begin_at(commit, 0)
        return commit

    @property
    def step_seconds(self) -> float:
        return self._commits.pace.measures.step if self._commits else 0

    def offer(self) -> None:
        if self._commits:
            self._commits.offer(self._state.step or 0, self._capture)

    def _capture(self) -> Packed:
        """Of None, for a state that only a checkpoint can hold, as one with a sparse tensor."""
        value = self._state.common(), self._state.shard(self._state.span)
        try:
            return Describer().pack(value)
        except TrainerError:
            return Describer().pack(None)

    def close(self) -> None:
        self._copies.close()
        self._copies.buffers.memory.close()

    def _lacks_room(self, mesh: Mesh) -> bool:
        node, state = mesh.layout.workers[mesh.me].node, self._state
        shares = sum(worker.node == node for worker in mesh.layout.workers)
        size = sum(
            each.nbytes // (mesh.peers.size if name in state.splits else 1)
            for name, each in state.parameters.items()
        )
        if lacks := _WEIGHTS_KEPT * size * shares > available():
            log.warning("the host has too little memory for commits, so a swap needs a checkpoint")
        return lacks


def _is_so_for_any(mesh: Mesh, is_so: bool) -> bool:
    return [True] in mesh.control.gather([is_so])


def _has_lone_part(mesh: Mesh) -> bool:
    workers = mesh.layout.workers
    return any(len({workers[n].node for n in lane.workers}) == 1 for lane in mesh.layout.lanes())
