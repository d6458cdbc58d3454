"""Telling a faulty GPU from a faulty program, by where Xid 13 exceptions are raised.

A program's bug strikes wherever its kernels happen to run, and often everywhere at once. NVIDIA's
workflow for Xid 13 suspects the hardware when it keeps coming from one GPC and TPC.
"""

import re
from dataclasses import dataclass

from nvl.agent.findings import Finding, Verdict
from nvl.common.codes import Code

# A unit is blamed once it alone has raised _REPEATS of its GPU's last _MAX_CRASHES crashes.
_REPEATS, _MAX_CRASHES = 3, 5
_HISTORY_SECONDS = 7 * 86400
_BURST_SECONDS = 30
_MAX_GPUS = 64
_UNIT = re.compile(r".*\((GPC \d{1,3}, TPC \d{1,3})[,)]")
_PID = re.compile(r"\): 13, pid=(\d+)")
_ACTION = (
    "Run diagnostics on the GPU, such as `dcgmi diag -r 3`, and replace it if they fail. "
    "If they pass, debug the application and use `nvlctl node clear`."
)


@dataclass
class Crash:
    """One process's burst of lines. Its fields are the stored format."""

    #: Empty if they came from several.
    unit: str
    pid: str
    last_at: float
    is_over: bool = False


def take(crashes: dict[str, list[Crash]], line: Finding, now: float) -> Finding | None:
    """`crashes` is by PCI address. Returns a finding if the line begins one crash too many."""
    found = _UNIT.match(line.evidence) if line.code == "xid_13" else None
    if found is None or (line.pci not in crashes and len(crashes) >= _MAX_GPUS):
        return None
    unit, pid = found[1], named[1] if (named := _PID.search(line.evidence)) else ""
    own = crashes.setdefault(line.pci, [])
    if own and _is_same_crash(last := own[-1], pid, now):
        own[-1] = Crash(unit if unit == last.unit else "", pid or last.pid, now)
        return None
    recent = [crash for crash in own if now - crash.last_at < _HISTORY_SECONDS]
    own[:] = [*recent, Crash(unit, pid, now)][-_MAX_CRASHES:]
    if (count := sum(crash.unit == unit for crash in own)) < _REPEATS:
        return None
    summary = f"Xid 13 keeps coming from {unit}, which may be faulty"
    evidence = f"{count} of the GPU's last {len(own)} exceptions, most recently {line.evidence}"
    code = Code.REPEATED_EXCEPTION.value
    return Finding(code, Verdict.DEGRADED, summary, line.pci, evidence, _ACTION)


def _is_same_crash(crash: Crash, pid: str, now: float) -> bool:
    is_another = pid and crash.pid and pid != crash.pid
    return not (crash.is_over or is_another) and now - crash.last_at < _BURST_SECONDS
