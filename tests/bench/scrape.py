"""What a scrape of a large fleet costs, and what it adds to a swap that is decided meanwhile."""

import asyncio
import statistics
import sys
import tempfile
import time
from array import array
from pathlib import Path

from nvl.agent.gpus import nvml
from nvl.agent.nics import counters
from nvl.common.identity import Identity, Role
from nvl.common.logs import configure_logging
from nvl.common.tables import Table
from nvl.pki.authority import Authority
from nvl.sim.site import free_port
from tests.support.in_process_controller import Rig

_RACKS, _SWAPS = 128, 40
# Another process, as Prometheus is. It prints the series and seconds of each scrape.
_SCRAPER = """
import sys, time, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(1000):
    began = time.monotonic()
    page = opener.open(sys.argv[1]).read()
    print(page.count(b"\\n") - page.count(b"\\n#"), time.monotonic() - began, flush=True)
"""


def _table(rows, columns):
    values = [1 if column == "state" else 10**12 for _ in rows for column in columns]
    return Table(tuple(rows), tuple(columns), array("Q", values), 0)


async def _swaps(rig, first):
    seconds = []
    for number in range(first, first + _SWAPS):
        member = await rig.look(lambda cluster, name=f"j{number}": cluster.job(name).ranks[0])
        await asyncio.sleep(0.1)
        began = time.perf_counter()
        await rig.fail(member)
        seconds.append(time.perf_counter() - began)
    assert len(rig.told("member_swapped")) == first + _SWAPS
    return f"median {statistics.median(seconds) * 1e3:.1f} ms, worst {max(seconds) * 1e3:.1f} ms"


async def _measure(folder, per_link):
    Authority.create(folder / "pki").issue(
        Identity(Role.CONTROLLER, "c"), folder / "controller", days=1
    )
    rig, address = Rig(folder), f"127.0.0.1:{free_port()}"
    await rig.start(
        [18] * _RACKS, metrics={"listen": address, "per_link": per_link}, budget_nodes=999
    )
    links = _table([f"{gpu}/{link}" for gpu in range(4) for link in range(18)], nvml.LINK_FIELDS)
    nics = _table([f"mlx5_{rail}" for rail in range(4)], counters.COLUMNS)
    for name in rig.nodes:
        rig.tables |= {(name, "links"): links, (name, "ports"): nics}
    for number in range(_RACKS):
        await rig.submit(f"j{number}", 16)
    alone = await _swaps(rig, 0)
    scraper = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _SCRAPER, f"http://{address}/metrics", stdout=asyncio.subprocess.PIPE
    )
    try:
        series, seconds = (await scraper.stdout.readline()).split()
        scraped = await _swaps(rig, _SWAPS)
    finally:
        scraper.kill()
        await scraper.wait()
        await rig.stop()
    print(f"  per_link = {per_link}: {int(series):,} series in {float(seconds):.2f} s")
    print(f"    a fault's report to its committed swap, alone: {alone}")
    print(f"    under scrapes with no pause between them: {scraped}")


def report():
    configure_logging("error")
    print(f"Scrapes of {_RACKS * 18:,} nodes, with made-up readings and no agents")
    for per_link in (False, True):
        with tempfile.TemporaryDirectory(prefix="nvlctl-bench-") as folder:
            asyncio.run(_measure(Path(folder), per_link))
