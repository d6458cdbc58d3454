"""The services of one term, and the calls that are open in it, which can be ended from outside."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nvl.common.identity import Identity
from nvl.controller.store.interface import Deposed
from nvl.core.state.inputs import Refused
from nvl.pki.certificates import Life


class Revoked(Refused):
    def __init__(self, who: Identity) -> None:
        super().__init__(f"this certificate of {who.name} has been revoked")


@dataclass(eq=False)
class _OpenCall:
    identity: Identity
    life: Life
    timeout: asyncio.Timeout


class TermServices:
    """Generated code takes it for a server. A real one cannot drop a service that it has added."""

    def __init__(self, closed_for: str = "") -> None:
        #: Why this controller does not lead, if it does not.
        self.closed_for = closed_for
        self.handlers: dict[str, Any] = {}
        #: Is told of each call that is let in.
        self.on_visit: Callable[[Identity, Life], None] = lambda *_: None
        self._visits: set[_OpenCall] = set()
        self._revoked: Mapping[str, float] = {}

    def add_generic_rpc_handlers(self, _: object) -> None:
        """Nothing to do: the same handlers are also registered by name."""

    def add_registered_method_handlers(self, service: str, handlers: Mapping[str, Any]) -> None:
        self.handlers |= {f"{service}/{name}": handler for name, handler in handlers.items()}

    @contextlib.asynccontextmanager
    async def visit(self, identity: Identity, life: Life) -> AsyncIterator[None]:
        visit = _OpenCall(identity, life, asyncio.timeout(None))
        if refusal := self._refusal(visit):
            raise refusal
        self.on_visit(identity, life)
        try:
            async with visit.timeout:
                self._visits.add(visit)
                yield
        except TimeoutError as error:
            raise self._refusal(visit) or error from None
        finally:
            self._visits.discard(visit)

    def callers(self) -> set[Identity]:
        return {visit.identity for visit in self._visits}

    def revoke(self, revoked: Mapping[str, float]) -> None:
        """By ROLE/NAME, the time up to which certificates issued to it are refused."""
        self._revoked = {**self._revoked, **revoked}
        self._end_refused()

    def close(self, why: str) -> None:
        self.closed_for = why
        self._end_refused()

    def _end_refused(self) -> None:
        for visit in self._visits:
            if self._refusal(visit) and not visit.timeout.expired():
                visit.timeout.reschedule(0)

    def _refusal(self, visit: _OpenCall) -> Exception | None:
        if self.closed_for:
            return Deposed(self.closed_for)
        who = visit.identity
        until = self._revoked.get(who.key)
        if until is not None and visit.life.issued_at <= until:
            return Revoked(who)
        return None
