"""The Access service: tokens, revocation, renewal, and who has called."""

import asyncio
import base64
import contextlib
import hashlib
import time
from collections.abc import Sequence
from typing import NoReturn

import structlog
from cryptography.hazmat.primitives import hashes

from nvl.common.errors import BadInput, NvlError
from nvl.common.identity import NAME, NAME_RULE, Identity, Role
from nvl.common.service import wait_for_event
from nvl.common.tls import read_pem
from nvl.controller.api import access_views
from nvl.controller.api.views import timestamp
from nvl.controller.config.settings import Settings
from nvl.controller.rpc.interceptor import Context, Forbidden, caller, certificate_of
from nvl.controller.rpc.term_services import Revoked, TermServices
from nvl.controller.store import receipts
from nvl.controller.store.interface import StoreError
from nvl.controller.store.local_notes import StoreNotes
from nvl.controller.store.writer import Writer
from nvl.core.state import inputs
from nvl.core.state.records import Changes, Holder
from nvl.core.state.view import ClusterView
from nvl.pki.authority import issued
from nvl.pki.certificates import Life, leaf_of, life_of
from nvl.proto.v1 import access_pb2 as pb
from nvl.proto.v1.access_pb2_grpc import AccessServicer

log = structlog.get_logger()

_ASK_AGAIN_SECONDS = 3600
_CALLERS_AT_ONCE = 96
_GATHER_SECONDS = 0.2


def digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


