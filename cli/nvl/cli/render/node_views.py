"""Printing nodes for people. A dash is a value that could not be read, never a zero."""

from collections.abc import Iterable

from nvl.cli.render import check_views, gpu_history
from nvl.cli.render.output import Data, fields, heading, line, moment, state, table
from nvl.cli.render.rack_map import is_spare
from nvl.common.hostlist import compress
from nvl.common.tables import LINK_UP

_PORT_STATES = {1: "DOWN", 2: "INIT", 3: "ARMED", 4: "ACTIVE", 5: "ACTIVE_DEFER"}
_ERROR_SIGNS = ("err", "discards", "recover", "downed", "retrans")


def listing(nodes: list[Data]) -> None:
    table(
        ["NODE", "RACK", "HEALTH", "SCHEDULABLE", "JOB", "RANK", "REASON"],
        [
            (
                node["name"],
                node["rack"],
                state(node["health"]),
                "yes" if node["schedulable"] else "no",
                node["job"] if node["lent_to"] else ",".join(node["jobs"]) or node["job"],
                _rank_or_spare(node),
                _why(node),
            )
            for node in nodes
        ],
    )


def _why(node: Data) -> str:
    notes = (
        ("lent to", node["lent_to"]),
        ("reserved for", node["kept_for"]),
        ("running the check", node["checking"]),
    )
    planned = (
        f"to be drained by {hold['owner']} at {moment(hold['since'])}: {hold['reason']}"
        for hold in node["planned_holds"]
    )
    uses = (f"{how} {job}" for how, job in notes if job)
    return "; ".join(filter(None, [node["reason"], *uses, *planned]))


def removed(view: Data) -> None:
    line(f"Removed {compress(view['nodes'])}.")


def _rank_or_spare(node: Data) -> object:
    return "spare" if is_spare(node) else node["rank"]


def in_full(node: Data) -> None:
    hardware, failures = node["hardware"], node["recent_failures"]
    days = node["failure_window_seconds"] / 86400
    window = f" in the last {days:.3g} day{'s' * (days != 1)}" if days else ""
    place = "tray index {tray} (from 0), slot {slot}, chassis {chassis_serial}".format_map(hardware)
    rank = "a member" if node["rank"] is None else f"rank {node['rank']}"
    role = "spare" if is_spare(node) else rank
    fields(
        ("Node", node["name"]),
        ("Health", state(node["health"])),
        ("Schedulable", "yes" if node["schedulable"] else "no"),
        ("Reason", _why(node)),
        ("Job", node["job"] and f"{node['job']}, {role}"),
        ("Other jobs", None if node["lent_to"] else ", ".join(node["jobs"][1:])),
        ("Rack", node["rack"]),
        ("Position", place if hardware["chassis_serial"] else None),
        ("Serial", node["serial"]),
        ("Failures", f"{failures}{window}" if failures else None),
        ("Address", node["address"]),
        ("Driver", hardware["driver_version"]),
        ("Kernel", hardware["kernel"]),
        ("Agent", node["agent_version"]),
        ("Limits", node["uncontained"] and f"not enforced ({node['uncontained']})"),
        ("BMC", node["bmc"] and _bmc(node["bmc"])),
        ("Idle GPUs", ", ".join(map(str, node["idle_gpus"]))),
    )
    if node["findings"]:
        heading("Findings")
    for finding in node["findings"]:
        where = f" on {finding['pci']}" if finding["pci"] else ""
        lines = node["line_counts"].get(f"{finding['code']} {finding['pci']}")
        often = f" ({lines:,} lines)" if lines else ""
        line(state(finding["verdict"]), f": {finding['summary']}{where}{often}")
        table([], [("evidence", finding["evidence"]), ("next step", finding["action"])], "  ")
    if node["checks"]:
        line()
        check_views.latest(node["checks"])
    if hardware["gpus"]:
        line()
        _gpus(node)
    if hardware["nics"]:
        line()
        _nics(node)
    if node["history"]:
        gpu_history.draw("The last hour", node["history"])
    elif node["history_problem"]:
        line()
        line(f"There is no history of its GPUs: {node['history_problem']}.")


