"""The `[webhook]` and `[receivers.NAME]` tables. docs/configuration.md is made from it."""

import base64
import binascii
import ssl
from enum import StrEnum
from typing import Annotated, Any, Self
from urllib.parse import urlsplit, urlunsplit

from nvl.common.config import AnyCase, ReadableFile, Seconds
from nvl.common.identity import NAME, NAME_RULE
from nvl.common.sections import AfterValidator, BeforeValidator, Field, Section, model_validator
from nvl.common.urls import check_url
from nvl.controller.config.http import (
    check_proxy,
    proxy_from_environment,
    read_secret,
    verifying_context,
)
from nvl.core.state.alert import Alert, AlertName, Severity

#: The receiver that `[webhook]` describes.
WEBHOOK = "webhook"
#: The outbox's name for the broker.
MQTT = "mqtt"
_MAX_RECEIVERS = 16
_ALERTS_PATH = "/api/v2/alerts"


class Kind(StrEnum):
    WEBHOOK = "webhook"
    ALERTMANAGER = "alertmanager"
    SLACK = "slack"


def _words(value: Any) -> Any:
    """A list may be written as one string."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _alert_name(word: Any) -> Any:
    return next((name for name in AlertName if name.lower() == str(word).strip().lower()), word)


def _receiver_name(name: str) -> str:
    if name in (WEBHOOK, MQTT):
        raise ValueError(f"this name is kept for [{name}]; choose another")
    if not NAME.fullmatch(name):
        raise ValueError(f"this cannot be a receiver's name; use {NAME_RULE}")
    return name


def _proxy(text: str) -> str:
    return text.strip() and check_proxy(text)


Url = Annotated[str, AfterValidator(check_url)]
Severities = Annotated[tuple[Annotated[Severity, AnyCase], ...], BeforeValidator(_words)]
AlertNames = Annotated[
    tuple[Annotated[AlertName, BeforeValidator(_alert_name)], ...], BeforeValidator(_words)
]


class _Endpoint(Section):
    #: A file with the secret that signs deliveries: `whsec_`, followed by 24 to 64 bytes in base64.
    #: Without it, deliveries are not signed.
    secret_file: ReadableFile | None = None
    #: The certificate authorities to trust for an `https` URL. By default, the system's are used.
    ca_file: ReadableFile | None = None
    #: The URL of an HTTP proxy, which may include a login. Set it to `""` for no proxy. By default,
    #: the controller's `https_proxy` or `http_proxy` is used, except for loopback and the hosts in
    #: `no_proxy`.
    proxy: Annotated[str, AfterValidator(_proxy)] | None = None
    #: How long one attempt at delivery may take.
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = 15

    @model_validator(mode="after")
    def _usable(self) -> Self:
        self.signing_key()
        self.ssl_context()
        return self

    def signing_key(self) -> bytes | None:
        if self.secret_file is None:
            return None
        try:
            secret = read_secret("secret_file", self.secret_file).removeprefix("whsec_")
            key = base64.b64decode(secret + "=" * (-len(secret) % 4), validate=True)
        except (binascii.Error, ValueError):
            key = b""
        if not 24 <= len(key) <= 64:
            raise ValueError(
                f"secret_file {self.secret_file} must hold whsec_ and 24 to 64 bytes in base64; "
                "make one with: echo whsec_$(openssl rand -base64 32)"
            )
        return key

    def ssl_context(self) -> ssl.SSLContext:
        return verifying_context(self.ca_file)


class ReceiverConfig(_Endpoint):
    #: The kind of receiver: `webhook`, `alertmanager` or `slack`.
    kind: Annotated[Kind, AnyCase]
    #: The URL to which alerts are posted.
    url: Url | None = None
    #: A file that contains the URL. Use it instead of `url` if the URL is a secret.
    url_file: ReadableFile | None = None
    #: A file that contains a bearer token. For basic authentication, put the login in the URL
    #: instead.
    token_file: ReadableFile | None = None
    #: The receiver gets only alerts of these severities.
    severities: Severities = (*Severity,)
    #: The receiver gets only alerts with these names.
    alerts: AlertNames = (*AlertName,)
    #: How often the alerts that are firing are sent to Alertmanager again.
    resend_seconds: Annotated[Seconds, Field(ge=0.1, le=3600)] = 60

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("give either url or url_file")
        if not (self.severities and self.alerts):
            raise ValueError("an empty list of severities or alerts matches nothing; leave it out")
        if urlsplit(self.address()).username and self.token_file:
            raise ValueError("the URL holds a login already; remove that, or token_file")
        self.token()
        return self

    def address(self) -> str:
        url = check_url(read_secret("url_file", self.url_file)) if self.url_file else str(self.url)
        if self.kind is not Kind.ALERTMANAGER:
            return url
        parts = urlsplit(url)
        path = parts.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH
        return urlunsplit(parts._replace(path=path))

    def proxy_address(self) -> str | None:
        """Raises ValueError."""
        return proxy_from_environment(self.address()) if self.proxy is None else self.proxy or None

    def token(self) -> str | None:
        return read_secret("token_file", self.token_file) if self.token_file else None

    def wants(self, alert: Alert) -> bool:
        return alert.severity in self.severities and alert.name in self.alerts


class WebhookConfig(_Endpoint):
    #: The URL to which alerts are posted.
    url: Url

    def as_receiver(self) -> ReceiverConfig:
        return ReceiverConfig(kind=Kind.WEBHOOK, **self.model_dump())


Receivers = Annotated[
    dict[Annotated[str, AfterValidator(_receiver_name)], ReceiverConfig],
    Field(max_length=_MAX_RECEIVERS),
]
