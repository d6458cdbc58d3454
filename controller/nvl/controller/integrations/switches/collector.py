"""The switch collector: polls each rack's NVSwitch trays, and tells the core of their faults."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import aiohttp
import structlog

from nvl.controller.config.switches import SwitchesConfig
from nvl.controller.integrations.devices import new_session
from nvl.controller.integrations.switches.nvue import Unknown
from nvl.controller.integrations.switches.rack import Findings, SwitchRack
from nvl.controller.integrations.switches.tray import SwitchTray
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import SwitchReport
from nvl.core.state.node import Rack
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import operator_pb2 as pb

log = structlog.get_logger()


@dataclass
class _Chassis:
    switches: SwitchRack
    #: The config's names for it.
    names: list[str] = field(default_factory=list)
    #: None before its first poll. They outlast its NVLink domains, which change with partitions.
    findings: Findings | None = None
    problems: dict[str, str] = field(default_factory=dict)


class Switches:
    """With no config it polls nothing, and withdraws what an earlier config found."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._chassis: list[_Chassis] = []

    @property
    def problem(self) -> str:
        first, *rest = [p for chassis in self._chassis for p in chassis.problems.values()] or [""]
        return f"{first}; and {len(rest)} more" if rest else first

    def _of(self, cluster: ClusterView, rack: Rack) -> Iterator[SwitchRack]:
        own = (c for c in self._chassis if any(d is rack for d in _domains(cluster, c.names)))
        return (chassis.switches for chassis in own)

    def trays(self, cluster: ClusterView, rack: Rack) -> list[SwitchTray]:
        return [tray for switches in self._of(cluster, rack) for tray in switches.trays.values()]

    def view(self, cluster: ClusterView, rack: Rack) -> Iterator[pb.SwitchTray]:
        for switches in self._of(cluster, rack):
            for name, readings in switches.readings().items():
                tray = switches.trays.get(name)
                view = pb.SwitchTray(name=name, chips=tray.chips if tray else ())
                for question, answer in readings.items():
                    if isinstance(answer, Unknown):
                        view.readings.add(name=question, state="unknown", detail=answer.cause)
                    else:
                        state = "faulty" if answer.is_faulty else "ok"
                        view.readings.add(name=question, state=state, detail=answer.detail)
                yield view

    async def run(self, config: SwitchesConfig | None) -> None:
        by_trays: dict[tuple[str, ...], _Chassis] = {}
        if config:
            for name, hosts in config.racks.items():
                by_trays.setdefault(hosts, _Chassis(SwitchRack(hosts, config))).names.append(name)
        self._chassis = list(by_trays.values())
        await self._withdraw()
        if config:
            async with new_session(config.ca_file, config.timeout_seconds) as session:
                spacing = config.poll_seconds / max(1, len(self._chassis))
                await asyncio.gather(
                    *(
                        self._follow(chassis, session, position * spacing, config.poll_seconds)
                        for position, chassis in enumerate(self._chassis)
                    )
                )
        await asyncio.Event().wait()

    async def _withdraw(self) -> None:
        """The findings of racks that the config does not name, or no longer does."""
        names = [name for chassis in self._chassis for name in chassis.names]
        async with self._writer.reading() as cluster:
            blamed = {rack.id for rack in cluster.racks.values() if rack.switch_findings}
            dropped = blamed and blamed - {rack.id for rack in _domains(cluster, names)}
        for rack_id in sorted(dropped):
            await self._tell(SwitchReport(rack_id, {}))

    async def _follow(
        self, chassis: _Chassis, session: aiohttp.ClientSession, delay: float, period: float
    ) -> None:
        await asyncio.sleep(delay)
        while True:
            await chassis.switches.poll(session)
            async with self._writer.reading() as cluster:
                stored = {r.id: r.switch_findings for r in _domains(cluster, chassis.names)}
            problems = (
                {}
                if stored
                else {"": f"switches.racks names {chassis.names[0]}, which has not joined"}
            )
            problems |= chassis.switches.problems()
            for name, problem in problems.items():
                if chassis.problems.get(name) != problem:
                    log.warning("switch_unreadable", cause=problem)
            chassis.problems = problems
            if chassis.findings is None:
                chassis.findings = {t: found for own in stored.values() for t, found in own.items()}
            chassis.findings = findings = chassis.switches.findings(chassis.findings)
            for rack_id, known in stored.items():
                if known != findings:
                    await self._tell(SwitchReport(rack_id, findings))
            await self._withdraw()
            await asyncio.sleep(period)

    async def _tell(self, report: SwitchReport) -> None:
        # The next poll says the same again.
        with contextlib.suppress(StoreError):
            await self._writer.apply(report)


def _domains(cluster: ClusterView, names: Sequence[str]) -> list[Rack]:
    """The NVLink domains of the racks that the config names, even if they have been renamed."""
    wanted = set(names)
    stale = wanted - {rack.label for rack in cluster.racks.values()}
    for serial, given in cluster.policy.rack_names.items():
        if given in stale and (renamed := cluster.chassis.get(serial)):
            wanted.add(renamed.name)
    return [rack for rack in cluster.racks.values() if {rack.label, rack.name} & wanted]
