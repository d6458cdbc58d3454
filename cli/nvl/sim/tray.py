"""One simulated node: its hardware, and the real agent that runs on it."""

import asyncio
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import structlog

from nvl.agent.agent import Agent
from nvl.agent.config import AgentConfig
from nvl.agent.connection.uplink import Uplink
from nvl.agent.findings import Verdict
from nvl.agent.health.monitor import JOURNAL_FILE, Machine
from nvl.common.config import load_config
from nvl.common.nvl72 import Place
from nvl.sim import gpu_faults, kernel
from nvl.sim.gpus import SimulatedGpus, SimulatedPower
from nvl.sim.hardware import Fault, load_hardware, save_hardware
from nvl.sim.layout import AGENT_CONFIG, HostTrouble
from nvl.sim.nics import SimulatedSysfs
from nvl.sim.system import SimulatedSystem


class Tray:
    def __init__(self, place: Place, folder: Path, tasks: asyncio.TaskGroup) -> None:
        self.place = place
        self.config = load_config(folder / AGENT_CONFIG, AgentConfig)
        self._folder = folder
        self.hardware = load_hardware(folder)
        self._tasks = tasks
        self.agent: Agent | None = None
        self._running: asyncio.Task[None] | None = None
        self._connected: asyncio.Task[None] | None = None

    async def inject(self, fault: Fault) -> bool:
        """Returns whether it lost power. The caller then kills its jobs, and calls `resume`."""
        hardware = self.hardware
        reboot = fault.reboot or (fault.clear and self._needs_reboot())
        had_old_driver = HostTrouble.OLD_DRIVER in hardware.host_troubles
        if fault.clear:
            hardware.clear()
        lines = [*fault.kmsg, *gpu_faults.apply_to_gpus(hardware, fault)]
        if fault.first_install and hardware.is_on:
            await self.stop()
            (self.config.state_dir / JOURNAL_FILE).unlink(missing_ok=True)
            kernel.log(hardware, lines)
        else:
            await self._log(lines)
        for name in fault.nics:
            if fault.nic_loss is not None:
                hardware.nics[name].loss.set_rate(fault.nic_loss)
            if fault.nic_stall is not None:
                hardware.nics[name].stall.set_rate(fault.nic_stall)
        if fault.idle:
            hardware.idle.set_rate(1)
        hardware.slowness = hardware.slowness if fault.slow is None else fault.slow
        hardware.is_hot |= fault.hot
        hardware.host_troubles.update([fault.host] if fault.host else [])
        hardware.bmc_trouble = fault.bmc_trouble or hardware.bmc_trouble
        hardware.has_leak |= fault.leak
        hardware.is_cut_off |= fault.silence
        loses_power = reboot or fault.power_off
        if loses_power:
            await self.stop()
            hardware.is_on = False
        elif had_old_driver != (HostTrouble.OLD_DRIVER in hardware.host_troubles):
            await self.stop()
        elif hardware.is_cut_off:
            await _stop(self._connected)
            self._connected = None
        if reboot:
            hardware.boot()
        return loses_power

    async def stop(self) -> None:
        await _stop(self._connected)
        await _stop(self._running)
        self.agent = self._running = self._connected = None

    async def inject_rack(self, fault: Fault) -> None:
        await self._log(gpu_faults.apply_to_rack(self.hardware, fault))

    async def _log(self, lines: list[str]) -> None:
        if lines and self.agent:
            await kernel.deliver(self.config.gpus.kernel_log, kernel.log(self.hardware, lines))

    def _needs_reboot(self) -> bool:
        """To be rid of its faults. A merely degraded node's job is not sacrificed for that."""
        if self.agent is None:
            return True
        is_busy = any(not run.HasField("end") for run in self.agent.runner.report())
        worst = max(self.hardware.worst, self.agent.monitor.journal.worst)
        return worst >= (Verdict.FATAL if is_busy else Verdict.DEGRADED)

    def save(self) -> None:
        save_hardware(self._folder, self.hardware)

    async def resume(self) -> None:
        """Start whatever should be running and is not."""
        await self.start_agent()
        if self.agent and self._connected is None and not self.hardware.is_cut_off:
            with structlog.contextvars.bound_contextvars(node=self.place.name):
                self._connected = await self._start(Uplink(self.agent).run())

    async def start_agent(self) -> None:
        """Without its connection to the controller."""
        hardware = self.hardware
        if self.agent or not hardware.is_on:
            return
        with structlog.contextvars.bound_contextvars(node=self.place.name):
            gpus = SimulatedGpus(self.place, hardware)
            sysfs = SimulatedSysfs(self.place, hardware)
            power = SimulatedPower(self.place, hardware, self.save)
            machine = Machine(hardware.boot_id, gpus, sysfs, power, SimulatedSystem(hardware))
            self.agent = Agent(self.config, machine)
            kernel.preload(self.config.gpus.kernel_log, hardware.records)
            self._running = await self._start(self.agent.run())

    async def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.create_task(work)
        # A task that is cancelled before its first step would never clean up.
        await asyncio.sleep(0)
        return task


async def _stop(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
