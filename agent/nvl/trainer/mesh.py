"""Forming one generation's process groups, and leaving them without blocking."""

import contextlib
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

import torch
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from nvl.trainer import sockets
from nvl.trainer.errors import GenerationBroken, TrainerError
from nvl.trainer.group import Control, Group, communicating
from nvl.trainer.keepalives import KeepAlives
from nvl.trainer.layout import Layout, Span
from nvl.trainer.membership import Membership
from nvl.trainer.transport import Transport

T = TypeVar("T")

_POLL_SECONDS = 0.005
_STORE_TIMEOUT = timedelta(seconds=60)


class Mesh:
    def __init__(self, layout: Layout, me: int, transport: Transport) -> None:
        self.layout, self.me, self.transport = layout, me, transport
        self.control = Control(transport, me, len(layout.workers))
        self.world = Group(self.transport, 0, 1)
        #: The workers of this one's replica.
        self.peers = self.world
        #: Those that this worker is in, in an order that all agree on.
        self.lanes: list[tuple[Span, Group]] = []
        self._store: Store | None = None
        self._keepalives: KeepAlives | None = None
        self._is_formed = False
        self._threads: list[threading.Thread] = []

    def form(self, membership: Membership | None, seconds: float) -> None:
        """Without a membership, torch.distributed's own variables say where to meet."""
        if len(self.layout.workers) > 1:
            self.in_thread(lambda: self._form(membership, timedelta(seconds=seconds)))
        self._is_formed = True

    def lost_nodes(self) -> list[str]:
        return self._keepalives.lost_nodes() if self._is_formed and self._keepalives else []

    def in_thread(self, task: Callable[[], T]) -> T:
        """Run a task that may block for ever. Severing the transport abandons its thread."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                if self.transport.device.type == "cuda":
                    torch.cuda.set_device(self.transport.device)
                with communicating():
                    outcome.set_result(task())
            except BaseException as error:
                # The frames of a traceback would keep torch's store and its thread alive.
                if isinstance(error, GenerationBroken | TrainerError):
                    error.__context__ = error.__traceback__ = None
                outcome.set_exception(error)

        self._threads.append(threading.Thread(target=attempt, name="nvl-blocking", daemon=True))
        self._threads[-1].start()
        while not wait([outcome], _POLL_SECONDS).done:
            self.transport.check()
        return outcome.result()

    def wait_for_all_to_leave(self, seconds: float) -> None:
        """Waits until all have called this. A closed socket would fail their last collective."""
        size, deadline = len(self.layout.workers), time.monotonic() + seconds

        def await_all() -> None:
            assert self._store
            gone = self._store.add("gone", 1)
            while gone < size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                gone = self._store.add("gone", 0)

        if self._store:
            self._threads.append(threading.Thread(target=_quietly, args=[await_all], daemon=True))
            self._threads[-1].start()
            self._threads[-1].join(seconds)

    def close(self) -> threading.Thread:
        """Returns the thread that cleans up, which a collective that is stuck can delay."""

        def clean_up() -> None:
            for thread in self._threads:
                thread.join()
            if self._keepalives:
                self._keepalives.close()
            self.transport.release()
            self._store = None

        self.transport.sever()
        thread = threading.Thread(target=clean_up, name="nvl-cleanup", daemon=True)
        thread.start()
        return thread

    def _form(self, membership: Membership | None, patience: timedelta) -> None:
        layout, size = self.layout, len(self.layout.workers)
        if membership:
            host, master = sockets.route_to(membership.master_addr, membership.master_port)
            self.transport.servers.add((master, membership.master_port))
            shared = self._open_store(membership, master)
            # Another generation that finds this port sees none of these keys.
            prefix = f"nvl/{os.environ.get('NVL_JOB')}/{membership.generation}"
        else:
            shared, _, _ = next(rendezvous("env://", timeout=patience))
            host, _ = sockets.route_to(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            # Torchrun's store outlives its workers, and a script may train more than once.
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            prefix = f"nvl/{restarts}/{shared.add(f'nvl/{restarts}/runs/{self.me}', 1)}"
        store = self._store = PrefixStore(prefix, shared)
        self.transport.check()
        if membership:
            self._keepalives = KeepAlives(host, store, self.me)
        if (agreed := int(store.compare_set("size", "", str(size)))) != size:
            raise TrainerError(
                f"this worker counts {size} workers in its job, and another counts {agreed}; "
                "PET_NPROC_PER_NODE must be the same on all nodes"
            )
        kind = self.transport.device.type
        store.add(f"on/{kind}", 1)
        if store.add("arrived", 1) == size:
            store.set("complete", "")
        store.wait(["complete"], patience)
        if (alike := store.add(f"on/{kind}", 0)) < size:
            raise TrainerError(f"this worker's device is {kind}, but only {alike} of {size} are so")
        if self._keepalives:
            self._keepalives.connect(store, layout, self.me)
        self.transport.enter(store, host, self.me, size)

        groups: dict[tuple[int, ...], Group] = {}

        def group(workers: tuple[int, ...], name: str) -> Group:
            if workers not in groups:
                self.transport.check()
                rank = workers.index(self.me)
                if len(workers) > 1:
                    self.transport.connect(PrefixStore(name, store), rank, len(workers))
                groups[workers] = Group(self.transport, rank, len(workers))
            return groups[workers]

        self.world = group(tuple(range(size)), "world")
        peers = layout.replica_of(self.me).workers
        self.peers = group(peers, f"replica/{peers[0]}")
        self.lanes = [
            (lane.span, group(lane.workers, f"lane/{index}"))
            for index, lane in enumerate(layout.lanes())
            if self.me in lane.workers
        ]

    def _open_store(self, membership: Membership, master: str) -> Store:
        port = membership.master_port
        if self.me == 0:
            return TCPStore(
                master,
                port,
                is_master=True,
                timeout=_STORE_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=_listen(membership.master_addr, port).detach(),
            )
        # Torch's client would back off for half a second or more, and cannot be stopped.
        pause = _POLL_SECONDS / 2
        while True:
            self.transport.check()
            try:
                socket.create_connection((master, port), timeout=1).close()
            except OSError:
                time.sleep(pause := min(pause * 1.1, 0.05))
            else:
                return TCPStore(master, port, timeout=_STORE_TIMEOUT)


def warm_up() -> None:
    """A process's first store looks up a host name, which can take seconds."""
    with contextlib.suppress(GenerationBroken, TrainerError), communicating():
        listener = _listen("127.0.0.1", 0)
        port = listener.getsockname()[1]
        TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        ).set("warm", "")


def _quietly(task: Callable[[], None]) -> None:
    with contextlib.suppress(GenerationBroken), communicating():
        task()


def _listen(host: str, port: int) -> socket.socket:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        # On its own node, a name often stands for loopback, which no other node could reach.
        host = "127.0.0.1" if host == "localhost" else ""
    try:
        return sockets.listen(host, port)
    except OSError as error:
        raise TrainerError(f"cannot listen on the job's master port: {error.strerror}") from None
