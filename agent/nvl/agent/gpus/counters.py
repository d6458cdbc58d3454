"""Finding the errors and resets between two readings of a GPU. Only increases count."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nvl.agent.findings import Finding, Verdict
from nvl.agent.gpus import symptoms
from nvl.agent.gpus.readings import MISSING, GpuReading
from nvl.common.codes import GPU_RESET, Code

_ERRORS = (
    "replay_errors",
    "crc_errors",
    "rx_errors",
    "integrity_errors",
    "effective_errors",
    "symbol_errors",
)
_WATCHED = ("recoveries", "failed_recoveries", *_ERRORS)


@dataclass
class Baseline:
    """A GPU's counters as last read in this boot. Its fields are the stored format."""

    links: dict[str, list[int]] = field(default_factory=dict)
    ecc_uncorrected: int | None = None
    needed_reset: bool = False
    #: For each link, as of the last time that all were up.
    tx_bytes: list[int] = field(default_factory=list)


@dataclass
class Changes:
    findings: list[Finding] = field(default_factory=list)
    #: By link.
    recoveries: Counter[int] = field(default_factory=Counter)
    errors: Counter[int] = field(default_factory=Counter)
    #: The baseline has changed in more than its traffic.
    needs_saving: bool = False


def advance(baseline: Baseline, gpu: GpuReading, *, is_settled: bool) -> Changes:
    """Move the baseline to this reading. Errors are normal until the links have settled."""
    changes = Changes()
    if _was_reset(baseline, gpu, changes):
        summary, pci = f"GPU {gpu.identity.index} was reset", gpu.identity.pci
        changes.findings.append(Finding(GPU_RESET, Verdict.IGNORE, summary, pci))
        baseline.links.clear()
    changes.findings += _ecc(baseline, gpu, changes)
    for column in _WATCHED:
        if column not in gpu.links or (now := gpu.links[column].tolist()) == baseline.links.get(
            column
        ):
            continue
        before = baseline.links.get(column, ())
        baseline.links[column], changes.needs_saving = now, True
        rises = _rises(before, now) if is_settled else {}
        if column == "failed_recoveries":
            changes.findings += _failed_recoveries(gpu, rises)
        elif column == "recoveries":
            # What most of a GPU's links do at once says nothing of any one of them.
            changes.recoveries.update(rises if 2 * len(rises) <= len(now) else {})
        else:
            # These counters see the same errors from different sides.
            changes.errors |= Counter(rises)
    return changes


def _rises(before: Sequence[int], now: Sequence[int]) -> dict[int, int]:
    """A counter that fell was cleared, and starts a new baseline."""
    pairs = enumerate(zip(before, now, strict=False))
    return {link: new - old for link, (old, new) in pairs if old < new != MISSING}


def _was_reset(baseline: Baseline, gpu: GpuReading, changes: Changes) -> bool:
    """It has stopped asking for a reset, or its traffic counters have started again."""
    needs_reset = any(
        finding.verdict is Verdict.FATAL and finding.remedy for finding in symptoms.faults(gpu)
    )
    if needs_reset:
        changes.needs_saving |= not baseline.needed_reset
        baseline.needed_reset = True
    is_unsure = gpu.errors and "recovery_action" not in gpu.values
    if needs_reset or is_unsure or 0 in gpu.links.get("state", ()):
        return False
    before, now = baseline.tx_bytes, list(gpu.links.get("tx_bytes", ()))
    fell = bool(before and now) and all(
        new < old != MISSING for old, new in zip(before, now, strict=False)
    )
    was_reset = fell or (baseline.needed_reset and "recovery_action" in gpu.values)
    is_counted = any(count != MISSING for count in now)
    baseline.tx_bytes, baseline.needed_reset = now if is_counted or was_reset else before, False
    changes.needs_saving |= was_reset
    return was_reset


def _ecc(baseline: Baseline, gpu: GpuReading, changes: Changes) -> Iterator[Finding]:
    before, now = baseline.ecc_uncorrected, gpu.values.get("ecc_uncorrected")
    if now is None or now == before:
        return
    baseline.ecc_uncorrected, changes.needs_saving = now, True
    if before is None or now < before:
        return
    # Most such errors are contained to one application. A driver that can tell asks for a reset.
    verdict = Verdict.DEGRADED if "recovery_action" in gpu.values else Verdict.FATAL
    what = "had an uncorrectable memory error"
    evidence = f"NVML's count of them rose from {before} to {now}"
    action = "Reset the GPU when it is next idle. If this repeats, replace it."
    yield symptoms.finding(
        gpu, Code.ECC_UNCORRECTED, verdict, what, evidence, action, remedy="reset"
    )


def _failed_recoveries(gpu: GpuReading, rises: dict[int, int]) -> Iterator[Finding]:
    if rises:
        what = f"could not recover NVLink {', '.join(map(str, rises))}"
        evidence = f"NVML's count of failed recoveries rose by {sum(rises.values())}"
        action = "Reset the GPU. If this repeats, reseat the tray and check the cable cartridge."
        code, links = Code.LINK_RECOVERY_FAILED, list(rises)
        yield symptoms.finding(
            gpu, code, Verdict.FATAL, what, evidence, action, remedy="reset", links=links
        )
