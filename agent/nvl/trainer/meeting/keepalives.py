"""Detecting lost nodes with TCP keep-alives.

A failed collective does not say whose fault it is, and one that waits on a node without power does
not fail. So each worker keeps an idle connection to the next few nodes. The kernels answer for it:
a dead process resets it at once, a dead node misses its keep-alives, and a busy one does neither.
"""

import json
import select
import socket

from torch._C._distributed_c10d import Store

from nvl.trainer import sockets
from nvl.trainer.meeting.layout import Layout

_NEIGHBOURS = 2
_CONNECT_SECONDS = 10
#: Lost after four seconds without an answer.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: 3}


class KeepAlives:
    def __init__(self, host: str, store: Store, me: int) -> None:
        # It never accepts: connections last in its backlog.
        self._listener = sockets.listen(host, 0)
        self._connections: dict[int, tuple[socket.socket, str]] = {}
        self._poll = select.poll()
        store.set(f"post/{me}", json.dumps(self._listener.getsockname()[:2]))

    def connect(self, store: Store, layout: Layout, me: int) -> None:
        first: dict[str, int] = {}
        for index, worker in enumerate(layout.workers):
            first.setdefault(worker.node, index)
        nodes = list(first)
        here = nodes.index(layout.workers[me].node)
        for node in (nodes[here + 1 :] + nodes[:here])[:_NEIGHBOURS]:
            host, port = json.loads(store.get(f"post/{first[node]}"))
            connection = socket.create_connection((host, port), _CONNECT_SECONDS)
            self._connections[connection.fileno()] = connection, node
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEP_ALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            self._poll.register(connection, select.POLLIN)

    def lost_nodes(self) -> list[str]:
        """The nodes lost since the last call."""
        ready = [descriptor for descriptor, _ in self._poll.poll(0)]
        for descriptor in ready:
            self._poll.unregister(descriptor)
        return sorted(self._connections[descriptor][1] for descriptor in ready)

    def close(self) -> None:
        self._listener.close()
        for connection, _ in self._connections.values():
            connection.close()
