"""The serial numbers by which a node's BMC is recognised."""

import re
from collections import Counter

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
        self._by_node: dict[str, tuple[str, ...]] = {}
        #: By id, how many nodes have it.
        self._owners = Counter[str]()

    def update(self, name: str, node: Node | None) -> None:
        """With None, the node has been removed."""
        for each in self._by_node.pop(name, ()):
            self._owners[each] -= 1
            if not self._owners[each]:
                del self._owners[each]
        if node:
            self._by_node[name] = ids = (*_ids_of(node),)
            self._owners.update(ids)

    def of(self, name: str) -> set[str]:
        return {each for each in self._by_node.get(name, ()) if self._owners[each] == 1}
