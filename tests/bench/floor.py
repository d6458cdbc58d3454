"""Running the bare server, with the controller's own options and certificate."""

import contextlib
import json
import subprocess
import sys

from nvl.controller.rpc.interceptor import SERVER_OPTIONS
from nvl.pki.authority import tls_table
from tests.bench import floor_server


@contextlib.contextmanager
def running(folder):
    """Yields its process and address."""
    settings = json.dumps([SERVER_OPTIONS, tls_table(f"{folder}/pki/controller")])
    command = [sys.executable, "-P", floor_server.__file__, folder, settings]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield server, f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()
