"""The `[mqtt]` table of the controller's config. docs/configuration.md is made from it."""

import ssl
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from nvl.common.config import AnyCase, ReadableFile, with_port
from nvl.common.identity import NAME, NAME_RULE
from nvl.common.sections import AfterValidator, BeforeValidator, Field, Section, model_validator
from nvl.controller.config.http import load_certificate, read_secret, verifying_context
from nvl.controller.config.switches import hosts
from nvl.core.state.site import Response

RACK = "{rack}"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_MAX_SIGNALS = 256


def _url(text: str) -> str:
    """With its scheme in lower case, and its port."""
    try:
        parts = urlsplit(text.strip())
        port = f":{_PORTS[parts.scheme]}" * (parts.port is None)
        if parts.path.strip("/") or parts.query:
            raise ValueError
        parts.netloc.encode("idna")
        return f"{parts.scheme}://{with_port(parts.netloc + port)}"
    except (KeyError, ValueError):
        raise ValueError(
            "write it as mqtt://HOST[:PORT], or mqtts:// for TLS; a login goes in username and "
            "password_file"
        ) from None


def _topic(text: str) -> str:
    topic = text.strip()
    if not 0 < len(topic) <= 256 or not topic.isprintable() or {"#", "+"} & {*topic}:
        raise ValueError("write a topic of up to 256 characters, without the wildcards # and +")
    return topic


def _prefix(text: str) -> str:
    if text.lstrip().startswith("$"):
        raise ValueError("topics that start with $ are the broker's own")
    return _topic(text.strip().rstrip("/"))


def _signal_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(f"this cannot be a signal's name; use {NAME_RULE}")
    return name


def word(value: object) -> str:
    """What a payload, or a value in the config, is compared as."""
    is_whole = isinstance(value, float) and value.is_integer()
    return (f"{value:.0f}" if is_whole else str(value)).strip().lower()


def _words(value: Any) -> list[str]:
    return [word(each) for each in (value if isinstance(value, list | tuple) else [value])]


Words = Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)]
Text = Annotated[str, Field(min_length=1, max_length=256)]


class SignalConfig(Section):
    #: The topic to listen on. One level of it must be `{rack}`, unless `racks` is set.
    topic: Annotated[str, AfterValidator(_topic)]
    #: What an alarm does. `hold` keeps new work off the rack, and `evacuate` also moves running
    #: work off.
    action: Annotated[Literal["hold", "evacuate"], AnyCase]
    #: The racks that the topic is about, as a hostlist.
    racks: Annotated[tuple[str, ...], BeforeValidator(hosts), Field(max_length=256)] = ()
    #: If the payload is a JSON object, the key that has the value.
    field: Text = "active"
    #: The values that raise the alarm.
    on: Words = ("true", "1", "on")
    #: The values that clear the alarm.
    off: Words = ("false", "0", "off")
    #: Whether the holds stay after the alarm has cleared, until a person lifts them.
    latch: bool = False

    @model_validator(mode="after")
    def _unambiguous(self) -> Self:
        named = [level for level in self.topic.split("/") if "{" in level or "}" in level]
        if named != ([] if self.racks else [RACK]):
            raise ValueError(
                f"either make {RACK} one whole level of topic, as in bms/{RACK}/leak, or list racks"
            )
        if both := {*self.on} & {*self.off}:
            raise ValueError(f"{both.pop()!r} is in both on and off")
        return self

    def racks_of(self, topic: str) -> tuple[str, ...]:
        """The racks that a message is about, if it is this signal's."""
        ours, theirs = self.topic.split("/"), topic.split("/")
        pairs = zip(ours, theirs, strict=True)
        if len(ours) != len(theirs) or any(level not in (RACK, other) for level, other in pairs):
            return ()
        return self.racks or (theirs[ours.index(RACK)],)


class MqttConfig(Section):
    #: The broker's address: `mqtt://HOST[:1883]`, or `mqtts://HOST[:8883]` for TLS.
    url: Annotated[str, AfterValidator(_url)]
    #: The prefix of all the topics that nvlctl publishes. Give each cluster on a broker its own.
    prefix: Annotated[str, AfterValidator(_prefix)] = "nvlctl"
    #: The controller's MQTT client id. By default, it is `PREFIX-controller`.
    client_id: Text | None = None
    #: The user name with which to log in to the broker.
    username: Text | None = None
    #: A file that contains the password.
    password_file: ReadableFile | None = None
    #: The certificate authorities to trust. By default, the system's are used.
    ca_file: ReadableFile | None = None
    #: A client certificate to present to the broker.
    cert_file: ReadableFile | None = None
    #: The key for `cert_file`.
    key_file: ReadableFile | None = None
    #: MQTT's keep-alive interval. If the broker hears nothing for 1.5 times this long, it publishes
    #: the controller's last will.
    keepalive_seconds: Annotated[int, Field(ge=5, le=3600)] = 30
    #: Each of these tables defines a [facility signal](alerts.md#facility-signals). There can be up
    #: to 256.
    signals: dict[Annotated[str, AfterValidator(_signal_name)], SignalConfig] = Field(
        default_factory=dict, max_length=_MAX_SIGNALS
    )

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.password() and not self.username:
            raise ValueError("password_file needs a username")
        self.ssl_context()
        ours = tuple(
            f"{self.prefix}/{kind}" for kind in ("status", "nodes/", "racks/", "events/", "alerts/")
        )
        for name, signal in self.signals.items():
            if signal.topic.startswith(ours):
                raise ValueError(f"signals.{name}.topic is one that the controller publishes on")
        return self

    def password(self) -> str | None:
        return read_secret("password_file", self.password_file) if self.password_file else None

    def ssl_context(self) -> ssl.SSLContext | None:
        if self.url.startswith("mqtt://"):
            if self.ca_file or self.cert_file or self.key_file:
                raise ValueError("certificates are for TLS; start url with mqtts://")
            return None
        context = verifying_context(self.ca_file)
        if self.cert_file or self.key_file:
            load_certificate(context, self.cert_file, self.key_file)
        return context

    def responses(self) -> dict[str, Response]:
        return {
            name: Response(signal.action == "evacuate", signal.latch)
            for name, signal in self.signals.items()
        }
