"""A tray's kernel log: records in the form of /dev/kmsg, delivered through a FIFO."""

import asyncio
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nvl.agent.kernel import xid
from nvl.sim.hardware import Hardware

_MAX_RECORD_BYTES = 1024
_KEPT_RECORDS = 200
_ESCAPED = re.compile(rb"[^ -\[\]-~]")


def log(hardware: Hardware, texts: Iterable[str]) -> list[str]:
    """Add the texts to the tray's log. Returns their records."""
    records = []
    for text in texts:
        for message in _messages(text):
            raw = xid.without_prefix(message).encode(errors="replace")[:_MAX_RECORD_BYTES]
            line = _ESCAPED.sub(lambda found: b"\\x%02x" % found[0][0], raw).decode()
            hardware.record_count += 1
            records.append(
                f"4,{hardware.record_count},{hardware.uptime_seconds * 1e6:.0f},-;{line}"
            )
            if finding := xid.parse(line):
                hardware.worst = max(hardware.worst, finding.verdict)
    hardware.records = (hardware.records + records)[-_KEPT_RECORDS:]
    return records


def _messages(text: str) -> Iterator[str]:
    """Each error is a record of its own. Other lines continue the record before them."""
    message, *lines = re.split(r"\r?\n", text.strip())
    for line in lines:
        if "Xid (" in line[:205] or xid.parse(line):
            yield message
            message = line
        else:
            message += f"\n{line}"
    yield message


def preload(fifo: Path, records: list[str]) -> None:
    """For an agent that has the FIFO open, and has yet to read it: the latest records that fit."""
    data = "".join(f"{record}\n" for record in records).encode()
    descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    try:
        room = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
        os.write(descriptor, data if len(data) <= room else data[-room:].partition(b"\n")[2])
    finally:
        os.close(descriptor)


async def deliver(fifo: Path, records: Iterable[str]) -> None:
    """The agent must have the FIFO open."""
    data = memoryview("".join(f"{record}\n" for record in records).encode())
    descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    try:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                await asyncio.sleep(0.001)
    finally:
        os.close(descriptor)
