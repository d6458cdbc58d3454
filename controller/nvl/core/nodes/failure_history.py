"""A tray's record of failures and reboots, which follows its serial number across host names."""

from nvl.core.state.cluster import Cluster
from nvl.core.state.findings import Finding
from nvl.core.state.hardware import Hardware
from nvl.core.state.node import Node, Tray
from nvl.core.state.view import ClusterView

_MAX_REBOOTS = 32


def serial_of(hardware: Hardware) -> str:
    """NVML has no serial for a tray, so its boards' serials are used, or else its GPUs' UUIDs."""
    serials = {gpu.serial for gpu in hardware.gpus}
    if not all(set(serial) & set("123456789") for serial in serials):
        serials = {gpu.uuid for gpu in hardware.gpus} - {""}
    return "+".join(sorted(serials))[:400]


def shares_no_part(hardware: Hardware, serial: str) -> bool:
    """Whether it is surely another tray. A GPU with no serial or UUID could belong to either."""
    is_named = all(gpu.serial if "GPU-" not in serial else gpu.uuid for gpu in hardware.gpus)
    parts = {name for gpu in hardware.gpus for name in (gpu.serial, gpu.uuid)}
    return bool(parts) and is_named and parts.isdisjoint(serial.split("+"))


def recent_failures(cluster: ClusterView, node: Node) -> int:
    tray = cluster.trays.get(_key(node))
    return len(_recent(cluster, tray.failed_at)) if tray else 0


def recent_reboots(cluster: ClusterView, node: Node) -> list[float]:
    tray = cluster.trays.get(_key(node))
    return _recent(cluster, tray.rebooted_at) if tray else []


def barred_for(cluster: ClusterView, node: Node) -> Finding | None:
    tray = cluster.trays.get(_key(node))
    return tray.barred_for if tray else None


def count_failure(cluster: Cluster, node: Node, cause: Finding) -> None:
    tray, limit = _record(cluster, node), cluster.policy.failure_limit
    tray.failed_at = [*_recent(cluster, tray.failed_at), cluster.now.unix][-limit:]
    if len(tray.failed_at) >= limit:
        tray.barred_for = tray.barred_for or cause
    cluster.save(tray)


def uncount_last_failure(cluster: Cluster, node: Node) -> None:
    """Its latest failure has turned out to be the rack's doing."""
    if node.failure and (tray := cluster.trays.get(_key(node))):
        tray.failed_at = [at for at in tray.failed_at if at != node.failure.cause.at]
        if tray.barred_for == node.failure.cause.finding:
            tray.barred_for = None
        cluster.save(tray)


def count_reboot(cluster: Cluster, node: Node) -> None:
    tray = _record(cluster, node)
    tray.rebooted_at = [*_recent(cluster, tray.rebooted_at), cluster.now.unix][-_MAX_REBOOTS:]
    cluster.save(tray)


def uncount_reboot(cluster: Cluster, node: Node, at: float) -> None:
    if (tray := cluster.trays.get(_key(node))) and at in tray.rebooted_at:
        tray.rebooted_at.remove(at)
        cluster.save(tray)
        cluster.work.nodes.add(node.name)


def forget(cluster: Cluster, node: Node) -> None:
    if tray := cluster.trays.get(_key(node)):
        cluster.delete(tray)


def _key(node: Node) -> str:
    return node.serial or f"host:{node.name}"


def _record(cluster: Cluster, node: Node) -> Tray:
    """The tray's record, for the caller to add to. Expired records of other trays are deleted."""
    for tray in list(cluster.trays.values()):
        if not (tray.barred_for or _recent(cluster, [*tray.failed_at, *tray.rebooted_at])):
            cluster.delete(tray)
    return cluster.trays.get(_key(node)) or Tray(_key(node))


def _recent(cluster: ClusterView, times: list[float]) -> list[float]:
    since = cluster.now.unix - cluster.policy.failure_window_seconds
    return [at for at in times if at > since]
