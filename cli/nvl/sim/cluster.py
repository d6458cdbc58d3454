"""Starting, stopping and restarting a real controller and agents on simulated hardware."""

import contextlib
import json
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from nvl.client import Client, ClientConfig
from nvl.common.config import load_config
from nvl.common.errors import BadInput, NvlError, Unreachable
from nvl.common.nvl72 import TRAYS_PER_RACK, places
from nvl.formats.cabling_stream import pieces
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1 import reasons_pb2 as reasons
from nvl.proto.v1.fabric_pb2_grpc import FabricStub
from nvl.sim import site
from nvl.sim.hardware import INJECTION, Fault, Injection, load_hardware
from nvl.sim.layout import NIC_NAMES, SimDir
from nvl.sim.processes import Daemon, kill_runs


class LocalCluster:
    def __init__(self, root: Path) -> None:
        self.folder = folder = SimDir(root)
        config = str(folder.controller_config)
        self.controller = Daemon(folder.root, "controller", ["nvl.controller.main", "-c", config])
        self.agents = Daemon(folder.root, "agents", ["nvl.sim.host", str(folder.root)])

    @property
    def client_config(self) -> ClientConfig:
        return load_config(self.folder.client_config, ClientConfig)

    def up(
        self,
        racks: int,
        webhook: str | None = None,
        settings: Sequence[str] = (),
        *,
        switches: bool = False,
        bmc: bool = False,
    ) -> None:
        """In a folder that held a cluster before, its nodes boot and its records carry on."""
        if self.controller.process() or self.agents.process():
            raise NvlError(
                f"a cluster is already running in {self.folder.root}; `nvlctl sim down` stops it"
            )
        config = site.write(self.folder, racks, webhook, settings, switches=switches, bmc=bmc)

        def is_ready(node: pb.Node) -> bool:
            codes = node.reason_codes
            is_due = (
                config.probation_seconds <= 30 and reasons.NODE_REASON_FAILED_TOO_OFTEN not in codes
            )
            is_out = node.health == pb.HEALTH_FAILED or reasons.NODE_REASON_RACK_FAULT in codes
            is_others = bool(node.holds) or reasons.NODE_REASON_OUTSIDE_SCHEDULER in codes
            return node.schedulable or is_others or (is_out and not is_due)

        try:
            self._kill_jobs()
            self.controller.start()
            self.agents.start()
            self._await_agents()
            self._await_nodes(lambda nodes: all(map(is_ready, nodes)), self.controller, self.agents)
            with Client(self.client_config) as client:
                cabling = iter(pieces(site.cabling(racks), "the simulator"))
                FabricStub(client.channel).ImportCabling(cabling, timeout=self._timeout_seconds())
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        self.agents.kill()
        self.controller.kill()
        self._kill_jobs()

    def restart_controller(self) -> None:
        self.controller.kill()
        self.controller.start()
        if self.agents.process():
            self._await_agents()
        else:
            self._await_nodes(lambda _: True, self.controller)

    def restart_agents(self) -> None:
        self.agents.kill()
        if self.controller.process():
            self._await_nodes(
                lambda nodes: not any(node.connected for node in nodes), self.controller
            )
        self.agents.start()
        if self.controller.process():
            self._await_agents()
        else:
            self._await_host()

    def inject(self, nodes: Sequence[str], fault: Fault) -> float:
        """Returns the Unix time at which it took effect. `inject_fault` also reboots nodes."""
        known = [place.name for place in places(self.folder.racks)]
        if unknown := sorted(set(nodes).difference(known)):
            raise BadInput(f"there is no node {unknown[0]}; they are {known[0]} to {known[-1]}")
        if unknown := sorted(set(fault.nics).difference(NIC_NAMES)):
            raise BadInput(f"there is no NIC {unknown[0][:80]!r}; use {', '.join(NIC_NAMES)}")
        return self._send(nodes, fault)

    def _send(self, nodes: Sequence[str], fault: Fault) -> float:
        try:
            with socket.socket(socket.AF_UNIX) as host, self.folder.socket_path() as path:
                host.settimeout(self._timeout_seconds())
                host.connect(path)
                host.sendall(INJECTION.dump_json(Injection((*dict.fromkeys(nodes),), fault)))
                host.shutdown(socket.SHUT_WR)
                return float(json.loads(host.recv(100)))
        except (OSError, ValueError):
            raise Unreachable(
                f"the simulated nodes of {self.folder.root} do not answer; see {self.agents.log}, "
                "or start them with `nvlctl sim up`"
            ) from None

    def _kill_jobs(self) -> None:
        kill_runs([self.folder.nodes / place.name / "state" for place in places(self.folder.racks)])

    def _await_agents(self) -> None:
        """Until each node that can has connected."""
        trays = {
            p.name: load_hardware(self.folder.nodes / p.name) for p in places(self.folder.racks)
        }
        expected = {name for name, tray in trays.items() if tray.is_on and not tray.is_cut_off}

        def all_there(nodes: Sequence[pb.Node]) -> bool:
            return expected <= {node.name for node in nodes if node.connected}

        self._await_nodes(all_there, self.controller, self.agents)
        self._await_host()

    def _await_host(self) -> None:
        self._await(lambda: self._send([], Fault()), self.agents)

    def _await_nodes(self, is_ready: Callable[[Sequence[pb.Node]], bool], *daemons: Daemon) -> None:
        with Client(self.client_config) as client:
            self._await(lambda: is_ready(client.nodes()), *daemons)

    def _await(self, is_ready: Callable[[], object], *daemons: Daemon) -> None:
        """What cannot be reached is not ready yet. A daemon that has stopped ends the wait."""
        seconds = self._timeout_seconds()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for daemon in daemons:
                daemon.check()
            with contextlib.suppress(Unreachable):
                if is_ready():
                    return
            time.sleep(0.1 + self.folder.racks / 100)
        raise NvlError(f"the cluster was not ready in {seconds:g} s; see {self.folder.root}/*.log")

    def _timeout_seconds(self) -> float:
        return 60 + self.folder.racks * TRAYS_PER_RACK // 4
