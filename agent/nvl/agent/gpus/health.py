"""Deciding from a series of NVML readings the node's NVLink domain, faults and readiness.

What is a fault on a running node is normal on one that is starting. So from the agent's start, and
whenever the driver or the NVLink fabric starts again, the node is only marked not ready. That lasts
until it reads clean, when it has "settled", or until `gpus.training_seconds` have passed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from nvl.agent.config import GpusConfig
from nvl.agent.findings import Finding, Scope, Verdict
from nvl.agent.gpus import symptoms
from nvl.agent.gpus.readings import (
    MEMORY_CALL,
    RECOVERY_CALL,
    FabricState,
    GpuReading,
    NvmlCode,
    NvmlReading,
)
from nvl.common.codes import Code
from nvl.common.tables import LINK_UP

_FABRIC_CALL = "nvmlDeviceGetGpuFabricInfoV"
#: A limitation counts once it has lasted this long.
_LIMITED_SECONDS = 10
#: It then ends when it has been gone for this long.
_UNLIMITED_SECONDS = 60
_MISSING_SECONDS = 5


@dataclass(frozen=True)
class GpuHealth:
    conditions: tuple[Finding, ...] = ()
    not_ready: str = ""
    domain: str = ""
    standalone: bool = False


@dataclass
class SeenHardware:
    """What this machine has had before, and so is expected to have. It is a stored format."""

    gpu_count: int = 0
    #: By GPU, the links that have been up.
    links: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class _Limitation:
    finding: Finding
    first: float
    last: float


class GpuJudge:
    def __init__(self, config: GpusConfig, seen: SeenHardware) -> None:
        self._config = config
        self.seen = seen
        self._is_settled = self._is_overdue = False
        self._unsettled_at: float | None = None
        self._hung_at: float | None = None
        self._missing_at: float | None = None
        self._limitations: dict[tuple[str, str], _Limitation] = {}
        self._conditions: tuple[Finding, ...] = ()

    @property
    def is_settled(self) -> bool:
        """It has read clean since it last started."""
        return self._is_settled

    def unsettle(self) -> None:
        self._is_settled, self._is_overdue, self._unsettled_at = False, False, None

    def forget(self) -> None:
        """After a repair, a fault that can no longer be read is not assumed to persist."""
        self._conditions = ()

    def take(self, reading: NvmlReading, *, is_busy: bool = False) -> GpuHealth:
        """While a job runs, a node that is slow to start is not failed for that alone."""
        if self._config.expected == 0 and not reading.gpus:
            return GpuHealth(standalone=True)
        now, answering = reading.read_at_seconds, [gpu for gpu in reading.gpus if gpu.values]
        certain = [finding for gpu in reading.gpus for finding in symptoms.faults(gpu)]
        certain += self._unreadable_faults(answering, certain)
        starting = [*_driver_faults(reading)]
        shown = [*starting, *self._symptoms(reading, answering)]
        is_starting = starting or any(map(symptoms.is_joining, answering))
        if (self._is_settled and is_starting) or reading.problem_code == NvmlCode.CLOSED:
            self.unsettle()
        if self._unsettled_at is None:
            self._unsettled_at = now
        if not shown and not any(finding.verdict is Verdict.FATAL for finding in certain):
            self._settle(answering)

        is_late = now - self._unsettled_at >= self._config.training_seconds
        self._is_overdue |= is_late and not is_busy and reading.problem_code != NvmlCode.CLOSED
        counted = (
            shown
            if self._is_settled or self._is_overdue
            else _causes_of_reset_request(certain, shown)
        )
        counted = self._without_briefly_missing(counted, now)
        if reading.problem:
            # Not being able to look is no evidence that a fault has gone.
            certain = [f for f in self._conditions if f.code not in _DRIVER_CODES]
        else:
            certain += self._lasting_limitations(answering, now)
            for gpu in answering:
                certain += symptoms.unreadable_parts(gpu, needs_links=self._needs_links(gpu))
                certain += symptoms.slow_pcie(gpu)
        hung = self._hung(reading)
        self._conditions = (*certain, *(hung or counted))

        # The GPUs that still answer give the node's NVLink domain.
        domains = {_domain(gpu) for gpu in answering}
        agreed = domains.pop() if len(domains) == 1 else None
        not_ready = next((f.summary for f in shown if f not in counted or f in starting), "")
        if not not_ready and any(map(symptoms.lacks_partition, answering)):
            not_ready = "its GPUs are in no NVLink partition"
        if agreed is None and not (not_ready or counted):
            not_ready = "its GPUs are not all in one NVLink domain"
        return GpuHealth(self._conditions, not_ready, agreed or "", standalone=agreed == "")

    def _unreadable_faults(self, gpus: list[GpuReading], present: list[Finding]) -> list[Finding]:
        """The last reading's faults that this one could not look for."""
        if not self._conditions:
            return []
        unseen = {(code, gpu.identity.pci) for gpu in gpus for code in _unseen_codes(gpu)}
        unseen -= {(finding.code, finding.pci) for finding in present}
        return [finding for finding in self._conditions if (finding.code, finding.pci) in unseen]

    def _needs_links(self, gpu: GpuReading) -> bool:
        if self._config.links is not None:
            return self._config.links > 0
        return symptoms.is_on_fabric(gpu) or bool(self.seen.links.get(gpu.key))

    def _symptoms(self, reading: NvmlReading, answering: list[GpuReading]) -> Iterator[Finding]:
        expected = self._config.expected or self.seen.gpu_count
        if not reading.problem and len(reading.gpus) < (expected or 1):
            summary = f"NVML shows {len(reading.gpus)} GPUs, and {expected or 'some'} are expected"
            present = ", ".join(gpu.identity.pci for gpu in reading.gpus) or "none"
            action = "Reboot the node, then reseat the tray. `nvlctl node clear` accepts a removal."
            code, evidence = Code.GPU_MISSING.value, f"present: {present}"
            yield Finding(code, Verdict.FATAL, summary, "", evidence, action, remedy="reboot")
        on_fabric = [gpu for gpu in answering if symptoms.is_on_fabric(gpu)]
        most_links = max((gpu.identity.link_count for gpu in on_fabric), default=0)
        for gpu in answering:
            yield from symptoms.fabric_faults(gpu)
            yield from self._link_faults(gpu, most_links)

    def _link_faults(self, gpu: GpuReading, most_links: int) -> Iterable[Finding]:
        """Expect `gpus.links`; else all links on an NVLink fabric; else those once seen up."""
        states, seen = gpu.links.get("state", ()), self.seen.links.get(gpu.key, [])
        if (wanted := self._config.links) is not None:
            is_enough = len(states) - states.count(0) >= wanted
            return symptoms.link_faults(gpu, wanted, range(len(states)) if is_enough else ())
        if symptoms.is_on_fabric(gpu):
            return symptoms.link_faults(gpu, max(most_links, len(seen)), ())
        return symptoms.link_faults(gpu, len(seen), set(range(len(states))).difference(seen))

    def _settle(self, gpus: list[GpuReading]) -> None:
        if self._is_settled and self.seen.gpu_count:
            return
        self._is_settled = True
        self.seen.gpu_count = len(gpus)
        self.seen.links = {
            gpu.key: self.seen.links.get(gpu.key, [])
            if symptoms.are_links_unreadable(gpu)
            else [n for n, state in enumerate(gpu.links["state"]) if state in LINK_UP]
            for gpu in gpus
        }

    def _without_briefly_missing(self, findings: list[Finding], now: float) -> list[Finding]:
        """A missing GPU counts only once that has lasted, like the NVLink fabric's findings."""
        others = [finding for finding in findings if finding.code != Code.GPU_MISSING]
        if len(others) == len(findings):
            self._missing_at = None
        elif self._missing_at is None:
            self._missing_at = now
        return (
            others if self._missing_at and now - self._missing_at < _MISSING_SECONDS else findings
        )

    def _lasting_limitations(self, gpus: list[GpuReading], now: float) -> list[Finding]:
        for gpu in gpus:
            for finding in symptoms.limitations(gpu):
                key = (finding.code, finding.pci)
                self._limitations.setdefault(key, _Limitation(finding, now, now)).last = now
        lasting = []
        for key, limitation in list(self._limitations.items()):
            counts = limitation.last - limitation.first >= _LIMITED_SECONDS
            if now - limitation.last > (_UNLIMITED_SECONDS if counts else 0):
                del self._limitations[key]
            elif counts:
                lasting.append(limitation.finding)
        return lasting

    def _hung(self, reading: NvmlReading) -> list[Finding]:
        """A job cannot outlive its driver for long, so this counts even while one runs."""
        if reading.problem_code != NvmlCode.TIMEOUT:
            self._hung_at = None
            return []
        if self._hung_at is None:
            self._hung_at = reading.read_at_seconds
        is_stuck = reading.read_at_seconds - self._hung_at >= self._config.hung_seconds
        return [*_driver_faults(reading)] if is_stuck else []


