"""Finding the state from which a generation goes on: a commit, a checkpoint, or none."""

from pathlib import Path

from nvl.trainer.commits import dcp_files
from nvl.trainer.commits.commits import Commits
from nvl.trainer.commits.folder import Folder, find, step_of
from nvl.trainer.commits.snapshots import Snapshot, Tag
from nvl.trainer.errors import say
from nvl.trainer.meeting.group import Control
from nvl.trainer.meeting.job import Job
from nvl.trainer.meeting.mesh import Mesh


def begin(
    job: Job,
    mesh: Mesh,
    control: Control,
    commits: Commits,
    folder: Folder | None,
    origin: Path | None,
    reached: int,
) -> Snapshot | None:
    """`reached` is the last step that any worker has finished. Only the first looks at the disk."""
    start, source, place = commits.copies.recover(mesh, control), "commit", "memory"
    name = folder and control.broadcast(mesh.me == 0 and folder.latest(), 0)
    path = folder.path / name if folder and name else None
    saved_step = step_of(path) if path else 0
    if origin and not (start or path):
        path = Path(control.broadcast(mesh.me == 0 and str(find(origin)), 0))
    if path and not start:
        start = dcp_files.load(path, mesh.me, mesh.size, commits.copies.buffers)
        start.tag, start.last_save, source, place = (
            Tag(0, start.tag.step),
            0,
            "checkpoint",
            str(path),
        )
    step = start.tag.step if start else 0
    if start:
        commits.begin_at(start, saved_step)
    else:
        source = "start"
    if mesh.me == 0 and (start or reached):
        text = f"going on after step {step:,}, from {place}" if start else "starting afresh"
        say(f"{text}, as no whole commit is left" if reached and source != "commit" else text)
    job.reports.note_joined(step, source, max(0, reached - step) * commits.pace.measures.step)
    return start
