"""A telemetry worker's config file. docs/configuration.md is made from it."""

from nvl.common.config import Address, Addresses, Section
from nvl.common.logs import LogLevel
from nvl.common.tls import TlsConfig


class WorkerConfig(Section):
    #: As for the agent.
    controller: Addresses
    #: The address and port to serve on.
    listen: Address
    #: The `HOST:PORT` at which agents reach it, by a name in its certificate.
    address: Address
    #: `debug`, `info`, `warning` or `error`.
    log_level: LogLevel = "info"
    #: A certificate with the role `controller`.
    tls: TlsConfig
