"""The key-value store at which a generation meets.

Torch's own lets anyone who can reach its port read every key, and so join or stop the job.
"""

import contextlib
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from nvl.trainer.meeting import channels

#: It gives each byte one character.
_ENCODING = "latin-1"
#: With NCCL, each worker's torch asks for this every second, which would take the first worker's
#: time from training. A worker that finds it set ends its own process eight minutes later.
_DUMP_SIGNAL = "exception_dump"


class StoreServer:
    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self._values: dict[str, str] = {}
        self._awaited = defaultdict[str, threading.Event](threading.Event)
        self._lock, self._is_closed = threading.Lock(), False
        self._server = channels.Server(listener, key, self._serve)

    def close(self) -> None:
        self._server.close()
        with self._lock:
            self._is_closed = True
            for event in self._awaited.values():
                event.set()

    def _serve(self, channel: channels.Channel) -> None:
        while not self._is_closed:
            verb, *arguments = channel.receive()
            if verb == "get":
                channel.send(self._get(*arguments))
            else:
                with self._lock:
                    answer = self._change(verb, *arguments)
                channel.send(answer)

    def _get(self, keys: list[str], seconds: float) -> list[str] | None:
        values = []
        for key in keys:
            with self._lock:
                is_known = key in self._values or self._is_closed or not seconds
                event = None if is_known else self._awaited[key]
            if event:
                event.wait(seconds)
            if (value := self._values.get(key)) is None:
                return None
            values.append(value)
        return values

    def _change(self, verb: str, key: str, value: str = "", expected: str = "") -> str | None:
        old = self._values.get(key)
        if verb == "delete":
            return self._values.pop(key, None)
        if verb == "compare" and (old or "") != expected:
            return expected if old is None else old
        self._values[key] = str(int(old or 0) + int(value)) if verb == "add" else value
        if event := self._awaited.pop(key, None):
            event.set()
        return self._values[key]


class JobStore(Store):
    """For any thread. `on_value` sees each value, which is how gloo's addresses are learnt."""

    def __init__(
        self,
        first: channels.Channel,
        call: Callable[[], channels.Channel],
        on_value: Callable[[bytes], None],
        seconds: float,
    ) -> None:
        super().__init__()
        self._idle, self._call, self._on_value, self._seconds = [first], call, on_value, seconds

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def clone(self) -> Store:
        return self

    def has_extended_api(self) -> bool:
        return True

    def set(self, key: str, value: str | bytes) -> None:
        self._on_value(_bytes(value))
        self._ask("set", key, _text(value))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str], timeout: timedelta | None = None) -> list[bytes]:
        seconds = timeout.total_seconds() if timeout else self._seconds
        if (texts := self._ask("get", keys, seconds)) is None:
            raise dist.DistStoreError(f"no worker set {keys[0]} in time")
        values = [text.encode(_ENCODING) for text in texts]
        for value in values:
            self._on_value(value)
        return values

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self.multi_get(keys, timeout)

    def check(self, keys: list[str]) -> bool:
        return _DUMP_SIGNAL not in keys and self._ask("get", keys, 0) is not None

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, str(value)))

    def compare_set(self, key: str, expected_value: str, desired_value: str) -> bytes:
        text: str = self._ask("compare", key, _text(desired_value), _text(expected_value))
        return text.encode(_ENCODING)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete", key) is not None

    def _ask(self, *request: object) -> Any:
        channel = None
        try:
            with contextlib.suppress(IndexError):
                channel = self._idle.pop()
            channel = channel or self._call()
            channel.send(request)
            answer = channel.receive()
        except BaseException as error:
            if channel:
                channel.close()
            if isinstance(error, OSError):
                raise dist.DistNetworkError(f"the first worker's store is gone: {error}") from None
            raise
        self._idle.append(channel)
        return answer


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


def _text(value: str | bytes) -> str:
    return _bytes(value).decode(_ENCODING)
