"""The process that runs every simulated tray with its agent, and receives injected faults."""

import asyncio
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from nvl.common import service
from nvl.common.errors import NvlError
from nvl.common.logs import configure_logging
from nvl.common.nvl72 import places
from nvl.sim.hardware import INJECTION, Fault
from nvl.sim.layout import SimDir
from nvl.sim.processes import kill_runs
from nvl.sim.tray import Tray


class Host:
    def __init__(self, trays: list[Tray]) -> None:
        self._trays = {tray.place.name: tray for tray in trays}
        self._one_at_a_time = asyncio.Lock()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """An `Injection` comes in, and the Unix time at which it took effect goes back."""
        try:
            injection = INJECTION.validate_json(await reader.read())
            writer.write(json.dumps(await self.inject(injection.nodes, injection.fault)).encode())
        finally:
            writer.close()

    async def inject(self, nodes: Sequence[str], fault: Fault) -> float:
        async with self._one_at_a_time:
            injected_at = time.time()
            await self._inject([self._trays[name] for name in nodes], fault)
        return injected_at

    async def _inject(self, trays: list[Tray], fault: Fault) -> None:
        racks = {tray.place.rack for tray in trays}
        is_racks = fault.clear or fault.switch_trouble or fault.switch_chip is not None
        mates = [tray for tray in self._trays.values() if is_racks and tray.place.rack in racks]
        await asyncio.gather(*(tray.inject_rack(fault) for tray in mates))
        lost_power = await asyncio.gather(*(tray.inject(fault) for tray in trays))
        dead = [tray.config.state_dir for tray, lost in zip(trays, lost_power, strict=True) if lost]
        if dead:
            await asyncio.to_thread(kill_runs, dead)
        # The agents get their turn before the disk does.
        await asyncio.sleep(0.01)
        for tray in dict.fromkeys([*trays, *mates]):
            tray.save()
            await tray.resume()


async def serve(folder: SimDir) -> None:
    async with asyncio.TaskGroup() as tasks:
        trays = [Tray(place, folder.nodes / place.name, tasks) for place in places(folder.racks)]
        with folder.socket_path() as path:
            # Starting them fills this process, so any that had connected would fall silent.
            for tray in trays:
                await tray.start_agent()
            for tray in trays:
                await tray.resume()
                # gRPC keeps up only while the loop has idle turns.
                await asyncio.sleep(0.005)
            host, hardware = Host(trays), {tray.place: tray.hardware for tray in trays}
            if folder.switches.exists():
                from nvl.sim import switches

                await switches.serve(folder, hardware)
            if folder.bmcs.exists():
                from nvl.sim import bmcs

                await bmcs.serve(folder, hardware, host.inject)
            server = await asyncio.start_unix_server(host.answer, path)
            await server.serve_forever()


def main() -> None:
    configure_logging("info")
    service.raise_open_file_limit()
    service.favour_latency()
    try:
        asyncio.run(serve(SimDir(Path(sys.argv[1]))))
    except* NvlError as errors:
        sys.exit(str(errors.exceptions[0]))


if __name__ == "__main__":
    main()
