"""How long a change waits for the controller while a large cabling is being imported."""

import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from nvl.common.identity import Identity, Role
from nvl.common.logs import configure_logging
from nvl.controller.agents.scale_out import ScaleOut
from nvl.controller.agents.telemetry import Telemetry
from nvl.controller.api.fabric import ScaleOutApi
from nvl.controller.store.cabling import CablingStore
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.store.writer import Writer
from nvl.core.state.hardware import Hardware, Nic
from nvl.core.state.inputs import Pause, Report
from nvl.core.state.policy import Policy
from nvl.formats.cabling_stream import pieces
from nvl.scaleout.detection.thresholds import Thresholds
from tests.support.scale_out_detector import racks


class Caller:
    def peer_identities(self):
        return [Identity(Role.OPERATOR, "sam").uri.encode()]


async def _waits(writer, is_over):
    """Of durable changes, each from when it was due."""
    waits = []
    while not is_over(waits):
        due = time.perf_counter() + 0.002
        await asyncio.sleep(0.002)
        await writer.apply(Pause(str(len(waits)), "sam"))
        waits.append(time.perf_counter() - due)
    return waits


async def measure(folder, count):
    """The waits at rest and during the import, and how many ports that found."""
    nodes, cabling = racks(count)
    messages = pieces(cabling, "bench")

    async def stream():
        for message in messages:
            await asyncio.sleep(0)
            yield message

    async def nobody(*_):
        pass

    with contextlib.closing(SqliteStore(folder / "store")) as store:
        writer, stored = (
            Writer(store, Policy(silence_seconds=3600), notify=False),
            CablingStore(store),
        )
        stepping = asyncio.create_task(writer.run(nobody))
        for name, rack, adapters in nodes:
            nics = tuple(Nic(adapter.name, adapter.guid) for adapter in adapters)
            writer.post(Report(name, "boot", Hardware(f"{rack}.1", nics=nics)))
        await writer.apply(Pause("", "sam"))
        scale_out = ScaleOut(writer, Thresholds(), stored.cabling)
        await scale_out.judge(0)
        service = ScaleOutApi(writer, stored, scale_out, Telemetry(scale_out))
        resting = await _waits(writer, lambda waits: len(waits) >= 100)
        call = asyncio.create_task(service.ImportCabling(stream(), Caller()))
        busy = await _waits(writer, lambda _: call.done())
        stepping.cancel()
        await asyncio.wait([stepping])
    return resting, busy, call.result().cabled


def report(counts=(128, 512)):
    configure_logging("warning")
    print("A durable change's wait while cabling is imported, without gRPC: median, and longest")
    for count in counts:
        with tempfile.TemporaryDirectory(prefix="nvlctl-bench-") as folder:
            *both, ports = asyncio.run(measure(Path(folder), count))
        resting, busy = (f"{statistics.median(w) * 1e3:.1f}, {max(w) * 1e3:.0f} ms" for w in both)
        print(f"  {ports:,} ports: {busy}; at rest {resting}")
