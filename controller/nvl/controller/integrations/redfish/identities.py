"""The serial numbers by which a node's BMC is recognised."""

import re

from nvl.controller.store.paced_reads import read_in_turns
from nvl.controller.store.writer import Writer
from nvl.core.state.node import Node

#: Firmware that has no serial number gives words, zeros or an easy run of digits.
_PLACEHOLDER = re.compile(r"[^1-9]*|.{0,4}|0?1234567(890?)?")


def _ids_of(node: Node) -> set[str]:
    hardware = node.hardware
    boards = (*node.serial.split("+"), *(gpu.serial for gpu in hardware.gpus))
    texts = (text.strip().lower() for text in (*boards, hardware.host_serial, hardware.host_uuid))
    return {text for text in texts if not _PLACEHOLDER.fullmatch(text)}


class Identities:
    """One that two nodes have proves nothing. That is so while a moved tray has two names, too."""

    def __init__(self) -> None:
        #: By id, its node, or "" if it has several.
        self._owners: dict[str, str] = {}

    async def refresh(self, writer: Writer) -> None:
        owners: dict[str, str] = {}

        def look(_: object, node: Node) -> None:
            owners.update((each, "" if each in owners else node.name) for each in _ids_of(node))

        await read_in_turns(writer, lambda cluster: cluster.nodes, look)
        self._owners = owners

    def of(self, node: Node) -> set[str]:
        return {each for each in _ids_of(node) if self._owners.get(each, node.name) == node.name}
