"""A leadership term: all that a controller runs while it leads, built anew from the store."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar, cast

from nvl.common.service import run_together
from nvl.controller.agents.control import Control
from nvl.controller.agents.history import HistoryReader
from nvl.controller.agents.relay import Relay, TelemetryWorkers
from nvl.controller.agents.scale_out import ScaleOut
from nvl.controller.agents.stacks import StackReader
from nvl.controller.agents.telemetry import Telemetry
from nvl.controller.api import certificate_expiry
from nvl.controller.api.access import Access
from nvl.controller.api.alerting import Alerting
from nvl.controller.api.archive_calls import ArchiveCalls
from nvl.controller.api.backups import Backups
from nvl.controller.api.checks import Checks
from nvl.controller.api.enrolment import Enrolment
from nvl.controller.api.fabric import ScaleOutApi
from nvl.controller.api.inventory import Inventory
from nvl.controller.api.maintenance import Maintenance
from nvl.controller.api.operator import Operator
from nvl.controller.api.runs import Runs
from nvl.controller.api.services import Services
from nvl.controller.api.shells import Shells
from nvl.controller.config.settings import Settings
from nvl.controller.integrations.redfish.collector import Bmcs
from nvl.controller.integrations.switches.collector import Switches
from nvl.controller.integrations.tasks import Integrations
from nvl.controller.rpc.term_services import TermServices
from nvl.controller.store.archive.keeper import Archive
from nvl.controller.store.cabling import CablingStore
from nvl.controller.store.event_log import EventLog
from nvl.controller.store.interface import Store, Turn
from nvl.controller.store.local_notes import StoreNotes
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import NewPolicy
from nvl.proto.v1 import (
    access_pb2_grpc,
    alerting_pb2_grpc,
    backups_pb2_grpc,
    checks_pb2_grpc,
    control_pb2_grpc,
    fabric_pb2_grpc,
    history_pb2_grpc,
    inventory_pb2_grpc,
    maintenance_pb2_grpc,
    operator_pb2_grpc,
    runs_pb2_grpc,
    services_pb2_grpc,
    shells_pb2_grpc,
    telemetry_pb2_grpc,
)

T = TypeVar("T")


class Term:
    def __init__(
        self, store: Store, notes: StoreNotes, archive: Archive, writer: Writer, settings: Settings
    ) -> None:
        self._settings, self._config = settings, settings.config
        config, self._reloaded = self._config, asyncio.Condition()
        self.term_services = TermServices()
        self._writer, self._archive = writer, archive
        self._event_log = EventLog()
        writer.watchers.append(self._event_log.watch)
        workers = TelemetryWorkers()
        self._control = control = Control(writer, workers)
        cabling = CablingStore(store)
        self._scale_out = ScaleOut(writer, config.scale_out.thresholds(), cabling.cabling)
        self._telemetry = telemetry = Telemetry(self._scale_out.observe)
        scale_out_api = ScaleOutApi(writer, cabling, self._scale_out, telemetry)
        self._switches = switches = Switches(writer)
        self._bmcs = bmcs = Bmcs(writer)
        self._integrations = integrations = Integrations(
            config, writer, telemetry.table, lambda: telemetry.shed
        )
        self._access = Access(writer, self.term_services, notes, settings)
        self._backups = Backups(writer, store, archive)
        self._stacks = stacks = StackReader(writer, control)
        self._history = history = HistoryReader(writer, control)
        past = ArchiveCalls(writer, archive)
        operator = Operator(
            writer,
            control,
            telemetry,
            stacks,
            history,
            switches,
            bmcs,
            integrations,
            settings,
            past,
        )
        operator.troubled += store, notes, archive

        server = cast("Any", self.term_services)
        control_pb2_grpc.add_ControlServicer_to_server(control, server)
        telemetry_pb2_grpc.add_TelemetryServicer_to_server(telemetry, server)
        relay = Relay(workers, telemetry, control.is_attached)
        telemetry_pb2_grpc.add_RelayServicer_to_server(relay, server)
        operator_pb2_grpc.add_OperatorServicer_to_server(operator, server)
        fabric_pb2_grpc.add_FabricServicer_to_server(scale_out_api, server)
        alerting_pb2_grpc.add_AlertingServicer_to_server(Alerting(writer, integrations), server)
        runs_pb2_grpc.add_RunsServicer_to_server(Runs(writer, integrations), server)
        services_pb2_grpc.add_ServicesServicer_to_server(Services(writer), server)
        maintenance_pb2_grpc.add_MaintenanceServicer_to_server(Maintenance(writer), server)
        shells_pb2_grpc.add_ShellsServicer_to_server(Shells(writer, control), server)
        checks_pb2_grpc.add_ChecksServicer_to_server(Checks(writer), server)
        inventory_pb2_grpc.add_InventoryServicer_to_server(
            Inventory(writer, switches, bmcs), server
        )
        access_pb2_grpc.add_AccessServicer_to_server(self._access, server)
        backups_pb2_grpc.add_BackupsServicer_to_server(self._backups, server)
        history_pb2_grpc.add_ArchiveServicer_to_server(past, server)

    @classmethod
    async def begin(
        cls, store: Store, notes: StoreNotes, archive: Archive, settings: Settings
    ) -> Self:
        settings.changed.clear()
        # A large store takes longer to load than a lease lasts, or than systemd's watchdog waits.
        loading = asyncio.ensure_future(
            asyncio.to_thread(Writer, store, settings.config.policy(), notify=True, archive=True)
        )
        try:
            writer = await asyncio.shield(loading)
        finally:
            await asyncio.wait([loading])
        async with writer.reading() as cluster:
            notes.add(cluster.holders.values(), Turn(writer.epoch, writer.term))
        await notes.save()
        if settings.changed.is_set():
            writer.post(NewPolicy(settings.config.policy()))
        return cls(store, notes, archive, writer, settings)

    @property
    def number(self) -> int:
        return self._writer.term

    async def run(self) -> None:
        """Raises `Deposed` to have the next term begin."""
        await run_together(
            # First, so that revocations are in the writer's first step, before any job can start.
            self._access.run(),
            self._writer.run(self._control.send_owed),
            self._event_log.run(),
            self._archive.follow(self._writer),
            self._telemetry.run(),
            self._run_with(lambda: self._config.switches, self._switches.run),
            self._run_with(lambda: self._config.bmc, self._bmcs.run),
            self._history.run(),
            self._scale_out.run(),
            self._backups.run(),
            self._stacks.run(),
            certificate_expiry.watch(self._writer, self._access, self._settings),
            self._follow_settings(),
        )

    async def _follow_settings(self) -> None:
        settings = self._settings
        while True:
            await run_together(settings.changed.wait(), self._enrol(), self._integrations.run())
            settings.changed.clear()
            old, new = self._config, settings.config
            if new.policy() != old.policy():
                self._writer.post(NewPolicy(new.policy()))
                self._control.retake_reports()
            if new.scale_out != old.scale_out:
                await self._scale_out.set_thresholds(new.scale_out.thresholds())
            self._config = new
            self._integrations.configure(new)
            async with self._reloaded:
                self._reloaded.notify_all()

    async def _run_with(
        self, table: Callable[[], T], run: Callable[[T], Coroutine[Any, Any, None]]
    ) -> None:
        """Run a part afresh whenever its table of the config changes, and only then."""

        async def until_other_than(used: T) -> None:
            async with self._reloaded:
                await self._reloaded.wait_for(lambda: table() != used)

        while True:
            await run_together(run(used := table()), until_other_than(used))

    async def _enrol(self) -> None:
        config = self._config
        if config.enrolment and config.enrolment.listen:
            enrolment = Enrolment(config.enrolment, config.tls, self._writer, self._integrations)
            await enrolment.run(config.enrolment.listen)
        await asyncio.Event().wait()
