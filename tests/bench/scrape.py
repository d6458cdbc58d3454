"""What a scrape of a large fleet costs, and what it adds to a swap that is decided meanwhile."""

import asyncio
import sys
import time
from array import array

from nvl.agent.config import GpusConfig
from nvl.agent.gpus.nvml import NvmlReader
from nvl.agent.gpus.tables import GpuTable, link_table
from nvl.agent.gpus.watch import GpuWatch
from nvl.agent.nics import counters
from nvl.common.logs import configure_logging
from nvl.common.nvl72 import Place
from nvl.common.service import favour_latency
from nvl.common.tables import Table
from nvl.sim.gpus import SimulatedNvml
from nvl.sim.hardware import Hardware
from nvl.sim.site import free_port
from tests.bench.comparison import Pair, compare, pair
from tests.bench.printing import scratch
from tests.support.in_process_controller import certified_rig

_SWAPS = 40
# Another process, as Prometheus is. It prints the series and seconds of each scrape.
_SCRAPER = """
import sys, time, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(1000):
    began = time.monotonic()
    page = opener.open(sys.argv[1]).read()
    print(page.count(b"\\n") - page.count(b"\\n#"), time.monotonic() - began, flush=True)
"""


def _tables(folder):
    """As a simulated tray's agent would send them."""
    watch, gpus = GpuWatch(GpusConfig(), folder / "gpus.json", "boot"), GpuTable()
    watch.take(NvmlReader(SimulatedNvml(Place(1, 0), Hardware.running())).read(), is_busy=True)
    gpus.take(watch.reading, {})
    rows = tuple(f"mlx5_{rail}" for rail in range(4))
    values = [4 if column == "state" else 10**12 for _ in rows for column in counters.COLUMNS]
    ports = Table(rows, counters.COLUMNS, array("Q", values), 0)
    return {"gpus": gpus.latest, "links": link_table(watch), "ports": ports}


async def _swaps(rig, jobs):
    seconds, before = [], len(rig.told("member_swapped"))
    for name in jobs:
        member = await rig.look(lambda cluster, name=name: cluster.job(name).ranks[0])
        await asyncio.sleep(0.1)
        began = time.perf_counter()
        await rig.fail(member)
        seconds.append(time.perf_counter() - began)
    assert len(rig.told("member_swapped")) == before + len(jobs)
    return seconds


async def _measure(folder, size, per_link):
    rig, address = certified_rig(folder), f"127.0.0.1:{free_port()}"
    metrics = {"listen": address, "per_link": per_link}
    await rig.start([18] * size.racks, metrics=metrics, budget_nodes=999)
    tables = _tables(folder)
    rig.tables = {(name, kind): table for name in rig.nodes for kind, table in tables.items()}
    jobs, count = [f"j{number}" for number in range(size.racks)], size.scaled(_SWAPS)
    for name in jobs:
        await rig.submit(name, 16)
    alone = await _swaps(rig, jobs[:count])
    scraper = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _SCRAPER, f"http://{address}/metrics", stdout=asyncio.subprocess.PIPE
    )
    try:
        series, seconds = (await scraper.stdout.readline()).split()
        scraped = await _swaps(rig, jobs[count : 2 * count])
    finally:
        scraper.kill()
        await scraper.wait()
        await rig.stop()
    what = f"{int(series):,} series" + ", with `per_link`" * per_link
    return {
        f"{what}: the median swap": pair(scraped, alone),
        f"{what}: the slowest swap": Pair(max(scraped), max(alone)),
        f"{what}: one scrape": Pair(float(seconds)),
    }


def whole_run(size):
    figures = {}
    for per_link in (False, True):
        with scratch() as folder:
            figures |= asyncio.run(_measure(folder, size, per_link))
    return figures


def report(size):
    configure_logging("error")
    favour_latency()
    title = f"Scrapes of {size.nodes:,} nodes, with made-up readings and no agents"
    compare(title, ("Under scrapes", "Without", "Ratio"), whole_run, size)
