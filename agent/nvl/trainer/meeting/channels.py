"""Connections between a job's workers, on which each end has proved that it has the job's key."""

import contextlib
import hmac
import json
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

from nvl.trainer import sockets

#: A worker may hold Python's lock for minutes. A caller waits until its connection is severed.
_GREETING_SECONDS = 600
_NONCE_BYTES, _LENGTH_BYTES = 32, 4


class Channel:
    """Any call may raise `OSError`."""

    def __init__(self, connection: socket.socket, key: bytes, *, is_caller: bool) -> None:
        self._socket = connection
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(None if is_caller else _GREETING_SECONDS)
            connection.sendall(ours := secrets.token_bytes(_NONCE_BYTES))
            theirs = self._read(_NONCE_BYTES)
            nonces = ours + theirs if is_caller else theirs + ours
            callers, servers = (hmac.digest(key, nonces + end, "sha256") for end in (b"1", b"2"))
            # A server that answered first would sign anything for anyone.
            connection.sendall(callers * is_caller)
            if not hmac.compare_digest(self._read(len(callers)), servers if is_caller else callers):
                raise ConnectionError("the other end does not have the job's key")
            connection.sendall(servers * (not is_caller))
            connection.settimeout(None)
        except OSError:
            connection.close()
            raise

    def send(self, value: Any) -> None:
        data = json.dumps(value).encode()
        self._socket.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)

    def receive(self) -> Any:
        return json.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES))))

    def send_block(self, block: memoryview) -> None:
        self._socket.sendall(block)

    def receive_block(self, block: memoryview) -> None:
        while len(block):
            if not (count := self._socket.recv_into(block, 0, socket.MSG_WAITALL)):
                raise ConnectionError("a worker has closed its connection")
            block = block[count:]

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytes:
        self.receive_block(memoryview(data := bytearray(count)))
        return bytes(data)


class Server:
    """Each caller has a thread, which ends when its connection is severed."""

    def __init__(
        self, listener: socket.socket, key: bytes, serve: Callable[[Channel], None]
    ) -> None:
        self._listener, self._key, self._serve = listener, key, serve
        self.address: sockets.Address = listener.getsockname()[:2]
        self._is_closed = threading.Event()
        threading.Thread(target=self._accept, name="nvl-listener", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError:
                    self._is_closed.wait(0.1)
                else:
                    threading.Thread(target=self._greet, args=[connection], daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            self._serve(Channel(connection, self._key, is_caller=False))
