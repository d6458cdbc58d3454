"""Faulty parts, each with the rule that must catch it.

A bug changes only what goes into a real part or comes out of it, so that it outlasts any rewriting
of that part.
"""

from dataclasses import replace
from typing import NamedTuple

from nvl.agent.runs import reconcile
from nvl.controller.store import codec
from nvl.controller.store.restore import restored
from nvl.core.state import inputs
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.job import Job
from nvl.core.state.node import Node
from nvl.proto.v1 import hardware_pb2 as hw
from tests.simulation.rules import Rule
from tests.simulation.tray import Tray
from tests.simulation.world import Controller, Parts


class ObeysDeposedLeader(Tray):
    def newer_stamp(self, assignment):
        return reconcile.newer_stamp(assignment, (0, 0, 0))


class StartsWithoutWaiting(Tray):
    def decide(self, assignment):
        is_new = reconcile.wanted_run(assignment, self.runs, self.boot_id) is None
        start = is_new and bool(reconcile.job_of(assignment).id)
        return super().decide(assignment)._replace(start=start)


class StopsUnknownRuns(Tray):
    def decide(self, assignment):
        orders = super().decide(assignment)
        return orders._replace(stop=[run for run in self.live if run is not orders.keep])


class CallsEveryXidFatal(Tray):
    def log(self, verdict, *, links=()):
        super().log(hw.VERDICT_FATAL, links=links)


class ReportsRebootAsCrash(Tray):
    boot_id = "boot-0"

    def power_off(self):
        killed = self.live
        super().power_off()
        for run in killed:
            run.end.status = 1


class ForgetsEndedRuns(Tray):
    def run_history(self):
        history = super().run_history()
        live = [seen for seen in history.runs if not seen.run.HasField("end")]
        return type(history)(runs=live, complete_since=history.complete_since)


class DoesNotStoreHolds(Controller):
    def decide(self, batch, now):
        outcome = super().decide(batch, now)
        for name in (n for item in batch if isinstance(item, inputs.Drain) for n in item.nodes):
            outcome.changes.records.pop((Node, name), None)
        return outcome


class ForgetsFinishedJobWhenResubmitted(Controller):
    def decide(self, batch, now):
        if submitted := {item.job_id for item in batch if isinstance(item, inputs.Submit)}:
            for job in codec.decode_all(Job, self.world.stored):
                if job.id in submitted and job.is_finished:
                    self.world.commit({codec.key(Job, job.id): None})
                    self.reload(now)
        return super().decide(batch, now)


class EvictsAtAnyExcuse(Controller):
    def put(self, item, on_answer=None, greets=None):
        if isinstance(item, inputs.Drain):
            item = replace(item, evict=True)
        super().put(item, on_answer, greets)
        if isinstance(item, inputs.Disconnected):
            super().put(inputs.MarkDown((item.node,), "its stream closed", CONTROLLER))


class LiftsPauseForEachStep(Controller):
    pause = None

    def decide(self, batch, now):
        for item in batch:
            if isinstance(item, inputs.Pause | inputs.Resume):
                self.pause = item
        if not isinstance(self.pause, inputs.Pause):
            return super().decide(batch, now)
        changes, refusals = super().decide([inputs.Resume("sam"), *batch], now)
        more, _ = super().decide([self.pause], now)
        changes.records |= more.records
        changes.events += more.events
        changes.reassigned |= more.reassigned
        return changes, refusals[1:]


class TakesSilentNodesForDead(Controller):
    def decide(self, batch, now):
        outcome = super().decide(batch, now)
        for event in outcome.changes.events:
            if event.kind is EventKind.NODE_SILENT:
                self.put(inputs.MarkDown(event.nodes, "it is silent", CONTROLLER))
        return outcome


class ReleasesHeldJobs(Controller):
    def decide(self, batch, now):
        outcome = super().decide(batch, now)
        for job in _jobs(outcome.changes):
            if job.is_held:
                self.put(inputs.Release(job.id, CONTROLLER))
        return outcome


class TellsOnlySwappedNodes(Controller):
    def decide(self, batch, now):
        outcome = super().decide(batch, now)
        for job in _jobs(outcome.changes):
            if job.history and (latest := job.history[-1]).at == now.unix and latest.replaced:
                for rank, name in enumerate(job.ranks):
                    if rank not in latest.replaced:
                        outcome.changes.reassigned.pop(name, None)
        return outcome


def _jobs(changes):
    return [record for record in changes.records.values() if isinstance(record, Job)]


def _restored_over_nothing(backup, live, actor, unix):
    return restored(backup, {}, actor, unix)


class Bug(NamedTuple):
    parts: Parts
    rule: Rule
    #: A seed that has caught it. This only saves time: if it no longer does, others are tried.
    first_seed: int


BUGS = {
    "an agent obeys a deposed leader": Bug(
        Parts(tray=ObeysDeposedLeader), Rule.WANTED_RUN_GOES_ON, 53
    ),
    "a run starts before the last has stopped": Bug(
        Parts(tray=StartsWithoutWaiting), Rule.ONE_RUN_AT_A_TIME, 3
    ),
    "a hold is not stored": Bug(Parts(controller=DoesNotStoreHolds), Rule.HOLD_IS_STORED, 6),
    "a repeated submission makes a new job": Bug(
        Parts(controller=ForgetsFinishedJobWhenResubmitted), Rule.CANCEL_IS_STORED, 115
    ),
    "an application's Xid fails its node": Bug(
        Parts(tray=CallsEveryXidFatal), Rule.HEALTHY_NODE_NOT_FAILED, 0
    ),
    "a closed stream or a hold costs a member its rank": Bug(
        Parts(controller=EvictsAtAnyExcuse), Rule.NO_NEEDLESS_RECOVERY, 8
    ),
    "a reboot is taken for a crash": Bug(
        Parts(tray=ReportsRebootAsCrash), Rule.JOB_PAYS_ONLY_FOR_CRASHES, 0
    ),
    "a pause stops nothing": Bug(
        Parts(controller=LiftsPauseForEachStep), Rule.BRAKES_STOP_RECOVERY, 15
    ),
    "a job that is cut off is started again": Bug(
        Parts(controller=TakesSilentNodesForDead), Rule.NO_SECOND_COPY, 27
    ),
    "a restore trusts a backup over the store that came after it": Bug(
        Parts(restored=_restored_over_nothing), Rule.SUBMISSION_IS_STORED, 1
    ),
    "a job that may have run waits as before": Bug(
        Parts(controller=ReleasesHeldJobs, tray=ForgetsEndedRuns),
        Rule.FINISHED_JOB_STAYS_FINISHED,
        132,
    ),
    "an agent stops what the store does not know": Bug(
        Parts(tray=StopsUnknownRuns), Rule.NO_NEEDLESS_STOP, 65
    ),
    "a swap is told only to the nodes that change": Bug(
        Parts(controller=TellsOnlySwappedNodes), Rule.NODES_RUN_WHAT_IS_WANTED, 13
    ),
}