def _unseen_codes(gpu: GpuReading) -> Iterator[str]:
    if RECOVERY_CALL in gpu.errors:
        yield Code.RECOVERY_ACTION
    if MEMORY_CALL in gpu.errors:
        yield from (c for c in (Code.REMAP_FAILED, Code.REMAP_PENDING) if c not in gpu.values)
    if symptoms.are_links_unreadable(gpu) and 0 not in gpu.links.get("state", ()):
        yield Code.LINK_DOWN


def _causes_of_reset_request(certain: list[Finding], shown: list[Finding]) -> list[Finding]:
    """Reported without its NVLink findings, a GPU's request for a reset would blame its node."""
    asks = any((f.scope, f.verdict) == (Scope.RECOVERY, Verdict.FATAL) for f in certain)
    return [finding for finding in shown if asks and finding.scope is Scope.FABRIC]


def judge(reading: NvmlReading, expected_gpus: int | None) -> GpuHealth:
    """What one reading says by itself, as to an agent that has just started."""
    return GpuJudge(GpusConfig(expected=expected_gpus), SeenHardware()).take(reading)


_DRIVER_PROBLEMS: dict[int, Code] = {
    NvmlCode.TIMEOUT: Code.DRIVER_HUNG,
    NvmlCode.DRIVER_MISMATCH: Code.DRIVER_MISMATCH,
}
_DRIVER_CODES = {*_DRIVER_PROBLEMS.values(), Code.DRIVER_UNUSABLE}


