"""Asking NCCL's RAS subsystem which of a job's processes are lost or behind.

This reads the text report, which NCCL has had since 2.24. The JSON one came only with 2.28.
"""

import ipaddress
import re
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any

MAX_ANSWER_BYTES = 4 << 20
MAX_TEXT_BYTES = 8 << 10
MAX_ODD_RANKS = 256

_PID = r"(?P<pid>\d{1,9})"
_NODE = r"(?P<address>[0-9a-f.:]{2,45})"
_PROCESS_TOTAL = re.compile(r"\(total\)\n(?: *\d+ ){1,3}? *(\d{1,9}) +\d+\n")
_LOST = re.compile(rf"^  Process {_PID} on node {_NODE} managing ", re.MULTILINE)
_MISMATCH = re.compile(r"^  Communicator ranks have different \w+ operation counts\n", re.MULTILINE)
_COUNT = re.compile(
    r"  (?:(\d{1,9}) ranks have|Rank \d+ has) (?:launched up to operation (\d{1,20})|not launched)"
)
_MEMBER = re.compile(rf" managed by process {_PID} on node {_NODE}$")


def read(environment: Mapping[str, str], seconds: float) -> dict[str, Any] | None:
    """The fields of NcclReport, or None where nothing listens."""
    if environment.get("NCCL_RAS_ENABLE") == "0":
        return None
    deadline = time.monotonic() + seconds
    for address in loopback_addresses(environment):
        try:
            answer = _ask(address, deadline)
        except TimeoutError:
            raise OSError("NCCL's RAS socket did not answer in time") from None
        if answer is not None:
            return _report(answer)
    return None


def loopback_addresses(environment: Mapping[str, str]) -> list[tuple[str, int]]:
    """Where RAS may listen. The setting is a user's, so no name in it is looked up."""
    host, _, port = environment.get("NCCL_RAS_ADDR", "localhost:28028").rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise OSError("NCCL_RAS_ADDR does not end in a port")
    if host == "localhost":
        return [("127.0.0.1", int(port)), ("::1", int(port))]
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        address = None
    if address and address.is_unspecified:
        return [("127.0.0.1" if address.version == 4 else "::1", int(port))]
    if address and address.is_loopback:
        return [(str(address), int(port))]
    raise OSError("NCCL_RAS_ADDR is not a loopback address, so NCCL's report was not read")


def _ask(address: tuple[str, int], deadline: float) -> bytes | None:
    seconds = max(deadline - time.monotonic(), 0.001)
    try:
        connection = socket.create_connection(address, seconds)
    except TimeoutError:
        raise
    except OSError:
        return None
    with connection:
        # RAS waits this long for silent peers before it reports them. Zero would mean forever.
        connection.sendall(b"TIMEOUT %d\nVERBOSE STATUS\n" % max(1, seconds // 2))
        answer = bytearray()
        while (seconds := deadline - time.monotonic()) > 0:
            connection.settimeout(seconds)
            if not (chunk := connection.recv(1 << 16)):
                return bytes(answer)
            answer += chunk
            if len(answer) > MAX_ANSWER_BYTES:
                raise OSError(f"NCCL's RAS report is larger than {MAX_ANSWER_BYTES >> 20} MiB")
    raise TimeoutError


def _report(answer: bytes) -> dict[str, Any]:
    # The text is bound for a terminal, and any user can listen on the port.
    text = re.sub(rb"[^\n -~]", b"?", answer).decode().removeprefix("OK\n")
    total = _PROCESS_TOTAL.search(text)
    if not (text.startswith("NCCL version ") and total and "\nWarnings\n" in text):
        raise OSError("the answer on NCCL's RAS socket is not a whole report")
    lost = [found.group("address", "pid") for found in _LOST.finditer(text)]
    if 2 * len(lost) > int(total[1]):
        # The process that answered is the one that is cut off, or the rest have exited.
        lost = []
    odd = dict.fromkeys(lost, True)
    for mismatch in _MISMATCH.split(text)[1:]:
        for member in _behind(mismatch):
            odd.setdefault(member.group("address", "pid"), False)
    if len(text) > MAX_TEXT_BYTES:
        text = text[: MAX_TEXT_BYTES - 6].rpartition("\n")[0] + "\n[...]"
    return {
        "text": text.rstrip(),
        "odd_ranks": [
            {"address": address, "pid": int(pid), "is_unresponsive": is_lost}
            for (address, pid), is_lost in list(odd.items())[:MAX_ODD_RANKS]
        ],
    }


def _behind(mismatch: str) -> Iterator[re.Match[str]]:
    """The ranks with the lowest count in one communicator, if they are a minority."""
    sizes: dict[int, int] = {}
    members = []
    launched = None
    for line in mismatch.partition("\n\n")[0].splitlines():
        if count := _COUNT.match(line):
            launched = int(count[2] or 0)
            sizes[launched] = int(count[1] or 1)
        if member := _MEMBER.search(line):
            members.append((launched, member))
    lowest = min(sizes, default=0)
    if 2 * sizes.get(lowest, 0) < sum(sizes.values()):
        yield from (member for launched, member in members if launched == lowest)
