"""The progress that an agent reports of its run. control.proto explains the fields."""

from dataclasses import dataclass
from enum import StrEnum


class TrainingPhase(StrEnum):
    WARMING = "warming"
    WARM = "warm"
    JOINING = "joining"
    TRAINING = "training"
    SAVING = "saving"
    DONE = "done"


@dataclass(frozen=True, slots=True)
class Training:
    phase: TrainingPhase
    generation: int
    step: int = 0
    working_seconds: float | None = None
    is_continued: bool = False
    tensor_parallel: int = 1
    is_per_gpu: bool = False
    lost: tuple[str, ...] = ()
    checkpoint_age_seconds: float | None = None
    checkpoint_request: int = 0
    saving_seconds: float = 0
    step_seconds: tuple[float, ...] = ()
    busy_seconds: float = 0
    communication_share: float = 0
    slowest_gpu: int | None = None
    undone_seconds: float = 0
    has_untimed_waits: bool = False


@dataclass(frozen=True, slots=True)
class Load:
    clock_mhz: float | None = None
    power_watts: float | None = None
    utilization: float | None = None
    bytes_per_second: float | None = None
    is_throttled: bool = False
    port_capacity: float | None = None
    port_utilization: float | None = None


@dataclass(frozen=True, slots=True)
class Progress:
    node: str
    job_id: str
    launch: int
    training: Training | None = None
    idle_seconds: float | None = None
    longest_idle_seconds: float = 0
    power_limit_watts: float = 0
    most_power_watts: float = 0
    problem: str = ""
    standby_output: str | None = None
    quiet_seconds: float | None = None
    load: Load | None = None
