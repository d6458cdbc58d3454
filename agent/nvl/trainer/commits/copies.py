"""The snapshots that a process keeps, its own and others', and fetching them from each other.

A worker keeps a snapshot only if it had aborted nothing by the time that it was taken. So if a
commit can be found for every worker, no collective before it was cut short, and it is valid.
"""

import contextlib
import functools
import threading
from collections.abc import Sequence

from nvl.trainer.commits import holders
from nvl.trainer.commits.memory import Buffer, Buffers
from nvl.trainer.commits.snapshots import Block, Snapshot, Tag
from nvl.trainer.meeting.channels import Channel
from nvl.trainer.meeting.group import Control, communicating
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.worker_memory import WorkerMemory

#: An extra holder takes at most this many bytes, or this share of the state if that is more.
_EXTRA_BYTES, _EXTRA_SHARE = 1 << 20, 0.01


class Copies:
    """It lasts through all generations. A thread of one that is over can no longer change it."""

    def __init__(self, memory: WorkerMemory) -> None:
        self.buffers = Buffers(memory)
        self._kept: dict[tuple[Tag, int], Snapshot] = {}
        self._lock = threading.Lock()
        self._inherit()

    def join(self, mesh: Mesh) -> None:
        if places_of(mesh):
            with communicating():
                mesh.serve("copies", self._serve)

    def keep(self, mesh: Mesh, snapshot: Snapshot) -> None:
        with self._lock:
            mesh.transport.check()
            self._kept[snapshot.tag, snapshot.owner] = snapshot

    def spread(
        self, mesh: Mesh, control: Control, own: Snapshot, signatures: Sequence[int]
    ) -> None:
        """Every worker has kept its own. It returns when all the holders have their copies."""
        wards = _wards(places_of(mesh), (*signatures,), mesh.me)
        for owner, is_extra in wards.items():
            if (own.tag, owner) not in self._kept:
                most = max(_EXTRA_BYTES, _EXTRA_SHARE * own.size) if is_extra else None
                self._fetch(mesh, owner, (own.tag, owner), own, most)
        control.barrier()
        with self._lock:
            mesh.transport.check()
            wanted = [(own.tag, owner) for owner in (mesh.me, *wards)]
            self._kept = {key: self._kept[key] for key in wanted if key in self._kept}

    def recover(self, mesh: Mesh, control: Control) -> Snapshot | None:
        """This worker's part of the newest commit that is still whole."""
        with self._lock:
            own = [key for key, each in self._kept.items() if each.workers == mesh.size]
        sources: dict[Tag, dict[int, int]] = {}
        for worker, listed in enumerate(control.share(own)):
            for tag, owner in listed:
                sources.setdefault(Tag(*tag), {})[owner] = worker
        whole = max((tag for tag in sources if len(sources[tag]) == mesh.size), default=None)
        with self._lock:
            self._kept = {key: each for key, each in self._kept.items() if key[0] == whole}
        if whole is None:
            return None
        if (key := (whole, mesh.me)) not in self._kept:
            mesh.in_thread(lambda: self._fetch(mesh, sources[whole][mesh.me], key, None, None))
        return self._kept[key]

    def bequeath(self) -> None:
        """To this worker's next process. Nothing can be changed afterwards."""
        self._lock.acquire()
        snapshots = [
            (each.header, [(n, b.buffer.offset, b.start, b.size) for n, b in each.blocks.items()])
            for each in self._kept.values()
        ]
        buffers = [(each.offset, each.size) for each in self.buffers.all]
        self.buffers.memory.leave_note([buffers, snapshots])

    def close(self) -> None:
        with self._lock:
            self._kept = {}
        self.buffers.release_unused()

    def _inherit(self) -> None:
        places, snapshots = self.buffers.memory.take_note() or ((), ())
        buffers = {offset: Buffer(self.buffers.memory, offset, size) for offset, size in places}
        self.buffers.all += buffers.values()
        for header, blocks in snapshots:
            snapshot = Snapshot.from_header(header)
            for index, offset, start, size in blocks:
                snapshot.use(index, Block(buffers[offset], start, size))
            self._kept[snapshot.tag, snapshot.owner] = snapshot

    def _fetch(
        self,
        mesh: Mesh,
        source: int,
        key: tuple[Tag, int],
        own: Snapshot | None,
        most_bytes: float | None,
    ) -> None:
        """A part that `own` has too is shared with it, and does not travel."""
        known = {d: own.blocks[n] for n, d in enumerate(own.digests) if d} if own else {}
        with contextlib.closing(mesh.call("copies", source)) as channel:
            channel.send(key)
            snapshot = Snapshot.from_header(channel.receive())
            lacking = [n for n, digest in enumerate(snapshot.digests) if digest not in known]
            if most_bytes and sum(snapshot.parts[n].size for n in lacking) > most_bytes:
                return
            for index, digest in enumerate(snapshot.digests):
                if digest in known:
                    snapshot.use(index, known[digest])
            snapshot.make_room(self.buffers, lacking)
            channel.send(lacking)
            for index in lacking:
                channel.receive_block(snapshot.blocks[index].view)
        self.keep(mesh, snapshot)

    def _serve(self, channel: Channel) -> None:
        tag, owner = channel.receive()
        if snapshot := self._kept.get((Tag(*tag), owner)):
            channel.send(snapshot.header)
            for index in channel.receive():
                channel.send_block(snapshot.blocks[index].view)


def places_of(mesh: Mesh) -> tuple[holders.Place, ...]:
    """Empty where a copy would be of no use: outside nvlctl, or on one node."""
    members = {member.node: member for member in mesh.membership.members} if mesh.membership else {}
    if len(members) <= 1:
        return ()
    own = (members[worker.node] for worker in mesh.layout.workers)
    return tuple(holders.Place(member.rack, member.slice, member.node) for member in own)


@functools.lru_cache(maxsize=1)
def _wards(
    places: tuple[holders.Place, ...], signatures: tuple[int, ...], me: int
) -> dict[int, bool]:
    """Whose copies this worker holds, and whether it is only an extra holder of each."""
    chosen = holders.choose(places, signatures)
    return {owner: listed[0] != me for owner, listed in enumerate(chosen) if me in listed}
