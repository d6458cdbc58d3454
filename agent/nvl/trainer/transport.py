"""Connecting over gloo or NCCL in a way that lets a blocked collective be aborted.

Groups are built directly. Those of `init_process_group` are global to the process, so one that is
stuck would stand in the way of its successor.

Votes always go over gloo, on which a collective that completes has its true result.
"""

import json
import os
import threading
import time
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from nvl.trainer import signals, sockets
from nvl.trainer.errors import GenerationBroken

#: Counted from when all have arrived. It bounds the life of a thread that a failure leaves blocked.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_LOOK_UP = timedelta(milliseconds=50)
_STREAM_POLL_SECONDS = 0.0001
_one_device_at_a_time = threading.Lock()


class Transport(ABC):
    """One generation's connections. Only `sever` may be called from the watching thread."""

    def __init__(self, device: torch.device, timeout_seconds: float) -> None:
        self.device = device
        self.is_severed = False
        #: The listeners whose connections are this generation's.
        self.servers: set[sockets.Address] = set()
        #: These two are the only references to torch's groups, whose destructors can block.
        self.backends: list[Any] = []
        self.control: Any = None
        self._endpoint: Any = None
        self._timeout = timedelta(seconds=timeout_seconds)
        self._waited_seconds = 0.0
        self._aborting: threading.Thread | None = None
        self._lock = threading.RLock()

    @abstractmethod
    def open_backend(self, store: Store, rank: int, size: int) -> Any:
        """Returns once it is connected, which may be never."""

    @abstractmethod
    def abort_backends(self, backends: list[Any]) -> None:
        """May block."""

    @abstractmethod
    def wait(self, work: dist.Work) -> None:
        """Later operations see the result, which is invalid if any worker has aborted."""

    def enter(self, store: Store, host: str, me: int, size: int) -> None:
        """Connect `control`, once every worker has arrived."""
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        with _one_device_at_a_time:
            before = sockets.listeners()
            self._endpoint = dist.ProcessGroupGloo.create_device(
                hostname="" if interface else host, interface=interface, lazy_init=False
            )
            opened = sockets.listeners() - before
        # If the script opened one meanwhile, guess at neither. `poll` does not depend on it.
        store.set(f"gloo/{me}", json.dumps(list(opened) if len(opened) == 1 else []))
        for listed in store.multi_get([f"gloo/{worker}" for worker in range(size)]):
            self.servers.update((host, port) for host, port in json.loads(listed))
        self.control = self._open_gloo(PrefixStore("control", store), me, size)

    def connect(self, store: Store, rank: int, size: int) -> None:
        """NCCL cannot be aborted while it connects, so until then `abort` does not see it."""
        backend = self.open_backend(store, rank, size)
        with self._lock:
            if not self._aborting:
                self.backends.append(backend)
                return
        self.abort_backends([backend])
        self.check()

    def poll(self, work: dist.Work) -> None:
        """Wait for a collective of gloo's."""
        began = time.perf_counter()
        # Gloo can miss a socket that closes in the middle of a message, and wait out its timeout.
        while not work.is_completed():
            try:
                work.wait(_LOOK_UP)
            except RuntimeError:
                self.check()
        work.wait()
        self._waited_seconds += time.perf_counter() - began

    def settle(self) -> None:
        """Returns only if everything waited for so far has ended, and this worker aborted none."""
        self.check()

    def check(self) -> None:
        if self.is_severed or self._aborting:
            raise GenerationBroken("the members changed")
        if signals.is_termination_overdue():
            raise GenerationBroken("this worker got SIGTERM")

    def take_waited_seconds(self) -> float:
        seconds, self._waited_seconds = self._waited_seconds, 0.0
        return seconds

    def abort(self) -> None:
        """Free the device of this generation's collectives, without waiting for that."""
        with self._lock:
            if not self._aborting:
                self._aborting = threading.Thread(
                    target=self.abort_backends, args=[self.backends], name="nvl-abort", daemon=True
                )
                self._aborting.start()

    def sever(self) -> None:
        """Acts once: later, these ports may be another generation's."""
        with self._lock:
            if not self.is_severed:
                self.is_severed = True
                sockets.sever(self.servers)
                self.abort()

    def release(self) -> None:
        """May block for as long as a collective's timeout."""
        if self._aborting:
            self._aborting.join()
        self.backends.clear()
        self.control = self._endpoint = None

    def _open_gloo(self, store: Store, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [self._endpoint], _CONNECT_TIMEOUT
        backend = gloo(store, rank, size, options)
        backend.set_timeout(self._timeout)
        return backend


class Gloo(Transport):
    def open_backend(self, store: Store, rank: int, size: int) -> Any:
        return self._open_gloo(store, rank, size)

    def abort_backends(self, backends: list[Any]) -> None:
        """They hold up no device, and end when their sockets are shut."""

    def wait(self, work: dist.Work) -> None:
        self.poll(work)


class Nccl(Transport):
    """A wait only orders streams. An abort ends kernels, and their peers may see no error."""

    def __init__(self, device: torch.device, timeout_seconds: float) -> None:
        super().__init__(device, timeout_seconds)
        self._waits: list[tuple[torch.Event, torch.Event]] = []
        # Torch's watchdog then aborts a failed communicator, and leaves the process alive.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        # Otherwise a first collective connects, and blocks the script's own thread to do so.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        # Gradients are summed while split layers communicate, which could otherwise deadlock.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

    def open_backend(self, store: Store, rank: int, size: int) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 1
        options._timeout = self._timeout
        backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        backend.eager_connect_single_device(self.device)
        return backend

    def abort_backends(self, backends: list[Any]) -> None:
        if backends:
            # Aborted one at a time, communicators can wait on each other.
            backends[-1]._group_start()
            for backend in reversed(backends):
                backend.abort()
            backends[-1]._group_end()

    def wait(self, work: dist.Work) -> None:
        before, after = (torch.Event(self.device, enable_timing=True) for _ in range(2))
        before.record()
        work.wait()
        after.record()
        self._waits.append((before, after))

    def settle(self) -> None:
        # Python handles no signal during `synchronize`.
        while not torch.cuda.current_stream(self.device).query():
            self.check()
            time.sleep(_STREAM_POLL_SECONDS)
        self.check()
        for backend in self.backends:
            if (error := backend.get_error().name) != "SUCCESS":
                raise GenerationBroken(f"NCCL reports {error}")
        self._waited_seconds += sum(start.elapsed_time(end) for start, end in self._waits) / 1e3
        self._waits.clear()
