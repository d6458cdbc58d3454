"""Carrying out the core's orders on pods: steering and removing them, and saying why they wait."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nvl.common.service import run_together
from nvl.common.text import printable, shorten
from nvl.controller.integrations.kubernetes.demands import HOST_LABEL, NAME_FIELD
from nvl.controller.integrations.kubernetes.events import Events
from nvl.controller.integrations.kubernetes.group_facts import REPLACED
from nvl.controller.integrations.kubernetes.grouping import Member
from nvl.controller.integrations.kubernetes.inventory import Inventory
from nvl.controller.integrations.kubernetes.node_writes import NodeWrites
from nvl.controller.integrations.kubernetes.work_queue import TryLater, WorkQueue
from nvl.controller.store.writer import Writer
from nvl.core.jobs import pods
from nvl.core.outside.pod_orders import Order, Removal, Remove, Steer, Wait
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import EvictionAnswer, OutsideChange
from nvl.core.state.reasons import JobReason
from nvl.kubernetes import names
from nvl.kubernetes.api import POD_STATUS, PODS, TOO_MANY_REQUESTS, Api, KubernetesError
from nvl.kubernetes.marks import timestamp
from nvl.kubernetes.objects import DISRUPTION, Json, Pod

#: Most waits are shorter than this, and are not worth a write.
_FIRST_WORD_SECONDS = 0.5
#: A reason has figures in it, which may keep changing.
_NEXT_WORD_SECONDS = 30
#: A pod's budget allows no eviction, it has two budgets, or a policy forbids it.
_REFUSALS = (TOO_MANY_REQUESTS, 500, 400, 403, 422)
_VERBS = {Removal.EVICT: "evicted", Removal.DELETE: "deleted", Removal.FORCE: "force-deleted"}


@dataclass
class _Task:
    """A pod's latest order, and what has been done about its orders."""

    order: Order
    #: On the monotonic clock.
    next_word_at: float
    said: JobReason | None = None
    removal: Removal | None = None


