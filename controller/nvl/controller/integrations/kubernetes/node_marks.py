"""The marks that a node should have, from what the core says of it."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace

from nvl.common.text import printable, shorten
from nvl.core.alerts import brakes
from nvl.core.nodes import outside_scheduler
from nvl.core.nodes.nvlink_blame import describe
from nvl.core.outside import pod_orders
from nvl.core.state.findings import Verdict
from nvl.core.state.node import Health, Node
from nvl.core.state.view import ClusterView
from nvl.kubernetes import names
from nvl.kubernetes.marks import Marks
from nvl.kubernetes.objects import Condition

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


def due(cluster: ClusterView, name: str, has: Marks, *, cordons: bool) -> Marks:
    """Brakes aside. What is not known of a node stays as it is."""
    if (node := cluster.nodes.get(name)) is None:
        # After a lost store, its agent may have yet to call.
        is_early = cluster.now.serving < cluster.policy.replace_after_seconds
        return has if is_early else replace(has, taints=_with_spare(has, ""))
    if not node.is_outside:
        return Marks()
    marks = has
    if demand := outside_scheduler.demand(cluster, node):
        wanted = {
            names.FAILED_TAINT: demand.is_unfit,
            names.HELD_TAINT: demand.is_held,
            names.DEGRADED_TAINT: not (demand.cause or node.is_first_choice),
        }
        taints = {key: "" for key, is_wanted in wanted.items() if is_wanted}
        marks = Marks(taints=taints, is_cordoned=cordons and bool(demand.cause))
    return replace(
        marks,
        rack=_label_value(cluster.rack_name(node.rack_id)) if node.rack_id else has.rack,
        taints=_with_spare(marks, pod_orders.kept_for(cluster, node)),
        conditions={condition.type: condition for condition in _conditions(cluster, node)},
    )


def allowed(cluster: ClusterView, wanted: Marks, has: Marks) -> Marks:
    """Brakes stop neither reporting nor placement, and keeping spares is part of that."""
    if not brakes.why_stopped(cluster):
        return wanted
    taints = _with_spare(has, wanted.taints.get(names.SPARE_TAINT, ""))
    return replace(wanted, taints=taints, is_cordoned=has.is_cordoned)


def health_taints(marks: Marks) -> list[str]:
    """And the cordon."""
    return sorted(marks.taints.keys() - {names.SPARE_TAINT}) + ["a cordon"] * marks.is_cordoned


def _with_spare(marks: Marks, job_id: str) -> dict[str, str]:
    others = {key: value for key, value in marks.taints.items() if key != names.SPARE_TAINT}
    return others | ({names.SPARE_TAINT: job_id} if job_id else {})


def _label_value(name: str) -> str:
    if _LABEL_VALUE.fullmatch(name):
        return name
    plain = re.sub("[^A-Za-z0-9]+", "-", name).strip("-")[:54] or "rack"
    return f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _conditions(cluster: ClusterView, node: Node) -> Iterator[Condition]:
    """Missing data is never shown as healthy."""
    rack = cluster.racks.get(node.rack_id or "")
    faults: dict[str, tuple[str, object]] = {}
    if node.failure and not node.failure.is_shared:
        faults[names.NODE_FAILED] = node.failure.cause.finding.code, node.failure.cause.finding
    elif node.marked_down:
        faults[names.NODE_FAILED] = "marked_down", f"marked down {node.marked_down}"
    if finding := node.first(Verdict.DEGRADED):
        faults[names.NODE_DEGRADED] = finding.code, finding
    if rack and rack.fault:
        faults[names.RACK_FAULT] = "nvlink_fabric", describe(rack.fault.links)
    for key in (*(rack.scale_out_alerts if rack else ()), *node.port_findings):
        if alert := cluster.alerts.get(key):
            faults[names.SCALE_OUT_FAULT] = alert.name, alert.annotations.get("summary", "")
    is_known = node.health is not Health.UNKNOWN and not node.silent
    for kind in names.CONDITIONS:
        if kind in faults:
            code, text = faults[kind]
            reason = "".join(
                word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", code)
            )
            message = printable(shorten(str(text), 300))
            yield Condition(type=kind, status="True", reason=reason, message=message)
        elif is_known:
            yield Condition(type=kind, status="False", reason="NoFault", message="no fault is seen")
        else:
            message = f"see `nvlctl node show {node.name}`"
            yield Condition(type=kind, status="Unknown", reason="HealthUnknown", message=message)
