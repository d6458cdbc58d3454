"""Connecting over gloo or NCCL in a way that lets a blocked collective be aborted.

The library's own groups are built directly. Those of `init_process_group` are global to the
process, so one that is stuck would stand in the way of its successor.

Votes always go over gloo, on which a collective that completes has its true result.
"""

import contextlib
import hmac
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.distributed_c10d import _world

from nvl.trainer import signals, sockets
from nvl.trainer.errors import GenerationBroken, TrainerError

#: Counted from when all have arrived. It bounds the life of a thread that a failure leaves blocked.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_LOOK_UP = timedelta(milliseconds=50)
_STREAM_POLL_SECONDS = 0.0001


class Transport(ABC):
    """One generation's connections. Only `sever` may be called from the watching thread."""

    #: For `init_process_group`.
    backend_name: ClassVar[str] = "gloo"

    def __init__(self, device: torch.device, timeout_seconds: float) -> None:
        self.device, self.timeout = device, timedelta(seconds=timeout_seconds)
        #: What the generation's workers alone know. It is empty for a worker that is alone.
        self.key = b""
        #: Torch's default group, and all that the script makes from it, are this generation's.
        self.has_default_group = False
        self.is_severed = False
        #: The listeners whose connections are this generation's.
        self.servers: set[sockets.Address] = set()
        #: These are the last references to torch's groups, whose destructors can block.
        self.backends: list[Any] = []
        self.controls: list[Any] = []
        self._script_groups: list[Any] = []
        self._endpoint: Any = None
        self._waited_seconds = 0.0
        self._aborting: threading.Thread | None = None
        self._lock = threading.RLock()

    @property
    def is_broken(self) -> bool:
        return self.is_severed or self._aborting is not None

    @abstractmethod
    def open_backend(self, store: Store, rank: int, size: int) -> Any:
        """Returns once it is connected, which may be never."""

    @abstractmethod
    def abort_backends(self, backends: list[Any]) -> None:
        """May block."""

    @abstractmethod
    def wait(self, work: dist.Work) -> None:
        """Later operations see the result, which is invalid if any worker has aborted."""

    def open_control(self, store: Store, host: str, me: int, size: int) -> None:
        """Add to `controls`, once every worker has arrived."""
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        self._endpoint = self._endpoint or dist.ProcessGroupGloo.create_device(
            hostname="" if interface else host, interface=interface, lazy_init=False
        )
        name = f"control/{len(self.controls)}"
        self.controls.append(self._open_gloo(PrefixStore(name, store), me, size))

    def check_members(self, gloo: Any) -> None:
        """Gloo takes whoever connects first for the peer that it expects, so each gives proof."""
        me, size = gloo.rank(), gloo.size()
        if not self.key or size == 1:
            return

        def proofs(pairs: Iterable[tuple[int, int]]) -> torch.Tensor:
            signed = (hmac.digest(self.key, b"%d to %d" % pair, "sha256") for pair in pairs)
            return torch.frombuffer(bytearray().join(signed), dtype=torch.uint8)

        sent = proofs((me, peer) for peer in range(size))
        self.poll(gloo.alltoall_base(received := torch.empty_like(sent), sent, [], []))
        if not torch.equal(received, proofs((peer, me) for peer in range(size))):
            raise TrainerError("something that is no worker of this job has connected to its group")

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
        # Gloo can miss a socket that closes in the middle of a message, and wait out its timeout.
        while not work.is_completed():
            try:
                work.wait(_LOOK_UP)
            except RuntimeError:
                self.check()
        work.wait()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Around a wait that holds up training."""
        began = time.perf_counter()
        yield
        self._waited_seconds += time.perf_counter() - began

    def settle(self) -> None:
        """Returns only if everything waited for so far has ended, and this worker aborted none."""
        self.check()

    def check_device(self) -> None:  # noqa: B027
        """Call after an abort. Raises `RuntimeError` if the device is of no more use."""

    def check(self) -> None:
        if self.is_broken:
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
                doomed = [*self.backends, *self.script_backends(self.device)]
                self._aborting = threading.Thread(
                    target=self.abort_backends, args=[doomed], name="nvl-abort", daemon=True
                )
                self._aborting.start()

    def await_abort(self) -> None:
        if self._aborting:
            self._aborting.join()

    def script_backends(self, device: torch.device) -> list[Any]:
        """Of the default group and those made from it, oldest first. They last to `release`."""
        groups = [*_world.pg_map] if self.has_default_group else []
        self._script_groups += [group for group in groups if group not in self._script_groups]
        return [
            g._get_backend(device) for g in groups if torch.device(device.type) in g._device_types
        ]

    def sever(self) -> None:
        """Acts once: later, these ports may be another generation's."""
        with self._lock:
            if not self.is_severed:
                self.is_severed = True
                sockets.sever(self.servers)
                self.abort()

    def release(self) -> None:
        """May block for as long as a collective's timeout."""
        self.await_abort()
        for groups in (self.backends, self.controls, self._script_groups):
            groups.clear()
        self._endpoint = None

    def _open_gloo(self, store: Store, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [self._endpoint], _CONNECT_TIMEOUT
        backend = gloo(store, rank, size, options)
        self.check_members(backend)
        backend.set_timeout(self.timeout)
        return backend


class Gloo(Transport):
    def open_backend(self, store: Store, rank: int, size: int) -> Any:
        return self._open_gloo(store, rank, size)

    def abort_backends(self, backends: list[Any]) -> None:
        """They hold up no device, and end when their sockets are shut."""

    def wait(self, work: dist.Work) -> None:
        with self.timing():
            self.poll(work)


class Nccl(Transport):
    """A wait only orders streams. An abort ends kernels, and their peers may see no error."""

    # Torch's checkpointing in the background needs gloo too.
    backend_name = "cpu:gloo,cuda:nccl"

    def __init__(self, device: torch.device, timeout_seconds: float) -> None:
        super().__init__(device, timeout_seconds)
        self._waits: list[tuple[torch.Event, torch.Event]] = []
        # Torch's watchdog then aborts a failed communicator, and leaves the process alive.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        # Otherwise it ends the process at a CUDA error, and sleeps for a minute before an abort.
        os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250")
        # Otherwise a first collective connects, and blocks the script's own thread to do so.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        # Gradients are summed while split layers communicate, which could otherwise deadlock.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

    def open_backend(self, store: Store, rank: int, size: int) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 1
        options._timeout = self.timeout
        backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        backend.eager_connect_single_device(self.device)
        return backend

    def abort_backends(self, backends: list[Any]) -> None:
        """All at once, since an abort waits for kernels that may be queued behind another's.

        NCCL's grouping cannot do that: it is by thread, and torch aborts each in a new one.
        """

        def abort(backend: Any) -> None:
            # A spoilt CUDA context fails here too. The worker finds that out when it next uses it.
            with contextlib.suppress(RuntimeError):
                backend.abort()

        threads = [
            threading.Thread(target=abort, args=[each], name="nvl-abort", daemon=True)
            for each in _of_nccl(backends)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def wait(self, work: dist.Work) -> None:
        before, after = (torch.Event(self.device, enable_timing=True) for _ in range(2))
        before.record()
        work.wait()
        after.record()
        self._waits.append((before, after))

    def check_device(self) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    def settle(self) -> None:
        # Python handles no signal during `synchronize`.
        while not torch.cuda.current_stream(self.device).query():
            self.check()
            time.sleep(_STREAM_POLL_SECONDS)
        self.check()
        for backend in _of_nccl([*self.backends, *self.script_backends(self.device)]):
            if (error := backend.get_error().name) != "SUCCESS":
                raise GenerationBroken(f"NCCL reports {error}")
        self._waited_seconds += sum(start.elapsed_time(end) for start, end in self._waits) / 1e3
        self._waits.clear()


def _of_nccl(backends: list[Any]) -> list[Any]:
    return [backend for backend in backends if backend.name() == "nccl"]


def default_for(device: torch.device) -> type[Transport]:
    return Nccl if device.type == "cuda" else Gloo
