"""Printing the scale-out network for people. A dash is a value that was not measured."""

from nvl.cli.render.output import (
    BARS,
    Data,
    Styled,
    age,
    count,
    fields,
    heading,
    line,
    moment,
    state,
    table,
)
from nvl.common.hostlist import compress

_WINDOWS_LISTED = 12


def check(report: Data) -> None:
    fields(
        ("Switches", report["switches"]),
        ("Leaves", report["leaves"]),
        ("Host ports", report["host_ports"]),
        ("Switch links", report["switch_links"]),
        ("Rails", report["rails"] or "none found, so no cable was checked for its rail"),
    )
    line()
    if report["findings"]:
        table(
            ["KIND", "NODE", "DETAIL"], [list(finding.values()) for finding in report["findings"]]
        )
    else:
        line("No findings.")


def imported(answer: Data) -> None:
    found = f"{answer['cabled']:,} of the {count(answer['ports'], 'watched port')}"
    line(f"Imported {_size(answer['cabling'])}. The cabling covers {found}.")


def status(view: Data) -> None:
    cabling = view["cabling"]
    trouble = {
        "not reporting": view["ports"] - view["reporting"],
        "down": view["down"],
        "with a blind counter (stuck at its maximum)": view["blind"],
    }
    ports = [f"{view['ports']:,} watched", f"{view['busy']:,} busy"]
    ports += [f"{number:,} {what}" for what, number in trouble.items() if number]
    fields(
        ("Ports", ", ".join(ports)),
        ("Rails", ", ".join(map(str, view["rails"]))),
        (
            "Cabling",
            f"{_size(cabling)}; {view['cabled']:,} of the ports are in it"
            if cabling
            else "none, so no leaf can be named; `nvlctl fabric import` loads it",
        ),
        (
            "Imported",
            cabling
            and f"{moment(cabling['imported_at'])} by {cabling['imported_by']}, "
            f"from {cabling['source']}",
        ),
        ("Racks avoided", compress(view["unclean_racks"])),
    )
    if not view["alerts"]:
        line()
        line("No scale-out alert is firing.")
    for alert in view["alerts"]:
        line()
        _alert(alert)


def _size(cabling: Data) -> str:
    leaves = "1 leaf" if cabling["leaves"] == 1 else f"{cabling['leaves']:,} leaves"
    return f"{count(cabling['cables'], 'cable')} on {leaves}"


def _alert(alert: Data) -> None:
    notes = alert["annotations"]
    line(state(alert["labels"]["severity"]), f" for {age(alert['starts_at'])}: ", notes["summary"])
    names = {"evidence": "evidence", "impact": "impact", "action": "next step"}
    rows = [(label, notes.get(name)) for name, label in names.items()]
    table([], [*rows, ("incident", notes.get("incident"))], "  ")


def ports(listed: list[Data]) -> None:
    """A single port also gets its latest windows in figures."""
    for number, port in enumerate(listed):
        if number:
            line()
        _port(port)
    if len(listed) == 1 and (history := listed[0]["history"]):
        line()
        rows = [
            (f"{w['age_seconds']:.0f} s ago", *(_share(w, m) for m in ("use", "loss", "stall")))
            for w in history[: -_WINDOWS_LISTED - 1 : -1]
        ]
        table(["WINDOW ENDED", "USE", "LOSS", "STALL"], rows)


def _port(port: Data) -> None:
    rate, history = port["rate_bytes_per_second"], port["history"]
    link = port["state"] or "not reporting"
    place = [(name, port[name]) for name in ("rack", "rail", "plane", "leaf", "leaf_port")]
    fields(
        ("Port", f"{port['nic']} on {port['node']}"),
        ("State", f"{link}, {rate / 125e6:g} Gb/s" if rate and link == "ACTIVE" else link),
        ("Place", ", ".join(f"{n.replace('_', ' ')} {v}" for n, v in place if v not in (None, ""))),
        ("Symptoms", ", ".join(port["symptoms"])),
        ("Blind counters", ", ".join(port["blind"])),
        *(("Alert", alert["annotations"]["summary"]) for alert in port["alerts"]),
        (
            "History",
            f"{count(len(history), 'window')}, which ended {history[0]['age_seconds']:.0f} to "
            f"{history[-1]['age_seconds']:.0f} s ago"
            if history
            else "none yet",
        ),
        *((metric.title(), _trend(history, metric)) for metric in ("use", "loss", "stall")),
    )


def _trend(history: list[Data], metric: str) -> str | None:
    """Loss is drawn against its worst, or else against the usual threshold. The rest against 1."""
    known = [window for window in history if window[metric] is not None]
    if not known:
        return "-" if history else None
    worst = max(known, key=lambda window: window[metric])
    top = max(worst[metric], 1e-4) if metric == "loss" else 1
    values = [window[metric] for window in history]
    bars = "".join("-" if v is None else BARS[round(v / top * (len(BARS) - 1))] for v in values)
    return f"{bars}  last {_share(history[-1], metric)}, most {_share(worst, metric)}"


def _share(window: Data, metric: str) -> str:
    value = window[metric]
    return "-" if value is None else f"{value:.{3 if metric == 'loss' else 0}%}"


def job_traffic(traffic: Data) -> None:
    """Each figure is a mean over the slice's nodes, so that slices can be compared."""
    if not traffic["slices"]:
        return
    heading("Traffic of each node, in GB/s")
    rows = [
        (part["rack"], *_rates(part, "nvlink"), *_rates(part, "scale_out"))
        for part in traffic["slices"]
    ]
    table(["RACK", "NVLINK OUT", "NVLINK IN", "SCALE-OUT OUT", "SCALE-OUT IN"], rows)
    for alert in traffic["alerts"]:
        summary = Styled(f": {alert['annotations']['summary']}")
        line(state(alert["labels"]["severity"]), summary)


def _rates(part: Data, kind: str) -> list[str | None]:
    traffic, measured = part[kind], part[kind]["measured_nodes"]
    if not measured:
        return [None, None]
    some = f" ({measured} of {part['nodes']} nodes)" if measured < part["nodes"] else ""
    sent, received = (traffic[f"{way}_bytes_per_second"] / measured / 1e9 for way in ("tx", "rx"))
    return [f"{sent:,.1f}", f"{received:,.1f}{some}"]
