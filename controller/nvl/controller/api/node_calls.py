"""The Operator service's calls about nodes and racks."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from nvl.common.identity import Role
from nvl.controller.agents.control import Control, Unanswered
from nvl.controller.agents.history import HistoryReader, sample_to_proto
from nvl.controller.agents.idle_gpus import idle_gpus
from nvl.controller.agents.intake import verdict_of
from nvl.controller.agents.telemetry import Telemetry
from nvl.controller.api import views
from nvl.controller.integrations.redfish.collector import Bmcs
from nvl.controller.integrations.switches.collector import Switches
from nvl.controller.rpc.interceptor import Context, Forbidden, caller
from nvl.controller.store import receipts
from nvl.controller.store.writer import Writer
from nvl.core.nodes.host_findings import REPORT_PREFIX
from nvl.core.recovery.drains import named_nodes
from nvl.core.state import inputs
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import operator_pb2 as pb


class NodeCalls:
    _writer: Writer
    _control: Control
    _telemetry: Telemetry
    _history: HistoryReader
    _switches: Switches
    _bmcs: Bmcs

    async def GetNode(self, request: pb.GetNodeRequest, _: Context) -> pb.GetNodeResponse:
        async with self._writer.reading() as cluster:
            view = views.node_in_full(cluster, node := cluster.node(request.name))
            gpus = self._telemetry.table(node.name, "gpus")
            view.idle_gpus.extend(idle_gpus(cluster, node, gpus)[1])
        if bmc := self._bmcs.of(request.name):
            view.bmc.CopyFrom(bmc.view())
        try:
            if request.with_history:
                view.history.extend(map(sample_to_proto, await self._history.read(request.name)))
        except Unanswered as error:
            view.history_problem = f"its agent {error}"
        view.gpu_readings.extend(self._telemetry.readings(request.name, "gpus"))
        view.link_readings.extend(self._telemetry.readings(request.name, "links"))
        view.port_readings.extend(self._telemetry.readings(request.name, "ports"))
        return view

    async def DrainNodes(self, request: pb.DrainNodesRequest, context: Context) -> pb.ChangedNodes:
        await self._writer.apply(_drain(request, context))
        return await self._changed(request.nodes, request.racks)

    async def PreviewDrain(self, request: pb.DrainNodesRequest, context: Context) -> pb.Preview:
        nodes, events = await self._writer.rehearse(
            replace(_drain(request, context), warns=False),
            lambda copy: _summaries(copy, request.nodes, request.racks),
        )
        return pb.Preview(events=map(views.event, events), nodes=nodes)

    async def UndrainNodes(
        self, request: pb.UndrainNodesRequest, context: Context
    ) -> pb.ChangedNodes:
        actor, nodes, racks = caller(context).name, tuple(request.nodes), tuple(request.racks)
        owner, reason = request.owner or actor, request.reason
        await self._writer.apply(inputs.Undrain(nodes, owner, actor, racks, reason, request.all))
        return await self._changed(nodes, racks)

    async def MarkNodesDown(
        self, request: pb.MarkNodesDownRequest, context: Context
    ) -> pb.ChangedNodes:
        nodes, racks = tuple(request.nodes), tuple(request.racks)
        await self._writer.apply(
            inputs.MarkDown(nodes, request.reason, caller(context).name, racks)
        )
        return await self._changed(nodes, racks)

    async def ReportFinding(
        self, request: pb.ReportFindingRequest, context: Context
    ) -> pb.ChangedNodes:
        who, nodes, verdict = caller(context), tuple(request.nodes), verdict_of(request.verdict)
        if who.role is Role.AGENT and {*nodes} - {who.name}:
            raise Forbidden(f"the certificate of {who.name} can report only on that node")
        if request.clear == (verdict is not None):
            raise inputs.Invalid("either give a verdict, or clear the report")
        evidence, drains = request.evidence, request.drains
        report = inputs.ReportFinding(nodes, request.code, who.name, verdict, evidence, drains)
        unreported = await self._unreported(report) if request.clear else []
        await self._writer.apply(report)
        changed = await self._changed(nodes)
        changed.unreported.extend(unreported)
        return changed

    async def _unreported(self, report: inputs.ReportFinding) -> list[str]:
        async with self._writer.reading() as cluster:
            key, known = REPORT_PREFIX + report.plain_code, cluster.known_nodes(report.nodes)
            return [node.name for node in known if key not in node.host_findings]

    async def ClearNodes(self, request: pb.ClearNodesRequest, context: Context) -> pb.ChangedNodes:
        nodes, actor = tuple(request.nodes), caller(context).name
        await self._writer.apply(
            inputs.ClearNodes(nodes, actor, request.reason, request.skip_burn_in)
        )
        return await self._changed(nodes)

    async def RemoveNodes(
        self, request: pb.RemoveNodesRequest, context: Context
    ) -> pb.RemovedNodes:
        await self._writer.apply(inputs.RemoveNodes(tuple(request.nodes), caller(context).name))
        return pb.RemovedNodes(nodes=list(dict.fromkeys(request.nodes)))

    async def GetRack(self, request: pb.GetRackRequest, _: Context) -> pb.GetRackResponse:
        async with self._writer.reading() as cluster:
            rack = cluster.rack(request.name)
            view = pb.GetRackResponse(
                rack=views.rack_summary(cluster, rack), switches=self._switches.view(cluster, rack)
            )
            nodes = cluster.nodes_in(rack.name)
        for node in nodes:
            view.gpus.extend(views.gpu_links(node, self._telemetry.readings(node.name, "links")))
            # A swap may be waiting its turn.
            await asyncio.sleep(0)
        return view

    async def RenameRack(self, request: pb.RenameRackRequest, context: Context) -> pb.Rack:
        actor = caller(context).name
        await self._writer.apply(inputs.RenameRack(request.name, request.new_name, actor))
        async with self._writer.reading() as cluster:
            return views.rack_summary(cluster, cluster.rack(request.new_name))

    async def RemoveRack(self, request: pb.RemoveRackRequest, context: Context) -> pb.RemovedNodes:
        async with self._writer.reading() as cluster:
            if receipts.receipt(inputs.RemoveRack) in cluster.site.receipts:
                return pb.RemovedNodes()
            names = [node.name for node in cluster.nodes_in(request.name)]
        await self._writer.apply(inputs.RemoveRack(request.name, caller(context).name))
        return pb.RemovedNodes(nodes=names)

    async def ListAgents(self, _: pb.ListAgentsRequest, _context: Context) -> pb.ListAgentsResponse:
        agents = self._control.agents()
        async with self._writer.reading() as cluster:
            for agent in agents:
                if node := cluster.nodes.get(agent.node):
                    agent.uncontained = views.uncontained(cluster, node)
        return pb.ListAgentsResponse(agents=agents)

    async def _changed(self, nodes: Iterable[str], racks: Iterable[str] = ()) -> pb.ChangedNodes:
        async with self._writer.reading() as cluster:
            return pb.ChangedNodes(nodes=_summaries(cluster, nodes, racks))


def _summaries(cluster: ClusterView, nodes: Iterable[str], racks: Iterable[str]) -> list[pb.Node]:
    return [
        views.node_summary(cluster, node) for node in named_nodes(cluster, nodes, racks).values()
    ]


def _drain(request: pb.DrainNodesRequest, context: Context) -> inputs.Drain:
    return inputs.Drain(
        tuple(request.nodes),
        request.reason,
        caller(context).name,
        request.evict,
        request.deadline_seconds if request.HasField("deadline_seconds") else None,
        tuple(request.racks),
        request.at_checkpoint,
        starts_at=request.starts_at.seconds + request.starts_at.nanos / 1e9
        if request.HasField("starts_at")
        else None,
    )
