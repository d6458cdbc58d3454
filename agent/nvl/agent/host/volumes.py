"""Judging a disk or a mount: is it there, does it answer, and can a job write to it?"""

import errno
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from nvl.agent.findings import Finding, Verdict
from nvl.agent.host.system import Space, System
from nvl.common.codes import Code

#: A file system is full with less than this share free, unless that is more than the amount.
_FULL_SHARE, _FULL_BYTES, _FULL_FILES = 0.01, 1 << 30, 10_000
_ESCAPE = re.compile(r"\\([0-7]{3})")


class Mount(NamedTuple):
    id: str
    point: str
    kind: str
    is_read_only: bool
    #: It was mounted for writing, and its file system has since refused that, as after an error.
    has_turned_read_only: bool


@dataclass
class Volume:
    path: str
    #: It must be a mount point. Otherwise it is any folder on a local disk, and may be absent.
    is_mount: bool = False
    #: Otherwise only once it has been seen to be writable, which some systems' roots never are.
    must_be_writable: bool = False
    is_only_read: bool = False
    _is_full: bool = False
    #: Of the mount on which a check last hung.
    _hung_on: str | None = None
    _remounts: int = 0
    _real_path: str = ""

    def name(self, system: System) -> str:
        """For its reader. A read may hang for ever on a mount that has since been replaced."""
        if self._hung_on and self._hung_on != self._mount_id(system):
            self._hung_on, self._remounts = None, self._remounts + 1
        return self.path + f" (mount {self._remounts + 1})" * bool(self._remounts)

    def _mount_id(self, system: System) -> str:
        try:
            mount = mount_of(self._real_path or self.path, system.mount_table())
        except OSError:
            mount = None
        return mount.id if mount else "none"

    def check(self, system: System) -> list[Finding]:
        """At most one. It may hang."""
        try:
            space = system.space(self.path)
            self._real_path = real_path = system.real_path(self.path)
            mount = mount_of(real_path, system.mount_table())
        except OSError as error:
            return [*self._unreadable(error)]
        if self.is_mount and (mount is None or mount.point != real_path or mount.kind == "autofs"):
            return [self._missing("the folder is there, but nothing is mounted on it")]
        if self.is_only_read or mount is None:
            return []
        if not mount.is_read_only:
            self.must_be_writable = True
            return [*self._fullness(space)]
        if not (self.must_be_writable or mount.has_turned_read_only):
            return []
        evidence = f"its {mount.kind} file system, at {mount.point}, refuses writes"
        action = "Look in the kernel log for errors of that file system, and mount it again."
        return [self._finding(Code.DISK_READ_ONLY, "is read-only", evidence, action)]

    def hung(self, system: System, seconds: float) -> Finding:
        self._hung_on = self._hung_on or self._mount_id(system)
        return self._dead(f"it gave no answer in {seconds:g} s")

    def _unreadable(self, error: OSError) -> Iterator[Finding]:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            if self.is_mount:
                yield self._missing("there is no such folder")
        # A server that maps root to nobody may refuse the agent, and has then answered.
        elif error.errno not in (errno.EACCES, errno.EPERM):
            yield self._dead(f"it answers: {error.strerror}")

    def _fullness(self, space: Space) -> Iterator[Finding]:
        """It stays full until twice the limit is free, so that the finding does not come and go."""
        margin = 2 if self._is_full else 1
        short = [
            what
            for what, free, total, enough in (
                ("space", space.free_bytes, space.total_bytes, _FULL_BYTES),
                ("inodes", space.free_files, space.total_files, _FULL_FILES),
            )
            if free < margin * min(enough, _FULL_SHARE * total)
        ]
        self._is_full = bool(short)
        if short:
            evidence = f"it has almost no {' or '.join(short)} left"
            action = f"Delete files there. `df -h {self.path}` and `df -i` show what is left."
            yield self._finding(Code.DISK_FULL, "is full", evidence, action)

    def _missing(self, evidence: str) -> Finding:
        action = "Mount it, or correct the list of mounts under [host] in the agent's config."
        return self._finding(Code.MOUNT_MISSING, "is not mounted", evidence, action)

    def _dead(self, evidence: str) -> Finding:
        action = "Check its server or disk, and the way there. Then mount it again."
        return self._finding(Code.MOUNT_DEAD, "does not answer", evidence, action)

    def _finding(self, code: Code, what: str, evidence: str, action: str) -> Finding:
        summary = f"{self.path} {what}"
        return Finding(code.value, Verdict.DEGRADED, summary, "", evidence, action, drains=True)


def mount_of(path: str, table: str) -> Mount | None:
    """The one that the path lies on. Of several at one point, the last hides the others."""
    above = [path, *map(str, PurePosixPath(path).parents)]
    mounts: dict[str, Mount] = {}
    for line in table.split("\n"):
        own, _, shared = (part.split(" ") for part in line.partition(" - "))
        if len(own) < 6 or len(shared) < 3:
            continue
        if (point := _ESCAPE.sub(lambda found: chr(int(found[1], 8)), own[4])) in above:
            is_asked = "ro" in own[5].split(",")
            is_forced = not {"ro", "emergency_ro"}.isdisjoint(shared[2].split(","))
            mounts[point] = Mount(
                own[0], point, shared[0], is_asked or is_forced, is_forced > is_asked
            )
    return next((mounts[point] for point in above if point in mounts), None)
