"""The controller's config and certificate as they now are. Both change without a restart."""

import asyncio
import signal
import socket
import time
from pathlib import Path
from typing import Any

import grpc
import structlog

from nvl.common.config import load_config
from nvl.common.errors import BadInput, NvlError
from nvl.common.files import replace_file
from nvl.common.identity import Identity, Role
from nvl.common.logs import configure_logging
from nvl.common.service import wait_for_event
from nvl.common.tls import Material
from nvl.controller.config.controller import ControllerConfig
from nvl.pki.certificates import common_name, leaf_of, life_of

log = structlog.get_logger()

_FIXED = ("listen", "state_dir", "etcd")
_LOOK_SECONDS = 2


class Settings:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.config = load_config(path, ControllerConfig)
        #: Set when either has changed.
        self.changed = asyncio.Event()
        self._reload_problem = self._tls_problem = ""
        self._material = self._served = self.config.tls.read()

    @property
    def problems(self) -> list[str]:
        return [*filter(None, (self._reload_problem, self._tls_problem))]

    def server_credentials(self) -> grpc.ServerCredentials:
        def fetch() -> Any:
            """gRPC calls this before each handshake, from its own thread. None keeps the last."""
            if (latest := self._material) is self._served:
                return None
            self._served = latest
            return _configuration(latest)

        return grpc.dynamic_ssl_server_credentials(
            _configuration(self._served), fetch, require_client_authentication=True
        )

    async def run(self) -> None:
        asked = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
        while True:
            if await wait_for_event(asked, _LOOK_SECONDS):
                await self._reload()
            problem = await asyncio.to_thread(self._renew) or self._read_certificate()
            if problem and problem != self._tls_problem:
                log.warning("certificate_not_replaced", cause=problem)
            self._tls_problem = problem

    async def _reload(self) -> None:
        try:
            new = await asyncio.to_thread(load_config, self._path, ControllerConfig)
            if fixed := [key for key in _FIXED if getattr(new, key) != getattr(self.config, key)]:
                raise BadInput(f"{self._path}: a change to {fixed[0]} takes a restart")
            await asyncio.to_thread(self._try_enrolment_address, new)
        except BadInput as error:
            self._reload_problem = f"the config was not reloaded, and the old one holds: {error}"
            log.error("reload_refused", cause=str(error))
            return
        self.config, self._reload_problem = new, ""
        configure_logging(new.log_level)
        log.info("reloaded", mode=new.mode)
        self.changed.set()

    def _try_enrolment_address(self, new: ControllerConfig) -> None:
        """Failing to listen there later would stop the controller."""
        was, wanted = (each.enrolment and each.enrolment.listen for each in (self.config, new))
        if not wanted or wanted == was:
            return
        host, _, port = wanted.rpartition(":")
        # Our own listener still has its port.
        number = 0 if was and was.endswith(f":{port}") else int(port)
        try:
            family, *_, address = socket.getaddrinfo(host.strip("[]"), number)[0]
            socket.create_server(address, family=family).close()
        except (OSError, UnicodeError) as error:
            problem = f"enrolment.listen: cannot listen on {wanted}: {error}"
            raise BadInput(f"{self._path}: {problem}") from None

    def _renew(self) -> str:
        tls, enrolment, old = self.config.tls, self.config.enrolment, leaf_of(self._material.cert)
        if enrolment is None or time.time() < life_of(old).renew_at:
            return ""
        try:
            if tls.read() == self._material:
                me, days = Identity(Role.CONTROLLER, common_name(old)), enrolment.certificate_days
                renewed = enrolment.authority().renew(old, me, days)
                replace_file(tls.cert, renewed, mode=0o644, durable=True)
        except (NvlError, OSError) as error:
            return f"cannot renew the controller's certificate: {error}"
        return ""

    def _read_certificate(self) -> str:
        try:
            if (material := self.config.tls.read()) != self._material:
                self.config.tls.check()
                self._material = material
                log.info("certificate_reloaded")
                self.changed.set()
        except (NvlError, ValueError) as error:
            return f"the controller still serves its earlier certificate: {error}"
        return ""


def _configuration(material: Material) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(material.key, material.cert)], material.ca)