def _bmc(bmc: Data) -> str:
    detectors = bmc["leak_detectors"]
    parts = [f"power {bmc['power']}"]
    parts += [f"a leak at {name}" for name, word in detectors.items() if word == "leak"]
    if dry := sum(word == "ok" for word in detectors.values()):
        parts.append(f"{dry} of {len(detectors)} leak detectors dry")
    if unread := sum(word not in ("ok", "leak") for word in detectors.values()):
        parts.append(f"{unread} of {len(detectors)} leak detectors unreadable")
    return "; ".join(filter(None, [*parts, bmc["problem"]]))


def _links_up(links: list[Data], link_count: int) -> str:
    states = [link["values"]["state"] for link in links if "state" in link["values"]]
    up = f"{sum(state in LINK_UP for state in states)} of {link_count} up"
    unread = link_count - len(states)
    return "unreadable" if not states else f"{up}, {unread} unreadable" if unread else up


def _gpus(node: Data) -> None:
    readings = {reading["name"]: reading["values"] for reading in node["gpu_readings"]}
    rows = []
    for gpu in node["hardware"]["gpus"]:
        values = readings.get(str(gpu["index"]), {})
        links = [r for r in node["link_readings"] if r["name"].startswith(f"{gpu['index']}/")]
        rows.append(
            (
                gpu["index"],
                gpu["name"],
                gpu["pci"],
                gpu["serial"],
                _scaled(values.get("utilization_percent"), 1, "%"),
                _scaled(values.get("memory_used_bytes"), 2**30, "GiB"),
                _scaled(values.get("temperature_celsius"), 1, "C"),
                _scaled(values.get("clock_mhz"), 1, "MHz"),
                _scaled(values.get("power_milliwatts"), 1e3, "W"),
                _links_up(links, gpu["link_count"]) if links else None,
                _scaled(_total(links, "tx_bytes_per_second"), 1e9, "GB/s"),
                _scaled(_total(links, "recoveries_last_day"), 1, ""),
                _scaled(_total(links, "errors_last_day"), 1, ""),
            )
        )
    headers = ["GPU", "NAME", "PCI", "SERIAL", "USE", "MEMORY", "TEMP", "CLOCK", "POWER"]
    table([*headers, "NVLINKS", "SENDING", "RECOVERIES/DAY", "ERRORS/DAY"], rows)


def _nics(node: Data) -> None:
    readings = {reading["name"]: reading for reading in node["port_readings"]}
    rows = []
    for nic in node["hardware"]["nics"]:
        reading = readings.get(nic["name"], {"values": {}, "blind": []})
        values = reading["values"]
        rates = ("rate_bytes_per_second", "tx_bytes_per_second", "rx_bytes_per_second")
        rows.append(
            (
                nic["name"],
                nic["link_layer"],
                _PORT_STATES.get(values.get("state")),
                *(_scaled(values.get(rate), 1e9 / 8, "Gb/s") for rate in rates),
                _errors(reading),
            )
        )
    table(["NIC", "LAYER", "STATE", "RATE", "SENDING", "RECEIVING", "ERRORS"], rows)


def _total(readings: Iterable[Data], column: str) -> float | None:
    values = [reading["values"][column] for reading in readings if column in reading["values"]]
    return sum(values) if values else None


def _errors(reading: Data) -> str | None:
    values = reading["values"]
    counters = sorted(name for name in values if any(sign in name for sign in _ERROR_SIGNS))
    parts = [f"{name} {values[name]:,.0f}" for name in counters if values[name]]
    parts += [f"{name} blind (stuck at its maximum)" for name in reading["blind"]]
    return ", ".join(parts) or ("none" if counters else None)


def _scaled(value: float | None, unit: float, symbol: str) -> str | None:
    return None if value is None else f"{value / unit:.0f} {symbol}".rstrip()
