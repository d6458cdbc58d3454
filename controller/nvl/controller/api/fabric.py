"""The API of fabric.proto: the scale-out network's cabling, status, heat maps and ports."""

import asyncio
import contextlib
import dataclasses
import gc
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from nvl.controller.agents.scale_out import ScaleOut
from nvl.controller.agents.telemetry import Kind, Telemetry
from nvl.controller.api import outside_views, views
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.store.cabling import CablingStore, Manifest
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.state.alert import Alert
from nvl.core.state.inputs import CablingImported, Invalid, NotFound
from nvl.core.state.job import JobState
from nvl.core.state.node import natural
from nvl.core.state.view import ClusterView
from nvl.formats.cabling_stream import MAX_BYTES, MAX_LEAVES, Assembly
from nvl.proto.v1 import fabric_pb2 as pb
from nvl.proto.v1.fabric_pb2_grpc import FabricServicer
from nvl.scaleout.cabling.wiring import BadCabling
from nvl.scaleout.detection.localise import ALERTS
from nvl.scaleout.detection.views import Metric

_METRICS: Mapping[int, Metric] = {
    pb.HEATMAP_METRIC_USE: "use",
    pb.HEATMAP_METRIC_LOSS: "loss",
    pb.HEATMAP_METRIC_STALL: "stall",
}


