"""The controller's config file. docs/configuration.md is made from it."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from nvl.common.codes import canonical_code
from nvl.common.config import (
    DEFAULT_PORT,
    Address,
    AnyCase,
    ConfigPath,
    Number,
    Seconds,
    Section,
)
from nvl.common.identity import NAME, NAME_RULE
from nvl.common.logs import LogLevel
from nvl.common.tls import TlsConfig
from nvl.controller.config.access import EnrolmentConfig, UserConfig
from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.config.metrics import MetricsConfig
from nvl.controller.config.mqtt import MqttConfig
from nvl.controller.config.receivers import Receivers, WebhookConfig
from nvl.controller.config.scale_out import ScaleOutConfig
from nvl.controller.config.slurm import SlurmConfig
from nvl.controller.config.switches import SwitchesConfig
from nvl.core.state.node import Verdict
from nvl.core.state.policy import Mode, Policy, Quota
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
    #: The address to serve on. A change takes a restart.
    listen: Address = f"127.0.0.1:{DEFAULT_PORT}"
    #: Holds the store. Keep it on a local disk. A change takes a restart.
    state_dir: ConfigPath = Path("/var/lib/nvl-controller")
    #: `debug`, `info`, `warning` or `error`.
    log_level: LogLevel = "info"
    #: `enforce` also recovers jobs from failed nodes.
    mode: Annotated[Mode, AnyCase] = Policy.mode
    #: A node that is silent for this long is `unknown`.
    silence_seconds: Annotated[Seconds, Field(ge=1)] = Policy.silence_seconds
    #: A member that is silent for this long is replaced.
    replace_after_seconds: Seconds = Policy.replace_after_seconds
    #: The wait after a crash for a fault that explains it.
    crash_settle_seconds: Seconds = Policy.crash_settle_seconds
    #: A member whose agent takes longer to answer after a crash is replaced.
    inquiry_seconds: Annotated[Seconds, Field(ge=1)] = Policy.inquiry_seconds
    #: How long a failed node or rack must read clean before it returns.
    probation_seconds: Seconds = Policy.probation_seconds
    #: How long a non-fatal Xid counts against its node.
    degraded_seconds: Seconds = Policy.degraded_seconds
    #: How long a requeued job keeps its healthy slices.
    keep_slices_seconds: Seconds = Policy.keep_slices_seconds
    #: The time between SIGTERM and SIGKILL.
    stop_grace_seconds: Seconds = Policy.stop_grace_seconds
    #: How long a rack must be quiet before a lost link is blamed on its node.
    fabric_settle_seconds: Seconds = Policy.fabric_settle_seconds
    #: How long NVML must show a link or fabric fault that the kernel has not logged.
    fabric_persist_seconds: Seconds = Policy.fabric_persist_seconds
    #: The share of a rack's nodes that must lose the same link for its chip to be blamed.
    rack_fault_share: Share = Policy.rack_fault_share
    #: Automation halts when more nodes than this fail or are lost within `budget_seconds`.
    budget_nodes: Annotated[int, Field(ge=0, le=2**31)] = Policy.budget_nodes
    #: The same as a share of the fleet. The larger of the two holds.
    budget_share: Annotated[Number, Field(ge=0, le=1)] = Policy.budget_share
    #: The span over which the budget is counted.
    budget_seconds: Seconds = Policy.budget_seconds
    #: So many failures within `failure_window_seconds` keep a tray out.
    failure_limit: Positive = Policy.failure_limit
    #: How long a failure counts against its tray.
    failure_window_seconds: Seconds = Policy.failure_window_seconds
    #: The deadline of the remediation command.
    remediation_seconds: Annotated[Seconds, Field(ge=1)] = Policy.remediation_seconds
    #: The deadline of the burn-in command.
    burn_in_seconds: Annotated[Seconds, Field(ge=1)] = Policy.burn_in_seconds
    #: How many repair commands may run in the whole cluster.
    repairs_at_once: Positive = Policy.repairs_at_once
    #: The time between SIGTERM and SIGKILL for a preemptible job, if it is the shorter.
    yield_seconds: Seconds = Policy.yield_seconds
    #: What warns a job of a move, a preemption, a drain or its time limit.
    warning_signal: Annotated[str, AfterValidator(_signal)] = Policy.warning_signal
    #: How long a warned job has to exit.
    warning_seconds: Seconds = Policy.warning_seconds
    #: How many jobs defragmentation may move at a time.
    moves_at_once: Positive = Policy.moves_at_once
    #: How often it may move one job in an hour.
    moves_per_job_hour: Annotated[int, Field(gt=0, le=1000)] = Policy.moves_per_job_hour
    #: The budget of one search for moves: about a second, in sittings of 2 ms.
    search_steps: Positive = Policy.search_steps
    #: The least time without a step, or without its usual traffic, after which a job [has
    #: stalled](trainer.md).
    stall_seconds: Annotated[Seconds, Field(ge=1)] = Policy.stall_seconds
    #: How often a stalled job is restarted. With 0, a stall only alerts.
    stall_restarts: Annotated[int, Field(ge=0, le=1000)] = Policy.stall_restarts
    #: How long a recovery in place may take before all members restart.
    recovery_seconds: Annotated[Seconds, Field(ge=1)] = Policy.recovery_seconds
    #: How much more a rack may draw for [reduced replicas](trainer.md). 0 turns boosts off.
    power_boost_watts: Annotated[Number, Field(ge=0, le=1e6)] = Policy.power_boost_watts
    #: Where your site serves [runbook.md](runbook.md). By default, the installed copy.
    runbook_url: Annotated[str, Field(max_length=500)] = Field(default_factory=_installed_runbook)
    #: A table of verdicts by a [finding's code](health.md).
    verdicts: dict[FindingCode, Annotated[Verdict, AnyCase]] = Field(default_factory=dict)
    #: The first of the ports that generations take in turn as `MASTER_PORT`.
    master_port_first: Annotated[int, Field(ge=1024, le=65535)] = Policy.master_port_first
    #: How many such ports there are.
    master_port_count: Annotated[int, Field(ge=2)] = Policy.master_port_count
    #: A table of names by chassis serial. Otherwise a rack is `rack-SERIAL`, and a host with no
    #: multi-node fabric is a rack under its own name.
    rack_names: dict[str, Annotated[str, AfterValidator(_rack_name)]] = Field(default_factory=dict)
    #: Required: the PEM files that `nvlctl pki issue` or `nvl-agent enrol` writes.
    tls: TlsConfig
    #: One receiver of all alerts, in Alertmanager's webhook format.
    webhook: WebhookConfig | None = None
    #: With this table, the controller [issues and renews certificates](install.md#certificates).
    enrolment: EnrolmentConfig | None = None
    #: Limits for a user. `[users."*"]` has each limit that a user's own table leaves out.
    users: dict[str, UserConfig] = Field(default_factory=dict)
    #: With this table the store is in etcd, and [several controllers](availability.md) can share
    #: it. A change takes a restart.
    etcd: EtcdConfig | None = None
    #: Up to 16 [receivers of alerts](alerts.md#receivers).
    receivers: Receivers = Field(default_factory=dict)
    #: With this table, [`/metrics`](alerts.md#prometheus) is served.
    metrics: MetricsConfig | None = None
    #: With this table, the controller [publishes to a broker](alerts.md#mqtt).
    mqtt: MqttConfig | None = None
    #: With this table every rack is [Slurm's](slurm.md), but for `nvlctl_racks`.
    slurm: SlurmConfig | None = None
    #: With this table, [switch trays](health.md) are polled.
    switches: SwitchesConfig | None = None
    #: What counts as a [fault of the scale-out fabric](fabric.md).
    scale_out: ScaleOutConfig = Field(default_factory=ScaleOutConfig)

    @model_validator(mode="after")
    def _ports_exist(self) -> Self:
        if self.master_port_first + self.master_port_count > 65536:
            raise ValueError("master_port_count: the ports run past 65535; lower it")
        return self

    def policy(self) -> Policy:
        settings = self.model_dump(include={f.name for f in dataclasses.fields(Policy)})
        settings["users"] = {user: Quota(**limits) for user, limits in settings["users"].items()}
        if slurm := self.slurm:
            settings.update(
                nvlctl_racks=frozenset(slurm.nvlctl_racks), slurm_requeues=slurm.requeue
            )
        return Policy(**settings, signals=self.mqtt.responses() if self.mqtt else {})
