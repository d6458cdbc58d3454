"""Indexes over an outside scheduler's jobs. Only `Cluster` changes them. They are never stored."""

from collections.abc import Collection
from typing import NamedTuple

from nvl.core.state.outside_job import HarmKind, OutsideJob, OutsideState


class _Listing(NamedTuple):
    name: str = ""
    attempt: int = 0
    nodes: tuple[str, ...] = ()
    failed_on: tuple[str, ...] = ()


class OutsideIndex:
    def __init__(self) -> None:
        self.by_name: dict[str, OutsideJob] = {}
        #: The rest are by id. These are running or requeued, and have a run or a fatal harm.
        self.with_news: dict[str, OutsideJob] = {}
        self.requeuing: dict[str, OutsideJob] = {}
        #: In order of finishing: those that people may ask about, and those that went well.
        self.ended_badly: dict[str, OutsideJob] = {}
        self.ended_well: dict[str, OutsideJob] = {}
        self._by_node: dict[str, dict[str, OutsideJob]] = {}
        self._failed_by_node: dict[str, dict[str, OutsideJob]] = {}
        self._listed: dict[str, _Listing] = {}

    def on(self, node: str) -> Collection[OutsideJob]:
        """The jobs that have the node now."""
        jobs = self._by_node.get(node)
        return jobs.values() if jobs else ()

    def failed_on(self, node: str) -> Collection[OutsideJob]:
        jobs = self._failed_by_node.get(node)
        return jobs.values() if jobs else ()

    def has(self, job_id: str, node: str) -> bool:
        return job_id in self._by_node.get(node, ())

    def put(self, job: OutsideJob) -> set[str]:
        """If its nodes or its attempt have changed, returns the nodes before and after."""
        is_bad = bool(job.harms) or job.has_failed or job.facts.state is OutsideState.TIMED_OUT
        is_hit = any(harm.kind is HarmKind.FATAL for harm in job.harms)
        is_live = job.facts.state in (OutsideState.RUNNING, OutsideState.PENDING)
        for index, belongs in (
            (self.with_news, is_live and (is_hit or job.run_id)),
            (self.requeuing, job.requeue),
            (self.ended_badly, job.is_finished and is_bad),
            (self.ended_well, job.is_finished and not is_bad),
        ):
            if belongs:
                index[job.id] = job
            else:
                index.pop(job.id, None)
        nodes = job.facts.nodes if job.has_nodes else ()
        listing = _Listing(job.name, job.facts.attempt, nodes, job.facts.nodes * job.has_failed)
        if self._listed.get(job.id) == listing and self.by_name.get(job.name) is job:
            return set()
        before = self._unlist(job)
        self._listed[job.id], self.by_name[job.name] = listing, job
        for by_node, names in ((self._by_node, nodes), (self._failed_by_node, listing.failed_on)):
            for node in names:
                by_node.setdefault(node, {})[job.id] = job
        return {*before, *nodes}

    def remove(self, job: OutsideJob) -> None:
        self._unlist(job)
        for index in (self.with_news, self.requeuing, self.ended_badly, self.ended_well):
            index.pop(job.id, None)

    def _unlist(self, job: OutsideJob) -> tuple[str, ...]:
        name, _, nodes, failed_on = self._listed.pop(job.id, _Listing())
        if (named := self.by_name.get(name)) and named.id == job.id:
            del self.by_name[name]
        for index, names in ((self._by_node, nodes), (self._failed_by_node, failed_on)):
            for node in names:
                del index[node][job.id]
                if not index[node]:
                    del index[node]
        return nodes
