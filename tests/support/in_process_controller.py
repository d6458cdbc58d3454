"""The controller's writer, store and integrations in the test's own loop, fed reports by hand."""

import asyncio
import contextlib
import uuid

from nvl.common.config import check_config
from nvl.common.identity import Identity, Role
from nvl.controller.config.controller import ControllerConfig
from nvl.controller.integrations.tasks import Integrations
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.store.writer import Writer
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.hardware import Hardware
from nvl.options.spec import JobSpec
from nvl.pki.authority import Authority, tls_table
from tests.support.fleet_parts import Node

#: All that must stay text.
NASTY = "\"a' <!channel> & *b*\nNodeName=ALL State=DOWN \x1b[2J #/+ $(touch pwned) \\ é"


class Rig:
    def __init__(self, folder):
        """`folder` holds the controller's certificates."""
        self.folder = folder
        self.nodes = {}
        #: By node and kind, as its agent would send them.
        self.tables = {}
        self._running = contextlib.AsyncExitStack()

    def config(self, **table):
        defaults = {
            "state_dir": ".",
            "mode": "enforce",
            "silence_seconds": 3600,
            "probation_seconds": 0,
            "rack_names": {f"serial-{n}": f"r{n}" for n in range(1, 200)},
            "tls": tls_table("controller"),
        }
        return check_config(defaults | table, ControllerConfig, source="test", folder=self.folder)

    async def start(self, racks=(), **table):
        """Again on the same store, if it was running. `racks` are the sizes of r1, r2 and so on."""

        async def nobody(*_):
            pass

        await self.stop()
        config = self.config(**table)
        store = SqliteStore(self.folder / "store.sqlite")
        self._running.callback(store.close)
        self.writer = Writer(store, config.policy(), notify=True)
        self.integrations = Integrations(
            config, self.writer, lambda *key: self.tables.get(key), int
        )
        for part in (self.writer.run(nobody), self.integrations.run()):
            self.run_beside(part)
        for rack, size in enumerate(racks, 1):
            for tray in range(size):
                name = f"r{rack}-n{tray + 1:02}"
                self.nodes[name] = Node(name, Hardware(f"u{rack}.7", False, f"serial-{rack}", tray))
        await self.report(*self.nodes)

    def run_beside(self, part):
        self._running.push_async_callback(_cancel, asyncio.create_task(part))

    async def stop(self):
        await self._running.aclose()

    async def put(self, *items):
        await asyncio.gather(*map(self.writer.apply, items))

    async def report(self, *names):
        await self.put(*(self.nodes[name].report() for name in names))

    async def submit(self, name, nodes):
        """Returns its id."""
        job_id = uuid.uuid4().hex
        await self.put(inputs.Submit(job_id, JobSpec(name, "ana", nodes, ("x",))))
        return job_id

    async def fail(self, *names, summary="Xid 79"):
        finding = Finding("xid_79", Verdict.FATAL, summary, evidence=summary)
        for node in map(self.nodes.get, names):
            node.logged = [inputs.Logged(f"boot-{node.boots}", 1, finding)]
        await self.report(*names)

    async def repair(self, *names):
        for node in map(self.nodes.get, names):
            node.boots, node.logged = node.boots + 1, []
        await self.report(*names)

    async def look(self, question):
        async with self.writer.reading() as cluster:
            return question(cluster)

    def told(self, kind):
        return [event for event in self.writer.events if event.kind == kind]


async def _cancel(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


def certified_rig(folder):
    controller = Identity(Role.CONTROLLER, "c")
    Authority.create(folder / "pki").issue(controller, folder / "controller", days=1)
    return Rig(folder)
