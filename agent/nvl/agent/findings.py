"""A fact about hardware, as the agent names it."""

from dataclasses import dataclass
from enum import IntEnum

from nvl.proto.v1 import hardware_pb2


class Verdict(IntEnum):
    """Ordered: a higher one is worse."""

    IGNORE = hardware_pb2.VERDICT_IGNORE
    APP_FAULT = hardware_pb2.VERDICT_APP_FAULT
    DEGRADED = hardware_pb2.VERDICT_DEGRADED
    FATAL = hardware_pb2.VERDICT_FATAL


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    verdict: Verdict
    summary: str
    pci: str = ""
    evidence: str = ""
    action: str = ""

    def to_proto(self) -> hardware_pb2.Finding:
        return hardware_pb2.Finding(
            code=self.code,
            verdict=hardware_pb2.Verdict.ValueType(self.verdict),
            summary=self.summary,
            pci=self.pci,
            evidence=self.evidence,
            action=self.action,
        )
