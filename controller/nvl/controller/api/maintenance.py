"""The Maintenance service."""

from dataclasses import replace

from nvl.controller.api import views
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.store.writer import Writer
from nvl.core.rollouts import commands, turns, visits
from nvl.core.state.node import natural
from nvl.core.state.rollout import ResumeRollout, Rollout, Stage, StartRollout, StopRollout
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import maintenance_pb2 as pb
from nvl.proto.v1.maintenance_pb2_grpc import MaintenanceServicer


class Maintenance(MaintenanceServicer):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def StartRollout(self, request: pb.StartRolloutRequest, context: Context) -> pb.Rollout:
        nodes, racks = tuple(request.nodes), tuple(request.racks)
        command = StartRollout(request.action, request.reason, caller(context).name, nodes, racks)
        if request.HasField("at_once"):
            command = replace(command, at_once=request.at_once)
        if request.HasField("timeout_seconds"):
            command = replace(command, timeout_seconds=request.timeout_seconds)
        if request.dry_run:
            view, events = await self._writer.rehearse(command, rollout_view)
            view.events.extend(map(views.event, events))
            return view
        await self._writer.apply(command)
        return await self.GetRollout(pb.RolloutRequest(), context)

    async def GetRollout(self, _: pb.RolloutRequest, _context: Context) -> pb.Rollout:
        async with self._writer.reading() as cluster:
            return rollout_view(cluster)

    async def StopRollout(self, request: pb.RolloutRequest, context: Context) -> pb.Rollout:
        await self._writer.apply(StopRollout(caller(context).name))
        return await self.GetRollout(request, context)

    async def ResumeRollout(self, request: pb.ResumeRolloutRequest, context: Context) -> pb.Rollout:
        await self._writer.apply(ResumeRollout(caller(context).name, request.retry))
        return await self.GetRollout(pb.RolloutRequest(), context)


def rollout_view(cluster: ClusterView) -> pb.Rollout:
    rollout = commands.latest(cluster)
    state = pb.ROLLOUT_STATE_STOPPED if rollout.stopped else pb.ROLLOUT_STATE_RUNNING
    view = pb.Rollout(
        number=rollout.number,
        action=rollout.action,
        reason=rollout.reason,
        actor=rollout.actor,
        state=pb.ROLLOUT_STATE_FINISHED if rollout.finished_at else state,
        stopped=rollout.stopped,
        at_once=rollout.at_once,
        started_at=views.timestamp(rollout.started_at),
        finished_at=views.timestamp(rollout.finished_at),
    )
    groups: dict[tuple[str, str], list[str]] = {}
    for stage, details in _stages(cluster, rollout).items():
        for name, detail in details.items():
            groups.setdefault((stage, detail), []).append(name)
    for (stage, detail), names in groups.items():
        view.groups.add(stage=stage, detail=detail, nodes=sorted(names, key=natural))
    return view


def _stages(cluster: ClusterView, rollout: Rollout) -> dict[str, dict[str, str]]:
    """By stage, each node's detail."""
    stages = {
        "done": dict.fromkeys(rollout.done, ""),
        "failed": rollout.failed,
        "skipped": rollout.skipped,
    }
    for node in cluster.known_nodes(rollout.visits):
        stage = rollout.visits[node.name].stage
        detail = visits.why_not_empty(cluster, node) if stage is Stage.EMPTYING else ""
        if stage is Stage.CHECKING and node.holds:
            detail = "waits for its other holds to be lifted"
        stages.setdefault(stage, {})[node.name] = detail
    return stages | {"waiting": turns.why_waiting(cluster, rollout)}