class Access(AccessServicer):
    def __init__(
        self, writer: Writer, term_services: TermServices, notes: StoreNotes, settings: Settings
    ) -> None:
        self._writer, self._term_services, self._notes, self._settings = (
            writer,
            term_services,
            notes,
            settings,
        )
        #: By node, of the certificate that its agent last showed.
        self.lives: dict[str, Life] = {}
        #: By ROLE/NAME: the certificate that it last called with, and those yet to be stored.
        self._seen: dict[str, Life] = {}
        self._unstored: dict[str, Life] = {}
        self._has_news = asyncio.Event()
        term_services.revoke(notes.revoked_at)
        term_services.on_visit = self._see
        writer.watchers.append(self._enforce)

    async def run(self) -> NoReturn:
        """The writer paces the attempts while the store is unwritable."""
        while True:
            with contextlib.suppress(StoreError):
                await self._writer.apply(inputs.RecallRevocations(self._notes.revoked_at))
                while True:
                    await self._store_callers()
                    await wait_for_event(self._has_news, None)
                    # A whole fleet connects at once, and can share a few commits.
                    await asyncio.sleep(_GATHER_SECONDS)

    def _see(self, who: Identity, life: Life) -> None:
        if self._seen.get(who.key) != life:
            self._seen[who.key] = life
            waiting = self._unstored.get(who.key, life)
            self._unstored[who.key] = max(waiting, life, key=lambda each: each.expires_at)
            self._has_news.set()

    async def _store_callers(self) -> None:
        news = [*self._unstored.items()]
        for start in range(0, len(news), _CALLERS_AT_ONCE):
            some = dict(news[start : start + _CALLERS_AT_ONCE])
            await self._writer.apply(inputs.CallersSeen(some))
            for key, life in some.items():
                if self._unstored.get(key) == life:
                    del self._unstored[key]

    def _enforce(self, _: ClusterView, changes: Changes) -> None:
        """Here and not in the call, which its caller could cancel once the commit is under way."""
        changed = (record for record in changes.records.values() if isinstance(record, Holder))
        noted = self._notes.revoked_at
        if revoked := [h for h in changed if (h.revoked_at or 0) > noted.get(h.identity, 0)]:
            self._notes.add(revoked)
            self._term_services.revoke(self._notes.revoked_at)

    async def CreateToken(self, request: pb.CreateTokenRequest, context: Context) -> pb.Token:
        config, who = self._settings.config, caller(context)
        if not (config.enrolment and config.enrolment.listen):
            raise inputs.Refused(
                "this controller enrols nobody; set enrolment.listen in its config"
            )
        token = b"nvl_" + base64.urlsafe_b64encode(receipts.unique("token")[:24])
        nodes, is_admin = _names(request.nodes), who.role is Role.ADMIN
        await self._writer.apply(
            inputs.CreateToken(digest(token), nodes, request.seconds, who.name, is_admin)
        )
        async with self._writer.reading() as cluster:
            made = cluster.tokens.get(digest(token))
        return pb.Token(
            token=token.decode(),
            fingerprint=leaf_of(read_pem(config.tls.ca)).fingerprint(hashes.SHA256()).hex(),
            expires_at=timestamp(made.expires_at if made else time.time()),
        )

    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.RevokeResponse:
        who, names = caller(context), _names(request.names)
        if request.role not in [*Role]:
            raise inputs.Invalid(f"the role must be one of {', '.join(Role)}")
        revoked = [Identity(Role(request.role), name) for name in dict.fromkeys(names)]
        is_admin = who.role is Role.ADMIN
        if request.role != Role.AGENT and not is_admin:
            raise Forbidden("only an admin may revoke a person's or a worker's certificates")
        if who in revoked:
            raise inputs.Refused("that would shut you out; have another admin do it")
        await self._store_callers()
        async with self._writer.reading() as cluster:
            known, callers = access_views.known_names(cluster), self._term_services.callers()
        await self._writer.apply(inputs.Revoke(request.role, names, who.name, is_admin))
        await self._notes.save()
        for name in names if request.role == Role.AGENT else ():
            self.lives.pop(name, None)
        async with self._writer.reading() as cluster:
            done = access_views.revocations(cluster, revoked, known, callers)
            return pb.RevokeResponse(revocations=done)

    async def ListHolders(self, _: pb.ListHoldersRequest, _c: Context) -> pb.ListHoldersResponse:
        with contextlib.suppress(StoreError):
            await self._store_callers()
        async with self._writer.reading() as cluster:
            stored, nodes = dict(cluster.holders), [*cluster.nodes]
        enrolment = self._settings.config.enrolment

        def listed() -> pb.ListHoldersResponse:
            try:
                lives = issued(enrolment.authority_dir) if enrolment else {}
            except BadInput as error:
                raise inputs.Refused(str(error)) from None
            holders = access_views.holders(stored, lives, time.time(), nodes)
            return pb.ListHoldersResponse(holders=holders)

        return await asyncio.to_thread(listed)

    async def Renew(self, request: pb.RenewRequest, context: Context) -> pb.RenewResponse:
        who, now = caller(context), time.time()
        life = life_of(certificate_of(context))
        if who.role is Role.AGENT:
            self.lives[who.name] = life
        certificate = b""
        if request.now or (now >= life.renew_at and self._settings.config.enrolment):
            # No revocation can be under way meanwhile, so each one covers what is issued here.
            async with self._writer.reading():
                if life.issued_at <= self._notes.revoked_at.get(who.key, 0):
                    raise Revoked(who)
                certificate = self._renewed(who, context)
            life = life_of(leaf_of(certificate))
            self._see(who, life)
        wait = life.renew_at - now if life.renew_at > now else _ASK_AGAIN_SECONDS
        return pb.RenewResponse(
            certificate=certificate,
            expires_at=timestamp(life.expires_at),
            ask_again_seconds=min(wait, _ASK_AGAIN_SECONDS),
            answered_at=timestamp(now),
        )

    def _renewed(self, who: Identity, context: Context) -> bytes:
        if (enrolment := self._settings.config.enrolment) is None:
            raise inputs.Refused("this controller has no authority; use `nvlctl pki issue`")
        old = certificate_of(context)
        # A connection outlives the check of its certificate.
        if life_of(old).expires_at < time.time():
            raise Forbidden("this certificate has expired, and cannot be renewed")
        try:
            certificate = enrolment.authority().renew(old, who, enrolment.certificate_days)
        except NvlError as error:
            raise inputs.Refused(str(error)) from None
        log.info("certificate_renewed", holder=who.uri)
        return certificate


def _names(names: Sequence[str]) -> tuple[str, ...]:
    for name in names:
        if not NAME.fullmatch(name):
            raise inputs.Invalid(f"{name[:80]!r} cannot be a name; use {NAME_RULE}")
    return tuple(names)
