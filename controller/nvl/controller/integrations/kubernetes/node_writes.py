"""Keeping the marks on Kubernetes's nodes as the core wants them."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from nvl.common.hostlist import compress
from nvl.common.text import shorten
from nvl.controller.integrations.kubernetes import node_marks
from nvl.controller.integrations.kubernetes.inventory import Inventory
from nvl.controller.integrations.kubernetes.work_queue import WorkQueue
from nvl.controller.store.writer import Writer
from nvl.core.alerts import brakes
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import OutsideChange
from nvl.core.state.node import natural
from nvl.core.state.view import ClusterView
from nvl.kubernetes import marks
from nvl.kubernetes.api import Api
from nvl.kubernetes.marks import Marks, marks_on
from nvl.kubernetes.objects import Node


class NodeWrites:
    def __init__(
        self,
        api: Api,
        writer: Writer,
        inventory: Inventory,
        record: Callable[[OutsideChange], None],
        *,
        cordons: bool,
    ) -> None:
        self._api, self._writer, self._inventory, self._record = api, writer, inventory, record
        self._cordons = cordons
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        #: The nodes whose taints wait for a brake to be let off.
        self.held_back: set[str] = set()
        self._main = WorkQueue(self.write_taints, at_once=4)
        self._conditions = WorkQueue(self._write_conditions, at_once=2, is_for_people=True)
        self.queues = self._main, self._conditions

    def look(self, cluster: ClusterView, name: str) -> None:
        if (node := self._inventory.node(name)) is None:
            self.held_back.discard(name)
            return
        wanted = self._wanted(cluster, name, has := marks_on(node))
        if marks.main_change(node, wanted):
            self._main.add(name, is_urgent=wanted.taints != has.taints)
        if marks.condition_changes(node, wanted):
            self._conditions.add(name)

    def withheld(self, cluster: ClusterView) -> list[str]:
        if not (self.held_back and (stopped := brakes.why_stopped(cluster))):
            return []
        nodes = shorten(compress(sorted(self.held_back, key=natural)), 200)
        return [f"changing the taints of {nodes} in Kubernetes is withheld {stopped}"]

    async def write_taints(self, name: str) -> None:
        """With its cordon and its label."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            if found := await self._due(name):
                after = await marks.write_main(self._api, *found)
                self._inventory.nodes.take_answer(after)
                self._log(name, *(node_marks.health_taints(marks_on(n)) for n in (found[0], after)))

    async def _write_conditions(self, name: str) -> None:
        if found := await self._due(name):
            self._inventory.nodes.take_answer(await marks.write_conditions(self._api, *found))

    async def _due(self, name: str) -> tuple[Node, Marks] | None:
        async with self._writer.reading() as cluster:
            node = self._inventory.node(name)
            return (node, self._wanted(cluster, name, marks_on(node))) if node else None

    def _wanted(self, cluster: ClusterView, name: str, has: Marks) -> Marks:
        due = node_marks.due(cluster, name, has, cordons=self._cordons)
        allowed = node_marks.allowed(cluster, due, has)
        if allowed == due:
            self.held_back.discard(name)
        else:
            self.held_back.add(name)
        return allowed

    def _log(self, name: str, before: list[str], after: list[str]) -> None:
        for kind, verb, marks_changed in (
            (EventKind.KUBERNETES_TAINTED, "given", [m for m in after if m not in before]),
            (EventKind.KUBERNETES_UNTAINTED, "rid of", [m for m in before if m not in after]),
        ):
            if marks_changed:
                message = f"{verb} {' and '.join(marks_changed)} in Kubernetes"
                self._record(OutsideChange(kind, (name,), message))
