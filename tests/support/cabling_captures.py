"""A made-up scale-out network, printed as each of the InfiniBand tools would."""

from collections import defaultdict
from typing import NamedTuple

NICS = ("mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5")
_GIGABITS = {"NDR": 106.25, "HDR": 53.125}


class Device(NamedTuple):
    is_switch: bool
    lid: int
    name: str

    @property
    def guid(self):
        return f"{0x0C42A10300000000 + 16 * self.lid:016x}"

    @property
    def id(self):
        return f"{'S' if self.is_switch else 'H'}-{self.guid}"


class Site:
    """Its switches' names say nothing of their rails."""

    def __init__(self, racks=3, nodes=5, nics=lambda rack: NICS):
        self._lids = iter(range(1, 10_000))
        spines = [self._device(True, f"core{number}") for number in range(2)]
        #: By (rack, rail) and by (rack, node, rail).
        self.leaves, self.hosts = {}, {}
        #: By a host or a leaf and its port: the switch and port at the other end, and the speed.
        self.cables = {}
        for rack in range(racks):
            for rail, nic in enumerate(nics(rack)):
                leaf = self.leaves[rack, rail] = self._device(True, "sw")
                for number, spine in enumerate(spines):
                    self.cables[leaf, 40 + number] = spine, len(self.leaves), "4xNDR"
                for node in range(nodes):
                    host = self.hosts[rack, node, rail] = self._device(
                        False, f"gpu{rack}{node} {nic}"
                    )
                    self.cables[host, 1] = leaf, node + 1, "4xNDR"

    def _device(self, is_switch, name):
        lid = next(self._lids)
        return Device(is_switch, lid, f"MF0;{name}{lid}:MQM9700/U1" if is_switch else name)

    def swap(self, one, other):
        one, other = (self.hosts[one], 1), (self.hosts[other], 1)
        self.cables[one], self.cables[other] = self.cables[other], self.cables[one]

    def remove(self, device):
        self.cables = {
            near: far for near, far in self.cables.items() if device not in (near[0], far[0])
        }

    def _ports(self):
        ports = defaultdict(list)
        for (near, near_port), (far, far_port, speed) in self.cables.items():
            ports[near].append((near_port, far, far_port, speed))
            ports[far].append((far_port, near, near_port, speed))
        return sorted(ports.items(), reverse=True)

    def ibnetdiscover(self):
        lines = ["#", "# Topology file: generated on Mon Jan  5 10:00:00 2026", "#"]
        for near, ports in self._ports():
            kind = "Switch\t64" if near.is_switch else "Ca\t1"
            lines += ["", "vendid=0x2c9", f'{kind} "{near.id}"\t\t# "{near.name}"']
            for port, far, far_port, speed in ports:
                own, lid = ("", "") if near.is_switch else (f"({near.guid}) ", "lid 1 lmc 0 ")
                comment = f'# {lid}"{far.name}" lid {far.lid} {speed}'
                lines.append(f'[{port}]{own}\t"{far.id}"[{far_port}]\t\t{comment}')
        return "\n".join(lines) + "\n"

    def ibnetdiscover_ports(self):
        def end(device, port):
            return f"{'SW' if device.is_switch else 'CA'} {device.lid:5} {port:2} 0x{device.guid}"

        return "".join(
            f"{end(near, port)} {speed[:2]} {speed[2:]} - {end(far, far_port)} "
            f"( '{near.name}' - '{far.name}' )\n"
            for near, ports in reversed(self._ports())
            for port, far, far_port, speed in ports
        )

    def iblinkinfo(self, *, one_line=False, switches_only=False):
        lines = []
        for near, ports in reversed(self._ports()):
            if switches_only and not near.is_switch:
                continue
            if not one_line:
                lines.append(
                    f"Switch: 0x{near.guid} {near.name}:" if near.is_switch else f"CA: {near.name}:"
                )
            for port, far, far_port, speed in ports:
                own = (
                    f'0x{near.guid} "{near.name:>30}"'
                    if one_line
                    else f"0x{near.guid}" * (not near.is_switch)
                )
                state = f"{speed[0]}X {_GIGABITS[speed[2:]]} Gbps Active/  LinkUp"
                other = f"0x{far.guid}" * one_line + f' {far.lid:6} {far_port:4}[  ] "{far.name}"'
                lines.append(f"{own} {near.lid:6} {port:4}[  ] ==( {state})==>  {other} ( )")
        return "\n".join(lines) + "\n"

    def iblinkinfo_lines(self):
        return self.iblinkinfo(one_line=True)
