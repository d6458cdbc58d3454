"""Writing one generation's checkpoints beside its steps."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from nvl.trainer.commits import dcp_files
from nvl.trainer.commits.folder import Folder
from nvl.trainer.commits.snapshots import Snapshot
from nvl.trainer.errors import GenerationBroken, TrainerError
from nvl.trainer.meeting.group import Control
from nvl.trainer.meeting.job import Job
from nvl.trainer.meeting.mesh import Mesh


class Writer:
    def __init__(self, folder: Folder, job: Job, mesh: Mesh, control: Control, token: int) -> None:
        """`token` is the same on all workers, and keeps their drafts apart from any other run's."""
        self._folder, self._job, self._mesh, self._control = folder, job, mesh, control
        self._generation, self._token = job.generation, token
        self._writing: Future[None] | None = None
        #: How long the last write took.
        self.seconds = 0.0

    @property
    def is_busy(self) -> bool:
        """Raises the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.finish()
        return self._writing is not None

    def start(self, snapshot: Snapshot, signatures: Sequence[int], taken_at: float) -> None:
        """All call this. Of the workers with one signature, the first writes what they share."""
        twin, me = signatures.index(snapshot.signature), self._mesh.me
        is_followed = twin == me and signatures.count(snapshot.signature) > 1
        offered = [*filter(None, dcp_files.identities(snapshot))] if is_followed else []
        twin_has = {*self._control.share(offered)[twin]}
        self._writing = self._mesh.start(lambda: self._write(snapshot, twin, twin_has, taken_at))

    def finish(self) -> None:
        """Wait for this worker's part. The worker that ends last also finishes the checkpoint."""
        if self._writing:
            self._mesh.finish(self._writing)
            self._writing = None

    def _write(self, snapshot: Snapshot, twin: int, twin_has: set[str], taken_at: float) -> None:
        mesh, folder, began = self._mesh, self._folder, time.monotonic()
        final = folder.final(snapshot.tag.step, self._generation)
        draft = Path(f"{final}.{self._token:x}.part")
        try:
            with folder.writing():
                folder.check_claim(self._generation)
                dcp_files.write(draft, snapshot, twin, twin_has, mesh.transport.check)
            if mesh.store.add(key := f"written/{final.name}", 1) == mesh.size:
                mesh.store.delete_key(key)
                with folder.writing():
                    dcp_files.finish(draft, mesh.size)
                    folder.publish(draft, final, self._generation)
                self._job.reports.note_saved(self._generation, taken_at)
        except TrainerError:
            # The next generation may have claimed the folder, and cleared the draft away.
            if self._job.latest_generation > self._generation:
                raise GenerationBroken("the members changed") from None
            raise
        self.seconds = time.monotonic() - began
