"""What torch's NCCL backend asks of the library, as far as that can be shown without a GPU."""

import socket
import threading
from types import SimpleNamespace
from unittest import mock

import torch
from torch._C._distributed_c10d import PrefixStore

from nvl.trainer import sockets
from nvl.trainer.meeting.channels import Channel
from nvl.trainer.meeting.store import JobStore, StoreServer
from nvl.trainer.transport import Nccl


@mock.patch.dict("os.environ")
def test_no_abort_waits_for_another_to_end():
    """Each one's kernels are queued behind the others', so none ends until all have begun."""
    begun, ended = threading.Barrier(3, timeout=30), []
    backend = SimpleNamespace(name=lambda: "nccl", abort=lambda: ended.append(begun.wait()))
    Nccl(torch.device("cuda", 0), 1).abort_backends([backend] * 3)
    assert sorted(ended) == [0, 1, 2]


def test_the_store_gives_many_keys_at_once_and_passes_on_no_signal_to_dump():
    listener = sockets.listen("127.0.0.1", 0)
    server = StoreServer(listener, b"key")
    connection = socket.create_connection(listener.getsockname())
    store = JobStore(Channel(connection, b"key", is_caller=True), None, lambda _: None, 30)
    try:
        # A group of over 128 workers has several roots, each with an id.
        group, ids = PrefixStore("group", store), {"0": bytes(range(128)), "1": b"\xff" * 128}
        for key, value in ids.items():
            group.set(key, value)
        assert group.multi_get([*ids]) == [*ids.values()]
        store.set("exception_dump", b"\0" * 4)
        assert (group.check(["0"]), store.check(["exception_dump"])) == (True, False)
    finally:
        store.close()
        server.close()
