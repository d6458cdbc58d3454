"""The controller's config file. docs/configuration.md is made from it."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Self

from nvl.common.codes import canonical_code
from nvl.common.config import DEFAULT_PORT, Address, AnyCase, ConfigPath, Number, Seconds
from nvl.common.identity import NAME, NAME_RULE
from nvl.common.logs import LogLevel
from nvl.common.sections import AfterValidator, Field, Section, model_validator
from nvl.common.tls import TlsConfig
from nvl.controller.config.access import EnrolmentConfig, UserConfig
from nvl.controller.config.bmc import LEAK_SIGNAL, BmcConfig
from nvl.controller.config.checks import Checks
from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.config.history import HistoryConfig
from nvl.controller.config.kubernetes import KubernetesConfig
from nvl.controller.config.metrics import MetricsConfig
from nvl.controller.config.mqtt import MqttConfig
from nvl.controller.config.receivers import Receivers, WebhookConfig
from nvl.controller.config.scale_out import ScaleOutConfig
from nvl.controller.config.slurm import SlurmConfig
from nvl.controller.config.switches import SwitchesConfig
from nvl.core.state.findings import Verdict
from nvl.core.state.outside import OutsideScheduler
from nvl.core.state.policy import Mode, Policy, Quota
from nvl.core.state.site import Response
from nvl.options.spec import BadOption, warning_signal


def _rack_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(f"{name[:80]!r} cannot be a rack's name; use {NAME_RULE}")
    return name


def _signal(name: str) -> str:
    try:
        return warning_signal(name)
    except BadOption as error:
        raise ValueError(str(error)) from None


def _installed_runbook() -> str:
    return (Path(sys.prefix) / "share/nvlctl/runbook.md").as_uri()


Share = Annotated[Number, Field(gt=0, le=1)]
Positive = Annotated[int, Field(gt=0, le=2**31)]
FindingCode = Annotated[str, AfterValidator(canonical_code)]


class ControllerConfig(Section):
    #: The address that the controller listens on. Changing it needs a restart.
    listen: Address = f"127.0.0.1:{DEFAULT_PORT}"
    #: The folder for the controller's store and history. Keep it on a local disk. Changing it
    #: needs a restart.
    state_dir: ConfigPath = Path("/var/lib/nvl-controller")
    #: How much to log: `debug`, `info`, `warning` or `error`.
    log_level: LogLevel = "info"
    #: In `observe` mode, the controller places jobs and sends alerts. In `enforce` mode, it also
    #: recovers jobs from failed nodes.
    mode: Annotated[Mode, AnyCase] = Policy.mode
    #: A node that has not been heard for this long is [silent](operate.md#silent-nodes), and its
    #: health is `unknown`.
    silence_seconds: Annotated[Seconds, Field(ge=1)] = Policy.silence_seconds
    #: A job's member that has not been heard for this long is replaced.
    replace_after_seconds: Seconds = Policy.replace_after_seconds
    #: After a job crashes, how long to wait for a hardware fault that explains the crash.
    crash_settle_seconds: Seconds = Policy.crash_settle_seconds
    #: After a job crashes, how long each member's agent has to read its hardware again and answer.
    #: A member that takes longer is replaced.
    inquiry_seconds: Annotated[Seconds, Field(ge=1)] = Policy.inquiry_seconds
    #: How long a failed node or rack must show no fault before it [returns to
    #: service](health.md#returning-to-service).
    probation_seconds: Seconds = Policy.probation_seconds
    #: How long a node stays degraded after an Xid that is not fatal, and a suspect that no check
    #: tests stays a suspect.
    degraded_seconds: Seconds = Policy.degraded_seconds
    #: How long a requeued job holds its healthy slices.
    keep_slices_seconds: Seconds = Policy.keep_slices_seconds
    #: When a job is stopped, the time between SIGTERM and SIGKILL.
    stop_grace_seconds: Seconds = Policy.stop_grace_seconds
    #: A lost NVLink is [blamed on its node](health.md#node-or-switch) once no other node of the
    #: rack has reported one for this long.
    fabric_settle_seconds: Seconds = Policy.fabric_settle_seconds
    #: How long NVML must show a fault of an NVLink or of the NVLink fabric before it counts, if the
    #: kernel has not logged it.
    fabric_persist_seconds: Seconds = Policy.fabric_persist_seconds
    #: The share of a rack's nodes that must lose the same NVLink before the switch chip is blamed.
    rack_fault_share: Share = Policy.rack_fault_share
    #: [Automation halts](operate.md#the-automation-budget) when more nodes than this fail or are
    #: lost within `budget_seconds`.
    budget_nodes: Annotated[int, Field(ge=0, le=2**31)] = Policy.budget_nodes
    #: The budget as a share of the fleet. The larger of this and `budget_nodes` applies.
    budget_share: Annotated[Number, Field(ge=0, le=1)] = Policy.budget_share
    #: The period over which failed and lost nodes count against the budget.
    budget_seconds: Seconds = Policy.budget_seconds
    #: After this many failures within `failure_window_seconds`, a tray stays out of service until
    #: someone clears it.
    failure_limit: Positive = Policy.failure_limit
    #: How long a failure counts against its tray.
    failure_window_seconds: Seconds = Policy.failure_window_seconds
    #: How long the [remediation command](health.md#repair-commands) may run.
    remediation_seconds: Annotated[Seconds, Field(ge=1)] = Policy.remediation_seconds
    #: How long the burn-in command may run.
    burn_in_seconds: Annotated[Seconds, Field(ge=1)] = Policy.burn_in_seconds
    #: How many remediations, power cycles and burn-ins may run at a time in the whole cluster.
    repairs_at_once: Positive = Policy.repairs_at_once
    #: When a preemptible job is stopped, the time between SIGTERM and SIGKILL. If
    #: `stop_grace_seconds` is shorter, that applies instead.
    yield_seconds: Seconds = Policy.yield_seconds
    #: The signal that [warns a job](jobs.md#the-warning) of a move, a preemption, a drain or its
    #: time limit.
    warning_signal: Annotated[str, AfterValidator(_signal)] = Policy.warning_signal
    #: How long a warned job has to save its work and exit.
    warning_seconds: Seconds = Policy.warning_seconds
    #: How many jobs [defragmentation](jobs.md#defragmentation) may move at a time.
    moves_at_once: Positive = Policy.moves_at_once
    #: How many times defragmentation may move one job in an hour.
    moves_per_job_hour: Annotated[int, Field(gt=0, le=1000)] = Policy.moves_per_job_hour
    #: The most steps in one search for jobs to move. The default takes about a second, in time
    #: slices of about 2 ms.
    search_steps: Positive = Policy.search_steps
    #: The shortest time without a training step, or without its usual traffic, after which a job
    #: [has stalled](suspects.md#stalls).
    stall_seconds: Annotated[Seconds, Field(ge=1)] = Policy.stall_seconds
    #: How many times to restart a job that has stalled. With 0, a stall only raises an alert.
    stall_restarts: Annotated[int, Field(ge=0, le=1000)] = Policy.stall_restarts
    #: How long a node must stay slower than its job's other nodes to be named as a
    #: [straggler](suspects.md#stragglers).
    straggler_seconds: Annotated[Seconds, Field(ge=1)] = Policy.straggler_seconds
    #: Whether a straggler is swapped for a spare at its job's next checkpoint.
    swap_stragglers: bool = Policy.swap_stragglers
    #: A GPU that a job has had for this long without using it is [idle](gpus.md#idle-gpus).
    idle_gpu_seconds: Annotated[Seconds, Field(ge=1)] = Policy.idle_gpu_seconds
    #: In how many racks at a time [checks](checks.md) may run by themselves.
    checks_at_once: Positive = Policy.checks_at_once
    #: How long an in-place recovery may take before all the job's members are restarted.
    recovery_seconds: Annotated[Seconds, Field(ge=1)] = Policy.recovery_seconds
    #: How many extra watts a rack may draw to [speed up reduced replicas](trainer.md#power-boost).
    #: 0 turns this off.
    power_boost_watts: Annotated[Number, Field(ge=0, le=1e6)] = Policy.power_boost_watts
    #: The URL at which your site serves [runbook.md](runbook.md). Alerts link to it. By default,
    #: they link to the installed copy.
    runbook_url: Annotated[str, Field(max_length=500)] = Field(default_factory=_installed_runbook)
    #: A table that [overrides verdicts](health.md#findings-and-verdicts). Each key is the code of a
    #: finding.
    verdicts: dict[FindingCode, Annotated[Verdict, AnyCase]] = Field(default_factory=dict)
    #: The first port of the range from which each generation of a job takes its `MASTER_PORT`.
    master_port_first: Annotated[int, Field(ge=1024, le=65535)] = Policy.master_port_first
    #: How many ports that range has.
    master_port_count: Annotated[int, Field(ge=2)] = Policy.master_port_count
    #: A table of rack names. Each key is a chassis serial number. A rack that is not listed is
    #: named `rack-SERIAL`. A host whose NVLinks reach no other host is a rack of its own, under the
    #: host's name.
    rack_names: dict[str, Annotated[str, AfterValidator(_rack_name)]] = Field(default_factory=dict)
    #: This table is required. It names the PEM files that `nvlctl pki issue` or `nvl-agent enrol`
    #: writes.
    tls: TlsConfig
    #: This table defines one receiver that gets every alert, in the format of Alertmanager's
    #: webhook.
    webhook: WebhookConfig | None = None
    #: With this table, the controller [issues and renews certificates](access.md).
    enrolment: EnrolmentConfig | None = None
    #: Each of these tables sets [limits for one user](operate.md#limits-for-users). `[users."*"]`
    #: supplies each limit that a user's own table leaves out.
    users: dict[str, UserConfig] = Field(default_factory=dict)
    #: Each of these tables defines a [check](checks.md), and turns it on. There can be up to 16.
    checks: Checks = Field(default_factory=dict)
    #: With this table, the store is in etcd, and [several
    #: controllers](availability.md#several-controllers) can share it. Changing it needs a restart.
    etcd: EtcdConfig | None = None
    #: Each of these tables defines a [receiver of alerts](alerts.md#receivers). There can be up to
    #: 16.
    receivers: Receivers = Field(default_factory=dict)
    #: With this table, the controller serves [metrics for Prometheus](alerts.md#prometheus) at
    #: `/metrics`.
    metrics: MetricsConfig | None = None
    #: With this table, the controller [publishes to an MQTT broker](alerts.md#mqtt).
    mqtt: MqttConfig | None = None
    #: With this table, the controller [runs beside Slurm](slurm.md). Every rack belongs to Slurm,
    #: except those in `nvlctl_racks`.
    slurm: SlurmConfig | None = None
    #: With this table, the controller [works with Kubernetes](kubernetes.md). Every rack belongs to
    #: Kubernetes, except those in `nvlctl_racks`.
    kubernetes: KubernetesConfig | None = None
    #: With this table, the controller polls the racks' [switch trays](health.md#switch-trays).
    switches: SwitchesConfig | None = None
    #: With this table, the controller asks [nodes' BMCs](bmc.md) about their power and leaks.
    bmc: BmcConfig | None = None
    #: This table sets what counts as a [fault of the scale-out
    #: network](fabric.md#what-is-detected).
    scale_out: ScaleOutConfig = Field(default_factory=ScaleOutConfig)
    #: This table sets how much of the [history](history.md) of jobs, events and incidents is kept.
    history: HistoryConfig = Field(default_factory=HistoryConfig)

    @model_validator(mode="after")
    def _ports_exist(self) -> Self:
        if self.master_port_first + self.master_port_count > 65536:
            raise ValueError("master_port_count: the ports run past 65535; lower it")
        return self

    @model_validator(mode="after")
    def _one_outside_scheduler(self) -> Self:
        if self.slurm and self.kubernetes:
            raise ValueError(
                "[slurm] and [kubernetes] each claim every rack; remove one. For a Slurm that runs "
                "in Kubernetes, keep [kubernetes] and set its cordon = true"
            )
        return self

    @model_validator(mode="after")
    def _one_leak_signal(self) -> Self:
        if self.bmc and self.mqtt and LEAK_SIGNAL in self.mqtt.signals:
            raise ValueError(f"mqtt.signals.{LEAK_SIGNAL}: the BMCs' signal has that name")
        return self

    def policy(self) -> Policy:
        settings = self.model_dump(include={f.name for f in dataclasses.fields(Policy)})
        settings["users"] = {user: Quota(**limits) for user, limits in settings["users"].items()}
        settings["checks"] = {name: table.check(name) for name, table in self.checks.items()}
        if slurm := self.slurm:
            racks = frozenset(slurm.nvlctl_racks)
            settings["outside"] = OutsideScheduler("slurm", "Slurm", racks, slurm.requeue)
        if kubernetes := self.kubernetes:
            settings["outside"] = scheduler = kubernetes.scheduler()
            for namespace, limits in kubernetes.namespaces.items():
                user = scheduler.owner_prefix + namespace.strip().lower()
                settings["users"][user] = Quota(limits.nodes, limits.priority)
        signals = self.mqtt.responses() if self.mqtt else {}
        if bmc := self.bmc:
            signals[LEAK_SIGNAL] = Response(evacuates=bmc.leak_action == "evacuate")
            settings["switches_off"] = bmc.switch_off
            if bmc.power_cycle:
                settings["power_cycle_seconds"] = bmc.power_cycle_after_seconds
        return Policy(**settings, signals=signals)
