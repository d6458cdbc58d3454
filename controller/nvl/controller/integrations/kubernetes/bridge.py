"""The Kubernetes bridge: tells the core of nodes and pods, and carries out its decisions.

Nothing is remembered that could not be worked out again. Whatever changes, in Kubernetes or in the
core, is looked at afresh; and in case a change was missed, so is everything else in turn.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable

from nvl.common.hostlist import compress
from nvl.common.service import run_together
from nvl.common.text import shorten
from nvl.controller.config.kubernetes import NAME, KubernetesConfig
from nvl.controller.integrations.kubernetes import news, node_facts
from nvl.controller.integrations.kubernetes.access import Access
from nvl.controller.integrations.kubernetes.events import Events
from nvl.controller.integrations.kubernetes.group_facts import Reading
from nvl.controller.integrations.kubernetes.inventory import Inventory
from nvl.controller.integrations.kubernetes.node_writes import NodeWrites
from nvl.controller.integrations.kubernetes.notices import Notices
from nvl.controller.integrations.kubernetes.pod_writes import PodWrites
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.outside import pod_orders
from nvl.core.outside.pod_orders import Order, Wait
from nvl.core.state.alert import Incident
from nvl.core.state.group import PodState
from nvl.core.state.inputs import OutsideChange
from nvl.core.state.job import Job, members_of
from nvl.core.state.node import natural
from nvl.core.state.reasons import JobReason
from nvl.core.state.records import Brakes, Changes
from nvl.core.state.view import ClusterView
from nvl.kubernetes.api import Api

_TURN_SECONDS, _TURNS_A_ROUND = 0.25, 8
_NODES_A_TURN, _GROUPS_A_TURN = 64, 8
#: How many nodes are looked at before the writer gets a turn.
_AT_A_TIME = 64


class KubernetesBridge:
    def __init__(self, config: KubernetesConfig, writer: Writer) -> None:
        self._config, self._writer = config, writer
        self._api = api = Api.open(config.kubeconfig)
        self.access, self.inventory = Access(api, config), Inventory(config)
        self._events = Events(api)
        self._notices = Notices(self._events, self.inventory)
        self._nodes = NodeWrites(api, writer, self.inventory, self._record, cordons=config.cordon)
        self._pods = PodWrites(api, writer, self.inventory, self._nodes, self._events, self._record)
        #: For the event log: by what was done, the nodes on which it was.
        self._done: dict[OutsideChange, list[str]] = {}
        #: Nodes that no scheduler has, and that two have.
        self._lost: set[str] = set()
        self._shared: set[str] = set()
        self._absent_racks: set[str] = set()

    @property
    def problem(self) -> str:
        queues = *self._nodes.queues, *self._pods.queues, self._events.queue
        causes = [mirror.failure for mirror in self.inventory.mirrors]
        causes += [next(iter(queue.failures.values()), "") for queue in queues]
        if cause := next(filter(None, causes), ""):
            return f"the link with Kubernetes is failing: {cause}"
        sentences = (
            (self._shared, "Kubernetes can put pods on {}, which nvlctl_racks keeps; taint them"),
            (
                self._lost,
                "Kubernetes has no node {}; see kubernetes.node_names if it is named otherwise",
            ),
            (self._absent_racks, "kubernetes.nvlctl_racks names {}, and there is no such rack"),
        )
        return ". ".join(text.format(_hostlist(found)) for found, text in sentences if found)

    def withheld(self, cluster: ClusterView) -> list[str]:
        return self._nodes.withheld(cluster)

    async def run(self) -> None:
        self._writer.watchers.append(self._watch)
        try:
            await run_together(
                *(mirror.run(self._api) for mirror in self.inventory.mirrors),
                *(part.run() for part in (*self._nodes.queues, self._pods, self._events.queue)),
                self._follow(),
                self._go_round(),
            )
        finally:
            self._writer.watchers.remove(self._watch)
            await self._api.aclose()

    def _watch(self, cluster: ClusterView, changes: Changes) -> None:
        inventory = self.inventory
        inventory.changed_nodes.update(changes.reassigned)
        for (kind, name), record in changes.records.items():
            if isinstance(record, Job) and record.group:
                inventory.changed_groups.add(name)
                inventory.changed_nodes.update(members_of(record.destination))
            elif isinstance(record, Incident):
                self._notices.take_incident(record)
            elif kind is Brakes:
                inventory.changed_nodes.update(self._nodes.held_back)
        for job_id, inquiry in cluster.eviction_inquiries.items():
            if inquiry.answered_at is None:
                self._pods.inquiries.add(job_id)
        if inventory.changed_nodes or inventory.changed_groups:
            inventory.changed.set()

    async def _follow(self) -> None:
        inventory = self.inventory
        async with self._writer.reading() as cluster:
            inventory.changed_nodes.update(cluster.nodes)
            inventory.changed_groups.update(_unfinished_groups(cluster))
            known = (job.id.partition("/") for job in cluster.outside_jobs.values())
            inventory.changed_others.update(uid for scheduler, _, uid in known if scheduler == NAME)
            for incident in cluster.incidents.open.values():
                self._notices.take_incident(incident)
        while True:
            await inventory.changed.wait()
            inventory.changed.clear()
            # Without all of them, a pod's owner or its node would seem to have been deleted.
            if inventory.is_current:
                await self._look()

    async def _look(self) -> None:
        """Everything is told in one batch, so the core never places on half of what has changed."""
        inventory = self.inventory
        names, job_ids = [*inventory.changed_nodes], [*inventory.changed_groups]
        uids = {*inventory.changed_others}
        for taken in (inventory.changed_nodes, inventory.changed_groups, inventory.changed_others):
            taken.clear()
        async with self._writer.reading() as cluster:
            readings = {job_id: news.read_group(cluster, inventory, job_id) for job_id in job_ids}
            batch = [*news.gather(cluster, inventory, names, uids, readings)]
        answers = await asyncio.gather(*map(self._writer.apply, batch), return_exceptions=True)
        if errors := [*filter(None, answers)]:
            if not all(isinstance(error, StoreError) for error in errors):
                raise errors[0]
            inventory.changed_nodes.update(names)
            inventory.changed_groups.update(job_ids)
            inventory.changed_others.update(uids)
            return
        async with self._writer.reading() as cluster:
            for job_id, reading in readings.items():
                self._give_orders(cluster, job_id, reading)
        for start in range(0, len(names), _AT_A_TIME):
            async with self._writer.reading() as cluster:
                for name in names[start : start + _AT_A_TIME]:
                    self._check_scheduler_of(cluster, name)
                    self._nodes.look(cluster, name)
            await asyncio.sleep(0)

    def _check_scheduler_of(self, cluster: ClusterView, name: str) -> None:
        node, theirs = cluster.nodes.get(name), self.inventory.node(name)
        self._lost.discard(name)
        self._shared.discard(name)
        if node and node.is_outside and not theirs:
            self._lost.add(name)
        elif node and not node.is_outside and theirs and node_facts.takes_pods(theirs):
            self._shared.add(name)

    def _give_orders(self, cluster: ClusterView, job_id: str, reading: Reading) -> None:
        job, orders = cluster.jobs.get(job_id), dict[str, Order]()
        size = 0
        if job and job.group and not job.is_finished:
            orders, size = pod_orders.orders(cluster, job), job.spec.nodes
            self._notices.advise(job_id)
        if reading.problem and not reading.facts.end:
            # A pod that has a rank in a job is told of that job instead.
            gated = (pod for pod in reading.facts.pods if pod.state is PodState.GATED)
            strays = (pod.id for pod in gated if pod.rank is None or pod.rank >= size)
            orders |= dict.fromkeys(strays, Wait(JobReason.UNSPECIFIED, reading.problem))
        self._pods.take(job_id, orders)

    async def _go_round(self) -> None:
        inventory = self.inventory
        names: list[str] = []
        job_ids: list[str] = []
        for turn in itertools.count():
            await asyncio.sleep(_TURN_SECONDS)
            async with self._writer.reading() as cluster:
                if not turn % _TURNS_A_ROUND:
                    theirs = filter(None, map(inventory.own_name, inventory.nodes.items))
                    names = names or [*{*cluster.nodes, *theirs}]
                    job_ids = job_ids or [*{*inventory.groups, *_unfinished_groups(cluster)}]
                    labels = {rack.label for rack in cluster.racks.values()}
                    self._absent_racks = {*self._config.nvlctl_racks} - labels
                if inventory.is_current:
                    self._notices.tell_incidents(cluster)
                    self._notices.tell_ungated()
            inventory.changed_nodes.update(names[-_NODES_A_TURN:])
            inventory.changed_groups.update(job_ids[-_GROUPS_A_TURN:])
            del names[-_NODES_A_TURN:], job_ids[-_GROUPS_A_TURN:]
            inventory.changed.set()
            await self._log_what_was_done()

    def _record(self, change: OutsideChange) -> None:
        what = OutsideChange(change.kind, (), change.message, change.outside_id)
        self._done.setdefault(what, []).extend(change.nodes)

    async def _log_what_was_done(self) -> None:
        done, self._done = self._done, {}
        for what, names in done.items():
            message = f"{_hostlist(names)}: {what.message}"
            with contextlib.suppress(StoreError):
                await self._writer.apply(
                    OutsideChange(what.kind, (*names,), message, what.outside_id)
                )


def _unfinished_groups(cluster: ClusterView) -> list[str]:
    return [job.id for job in cluster.jobs.values() if job.group and not job.is_finished]


def _hostlist(names: Iterable[str]) -> str:
    return shorten(compress(sorted({*names}, key=natural)), 200)
