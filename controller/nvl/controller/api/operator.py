"""The Operator service, and its calls about the cluster as a whole."""

from nvl.common.service import release
from nvl.controller.agents.control import Control
from nvl.controller.agents.history import HistoryReader
from nvl.controller.agents.idle_gpus import idle_gpus
from nvl.controller.agents.stacks import StackReader
from nvl.controller.agents.telemetry import Telemetry
from nvl.controller.api import views
from nvl.controller.api.archive_calls import ArchiveCalls
from nvl.controller.api.job_calls import JobCalls
from nvl.controller.api.list_calls import ListCalls
from nvl.controller.api.node_calls import NodeCalls
from nvl.controller.api.snapshot import snapshot
from nvl.controller.config.settings import Settings
from nvl.controller.integrations.redfish.collector import Bmcs
from nvl.controller.integrations.switches.collector import Switches
from nvl.controller.integrations.tasks import Integrations
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.store.archive.keeper import Archive
from nvl.controller.store.interface import Store
from nvl.controller.store.local_notes import StoreNotes
from nvl.controller.store.paced_reads import read_in_turns
from nvl.controller.store.writer import Writer
from nvl.core.state import inputs
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.operator_pb2_grpc import OperatorServicer


class Operator(JobCalls, NodeCalls, ListCalls, OperatorServicer):
    def __init__(
        self,
        writer: Writer,
        control: Control,
        telemetry: Telemetry,
        stacks: StackReader,
        history: HistoryReader,
        switches: Switches,
        bmcs: Bmcs,
        integrations: Integrations,
        settings: Settings,
        past: ArchiveCalls,
    ) -> None:
        self._writer = writer
        self._control = control
        self._telemetry = telemetry
        self._stacks = stacks
        self._history = history
        self._switches, self._bmcs = switches, bmcs
        self._integrations = integrations
        self._settings = settings
        self._past = past
        #: Other parts that may have a problem to tell of.
        self.troubled: list[Store | StoreNotes | Archive] = []

    async def GetStatus(self, request: pb.GetStatusRequest, _: Context) -> pb.Status:
        async with self._writer.reading() as cluster:
            view = views.status(cluster)
            view.withheld.extend(self._integrations.withheld(cluster))

        def count_idle(cluster: ClusterView, node: Node) -> None:
            job, idle = idle_gpus(cluster, node, self._telemetry.table(node.name, "gpus"))
            if idle:
                view.idle_gpus[job] += len(idle)

        await read_in_turns(self._writer, lambda c: c.nodes, count_idle)
        if slurm := self._integrations.slurm:
            view.scheduler_settings.extend(slurm.setting_checks)
        if request.checks_access and (kubernetes := self._integrations.kubernetes):
            view.scheduler_settings.append(await kubernetes.access.check())
        view.version = release()
        view.telemetry_workers.extend(sorted(self._control.workers.streams))
        view.telemetry_shed = self._telemetry.shed
        view.now.GetCurrentTime()
        view.receivers.extend(self._writer.outbox.routes)
        view.undelivered = len(self._writer.outbox)
        problems = (self._writer.problem, *self._integrations.problems, *self._settings.problems)
        view.problems.extend(filter(None, (*problems, self._switches.problem, self._bmcs.problem)))
        view.problems.extend(part.problem for part in self.troubled if part.problem)
        return view

    async def GetSnapshot(self, _: pb.GetSnapshotRequest, _context: Context) -> pb.Snapshot:
        async with self._writer.reading() as cluster:
            return snapshot(cluster)

    async def GetIncident(self, request: pb.GetIncidentRequest, _: Context) -> pb.Incident:
        try:
            async with self._writer.reading() as cluster:
                return views.incident_in_full(cluster.incidents.find(request.name))
        except inputs.NotFound as missing:
            return await self._past.incident(request.name, missing)

    async def NoteIncident(self, request: pb.NoteIncidentRequest, context: Context) -> pb.Incident:
        ticket = request.ticket if request.HasField("ticket") else None
        actor = caller(context).name
        await self._writer.apply(inputs.NoteIncident(request.name, actor, request.text, ticket))
        return await self.GetIncident(pb.GetIncidentRequest(name=request.name), context)

    async def Pause(self, request: pb.PauseRequest, context: Context) -> pb.Status:
        await self._writer.apply(inputs.Pause(request.reason, caller(context).name))
        return await self.GetStatus(pb.GetStatusRequest(), context)

    async def Resume(self, _: pb.ResumeRequest, context: Context) -> pb.Status:
        await self._writer.apply(inputs.Resume(caller(context).name))
        return await self.GetStatus(pb.GetStatusRequest(), context)
