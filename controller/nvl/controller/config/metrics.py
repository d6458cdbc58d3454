"""The `[metrics]` table of the controller's config. docs/configuration.md is made from it."""

import re
import ssl
from typing import Annotated, Self

from nvl.common.config import ReadableFile, with_port
from nvl.common.sections import AfterValidator, Section, model_validator
from nvl.controller.config.http import load_certificate

PORT = 9472


def _address(text: str) -> str:
    return with_port(text if re.search(r":[0-9]+\s*$", text) else f"{text.strip()}:{PORT}")


class MetricsConfig(Section):
    #: The address at which metrics are served.
    listen: Annotated[str, AfterValidator(_address)] = f"127.0.0.1:{PORT}"
    #: Whether to add series for each NVLink and each scale-out port.
    per_link: bool = False
    #: The server's certificate. Setting it turns TLS on.
    cert_file: ReadableFile | None = None
    #: The key for `cert_file`.
    key_file: ReadableFile | None = None
    #: If this is set, scrapers must present a certificate from this authority.
    client_ca_file: ReadableFile | None = None

    @model_validator(mode="after")
    def _usable(self) -> Self:
        self.ssl_context()
        return self

    def ssl_context(self) -> ssl.SSLContext | None:
        if not (self.cert_file or self.key_file or self.client_ca_file):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        load_certificate(context, self.cert_file, self.key_file)
        if self.client_ca_file:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_ca_file)
            except ssl.SSLError:
                raise ValueError(
                    f"client_ca_file {self.client_ca_file} holds no PEM certificate"
                ) from None
        return context
