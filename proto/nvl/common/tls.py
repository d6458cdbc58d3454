"""The `[tls]` table that every program's config has, and gRPC credentials made from it."""

import os
import ssl
from pathlib import Path
from typing import NamedTuple, Self

import grpc

from nvl.common.config import ReadableFile
from nvl.common.errors import BadInput
from nvl.common.sections import Section, model_validator
from nvl.common.text import read_text

#: The largest message that the controller accepts.
MAX_MESSAGE_BYTES = 1 << 20

#: Only the leader's health check says that it serves this.
LEADER_SERVICE = "nvl.proto.v1.Control"
#: Trailing metadata, in the refusal of any other controller.
NOT_LEADING = "nvl-not-leading"
#: Metadata: 32 random hexadecimal digits, the same in each attempt at a call. They are a secret.
CALL_ID = "nvl-call-id"
#: Metadata: the id of the local user for whom an agent makes a call.
CALLER_UID = "nvl-caller-uid"

CHANNEL_OPTIONS: list[tuple[str, int]] = [
    # A site's https_proxy is for the internet, not for the control plane.
    ("grpc.enable_http_proxy", 0),
    # Answers are larger than requests: they list whole fleets.
    ("grpc.max_receive_message_length", 64 << 20),
    # Otherwise channels of one process share a connection, and its reconnect back-off.
    ("grpc.use_local_subchannel_pool", 1),
]
#: For channels whose calls stay open.
STREAM_OPTIONS = [
    *CHANNEL_OPTIONS,
    # Notice a controller that has vanished without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_reconnect_backoff_ms", 2000),
]

_FIX = "`nvlctl pki issue` makes a matching set"


def silence_grpc() -> None:
    """For a client, which explains a failed call itself. Call before making a channel."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


class Material(NamedTuple):
    """What the three files held at one time, in the order in which gRPC takes them."""

    ca: bytes
    key: bytes
    cert: bytes


class TlsConfig(Section):
    #: The authorities to trust.
    ca: ReadableFile
    #: Its own certificate, followed by any intermediate ones.
    cert: ReadableFile
    #: That certificate's key, unencrypted.
    key: ReadableFile

    @model_validator(mode="after")
    def _usable(self) -> Self:
        self.check()
        return self

    def check(self) -> None:
        """Raises ValueError. gRPC would only report a failed handshake, much later."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for key, path in (("ca", self.ca), ("cert", self.cert)):
            try:
                context.load_verify_locations(cadata=read_pem(path).decode())
            except (ssl.SSLError, ValueError, BadInput):
                raise ValueError(f"{key} {path} holds no PEM certificate; {_FIX}") from None
        try:
            context.load_cert_chain(self.cert, self.key, password="")
        except OSError:
            raise ValueError(
                f"key {self.key} is not the unencrypted PEM key of {self.cert}; {_FIX}"
            ) from None

    def read(self) -> Material:
        return Material(read_pem(self.ca), read_pem(self.key), read_pem(self.cert))

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*self.read())


def read_pem(path: Path) -> bytes:
    return read_text(path, 1 << 20).encode("ascii", "ignore")
