"""The real `nvl-controller` and `nvl-agent` programs, started as systemd would start them."""

import contextlib
import os
import socket
import subprocess
import tempfile
import uuid

import tomli_w

from nvl.pki.authority import tls_table
from tests.support import depth
from tests.support.lab import BIN


def write_config(folder, role, **table):
    """For the certificates in `folder/role`."""
    path = folder / f"{role}.toml"
    path.write_text(tomli_w.dumps({**table, "tls": tls_table(role)}))
    return path


@contextlib.contextmanager
def service(program, config, env=None, prefix=()):
    """Yields the ready process, and the socket on which it notifies."""
    depth.skip_if_fast()
    # An abstract address would not reach into another network namespace.
    name = f"{tempfile.gettempdir()}/nvlctl-test-{uuid.uuid4().hex}"
    env = os.environ | {"NOTIFY_SOCKET": name, **(env or {})}
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
        config.with_suffix(".log").open("a") as log,
    ):
        notices.bind(name)
        notices.settimeout(60)
        command = [*prefix, BIN / program, "-c", config]
        with subprocess.Popen(command, env=env, stderr=log) as process:
            try:
                assert notices.recv(100) == b"READY=1"
                yield process, notices
            finally:
                process.kill()
                os.unlink(name)
