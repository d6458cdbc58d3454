"""One node's BMC: what it last said, and what the core is told of that."""

import contextlib
import time
from dataclasses import dataclass, field

import structlog

from nvl.controller.config.bmc import LEAK_SIGNAL
from nvl.controller.integrations.devices import DeviceError
from nvl.controller.integrations.redfish.client import Bmc, KnownModels
from nvl.controller.integrations.redfish.identities import Identities
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.handlers import facility
from nvl.core.nodes import power
from nvl.core.state import inputs
from nvl.core.state.node import Power
from nvl.core.state.transient import PowerOrder
from nvl.proto.v1 import operator_pb2 as pb

log = structlog.get_logger()

_FIRMWARE_SECONDS = 6 * 3600
#: A heartbeat that was on its way as the power went is heard within this time.
_IN_FLIGHT_SECONDS = 1
_DETECTOR_WORDS = {False: "ok", True: "leak", None: "unknown"}


@dataclass
class Shared:
    """What all the BMCs of a term have in common."""

    writer: Writer
    identities: Identities = field(default_factory=Identities)
    models: KnownModels = field(default_factory=dict)

    async def tell(self, item: inputs.Input) -> None:
        # The next poll says the same again, and an order has a deadline.
        with contextlib.suppress(StoreError, inputs.Refused):
            await self.writer.apply(item)


class TrayBmc:
    def __init__(self, node: str, bmc: Bmc, shared: Shared) -> None:
        self._node, self._bmc, self._shared, self._writer = node, bmc, shared, shared.writer
        self.power = Power.UNKNOWN
        self.firmware: dict[str, str] = {}
        self._leaks: dict[str, bool | None] = {}
        self._once_wet: set[str] = set()
        #: By what could not be read.
        self._problems: dict[str, str] = {}
        #: Since when it has said that the node is off, on the serving clock, and in which boot.
        self._off_since: tuple[float, str] | None = None
        #: In which boot the firmware was read, and until when that holds.
        self._firmware_read = ("", 0.0)

    @property
    def problem(self) -> str:
        return next(iter(self._problems.values()), "")

    def view(self) -> pb.Bmc:
        detectors = {name: _DETECTOR_WORDS[is_wet] for name, is_wet in self._leaks.items()}
        return pb.Bmc(power=self.power, problem=self.problem, leak_detectors=detectors)

    async def ask_power(self) -> bool:
        """Returns whether the BMC answered, and is this node's."""
        async with self._writer.reading() as cluster:
            ids, asked_at = self._shared.identities.of(self._node), cluster.now.serving
        try:
            said, problem = await self._bmc.power(ids), ""
        except DeviceError as error:
            said, problem = Power.UNKNOWN, str(error)
        is_wrong = await self._is_contradicted(said)
        self._note("power", "it says that the node is off, and it is not" if is_wrong else problem)
        self.power = Power.UNKNOWN if is_wrong else said
        self._writer.post(inputs.PowerReading(self._node, self.power, asked_at))
        return said is not Power.UNKNOWN

    async def _is_contradicted(self, said: Power) -> bool:
        """A BMC that has called a working node off is not believed until it has said otherwise."""
        async with self._writer.reading() as cluster:
            node = cluster.nodes.get(self._node)
            if said is Power.ON:
                self._off_since = None
            if node is None or said is not Power.OFF:
                return False
            if self._off_since is None or self._off_since[1] != node.boot_id:
                self._off_since = cluster.now.serving, node.boot_id
            return cluster.contacts[node.name].heard_at > self._off_since[0] + _IN_FLIGHT_SECONDS

    async def poll(self) -> bool:
        """Returns as `ask_power` does."""
        is_answering, problem = await self.ask_power(), ""
        leaks: dict[str, bool | None] = dict.fromkeys(self._leaks)
        try:
            if is_answering:
                leaks, problem = await self._bmc.leaks(self._shared.models)
        except DeviceError as error:
            problem = str(error)
        self._leaks = leaks
        self._note("leaks", problem and f"its leak detectors cannot all be read: {problem}")
        wet = [name for name, is_wet in self._leaks.items() if is_wet]
        self._once_wet.update(wet)
        # A new leader does not know which were wet, and so needs them all to be dry.
        if wet or {self._leaks.get(name) for name in self._once_wet or self._leaks} == {False}:
            await self._tell_of_leak(wet)
        return is_answering

    async def _tell_of_leak(self, wet: list[str]) -> None:
        async with self._writer.reading() as cluster:
            node = cluster.nodes.get(self._node)
            if node is None or node.rack_id is None:
                return
            rack = cluster.rack_name(node.rack_id)
            alarm = cluster.site.alarms.get(facility.alarm_key(LEAK_SIGNAL, rack))
            if bool(wet) == bool(alarm and self._node in alarm.sources):
                return
        evidence = f"the BMC of {self._node} reports a leak at {', '.join(wet[:4])}"
        signal = inputs.FacilitySignal(LEAK_SIGNAL, rack, bool(wet), evidence, self._node)
        await self._shared.tell(signal)

    def lacks_firmware(self, boot_id: str) -> bool:
        """New firmware takes effect at a boot."""
        read_in, until = self._firmware_read
        return self.power is Power.ON and (read_in != boot_id or time.monotonic() > until)

    async def read_firmware(self, boot_id: str) -> None:
        if self._firmware_read[0]:
            self._bmc.forget_detectors()
        try:
            self.firmware, problem = await self._bmc.firmware(), ""
            self._firmware_read = boot_id, time.monotonic() + _FIRMWARE_SECONDS
        except DeviceError as error:
            self.firmware, problem = {}, f"its firmware cannot be read: {error}"
            self._firmware_read = boot_id, time.monotonic() + _FIRMWARE_SECONDS / 36
        self._note("firmware", problem)

    async def carry_out(self, order: PowerOrder) -> None:
        """The order is looked at again last of all, since the node may have come back meanwhile."""
        ids = self._shared.identities.of(self._node)
        try:
            target, kind = await self._bmc.prepare_reset(ids, is_cycle=order.is_cycle)
            async with self._writer.reading() as cluster:
                is_due = power.is_due(cluster, self._node, order)
            if is_due:
                await self._bmc.reset(target, kind)
                log.info("power_command_sent", node=self._node, kind=kind)
            elif order.is_cycle:
                await self._shared.tell(inputs.PowerOrderFailed(self._node, "it was no longer due"))
        except DeviceError as error:
            cause = f"its BMC was asked, but {error}"
            await self._shared.tell(inputs.PowerOrderFailed(self._node, cause))

    def _note(self, what: str, problem: str) -> None:
        if not problem:
            self._problems.pop(what, None)
        elif self._problems.get(what) != problem:
            self._problems[what] = problem
            log.warning("bmc_unreadable", node=self._node, cause=problem)
