"""Delivering one receiver's alerts: in order, at least once, and signed as Standard Webhooks."""

import asyncio
import base64
import hmac
import math
import random
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp
import structlog

from nvl.common.service import release, wait_for_event
from nvl.controller.config.http import REQUEST_ERRORS, why_failed
from nvl.controller.config.receivers import WEBHOOK, Kind, ReceiverConfig
from nvl.controller.integrations.receivers import payload
from nvl.controller.store.writer import Writer
from nvl.core.state.alert import Alert, Severity

log = structlog.get_logger()

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 10
_LONGEST_RETRY_AFTER_SECONDS = 900
# These fault the body and not the receiver: one such notification must not block all later ones.
_BODY_REJECTED = {
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
}
_MAX_REJECTIONS = 5
_ALERTS_PER_REQUEST = {Kind.WEBHOOK: 1, Kind.ALERTMANAGER: 64, Kind.SLACK: 10}
# An alert outlives three missed resends, as Prometheus's own do.
_RESENDS_VALID = 4
_TEST_SECONDS = 20


def sign(key: bytes, message_id: str, timestamp: int, body: bytes) -> str:
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return "v1," + base64.b64encode(digest).decode()


@dataclass(frozen=True)
class _Failure:
    cause: str
    retry_after_seconds: float = 0
    body_rejected: bool = False


class Receiver:
    def __init__(self, name: str, config: ReceiverConfig, writer: Writer) -> None:
        self.name, self.config = name, config
        self._writer = writer
        self._queue = writer.outbox.queues[name]
        self._url, self._key, self._trust = (
            config.address(),
            config.signing_key(),
            config.ssl_context(),
        )
        self._proxy = config.proxy_address()
        self._headers = {"Content-Type": "application/json", "User-Agent": f"nvlctl/{release()}"}
        if token := config.token():
            self._headers["Authorization"] = f"Bearer {token}"
        self._resend_at = 0 if config.kind is Kind.ALERTMANAGER else math.inf
        #: Why the last attempt failed, until one succeeds.
        self.problem = ""

    async def run(self) -> None:
        wait, rejections = _FIRST_WAIT_SECONDS, 0
        async with self._session(self.config.timeout_seconds) as session:
            while True:
                batch = self._queue.oldest(_ALERTS_PER_REQUEST[self.config.kind])
                if batch:
                    failure = await self._post(session, [n.alert for n in batch], batch[0].id)
                elif (remaining := self._resend_at - time.monotonic()) > 0:
                    await wait_for_event(self._queue.arrived, min(remaining, 3600))
                    continue
                else:
                    failure = await self._resend(session)
                self._note(failure)
                rejections += bool(batch and failure and failure.body_rejected)
                if failure and rejections < _MAX_REJECTIONS:
                    jittered = wait * random.uniform(0.5, 1)
                    await asyncio.sleep(max(jittered, failure.retry_after_seconds))
                    wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
                    continue
                if failure:
                    self._queue.lost += len(batch)
                    alerts = [n.alert.key for n in batch]
                    log.error("notification_abandoned", alerts=alerts, cause=self.problem)
                self._queue.finish(batch)
                wait, rejections = _FIRST_WAIT_SECONDS, 0

    async def test(self, alert: Alert) -> str:
        """Sends it at once, past the queue, and ends it. Returns why that failed, or nothing."""
        # Alertmanager tells nobody of an alert that ends at once, so there it is left to lapse.
        lapses = self.config.kind is Kind.ALERTMANAGER
        async with self._session(min(self.config.timeout_seconds, _TEST_SECONDS)) as session:
            failure = await self._post(session, [alert])
            if not (failure or lapses):
                failure = await self._post(session, [replace(alert, ends_at=time.time())])
        return failure.cause if failure else ""

    def _session(self, timeout_seconds: float) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._trust),
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
        )

    def _note(self, failure: _Failure | None) -> None:
        who = "the webhook" if self.name == WEBHOOK else f"the receiver {self.name}"
        problem = f"{who} is failing: {failure.cause}" if failure else ""
        if failure and problem != self.problem:
            waiting = len(self._queue)
            log.warning("webhook_failed", receiver=self.name, cause=failure.cause, waiting=waiting)
        self.problem = problem

    async def _resend(self, session: aiohttp.ClientSession) -> _Failure | None:
        """What resolves meanwhile is in the queue, and so is sent after this."""
        began = time.monotonic()
        async with self._writer.reading() as cluster:
            firing = list(cluster.alerts.values())
        size = _ALERTS_PER_REQUEST[self.config.kind]
        # With nothing firing, an empty request still shows whether Alertmanager is there.
        for start in range(0, len(firing) or 1, size):
            told = (form for alert in firing[start : start + size] for form in _as_told(alert))
            if failure := await self._post(session, [*filter(self.config.wants, told)]):
                return failure
        self._resend_at = began + self.config.resend_seconds
        return None

    def _body(self, alerts: Sequence[Alert]) -> bytes:
        match self.config.kind:
            case Kind.WEBHOOK:
                return payload.webhook_body(*alerts)
            case Kind.SLACK:
                return payload.slack_body(alerts)
            case Kind.ALERTMANAGER:
                valid_until = time.time() + _RESENDS_VALID * self.config.resend_seconds
                return payload.alertmanager_body(alerts, valid_until)

    async def _post(
        self, session: aiohttp.ClientSession, alerts: Sequence[Alert], message_id: str = ""
    ) -> _Failure | None:
        body, now = self._body(alerts), int(time.time())
        message_id = message_id or f"msg_{uuid.uuid4().hex}"
        # A session's headers would be shown to the proxy too, and one of these is a token.
        headers = {**self._headers, "webhook-id": message_id, "webhook-timestamp": str(now)}
        if self._key:
            headers["webhook-signature"] = sign(self._key, message_id, now, body)
        try:
            async with session.post(
                self._url, data=body, headers=headers, allow_redirects=False, proxy=self._proxy
            ) as response:
                if 200 <= response.status < 300:
                    return None
                return _Failure(
                    f"it answered HTTP {response.status}",
                    _retry_after(response.headers.get("Retry-After", "0")),
                    response.status in _BODY_REJECTED,
                )
        except REQUEST_ERRORS as error:
            return _Failure(why_failed(error, session.timeout.total or 0))


def _as_told(alert: Alert) -> Iterator[Alert]:
    """Receivers know an alert by its labels, so to them the warning that it was is still firing."""
    forms = [alert]
    if alert.warned_at is not None:
        forms.append(replace(alert, severity=Severity.WARNING, starts_at=alert.warned_at))
    return (form for form in forms if not form.is_silenced)


def _retry_after(header: str) -> float:
    try:
        if header.isdigit():
            return min(int(header), _LONGEST_RETRY_AFTER_SECONDS)
        seconds = parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(seconds, _LONGEST_RETRY_AFTER_SECONDS)
