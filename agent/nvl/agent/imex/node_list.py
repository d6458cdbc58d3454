"""Working out IMEX's list of nodes. Every daemon of a rack needs the same list, in one order."""

import asyncio
import re
import socket
from collections.abc import Mapping, Sequence

from nvl.proto.v1 import control_pb2 as pb

_LOOKUP_SECONDS = 5
#: Debian's hosts file gives the host's own name this, which says nothing of its address.
_OWN_NAME = "127.0.1.1"


def parse(text: str) -> list[str]:
    return re.sub(r"#.*|\ufeff", "", text).split()


async def addresses_of(entries: Sequence[str]) -> dict[str, set[str]]:
    """An entry may be a host's name. It has no addresses if that cannot be looked up."""

    async def look_up(entry: str) -> set[str]:
        if re.fullmatch(r"[0-9.]+|.*:.*", entry):
            return {entry}
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                loop = asyncio.get_running_loop()
                found = await loop.getaddrinfo(entry, None, type=socket.SOCK_STREAM)
        except (OSError, ValueError):
            return set()
        return {str(address[0]) for *_, address in found} - {_OWN_NAME}

    return dict(zip(entries, await asyncio.gather(*map(look_up, entries)), strict=True))


def wanted(listed: Mapping[str, set[str]], rack: pb.RackPeers) -> list[str]:
    """`listed` is the present list, from `addresses_of`.

    The controller knows only the nodes whose agents have joined, so any other entry stays.
    """
    members = list(dict.fromkeys(filter(None, rack.addresses)))
    known, removed = {*members}, {*rack.removed} - {*members}
    names = {entry: {entry, *addresses} for entry, addresses in listed.items()}
    retained = [entry for entry, own in names.items() if own & known or not own & removed]
    if all(names[entry] & known for entry in retained):
        return members
    new = known.difference(*(names[entry] for entry in retained))
    # A name that cannot be looked up may be any of them, and no node may be listed twice.
    if len(new) <= sum(not listed[entry] for entry in retained):
        return retained
    # Sorted, so that the order does not depend on when each agent heard of each node.
    return sorted([*retained, *new], key=lambda e: re.sub(r"\d+", lambda n: n[0].zfill(8), e))
