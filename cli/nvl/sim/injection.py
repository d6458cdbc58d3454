"""Injecting a fault, or clearing faults as a technician would, by rebooting failed nodes."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from nvl.client import Client
from nvl.common.errors import Unreachable
from nvl.proto.v1 import operator_pb2 as pb
from nvl.sim.cluster import LocalCluster
from nvl.sim.hardware import Fault


def inject_fault(cluster: LocalCluster, nodes: Sequence[str], fault: Fault) -> float:
    """Which nodes have failed depends on the site's config, so the controller is asked."""
    failed = _failed(cluster) if fault.clear else set()
    injected_at = cluster.inject([name for name in nodes if name not in failed], fault)
    if rebooting := [name for name in nodes if name in failed]:
        cluster.inject(rebooting, replace(fault, reboot=True))
    return injected_at


def _failed(cluster: LocalCluster) -> set[str]:
    if cluster.controller.process():
        with contextlib.suppress(Unreachable), Client(cluster.client_config) as client:
            return {node.name for node in client.nodes() if node.health == pb.HEALTH_FAILED}
    return set()