def _driver_faults(reading: NvmlReading) -> Iterator[Finding]:
    """The findings for when NVML, or one GPU, does not answer."""
    action = "Reboot the node. If this repeats, check the driver's installation."
    if reading.problem:
        code = _DRIVER_PROBLEMS.get(reading.problem_code, Code.DRIVER_UNUSABLE).value
        is_absent = reading.problem_code == NvmlCode.LIBRARY_NOT_FOUND
        advice = "Install the NVIDIA driver." if is_absent else action
        yield Finding(code, Verdict.FATAL, reading.problem, "", "", advice, remedy="reboot")
    for gpu in reading.gpus:
        if not gpu.values:
            codes = ", ".join(map(str, sorted(set(gpu.errors.values())))) or "none"
            what, evidence = f"does not answer NVML (code {codes})", ", ".join(sorted(gpu.errors))
            yield symptoms.finding(
                gpu, Code.GPU_UNREADABLE, Verdict.FATAL, what, evidence, action, remedy="reboot"
            )


def _domain(gpu: GpuReading) -> str | None:
    """Empty if the GPU is on no multi-node NVLink fabric, and None while that is unknown."""
    fabric = gpu.fabric
    if fabric is None:
        return None if _FABRIC_CALL in gpu.errors else ""
    if fabric.state == FabricState.UNSUPPORTED:
        return ""
    if fabric.state != FabricState.COMPLETED or fabric.status:
        return None
    return f"{fabric.cluster_uuid}.{fabric.clique}" if fabric.cluster_uuid else ""