class PodWrites:
    def __init__(
        self,
        api: Api,
        writer: Writer,
        inventory: Inventory,
        nodes: NodeWrites,
        events: Events,
        record: Callable[[OutsideChange], None],
    ) -> None:
        self._api, self._writer, self._inventory = api, writer, inventory
        self._nodes, self._events, self._record = nodes, events, record
        #: By group, and then by pod.
        self._tasks: dict[str, dict[str, _Task]] = {}
        self._actions = WorkQueue(self._act, at_once=8)
        self._words = WorkQueue(self._say, at_once=1)
        #: By group.
        self.inquiries = WorkQueue(self._inquire, at_once=2)
        self.queues = self._actions, self._words, self.inquiries

    def take(self, job_id: str, orders: Mapping[str, Order]) -> None:
        """In place of the group's earlier orders."""
        before, first_word_at = self._tasks.pop(job_id, {}), time.monotonic() + _FIRST_WORD_SECONDS
        for uid, order in orders.items():
            task = before.get(uid) or _Task(order, first_word_at)
            is_new, task.order = uid not in before or task.order != order, order
            self._tasks.setdefault(job_id, {})[uid] = task
            if not isinstance(order, Wait):
                is_pressing = isinstance(order, Steer) or order.how is Removal.FORCE
                self._actions.add(uid, is_urgent=is_pressing and is_new)

    async def run(self) -> None:
        await run_together(self._find_words(), *(queue.run() for queue in self.queues))

    def _task_for(self, uid: str) -> tuple[Member, _Task] | None:
        member = self._inventory.members.get(uid)
        task = self._tasks.get(member.key.job_id, {}).get(uid) if member else None
        return (member, task) if member and task else None

    async def _act(self, uid: str) -> None:
        if (found := self._task_for(uid)) is None:
            return
        (member, task), order = found, found[1].order
        if isinstance(order, Steer) and not member.launch:
            await self._patch(member.pod, self._steering(member, order))
        elif isinstance(order, Remove) and task.removal != order.how:
            await self._remove(member, order)
            task.removal = order.how

    async def _patch(self, pod: Pod, change: Json) -> None:
        answer = await self._api.patch(PODS, pod.metadata, change, if_unchanged=True)
        self._inventory.pods.take_answer(answer)

    def _steering(self, member: Member, order: Steer) -> Json:
        """People look for the selector, but only the affinity is sure to name a single node."""
        spec, job_id, node = member.pod.spec, member.key.job_id, self._inventory.node(order.node)
        if node is None:
            raise TryLater
        by_name = {"key": NAME_FIELD, "operator": "In", "values": [node.metadata.name]}
        terms = [
            t | {"matchFields": [*t.get("matchFields", ()), by_name]} for t in spec.terms or [{}]
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        toleration = {"key": names.SPARE_TAINT, "value": job_id, "effect": "NoSchedule"}
        annotations = {names.RUN: f"{job_id}.{order.launch}", names.NODE: order.node}
        steering: Json = {
            "affinity": {"nodeAffinity": required},
            "tolerations": [*spec.tolerations, toleration],
            "schedulingGates": None,
        }
        if host := node.metadata.labels.get(HOST_LABEL):
            steering["nodeSelector"] = {HOST_LABEL: host}
        noted = annotations | {names.RANK: str(order.rank), names.WAITING: None}
        return {"metadata": {"annotations": noted}, "spec": steering}

    async def _remove(self, member: Member, order: Remove) -> None:
        meta, job_id = member.pod.metadata, member.key.job_id
        if self._inventory.unbound or order.how is not Removal.FORCE:
            # Its node is tainted first, or a pod that is waiting for GPUs could take them.
            with contextlib.suppress(KubernetesError):
                await self._nodes.write_taints(order.node)
        if order.how is Removal.EVICT:
            if refusal := await self._evict(member.pod, is_trial=False):
                self._writer.post(EvictionAnswer(job_id, refusal))
                raise TryLater
        else:
            if not (meta.owner and meta.owner.kind == "StatefulSet"):
                await self._mark_disrupted(member.pod, order)
            await self._api.delete(PODS, meta, at_once=order.how is Removal.FORCE)
        verb, is_evicted = _VERBS[order.how], order.how is Removal.EVICT
        kind = EventKind.KUBERNETES_EVICTED if is_evicted else EventKind.KUBERNETES_DELETED
        self._record(OutsideChange(kind, (order.node,), f"pod {verb}: {order.why}", job_id))
        self._events.add(
            "Pod", meta, "Replaced", f"{verb}: {order.why}", is_warning=True, once=verb
        )

    async def _mark_disrupted(self, pod: Pod, order: Remove) -> None:
        """A Job can be told not to count such a pod as a failure. It makes the next only once this
        one has ended, which a lost kubelet will never say.
        """
        condition = {"type": DISRUPTION, "status": "True", "reason": REPLACED}
        condition |= {"message": shorten(order.why, 300), "lastTransitionTime": timestamp()}
        status: Json = {"conditions": [condition]}
        if order.how is Removal.FORCE and not pod.has_ended:
            status["phase"] = "Failed"
        await self._api.patch(POD_STATUS, pod.metadata, {"status": status}, if_unchanged=False)

    async def _evict(self, pod: Pod, *, is_trial: bool) -> str:
        """Returns why it was refused."""
        try:
            await self._api.evict(pod.metadata, is_trial=is_trial)
        except KubernetesError as error:
            if error.code not in _REFUSALS:
                raise
            return str(error)
        return ""

    async def _inquire(self, job_id: str) -> None:
        async with self._writer.reading() as cluster:
            inquiry, job = cluster.eviction_inquiries.get(job_id), cluster.jobs.get(job_id)
            if not (job and inquiry) or inquiry.answered_at is not None:
                return
            placed = [pod.id for pod in pods.of_rank(cluster, job, inquiry.rank) if pod.has_node]
        member = self._inventory.members.get(placed[0]) if placed else None
        self._writer.post(EvictionAnswer(job_id, await self._why_stay(member) if member else ""))

    async def _why_stay(self, member: Member) -> str:
        for owner in self._inventory.owners_of(self._inventory.groups[member.key.job_id]):
            if owner.may_fail_if_evicted:
                return (
                    f"that could fail the Job {owner.metadata.name}, since no podFailurePolicy "
                    f"ignores the condition {DISRUPTION}"
                )
        return await self._evict(member.pod, is_trial=True)

    async def _find_words(self) -> None:
        while True:
            await asyncio.sleep(_FIRST_WORD_SECONDS)
            for tasks in [*self._tasks.values()]:
                for uid in filter(self._unsaid, tasks):
                    self._words.add(uid)
                await asyncio.sleep(0)

    def _unsaid(self, uid: str) -> tuple[Pod, _Task, Wait] | None:
        member, task = self._task_for(uid) or (None, None)
        if not (member and task and isinstance(wait := task.order, Wait)) or member.launch:
            return None
        is_due = task.said not in (None, wait.code) or time.monotonic() >= task.next_word_at
        is_new = is_due and member.pod.metadata.annotations.get(names.WAITING) != _in_words(wait)
        return (member.pod, task, wait) if is_new else None

    async def _say(self, uid: str) -> None:
        if (found := self._unsaid(uid)) is None:
            return
        pod, task, wait = found
        await self._patch(pod, {"metadata": {"annotations": {names.WAITING: _in_words(wait)}}})
        is_bad, text = wait.code is JobReason.UNSPECIFIED, _in_words(wait)
        if is_bad or task.said != wait.code:
            reason = "BadAnnotation" if is_bad else "Waiting"
            self._events.add("Pod", pod.metadata, reason, text, is_warning=is_bad, once=text)
        task.said, task.next_word_at = wait.code, time.monotonic() + _NEXT_WORD_SECONDS


def _in_words(wait: Wait) -> str:
    return shorten(printable(wait.why), 1000)
