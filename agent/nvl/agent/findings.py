"""A finding: one hardware fault or event, with its verdict and its evidence."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from nvl.proto.v1 import hardware_pb2


class Verdict(IntEnum):
    """Ordered: a higher one is worse."""

    IGNORE = hardware_pb2.VERDICT_IGNORE
    APP_FAULT = hardware_pb2.VERDICT_APP_FAULT
    DEGRADED = hardware_pb2.VERDICT_DEGRADED
    FATAL = hardware_pb2.VERDICT_FATAL


class Scope(IntEnum):
    LOCAL = hardware_pb2.SCOPE_LOCAL
    FABRIC = hardware_pb2.SCOPE_FABRIC
    RECOVERY = hardware_pb2.SCOPE_RECOVERY


@dataclass(frozen=True, slots=True)
class Finding:
    """hardware.proto explains each field. They are also the stored format."""

    code: str
    verdict: Verdict
    summary: str
    pci: str = ""
    evidence: str = ""
    action: str = ""
    scope: Scope = Scope.LOCAL
    links: tuple[int, ...] = ()
    remedy: str = ""
    drains: bool = False

    @property
    def key(self) -> tuple[str, str, Verdict, tuple[int, ...], bool]:
        """Findings with the same key are repeats of each other."""
        return self.code, self.pci, self.verdict, self.links, self.drains

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Self:
        typed: dict[str, Any] = {
            "verdict": Verdict(fields["verdict"]),
            "scope": Scope(fields.get("scope", Scope.LOCAL)),
            "links": tuple(fields.get("links", ())),
        }
        return cls(**fields | typed)

    def to_proto(self) -> hardware_pb2.Finding:
        return hardware_pb2.Finding(
            code=self.code,
            verdict=hardware_pb2.Verdict.ValueType(self.verdict),
            summary=self.summary,
            pci=self.pci,
            evidence=self.evidence,
            action=self.action,
            scope=hardware_pb2.Scope.ValueType(self.scope),
            links=self.links,
            remedy=self.remedy,
            drains=self.drains,
        )
