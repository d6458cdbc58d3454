"""The detector with a real writer and store: what a receiver is told."""

import asyncio
import contextlib
import json

from nvl.agent.nics.sysfs import SysfsFolder
from nvl.agent.nics.watch import PortWatch
from nvl.agent.port_config import PortsConfig
from nvl.controller.agents.intake import read_report
from nvl.controller.agents.scale_out import ScaleOut
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.store.writer import Writer
from nvl.core.state.hardware import Hardware, Nic
from nvl.core.state.inputs import Report
from nvl.core.state.policy import Policy
from nvl.proto.v1 import control_pb2
from nvl.scaleout.cabling.formats import parse
from nvl.scaleout.cabling.leaves import Cabling
from nvl.scaleout.detection.thresholds import Thresholds
from tests.support.fleet import Fleet
from tests.support.scale_out_detector import Network, racks
from tests.support.scale_out_steps import FleetLedger
from tests.support.sysfs import write_roce_port

NODES, CABLING = racks(1)


async def serve(path, network, seconds):
    """One controller's life. Returns the scale-out alerts that any has fired or resolved."""

    async def nobody(*_):
        pass

    with contextlib.closing(SqliteStore(path)) as store:
        writer = Writer(store, Policy(silence_seconds=3600), notify=False)
        stepping = asyncio.create_task(writer.run(nobody))
        for name, rack, adapters in NODES:
            nics = tuple(Nic(adapter.name, adapter.guid) for adapter in adapters)
            writer.post(Report(name, "boot", Hardware(f"{rack}.1", nics=nics)))
        await writer.apply(Report("other", "boot", Hardware(standalone=True)))
        scale_out = ScaleOut(writer, Thresholds(), CABLING)
        for _ in range(seconds):
            for node, table in network.step():
                scale_out.observe(node, table)
            await scale_out.judge(network.now)
        stepping.cancel()
        await asyncio.wait([stepping])
        return [event.message for event in writer.events if event.kind.startswith("alert")]


async def test_an_alert_fires_once_and_resolves_once_across_restarts(tmp_path):
    network, path = Network(NODES, CABLING), tmp_path / "store"
    network.stall(0.4, rail=2)
    fired = "ScaleOutCongestion fired: leaf r001-leaf2 is stalled 40% of the time"
    assert await serve(path, network, 30) == [fired]
    assert await serve(path, network, 30) == [fired]
    network.clear()
    assert await serve(path, network, 30) == [fired, fired.replace("fired", "resolved")]


async def test_lldp_finds_a_port_by_the_interface_that_its_agent_reports(tmp_path):
    write_roce_port(tmp_path, "mlx5_0", "eth7")
    watch = PortWatch(PortsConfig(), SysfsFolder(tmp_path), lambda: None, lambda: None)
    await watch.sample()
    report = control_pb2.Report(boot_id="boot", hardware={"nics": watch.nics()})
    fleet = Fleet([])
    fleet.put(read_report(report, control_pb2.Hello(node="n1", address="n1"), Hardware()))
    seen = {"chassis": {"leaf9": {"id": {"value": "02:00"}}}, "port": {"id": {"value": "swp7"}}}
    cabling = Cabling.of(parse(json.dumps({"lldp": {"interface": {"eth7": seen}}}), "n1"))
    scale_out = ScaleOut(FleetLedger(fleet), Thresholds(), Cabling())
    await scale_out.set_cabling(cabling)
    async with scale_out.reading() as detector:
        (port,) = detector.view(0).ports("n1")
    assert (port.nic, port.leaf, port.leaf_port) == ("mlx5_0", "leaf9", "swp7")
