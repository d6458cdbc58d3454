"""A dry run: one input, taken by a copy of the cluster."""

import copy
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from nvl.controller.store import codec
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import Event
from nvl.core.state.inputs import Input
from nvl.core.state.job import Job
from nvl.core.state.node import Node
from nvl.core.state.records import Changes, Record
from nvl.core.state.view import ClusterView
from nvl.core.step import step_to_rest

T = TypeVar("T")

#: How long the copying stands aside once a swap has been committed.
_SWAP_SECONDS = 0.05


class Rehearsal:
    """Making it takes a moment. `play` does the rest, and may run in a thread."""

    def __init__(self, live: ClusterView, stored: Mapping[str, bytes]) -> None:
        self._policy, self._now, self._start = live.policy, live.now, live.start
        self._stored, self._jobs, self._nodes = {**stored}, {**live.jobs}, {**live.nodes}
        self._contacts, self._groups = {**live.contacts}, {**live.groups}
        self._resumes_at = 0.0

    def watch(self, _: ClusterView, changes: Changes) -> None:
        if changes.is_urgent:
            self._resumes_at = time.monotonic() + _SWAP_SECONDS

    def play(self, item: Input, show: Callable[[ClusterView], T]) -> tuple[T, list[Event]]:
        contacts = {name: copy.copy(contact) for name, contact in self._contacts.items()}
        groups = {job_id: copy.copy(group) for job_id, group in self._groups.items()}
        records = []
        for record in codec.decode_core(self._stored):
            records.append(self._shared(record))
            if (seconds := self._resumes_at - time.monotonic()) > 0:
                time.sleep(seconds)
        cluster = Cluster(self._policy, self._now, records, contacts, self._start, groups)
        step_to_rest(cluster, [], self._now)
        events = step_to_rest(cluster, [item], self._now)
        shown = show(cluster)
        # To free them all at once would hold up every other thread.
        del cluster
        while records:
            records.pop()
        return shown, events

    def _shared(self, record: Record) -> Record:
        """Its largest part is immutable, and so need not be in memory twice."""
        if isinstance(record, Job) and record.spec == (spec := self._jobs[record.id].spec):
            record.spec = spec
        elif isinstance(record, Node):
            hardware = self._nodes[record.name].hardware
            record.hardware = hardware if hardware == record.hardware else record.hardware
        return record
