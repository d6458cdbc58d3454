"""The settings and bounds that decisions depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

MAX_NODES = 65536
MAX_UNFINISHED_JOBS = 10_000
KEPT_FINISHED_JOBS = 1000
KEPT_GENERATIONS = 32
KEPT_FINDINGS = 32
KEPT_BOOTS = 4


class Mode(StrEnum):
    #: Report and alert, but leave recovery to people.
    OBSERVE = "observe"
    ENFORCE = "enforce"


@dataclass(frozen=True)
class Policy:
    """docs/configuration.md explains the settings that a site can change."""

    mode: Mode = Mode.OBSERVE
    silence_seconds: float = 15
    replace_after_seconds: float = 60
    crash_settle_seconds: float = 2
    inquiry_seconds: float = 10
    probation_seconds: float = 600
    degraded_seconds: float = 86400
    keep_slices_seconds: float = 300
    stop_grace_seconds: float = 10
    master_port_first: int = 29500
    master_port_count: int = 1000
    #: By chassis serial.
    rack_names: Mapping[str, str] = field(default_factory=dict)
    #: After a start, placement waits this long for agents, so that it sees whole racks.
    reconnect_seconds: float = 5
    #: An in-place survivor that crashes this soon after a swap is a casualty of it.
    aftershock_seconds: float = 60
    job_alert_seconds: float = 3600
