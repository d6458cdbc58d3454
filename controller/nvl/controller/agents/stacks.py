"""Gathering a job's stacks from its nodes' agents, for a person or for the core."""

import asyncio
from typing import NamedTuple

import structlog

from nvl.common.service import wait_for_event
from nvl.controller.agents.control import Control, Unanswered
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.jobs import progress
from nvl.core.outside import stalls as outside_stalls
from nvl.core.state import inputs
from nvl.core.state.group import PodState
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.records import Changes
from nvl.core.state.suspects import Diagnosis
from nvl.core.state.view import ClusterView
from nvl.hangs.diagnosis import Member, diagnose
from nvl.proto.v1.stacks_pb2 import StacksRequest

log = structlog.get_logger()

#: An agent gives what it has after 10 s, and the core waits for 20.
_ANSWER_SECONDS = 14
#: So many nodes are asked between two turns of the other tasks.
_NODES_A_TURN = 64


class _Question(NamedTuple):
    member: Member
    #: None if there is nothing to ask.
    request: StacksRequest | None = None


class StackReader:
    def __init__(self, writer: Writer, control: Control) -> None:
        self._writer, self._control = writer, control
        #: By job id. Callers who ask at the same time share one answer.
        self._under_way: dict[tuple[str, bool], asyncio.Future[Diagnosis]] = {}
        #: The core's requests that have been seen, each as its job's id and its time.
        self._seen: set[tuple[str, float]] = set()
        self._due: list[tuple[str, float, bool]] = []
        self._wake = asyncio.Event()
        writer.watchers.append(self._watch)

    def _watch(self, cluster: ClusterView, _: Changes) -> None:
        asked = {(job_id, each.asked_at): each for job_id, each in cluster.gatherings.items()}
        self._due += [
            (*key, each.is_stalled) for key, each in asked.items() if key not in self._seen
        ]
        self._seen = {*asked}
        if self._due:
            self._wake.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await wait_for_event(self._wake, 3600)
                while self._due:
                    tasks.create_task(self._answer(*self._due.pop()))

    async def _answer(self, job_id: str, asked_at: float, is_stalled: bool) -> None:
        try:
            diagnosis = await self.diagnose(job_id, is_stalled=is_stalled)
            await self._writer.apply(inputs.StacksGathered(job_id, asked_at, diagnosis))
        except StoreError:
            # The core asks again once the store is back.
            pass
        except Exception:
            # A job's own processes are behind the answers. The core goes on without them.
            log.exception("stacks_not_gathered", job_id=job_id)

    async def diagnose(self, job_id: str, *, is_stalled: bool) -> Diagnosis:
        key = job_id, is_stalled
        if key not in self._under_way:
            task = self._under_way[key] = asyncio.ensure_future(self._gather(*key))
            task.add_done_callback(lambda _: self._under_way.pop(key))
        return await asyncio.shield(self._under_way[key])

    async def _gather(self, job_id: str, is_stalled: bool) -> Diagnosis:
        async with self._writer.reading() as cluster:
            job = cluster.jobs.get(job_id) or cluster.outside_jobs.get(job_id)
            questions = _questions(cluster, job) if job else []
        asking = []
        for number, question in enumerate(questions, 1):
            asking.append(asyncio.ensure_future(self._ask(question)))
            if not number % _NODES_A_TURN:
                await asyncio.sleep(0)
        members = await asyncio.gather(*asking)
        return await asyncio.to_thread(diagnose, members, is_stalled=is_stalled)

    async def _ask(self, question: _Question) -> Member:
        member, request = question
        if request is None:
            return member
        try:
            answer = await self._control.read_stacks(member.node, request, _ANSWER_SECONDS)
        except Unanswered as error:
            return Member(member.node, member.address, problem=f"its agent {error}")
        return Member(member.node, member.address, answer)


def has_stopped(cluster: ClusterView, job: Job | OutsideJob) -> bool:
    """Whether its steps or its traffic have, for long enough to be a stall."""
    if isinstance(job, OutsideJob):
        activity = outside_stalls.activity_of(cluster, job)
    else:
        activity = progress.activity_of(cluster, job)
    return activity.is_stalled(cluster.policy.stall_seconds)


def _questions(cluster: ClusterView, job: Job | OutsideJob) -> list[_Question]:
    questions = []
    for rank, name in enumerate(job.ranks if isinstance(job, Job) else job.facts.nodes):
        node, end = cluster.nodes.get(name), isinstance(job, Job) and cluster.exit_of(job, rank)
        if node is None or node.silent:
            problem = "its agent is silent" if node else "it has no agent"
            questions.append(_Question(Member(name, problem=problem)))
        elif end:
            problem = "its run has failed" * (end.status != 0)
            questions.append(_Question(Member(name, problem=problem, has_exited=not problem)))
        else:
            questions.append(_Question(Member(name, node.address), _request(cluster, job, rank)))
    return questions


def _request(cluster: ClusterView, job: Job | OutsideJob, rank: int) -> StacksRequest:
    if isinstance(job, OutsideJob):
        number = job.id.partition("/")[2]
        if cluster.has_groups:
            return StacksRequest(pod_uid=number)
        return StacksRequest(slurm_job=number, uid=job.facts.uid)
    pods = group.by_rank.get(rank, ()) if (group := cluster.groups.get(job.id)) else ()
    own = (pod.id for pod in pods if pod.node == job.ranks[rank] and pod.state is PodState.RUNNING)
    return StacksRequest(job_id=job.id, pod_uid=next(own, ""))
