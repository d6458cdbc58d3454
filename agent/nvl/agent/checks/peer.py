"""A connection between the two nodes of a pair, over which they keep in step."""

import hashlib
import json
import os
import socket
import time
from typing import Any

from nvl.agent.checks import trial
from nvl.agent.checks.verdicts import CheckBroken

RETRY_SECONDS = 0.1
_LONGEST_MESSAGE = 1 << 20


class Peer:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")

    def send(self, message: object) -> None:
        try:
            self._connection.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            raise CheckBroken("the other node left before the check was over") from None

    def receive(self) -> Any:
        try:
            return json.loads(self._reader.readline(_LONGEST_MESSAGE))
        except (OSError, ValueError):
            raise CheckBroken("the other node left before the check was over") from None


def meet(seconds: float) -> Peer:
    """Rank 0 stops listening once they have met, so that a tool can use `MASTER_PORT`."""
    host, port = trial.master()
    deadline = time.monotonic() + seconds
    greeting = hashlib.sha256(os.environ.get("NVL_SECRET", "").encode()).digest()
    try:
        if trial.rank():
            connection = _connect(host, port, deadline)
            connection.sendall(greeting)
        else:
            connection = _accept(host, port, deadline, greeting)
    except TimeoutError:
        raise CheckBroken(f"the nodes did not meet at {host}:{port} in {seconds:g} s") from None
    except OSError as error:
        raise CheckBroken(f"the nodes cannot meet at {host}:{port}: {error.strerror}") from None
    connection.settimeout(None)
    return Peer(connection)


def _connect(host: str, port: int, deadline: float) -> socket.socket:
    while True:
        try:
            return socket.create_connection((host, port), _seconds_until(deadline))
        except ConnectionRefusedError:
            time.sleep(RETRY_SECONDS)


def _accept(host: str, port: int, deadline: float, greeting: bytes) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # A name is no address to listen on, as many a machine resolves its own to the loopback.
    is_address = ":" in host or host.replace(".", "").isdigit()
    with socket.create_server((host if is_address else "", port), family=family) as server:
        while True:
            server.settimeout(_seconds_until(deadline))
            connection, _ = server.accept()
            try:
                connection.settimeout(5)
                if connection.recv(len(greeting)) == greeting:
                    return connection
            except OSError:
                pass
            connection.close()


def _seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left
