"""Forming one generation's connections, and leaving them without blocking."""

import contextlib
import functools
import hmac
import ipaddress
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

import torch
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from nvl.trainer import sockets
from nvl.trainer.errors import GenerationBroken, TrainerError
from nvl.trainer.meeting import channels
from nvl.trainer.meeting.group import Control, Group, SideControl, communicating
from nvl.trainer.meeting.keepalives import KeepAlives
from nvl.trainer.meeting.layout import Layout, Span
from nvl.trainer.meeting.store import JobStore, StoreServer
from nvl.trainer.membership import Membership
from nvl.trainer.transport import Transport

T = TypeVar("T")

_POLL_SECONDS, _CONNECT_SECONDS = 0.005, 10
#: One worker may take any time over its last work, while the others wait for its vote.
_SIDE_TIMEOUT = timedelta(days=7)


class Mesh:
    def __init__(
        self, layout: Layout, me: int, transport: Transport, membership: Membership | None
    ) -> None:
        """Without a membership, torch.distributed's own variables say where to meet."""
        self.layout, self.me, self.size = layout, me, len(layout.workers)
        self.transport, self.membership = transport, membership
        self.control = Control(transport, me, self.size)
        self.store: Store = HashStore()
        self.world = Group(self.transport, 0, 1)
        #: The workers of this one's replica.
        self.peers = self.world
        #: Those that this worker is in, in an order that all agree on.
        self.lanes: list[tuple[Span, Group]] = []
        #: This worker's address, on the way to the first. It is empty for one that is alone.
        self.host = ""
        self._keepalives: KeepAlives | None = None
        self._is_formed = False
        self._threads: list[threading.Thread] = []
        self._closing = contextlib.ExitStack()

    def form(self, seconds: float) -> None:
        if self.size > 1:
            self.in_thread(lambda: self._form(timedelta(seconds=seconds)))
        self._is_formed = True

    def form_groups(self) -> None:
        """Connect `world`, `peers` and `lanes`."""
        if self.size > 1:
            self.in_thread(self._form_groups)

    def side_control(self, *, is_apart: bool) -> SideControl:
        """Unless it is apart, it takes the place of `control`."""
        transport = self.transport
        if is_apart and self.size > 1:
            self.in_thread(
                lambda: transport.open_control(self.store, self.host, self.me, self.size)
            )
        for backend in transport.controls[-1:]:
            backend.set_timeout(_SIDE_TIMEOUT)
        return SideControl(transport, self.me, self.size, len(transport.controls) - 1)

    def serve(self, name: str, serve: Callable[[channels.Channel], None]) -> None:
        """Answer the other workers' `call`."""
        server = channels.Server(sockets.listen(self.host, 0), self.transport.key, serve)
        self._closing.callback(server.close)
        self.transport.servers.add(server.address)
        self.store.set(f"{name}/{self.me}", json.dumps(server.address))

    def call(self, name: str, worker: int) -> channels.Channel:
        host, port = json.loads(self.store.get(f"{name}/{worker}"))
        self.transport.servers.add((host, port))
        return self._call((host, port))

    def lost_nodes(self) -> list[str]:
        return self._keepalives.lost_nodes() if self._is_formed and self._keepalives else []

    def start(self, task: Callable[[], T]) -> Future[T]:
        """Begin a task that may block for ever. Severing the transport abandons its thread."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                if self.transport.device.type == "cuda":
                    torch.cuda.set_device(self.transport.device)
                with communicating():
                    outcome.set_result(task())
            except BaseException as error:
                # The frames of a traceback would keep torch's groups and their threads alive.
                if isinstance(error, GenerationBroken | TrainerError):
                    error.__context__ = error.__traceback__ = None
                outcome.set_exception(error)

        thread = threading.Thread(target=attempt, name="nvl-blocking", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return outcome

    def finish(self, outcome: Future[T], meanwhile: Callable[[], None] = lambda: None) -> T:
        while not wait([outcome], _POLL_SECONDS).done:
            self.transport.check()
            meanwhile()
        return outcome.result()

    def in_thread(self, task: Callable[[], T]) -> T:
        return self.finish(self.start(task))

    def wait_for_all_to_leave(self, seconds: float) -> None:
        """Waits until all have called this. A closed socket would fail their last collective."""
        deadline = time.monotonic() + seconds

        def await_all() -> None:
            gone = self.store.add("gone", 1)
            while gone < self.size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                gone = self.store.add("gone", 0)

        wait([self.start(await_all)], seconds)

    def close(self) -> threading.Thread:
        """Returns the thread that cleans up, which a collective that is stuck can delay."""

        def clean_up() -> None:
            self._closing.close()
            for thread in self._threads:
                thread.join()
            self._closing.close()
            self.transport.release()
            self.store = HashStore()

        self.transport.sever()
        thread = threading.Thread(target=clean_up, name="nvl-cleanup", daemon=True)
        thread.start()
        return thread

    def _form(self, patience: timedelta) -> None:
        size, membership = self.size, self.membership
        if membership:
            self.host, master = sockets.route_to(membership.master_addr, membership.master_port)
            store = self.store = self._open_store(membership, master)
            self._keepalives = KeepAlives(self.host, store, self.me)
            self._closing.callback(self._keepalives.close)
        else:
            shared, _, _ = next(rendezvous("env://", timeout=patience))
            master, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self.host, _ = sockets.route_to(master, port)
            # Torchrun's store outlives its workers, and a script may train more than once.
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            prefix = f"nvl/{restarts}/{shared.add(f'nvl/{restarts}/runs/{self.me}', 1)}"
            store = self.store = PrefixStore(prefix, shared)
            self.transport.key = store.compare_set("key", "", secrets.token_hex(32))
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
            self._keepalives.connect(store, self.layout, self.me)
        self.transport.open_control(store, self.host, self.me, size)

    def _form_groups(self) -> None:
        groups: dict[tuple[int, ...], Group] = {}

        def group(workers: tuple[int, ...], name: str) -> Group:
            if workers not in groups:
                self.transport.check()
                rank = workers.index(self.me)
                if len(workers) > 1:
                    self.transport.connect(PrefixStore(name, self.store), rank, len(workers))
                groups[workers] = Group(self.transport, rank, len(workers))
            return groups[workers]

        self.world = group(tuple(range(self.size)), "world")
        peers = self.layout.replica_of(self.me).workers
        self.peers = group(peers, f"replica/{peers[0]}")
        self.lanes = [
            (lane.span, group(lane.workers, f"lane/{index}"))
            for index, lane in enumerate(self.layout.lanes())
            if self.me in lane.workers
        ]

    def _open_store(self, membership: Membership, master: str) -> Store:
        transport, address = self.transport, (master, membership.master_port)
        # Another generation that finds this port does not have its key.
        subject = f"{membership.job_id}/{membership.generation}".encode()
        transport.key = hmac.digest(os.environb.get(b"NVL_SECRET", b""), subject, "sha256")
        transport.servers.add(address)
        if self.me == 0:
            listener = _listen(membership.master_addr, membership.master_port)
            self._closing.callback(StoreServer(listener, transport.key).close)
        pause = _POLL_SECONDS / 2
        while True:
            try:
                first = self._call(address)
                break
            except OSError:
                time.sleep(pause := min(pause * 1.1, 0.05))
        store = JobStore(
            first,
            functools.partial(self._call, address),
            lambda value: transport.servers.update(sockets.addresses_in(value)),
            transport.timeout.total_seconds(),
        )
        self._closing.callback(store.close)
        return store

    def _call(self, address: sockets.Address) -> channels.Channel:
        """A connection that is made after the severing must not be used."""
        self.transport.check()
        connection = socket.create_connection(address, _CONNECT_SECONDS)
        if self.transport.is_severed:
            connection.close()
        return channels.Channel(connection, self.transport.key, is_caller=True)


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
