"""perftest's `ib_write_bw`, over each rail of a pair in turn, in both directions.

Rank 0 judges for both nodes. When one end meets a fault, the other merely loses its peer, and
must not be the first to end the trial, as a broken check.
"""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nvl.agent.checks import tool, trial
from nvl.agent.checks.peer import RETRY_SECONDS, Peer, meet
from nvl.agent.checks.verdicts import CheckBroken, NodeFailed

_FLAGS = ("-s", "1048576", "-q", "4", "-D", "4", "-F", "--report_gbits")
_TABLE = re.compile(r"BW average\[Gb/sec\].*\n((?s:.*))")
_ROW = re.compile(r"^ *\d+\s+\d+\s+\d+\.\d+\s+(\d+\.\d+)\s+\d+\.\d+", re.MULTILINE)
#: The completion status for writes that were sent again and again, and never acknowledged.
_RETRIES_EXCEEDED = r"Failed status( 12|-.*\(12\)):"
_NOT_LISTENING = "Couldn't connect to"


class _Port(NamedTuple):
    name: str
    device: str
    number: int
    is_active: bool


def check(
    program: str, extra: Sequence[str], devices: Sequence[str], sysfs: Path, wait_seconds: float
) -> str:
    if trial.size() != 2:
        raise CheckBroken(f"ib-write-bw needs a pair of nodes, and has {trial.size()}")
    host, tcp_port = trial.master()
    command = [tool.find(program), "-p", str(tcp_port), *_FLAGS, *extra]
    if ":" in host:
        command.append("--ipv6-addr")
    ports = _find_ports(sysfs, devices)
    peer = meet(wait_seconds)
    if trial.rank() == 0:
        return _serve(peer, command, ports, wait_seconds)
    peer.send(ports)
    while True:
        try:
            index, is_reversed = peer.receive()
        except CheckBroken:
            return "Rank 0 has the result."
        output = tool.run([*_over(command, ports[index], is_reversed), host])
        peer.send([output.status, output.text[-20_000:]])


def _find_ports(sysfs: Path, devices: Sequence[str]) -> list[_Port]:
    """In the order of their rails, since one rail's device has different names on some nodes."""
    # These bring in pydantic, which the other checks need not wait for.
    from nvl.agent.nics import rdma, roles
    from nvl.agent.nics.sysfs import SysfsFolder
    from nvl.agent.port_config import PortsConfig

    folder = SysfsFolder(sysfs)
    found = roles.find_ports(folder, PortsConfig(include=tuple(devices)))
    compute = [port for port in found if port.role is rdma.Role.COMPUTE]
    ports = []
    for port in sorted(compute, key=lambda port: (port.rail or 0, port.plane or 0)):
        # A switchdev NIC carries its traffic through a virtual function.
        used = port.functions[0] if port.stand_in and port.functions else port
        is_active = rdma.read_link(folder, port)[0] == rdma.ACTIVE
        ports.append(_Port(used.name, used.device, used.number, is_active))
    if not any(port.is_active for port in ports):
        raise CheckBroken("no scale-out RDMA port is active; see `nvl-agent probe`")
    return ports


def _over(command: Sequence[str], port: _Port, is_reversed: bool) -> list[str]:
    direction = ["--reversed"] if is_reversed else []
    return [*command, "-d", port.device, "-i", str(port.number), *direction]


def _serve(peer: Peer, command: Sequence[str], ports: Sequence[_Port], wait_seconds: float) -> str:
    theirs = [_Port(*fields) for fields in peer.receive()]
    if len(theirs) != len(ports):
        raise CheckBroken(
            f"rank 0 has {len(ports)} scale-out ports and rank 1 has {len(theirs)}, so their "
            "rails cannot be matched; choose ports with --device"
        )
    rates, lines = [], []
    for index, (ours, other) in enumerate(zip(ports, theirs, strict=True)):
        ends = f"{ours.name} of rank 0", f"{other.name} of rank 1"
        if not (ours.is_active and other.is_active):
            lines.append(f"Not tested: {ends[ours.is_active]} is down.")
            continue
        for is_reversed in (False, True):
            way = f"from {ends[not is_reversed]} to {ends[is_reversed]}"
            own = _over(command, ours, is_reversed)
            rates.append((_rate(way, *_run(peer, own, [index, is_reversed], wait_seconds)), way))
    if not rates:
        raise CheckBroken("no rail is active on both nodes")
    rate, way = min(rates)
    return "\n".join([*lines, f"The slowest writes were {way}, in Gb/s:", f"{rate:.2f}"])


def _run(
    peer: Peer, command: Sequence[str], request: object, wait_seconds: float
) -> tuple[tool.Output, tool.Output]:
    """The server's output and the client's."""
    deadline = time.monotonic() + wait_seconds
    server = tool.start(command)
    try:
        # The client gives up at once if it is early, and a probe would use up the one connection
        # that the server accepts.
        while True:
            peer.send(request)
            client = tool.Output("ib_write_bw on rank 1", *peer.receive())
            is_early = _NOT_LISTENING in client.text and server.poll() is None
            if not is_early or time.monotonic() > deadline:
                break
            time.sleep(RETRY_SECONDS)
        deadline = time.monotonic() + (2 if client.status else wait_seconds)
        while server.poll() is None and time.monotonic() < deadline:
            time.sleep(RETRY_SECONDS / 10)
    finally:
        server.kill()
    return tool.finish(server, "ib_write_bw on rank 0"), client


def _rate(way: str, server: tool.Output, client: tool.Output) -> float:
    if line := server.line_with(_RETRIES_EXCEEDED) or client.line_with(_RETRIES_EXCEEDED):
        raise NodeFailed(f"writes {way} were never acknowledged: {line}")
    if server.status > 0 and (_NOT_LISTENING in client.text or not client.status):
        raise server.no_result()
    table = _TABLE.search(client.text)
    rates = _ROW.findall(table[1]) if table else []
    if client.status or not rates or not float(rates[-1]):
        raise client.no_result()
    return float(rates[-1])
