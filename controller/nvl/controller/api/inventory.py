"""The Inventory service: versions and serial numbers, and which are the odd ones in a rack."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nvl.controller.api.pages import fill_page
from nvl.controller.integrations.redfish.collector import Bmcs
from nvl.controller.integrations.switches.collector import Switches
from nvl.controller.rpc.interceptor import Context
from nvl.controller.store.writer import Writer
from nvl.core.nodes import racks
from nvl.core.state.node import Node, natural
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import inventory_pb2 as pb
from nvl.proto.v1.inventory_pb2_grpc import InventoryServicer

#: By what they are of, the versions that one tray has. It has one for each GPU or NIC.
_Versions = Mapping[str, Sequence[str]]


class Inventory(InventoryServicer):
    def __init__(self, writer: Writer, switches: Switches, bmcs: Bmcs) -> None:
        self._writer, self._switches, self._bmcs = writer, switches, bmcs

    async def ListInventory(
        self, request: pb.ListInventoryRequest, _: Context
    ) -> pb.ListInventoryResponse:
        answer = pb.ListInventoryResponse()
        async with self._writer.reading() as cluster:
            names = [cluster.rack(name).name for name in request.racks] or cluster.racks_by_name()
        placed = {f"0 {natural(name)} {name}": name for name in names}

        def add(cluster: ClusterView, name: str) -> int:
            part = self._of_rack(cluster, name) if name else self._of_unplaced(cluster)
            answer.MergeFrom(part)
            return part.ByteSize()

        placed |= {} if request.racks else {"1": ""}
        answer.next_page_token = await fill_page(self._writer, request, placed, add)
        return answer

    def _of_rack(self, cluster: ClusterView, name: str) -> pb.ListInventoryResponse:
        if (rack := cluster.racks_by_name().get(name)) is None:
            return pb.ListInventoryResponse()
        nodes, trays = cluster.nodes_in(name), self._switches.trays(cluster, rack)
        answer = pb.ListInventoryResponse(nodes=map(self._node, nodes))
        versions = [
            _versions(node) | _each(view.firmware)
            for node, view in zip(nodes, answer.nodes, strict=True)
        ]
        shared = pb.NodeInventory(rack=name, missing_trays=racks.missing_trays(nodes))
        for part in {part for tray in trays for part in tray.firmware}:
            listed = _distinct(tray.firmware.get(part, "") for tray in trays)
            shared.switch_firmware[part] = ", ".join(listed)
        for view, odd in zip(answer.nodes, odd_ones(versions), strict=True):
            view.MergeFrom(shared)
            view.odd.extend(odd)
        for tray, odd in zip(trays, odd_ones([_each(t.firmware) for t in trays]), strict=True):
            answer.switches.add(
                switch=tray.name, rack=name, serial=tray.serial, firmware=tray.firmware, odd=odd
            )
        return answer

    def _of_unplaced(self, cluster: ClusterView) -> pb.ListInventoryResponse:
        nodes = [node for node in cluster.nodes.values() if node.rack_id is None]
        nodes.sort(key=lambda node: natural(node.name))
        return pb.ListInventoryResponse(nodes=map(self._node, nodes))

    def _node(self, node: Node) -> pb.NodeInventory:
        hardware, bmc = node.hardware, self._bmcs.of(node.name)
        view = pb.NodeInventory(
            node=node.name,
            tray=hardware.tray,
            firmware=bmc.firmware if bmc else {},
            chassis_serial=hardware.chassis_serial,
            host_serial=hardware.host_serial,
            board_serials=_distinct(gpu.serial for gpu in hardware.gpus),
            gpu_uuids=_distinct(gpu.uuid for gpu in hardware.gpus),
            nic_guids=_distinct(nic.guid for nic in hardware.nics),
        )
        for field, versions in _versions(node).items():
            setattr(view, field, ", ".join(_distinct(versions)))
        return view


def _versions(node: Node) -> dict[str, Sequence[str]]:
    """By field of NodeInventory."""
    hardware = node.hardware
    return {
        "driver": [hardware.driver_version],
        "kernel": [hardware.kernel],
        "vbios": [gpu.vbios for gpu in hardware.gpus],
        "nic_firmware": [nic.firmware for nic in hardware.nics],
        "gpu_model": [gpu.name for gpu in hardware.gpus],
        "agent": [node.agent_version],
    }


def _each(firmware: Mapping[str, str]) -> dict[str, Sequence[str]]:
    return {part: [version] for part, version in sorted(firmware.items())}


def _distinct(texts: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(filter(None, texts))]


def odd_ones(trays: Sequence[_Versions]) -> list[list[pb.OddVersion]]:
    """For each tray. A version that is not known is not odd, nor is one that every tray has."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    known = Counter[str]()
    for tray in trays:
        for part, versions in tray.items():
            counts[part].update(_distinct(versions))
            known[part] += any(versions)

    def usual(part: str) -> str:
        first, *second = counts[part].most_common(2)
        return "" if second and second[0][1] == first[1] else first[0]

    return [
        [
            pb.OddVersion(of=part, version=version, usual=usual(part))
            for part, versions in tray.items()
            for version in _distinct(versions)
            if counts[part][version] < known[part] and version != usual(part)
        ]
        for tray in trays
    ]
