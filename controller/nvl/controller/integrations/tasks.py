"""Starting and reconfiguring the integrations. Each runs, waits and fails on its own."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

import structlog

from nvl.common.errors import BadInput
from nvl.common.service import run_together
from nvl.controller.config.controller import ControllerConfig
from nvl.controller.config.kubernetes import KubernetesConfig
from nvl.controller.config.receivers import MQTT, WEBHOOK
from nvl.controller.integrations.metrics.exporter import Exporter
from nvl.controller.integrations.metrics.links import Tables
from nvl.controller.integrations.metrics.page import Metric, Page, labels
from nvl.controller.integrations.mqtt.bridge import Bridge
from nvl.controller.integrations.receivers.delivery import Receiver
from nvl.controller.integrations.slurm.bridge import SlurmBridge
from nvl.controller.store.outbox import Route
from nvl.controller.store.writer import Writer
from nvl.core.state.view import ClusterView

if TYPE_CHECKING:
    from nvl.controller.integrations.kubernetes.bridge import KubernetesBridge

log = structlog.get_logger()

UP = Metric("nvl_integration_up", "0 while `nvlctl status` shows a problem with it.")
WAITING = Metric("nvl_undelivered_notifications", "Alerts that wait for a receiver.")
SHED = Metric("nvl_telemetry_shed_total", "Times that an agent was told to hold counters back.")
LOST = Metric("nvl_dropped_notifications_total", "Alerts that a receiver will never get.")


class Integration(Protocol):
    """What it must not lose is in the store, so it can be cancelled at any moment and made anew."""

    @property
    def problem(self) -> str:
        """For `nvlctl status`. Empty while all is well."""

    async def run(self) -> None: ...


@dataclass(frozen=True)
class _Unusable:
    problem: str

    async def run(self) -> None:
        await asyncio.Event().wait()


class Integrations:
    def __init__(
        self, config: ControllerConfig, writer: Writer, tables: Tables, shed: Callable[[], int]
    ) -> None:
        self._writer, self._tables, self._shed = writer, tables, shed
        self._parts: dict[str, Integration] = {}
        self.configure(config)

    def configure(self, config: ControllerConfig) -> None:
        """To change the config, cancel `run`, call this, and run it again."""
        writer = self._writer
        wanted = {WEBHOOK: config.webhook.as_receiver()} if config.webhook else {}
        wanted |= config.receivers
        routes: dict[str, Route] = {name: table.wants for name, table in wanted.items()}
        makers: dict[str, Callable[[], Integration]] = {
            f"receiver/{name}": partial(Receiver, name, table, writer)
            for name, table in wanted.items()
        }
        if metrics := config.metrics:
            makers["metrics"] = partial(Exporter, metrics, writer, self._tables, self._describe)
        if config.mqtt:
            makers[MQTT] = partial(
                Bridge, config.mqtt, writer, config.state_dir, has_peers=config.etcd is not None
            )
            routes[MQTT] = lambda _: True
        if config.slurm:
            makers["slurm"] = partial(SlurmBridge, config.slurm, writer)
        self.kubernetes: KubernetesBridge | None = None
        if config.kubernetes:
            # The last one has closed its connections.
            self._parts.pop("kubernetes", None)
            makers["kubernetes"] = partial(self._make_kubernetes, config.kubernetes)
        parts = {name: self._made(name, make) for name, make in makers.items()}
        self.receivers = {p.name: p for p in parts.values() if isinstance(p, Receiver)}
        self._parts, writer.outbox.routes = parts, routes

    def _make_kubernetes(self, config: KubernetesConfig) -> Integration:
        """Its client is an optional extra, and is slow to import."""
        from nvl.controller.integrations.kubernetes.bridge import KubernetesBridge

        self.kubernetes = KubernetesBridge(config, self._writer)
        return self.kubernetes

    def _made(self, name: str, make: Callable[[], Integration]) -> Integration:
        """Its secrets are read again now, and may have gone since the config was checked."""
        try:
            return make()
        except (ValueError, OSError, BadInput) as error:
            log.error("integration_not_remade", integration=name, cause=str(error))
            return self._parts.get(name) or _Unusable(f"{name} is off until a reload: {error}")

    @property
    def problems(self) -> list[str]:
        return [part.problem for part in self._parts.values() if part.problem]

    @property
    def slurm(self) -> SlurmBridge | None:
        return next((part for part in self._parts.values() if isinstance(part, SlurmBridge)), None)

    def withheld(self, cluster: ClusterView) -> list[str]:
        bridge = self.slurm or self.kubernetes
        return bridge.withheld(cluster) if bridge else []

    async def run(self) -> None:
        await run_together(asyncio.Event().wait(), *(part.run() for part in self._parts.values()))

    def _describe(self, page: Page) -> None:
        page.add(SHED, self._shed())
        for name, part in self._parts.items():
            page.add(UP, not part.problem, labels(integration=name))
            if isinstance(part, Bridge):
                part.describe(page)
        for name in self._writer.outbox.routes:
            queue = self._writer.outbox.queues[name]
            page.add(WAITING, len(queue), labels(receiver=name))
            page.add(LOST, queue.lost, labels(receiver=name))
