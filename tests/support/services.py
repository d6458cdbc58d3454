"""The real `nvl-controller` and `nvl-agent` programs, started as systemd would start them."""

import contextlib
import os
import socket
import subprocess
import uuid

import tomli_w

from nvl.controller.pki import tls_table
from tests.support.lab import BIN


def write_config(folder, role, **table):
    """For the certificates in `folder/role`."""
    path = folder / f"{role}.toml"
    path.write_text(tomli_w.dumps({**table, "tls": tls_table(role)}))
    return path


@contextlib.contextmanager
def service(program, config, env=None):
    """Yields the ready process, and the socket on which it notifies."""
    name = f"nvlctl-test-{uuid.uuid4().hex}"
    env = os.environ | {"NOTIFY_SOCKET": f"@{name}", **(env or {})}
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
        config.with_suffix(".log").open("a") as log,
    ):
        notices.bind(f"\0{name}")
        notices.settimeout(60)
        with subprocess.Popen([BIN / program, "-c", config], env=env, stderr=log) as process:
            try:
                assert notices.recv(100) == b"READY=1"
                yield process, notices
            finally:
                process.kill()
