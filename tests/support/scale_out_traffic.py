"""Traffic that is hard to judge, and faults with the symptoms that they cause on their peers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.support.scale_out_detector import AT, RATE

DAY = 86_400
#: By fault, its alert and the parts that it can strike.
KINDS = {
    "damage": ("loss", ("nic", "node", "leaf", "rail", "rack")),
    "discards": ("loss", ("nic", "leaf")),
    "uplink loss": ("loss", ("leaf",)),
    "flaps": ("loss", ("nic", "leaf")),
    "down": ("loss", ("nic", "leaf")),
    "half rate": ("loss", ("nic",)),
    "stall": ("congestion", ("nic", "node", "leaf", "rail", "rack")),
    "slow host": ("congestion", ("nic", "node")),
}


@dataclass
class Job:
    ports: np.ndarray
    #: Otherwise each port talks to the two next to it on its rail.
    is_all_to_all: bool
    step_seconds: float
    #: The share of a step that is spent in collectives.
    duty: float
    phase: str = "training"
    until: float = 0


class Fault(NamedTuple):
    kind: str
    #: The alert that it should raise, as `Fabric.alerts` names it.
    name: str
    ports: np.ndarray
    #: By port.
    level: np.ndarray
    begins_at: int


class Workload:
    """Jobs that train in bursts, pause and write checkpoints, on links that are never perfect."""

    def __init__(self, fabric):
        self._fabric, random = fabric, fabric.random
        self.faults, self._jobs, names = [], [], {}
        nodes = [name for name in dict.fromkeys(fabric.node) if random.random() > 0.08]
        while nodes:
            size = random.choice([8, 16, 32, 64, 128])
            members, nodes = nodes[:size], nodes[size:]
            shape = random.random() < 0.3, random.uniform(1.5, 8), random.uniform(0.3, 0.9)
            job = Job(fabric.where(node=members), *shape, until=random.uniform(0, 200))
            self._jobs.append(job)
            names |= dict.fromkeys(members, f"job{len(self._jobs)}")
        fabric.detector.set_jobs(names)
        self._in_use = np.logical_or.reduce([job.ports for job in self._jobs])
        size = len(fabric.node)
        self._background = 10 ** random.uniform(-10, -5.5, size)
        self._skew = random.uniform(0.85, 1, size)
        self._down_until, self._away_until = np.zeros((2, size))

    def run(self, seconds):
        for _ in range(seconds):
            self.prepare()
            self._fabric.run(1)

    def prepare(self):
        """Set the fabric's next second."""
        fabric = self._fabric
        fabric.clear()
        fabric.use[:], fabric.rate[:] = 0, RATE
        for job in self._jobs:
            use, stall = self._demand(job)
            fabric.use[job.ports] = use * self._skew[job.ports]
            fabric.per_second["stalled_microseconds"] += job.ports * stall * 1e6 * self._skew
        self._mishaps()
        for fault in self.faults:
            if fabric.now >= fault.begins_at:
                self._strike(fault)
        fabric.state[:] = np.where(self._down_until > fabric.now, 1, 4)
        fabric.per_second["stalled_microseconds"].clip(
            0, 0.95e6, out=fabric.per_second["stalled_microseconds"]
        )

    def _demand(self, job):
        random, now = self._fabric.random, self._fabric.now
        if now >= job.until:
            pauses = ["idle", "checkpoint"] if job.phase == "training" else ["training"]
            job.phase = random.choice(pauses)
            job.until = now + random.uniform(*(60, 300) if job.phase == "training" else (10, 45))
        if job.phase == "idle":
            return 0, 0
        if job.phase == "checkpoint":
            return 1, 0.35 if now % 11 < 2 else random.uniform(0.03, 0.12)
        if now / job.step_seconds % 1 < job.duty:
            return random.uniform(0.6, 0.95), random.uniform(0, 0.08)
        return random.uniform(0.01, 0.1), 0

    def _mishaps(self):
        """What happens on a healthy fabric, each about once a day to a port or a node."""
        fabric, random = self._fabric, self._fabric.random
        blips, bounces, reboots = random.random((3, len(fabric.node))) < 1 / DAY
        damage = self._background + 0.002 * blips
        fabric.per_packet["port_rcv_errors"] += damage
        fabric.per_packet["packet_seq_err"] += damage + 1e-6
        fabric.per_second["symbol_error"] += self._background * 1e4
        fabric.totals[bounces, AT["link_downed"]] += 1
        self._down_until[bounces] = fabric.now + 8
        if reboots.any():
            ports = fabric.where(node=fabric.node[reboots][0])
            fabric.totals[ports] = 0
            self._away_until[ports], self._down_until[ports] = fabric.now + 15, fabric.now + 25
        fabric.silent[:] = self._away_until > fabric.now

    def _strike(self, fault):
        fabric, ports = self._fabric, fault.ports
        stalls, resent = (
            fabric.per_second["stalled_microseconds"],
            fabric.per_packet["packet_seq_err"],
        )
        # Nothing waits while nothing is sent.
        is_sending = fabric.use > 0
        own = {"damage": "port_rcv_errors", "discards": "port_xmit_discards"}.get(fault.kind)
        if own:
            fabric.per_packet[own] += fault.level
        if own or fault.kind == "uplink loss":
            resent += fault.level + self._spread(fault.level, ports, ring=bool(own))
        elif fault.kind == "stall":
            stalls += fault.level * is_sending * 1e6
        elif fault.kind == "slow host":
            fabric.per_second["pausing_microseconds"] += fault.level * is_sending * 1e6
            for job in (job for job in self._jobs if (job.ports & ports).any()):
                victims = job.ports & np.isin(fabric.rail, fabric.rail[ports]) & ~ports
                stalls += victims * is_sending * 0.8 * fault.level.max() * 1e6
        elif fault.kind == "half rate":
            fabric.rate[ports] = RATE / 2
            stalls += self._spread(0.5 * ports, ports) * is_sending * 1e6
        elif fault.kind == "down" or (fabric.now - fault.begins_at) % 25 == 0:
            fabric.totals[ports & (self._down_until <= fabric.now), AT["link_downed"]] += 1
            self._down_until[ports] = fabric.now + 4
            if fault.kind == "flaps" or fabric.now < fault.begins_at + 15:
                resent += self._spread(0.01 * ports, ports)

    def _spread(self, level, ports, ring=True):
        """What the ports' peers see of it, on each job's each rail."""
        seen, rails = np.zeros(len(level)), self._fabric.rail
        for job in (job for job in self._jobs if (job.ports & ports).any()):
            for rail in set(rails[ports]):
                peers = np.flatnonzero(job.ports & (rails == rail))
                if job.is_all_to_all:
                    seen[peers] += level[peers].mean()
                elif ring or not ports[peers].all():
                    seen[peers] += (np.roll(level[peers], 1) + np.roll(level[peers], -1)) / 2
        return seen * ~ports

    def add_fault(self):
        """At a port in use, and of a strength from 1.5 to 200 times the threshold for loss."""
        fabric, random = self._fabric, self._fabric.random
        while True:
            kind = str(random.choice(list(KINDS), p=[0.3, 0.1, 0.05, 0.07, 0.08, 0.05, 0.28, 0.07]))
            alert, parts = KINDS[kind]
            port, part = random.choice(np.flatnonzero(self._in_use)), random.choice(parts)
            labels = {name: getattr(fabric, name)[port] for name in ("node", part)[part != "nic" :]}
            ports = fabric.where(**labels)
            name = " ".join([alert, *(f"{label}={value}" for label, value in labels.items())])
            if self._is_distinct(alert, ports):
                break
        level = 10 ** random.uniform(-3.8, -1.7) if alert == "loss" else random.uniform(0.28, 0.8)
        levels = level * random.uniform(0.8, 1.2, len(ports)) * ports
        self.faults.append(Fault(kind, name, ports, levels, fabric.now + random.integers(10)))

    def _is_distinct(self, alert, ports):
        """By the rules for labels, a lossy leaf's NIC is that leaf, and two leaves are a rail."""
        fabric = self._fabric
        for other in (fault for fault in self.faults if fault.name.startswith(alert)):
            are_shared = all(len(set(fabric.node[p])) > 1 for p in (ports, other.ports))
            same_rail = set(fabric.rail[ports]) & set(fabric.rail[other.ports])
            if (ports & other.ports).any() or (are_shared and same_rail):
                return False
        return True
