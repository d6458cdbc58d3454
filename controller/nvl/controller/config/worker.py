"""A telemetry worker's config file. docs/configuration.md is made from it."""

from nvl.common.config import Address, Addresses
from nvl.common.logs import LogLevel
from nvl.common.sections import Section
from nvl.common.tls import TlsConfig


class WorkerConfig(Section):
    #: The controller's address, as `HOST` or `HOST:PORT`. With several controllers, give a list.
    controller: Addresses
    #: The address and port that the worker listens on.
    listen: Address
    #: The `HOST:PORT` at which agents reach the worker. The host must be a name in its certificate.
    address: Address
    #: How much to log: `debug`, `info`, `warning` or `error`.
    log_level: LogLevel = "info"
    #: The worker needs a certificate with the role `controller`. The keys are the same as in the
    #: controller's [`[tls]`](#tls).
    tls: TlsConfig