class ScaleOutApi(FabricServicer):
    def __init__(
        self, writer: Writer, stored: CablingStore, scale_out: ScaleOut, telemetry: Telemetry
    ) -> None:
        self._writer = writer
        self._stored = stored
        self._scale_out = scale_out
        self._telemetry = telemetry
        self._importing = asyncio.Lock()

    async def ImportCabling(
        self, pieces: AsyncIterator[pb.CablingPiece], context: Context
    ) -> pb.ImportCablingResponse:
        received, size = [], 0
        async for piece in pieces:
            received.append(piece)
            size += piece.ByteSize()
            if size > MAX_BYTES or len(received) > MAX_LEAVES:
                raise Invalid(f"a cabling has at most {MAX_BYTES:,} bytes in {MAX_LEAVES:,} pieces")
        # The store and the detector must agree, whether or not the caller stays to hear of it.
        return await asyncio.shield(self._import(received, caller(context).name))

    async def _import(self, pieces: list[pb.CablingPiece], actor: str) -> pb.ImportCablingResponse:
        async with self._importing:
            with _without_garbage_collection():
                assembly = Assembly()
                try:
                    for piece in pieces:
                        assembly.add(piece)
                        await asyncio.sleep(0)
                    cabling, source = assembly.finish(), assembly.source
                except BadCabling as error:
                    raise Invalid(str(error)) from None
                manifest = await self._stored.replace(cabling, source, actor, time.time())
                await self._scale_out.set_cabling(cabling)
            # The import has happened, and its manifest says by whom.
            with contextlib.suppress(StoreError):
                news = CablingImported(source, manifest.leaves, manifest.cables, actor)
                await self._writer.apply(news)
            async with self._scale_out.reading() as detector:
                status = detector.view(time.monotonic()).status()
        return pb.ImportCablingResponse(
            cabling=_cabling(manifest), ports=status.ports, cabled=status.cabled
        )

    async def GetFabricStatus(
        self, _: pb.GetFabricStatusRequest, _context: Context
    ) -> pb.FabricStatus:
        async with self._scale_out.reading() as detector:
            view = pb.FabricStatus(**dataclasses.asdict(detector.view(time.monotonic()).status()))
        if manifest := self._stored.manifest:
            view.cabling.CopyFrom(_cabling(manifest))
        async with self._writer.reading() as cluster:
            unclean = {rack.name for rack in cluster.racks.values() if rack.scale_out_alerts}
            view.alerts.extend(map(views.alert, _firing(cluster).values()))
        view.unclean_racks.extend(sorted(unclean, key=natural))
        return view

    async def GetHeatmap(self, request: pb.GetHeatmapRequest, _: Context) -> pb.Heatmap:
        metric = request.metric or pb.HEATMAP_METRIC_USE
        if metric not in _METRICS:
            raise Invalid(f"this controller knows no metric {metric}")
        if request.rack:
            async with self._writer.reading() as cluster:
                cluster.rack(request.rack)
        async with self._scale_out.reading() as detector:
            heatmap = detector.view(time.monotonic()).heatmap(
                _METRICS[metric], by_node=request.by_node, rack=request.rack or None
            )
        view = pb.Heatmap(metric=metric, rails=heatmap.rails)
        for name, values in heatmap.rows.items():
            view.rows.add(name=name, values=[math.nan if v is None else v for v in values])
        return view

    async def GetPorts(self, request: pb.GetPortsRequest, _: Context) -> pb.GetPortsResponse:
        async with self._writer.reading() as cluster:
            node, firing = cluster.node(request.node).name, _firing(cluster)
        view = pb.GetPortsResponse()
        async with self._scale_out.reading() as detector:
            ports = detector.view(time.monotonic()).ports(node)
            for port in (port for port in ports if request.nic in ("", port.nic)):
                history = [point._asdict() for point in port.history]
                keys = detector.alerts_on([node], port.nic)
                alerts = [views.alert(alert) for key, alert in firing.items() if key in keys]
                view.ports.add(**vars(port) | {"history": history, "alerts": alerts})
        if not ports:
            raise NotFound(f"{node} has no watched port; `nvl-agent probe` there shows why")
        if not view.ports:
            names = ", ".join(port.nic for port in ports)
            raise NotFound(f"{node} has no watched port {request.nic[:80]!r}; it has {names}")
        return view

    async def GetJobTraffic(self, request: pb.GetJobTrafficRequest, _: Context) -> pb.JobTraffic:
        async with self._writer.reading() as cluster:
            slices, firing = _running_slices(cluster, request.name), _firing(cluster)
        view = pb.JobTraffic()
        for rack, nodes in slices:
            nvlink, scale_out = self._traffic(nodes, "links"), self._traffic(nodes, "ports")
            view.slices.add(rack=rack, nodes=len(nodes), nvlink=nvlink, scale_out=scale_out)
            # A swap may be waiting its turn.
            await asyncio.sleep(0)
        if firing:
            async with self._scale_out.reading() as detector:
                keys = detector.alerts_on([node for _, nodes in slices for node in nodes])
            view.alerts.extend(views.alert(alert) for key, alert in firing.items() if key in keys)
        return view

    def _traffic(self, nodes: Sequence[str], kind: Kind) -> pb.Traffic:
        rates = [rate for node in nodes if (rate := self._telemetry.traffic(node, kind))]
        if not rates:
            return pb.Traffic()
        sent, received = map(sum, zip(*rates, strict=True))
        return pb.Traffic(
            measured_nodes=len(rates), tx_bytes_per_second=sent, rx_bytes_per_second=received
        )


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """So many new objects would set off a full garbage collection, which stops every thread for
    long.
    """
    gc.disable()
    try:
        yield
    finally:
        # This moves them to the oldest generation without scanning them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def _running_slices(cluster: ClusterView, name: str) -> Sequence[tuple[str, Sequence[str]]]:
    outside = cluster.outside_job(name)
    job = cluster.run_of(outside) if outside else cluster.job(name)
    if job and job.state is JobState.RUNNING:
        return [(cluster.rack_name(part.rack_id), part.members) for part in job.slices.values()]
    return outside_views.slices_of(cluster, outside) if outside and outside.has_nodes else []


def _firing(cluster: ClusterView) -> dict[str, Alert]:
    ours = [(key, alert) for key, alert in cluster.alerts.items() if alert.name in ALERTS]
    return dict(sorted(ours, key=lambda pair: pair[1].starts_at))


def _cabling(manifest: Manifest) -> pb.StoredCabling:
    view = pb.StoredCabling(
        source=manifest.source,
        imported_by=manifest.actor,
        leaves=manifest.leaves,
        cables=manifest.cables,
    )
    view.imported_at.FromMilliseconds(int(manifest.at * 1e3))
    return view
