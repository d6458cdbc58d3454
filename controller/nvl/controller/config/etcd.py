"""The controller's `[etcd]` table."""

import re
from typing import Annotated, Self

from nvl.common.config import as_list, with_port
from nvl.common.sections import AfterValidator, BeforeValidator, Field, Section, model_validator
from nvl.common.tls import TlsConfig

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")


def _endpoint(text: str) -> str:
    return with_port(re.sub("(?i)^https?://|/$", "", text.strip()), 2379)


class EtcdConfig(Section):
    #: The client address of each etcd member.
    endpoints: Annotated[
        tuple[Annotated[str, AfterValidator(_endpoint)], ...],
        BeforeValidator(as_list),
        Field(min_length=1, max_length=9),
    ]
    #: The prefix of all nvlctl's keys. Give each cluster its own.
    prefix: Annotated[str, Field(pattern=r"^[!-~]{1,100}$")] = "/nvlctl"
    #: How long the other controllers wait for a dead leader before one of them takes over.
    lease_seconds: Annotated[int, Field(ge=2, le=60)] = 5
    #: Whether the leader drops all of etcd's history except the last minute or two, and shrinks
    #: etcd when it is full. By default, it does so only while etcd has no key outside `prefix`.
    compact: bool | None = None
    #: This table is required. It names a client certificate for etcd, and etcd must refuse callers
    #: that have none.
    tls: TlsConfig | None = None
    #: Whether to accept an etcd that anyone can write to, or one without TLS on loopback. Anyone
    #: who can connect to that etcd can then run anything as any user.
    allow_anonymous: bool = False

    @model_validator(mode="after")
    def _private(self) -> Self:
        if self.tls is None and not all(map(_LOOPBACK.fullmatch, self.endpoints)):
            raise ValueError(
                "jobs' environments would cross the network in the clear; add [etcd.tls]"
            )
        if self.tls is None and not self.allow_anonymous:
            raise ValueError(
                "any user of this machine could write jobs into an etcd without TLS; add "
                "[etcd.tls], or set allow_anonymous = true if only administrators can log in"
            )
        return self

    def key(self, name: str) -> bytes:
        return f"{self.prefix.rstrip('/')}/{name}".encode()
