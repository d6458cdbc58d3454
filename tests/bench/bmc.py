"""From a node's loss of power to its replacement's process, and what polling BMCs costs."""

import asyncio
import contextlib
import multiprocessing
import os
import time
from dataclasses import replace

from nvl.client import Client
from nvl.common.logs import configure_logging
from nvl.common.nvl72 import places
from nvl.controller.integrations.redfish.collector import Bmcs
from nvl.core.state.hardware import Gpu
from nvl.sim import bmcs, site
from nvl.sim.hardware import Fault, Hardware
from nvl.sim.layout import SimDir
from tests.bench.comparison import Pair, compare, pair
from tests.bench.printing import scratch
from tests.support.in_process_controller import certified_rig
from tests.support.lab import Lab

_COMMAND = ["sh", "-c", "echo > began; exec sleep 3600"]


def _swaps(count, settings, *flags):
    with scratch() as folder, contextlib.ExitStack() as stack:
        lab = Lab(folder)
        stack.callback(lab.down)
        lab.up(1, None, settings, *flags)
        os.mkfifo(folder / "began")
        stack.callback(os.close, began := os.open(folder / "began", os.O_RDWR))
        client = stack.enter_context(Client(lab.config))
        more = {"directory": str(folder), "recovery": "RECOVERY_IN_PLACE"}
        client.submit("run", nodes=2, command=_COMMAND, **more)
        seconds = []
        for _ in range(2):
            os.read(began, 1)
        for _ in range(count):
            struck = lab.cluster.inject(
                client.job("run").slices[0].nodes[:1], Fault(power_off=True)
            )
            os.read(began, 1)
            seconds.append(time.time() - struck)
    return seconds


def _serve(folder, racks):
    async def serve():
        await bmcs.serve(folder, dict.fromkeys(places(racks), Hardware.running()), None)
        await asyncio.sleep(600)

    asyncio.run(serve())


async def _polling_share(folder, size):
    """Of a core, in the third round of polls. The first two find detectors and firmware."""
    period, rig = 60 * size.share, certified_rig(folder)
    table = site.write(sim := SimDir(folder / "sim"), 1, None, [], bmc=True).bmc
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(sim, size.racks))
    server.start()
    try:
        await rig.start([18] * size.racks)
        for place, node in zip(places(size.racks), rig.nodes.values(), strict=True):
            node.hardware = replace(node.hardware, gpus=(Gpu(0, serial=place.board_serial(0)),))
        await rig.report(*rig.nodes)
        names = zip(rig.nodes, places(size.racks), strict=True)
        urls = {name: table.url_of(place.name) for name, place in names}
        config = table.model_copy(update={"urls": urls, "poll_seconds": period})
        rig.run_beside((collector := Bmcs(rig.writer)).run(config))
        await asyncio.sleep(2 * period)
        used = time.process_time()
        await asyncio.sleep(period)
        assert not collector.problem
        return 100 * (time.process_time() - used) / period
    finally:
        await rig.stop()
        server.kill()
        server.join()


def whole_run(size):
    waits = {"replace_after_seconds": 60 * size.share, "silence_seconds": 15 * size.share}
    with_bmc, without = _swaps(size.scaled(8), waits, "--bmc"), _swaps(1, waits)
    with scratch() as folder:
        share = asyncio.run(_polling_share(folder, size))
    return {
        "From power-off to the replacement's process": pair(with_bmc, without),
        f"The controller's CPU to poll {size.nodes:,} BMCs": Pair(share, None, "% of a core"),
    }


def report(size):
    configure_logging("error")
    compare("BMCs", ("With BMCs", "Without", "Ratio"), whole_run, size)
