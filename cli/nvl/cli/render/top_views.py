"""Laying out the pages of `nvlctl top`. Each starts with what needs a person's attention."""

from dataclasses import dataclass, replace
from enum import StrEnum

from nvl.cli.render import fabric_heatmap, rack_map, status_views
from nvl.cli.render.output import Data, Styled, age, count, state
from nvl.cli.render.screen import Row, aligned, clip, fold, in_columns, row

METRICS = ("use", "loss", "stall")
#: The scale-out network's alerts, worst first, with the words and the metric for each.
_FABRIC_ALERTS = {
    "ScaleOutPacketLoss": ("packet loss", "loss", "red"),
    "ScaleOutCongestion": ("congestion", "stall", "yellow"),
}
_TROUBLES = {
    "X": "failed",
    "?": "unknown",
    "~": "degraded",
    "=": "drained",
    rack_map.UNAVAILABLE: "unavailable",
}


class Page(StrEnum):
    ALL = "all"
    RACKS = "racks"
    JOBS = "jobs"
    INCIDENTS = "incidents"
    FABRIC = "fabric"


@dataclass(frozen=True)
class Position:
    page: Page = Page.ALL
    scroll: int = 0
    #: Of `METRICS`. None until a person chooses.
    metric: str | None = None


def shown_metric(seen: Data, position: Position) -> str:
    """Unless a person has chosen, the one that shows what is wrong."""
    firing = {alert["labels"]["alertname"] for alert in seen["alerts"]}
    telling = (metric for name, (_, metric, _) in _FABRIC_ALERTS.items() if name in firing)
    return position.metric or next(telling, METRICS[0])


def frame(seen: Data, position: Position, width: int, height: int) -> tuple[list[Row], Position]:
    """At most so many rows of at most that width, and the position within what there is."""
    head = _summary(seen, width)
    room, metric = max(0, height - len(head) - 1), shown_metric(seen, position)
    if position.page is Page.ALL:
        body = _everything(seen, metric, width, room)
    else:
        title, *lines = fold(_part(seen, position.page, metric, width), width)
        position = replace(position, scroll=max(0, min(position.scroll, len(lines) - room + 1)))
        body = [title, *_some(lines[position.scroll :], room - 1, "j scrolls")]
    keys: list[object] = []
    for number, page in enumerate(Page, 1):
        is_here = page is position.page
        keys.append(Styled(f"{number} {page}  ", "cyan" if is_here else None, is_here))
    body += [[]] * (room - len(body))
    rows = [*head, *body[:room], row(*keys, "m metric  j/k scroll  q quit")]
    return [clip(each, width) for each in rows[:height]], position


def _part(seen: Data, page: Page, metric: str, width: int) -> list[Row]:
    """Its first row is its title."""
    if page is Page.RACKS:
        return _racks(seen, width)
    if page is Page.FABRIC:
        return _fabric(seen, metric, width)
    return _jobs(seen) if page is Page.JOBS else _incidents(seen)


def _everything(seen: Data, metric: str, width: int, room: int) -> list[Row]:
    """Each part gets an equal share of the rows, and what a short one leaves goes to the others."""
    parts = {page: _part(seen, page, metric, width) for page in [*Page][1:]}
    if len(parts[Page.RACKS]) > room // 2:
        parts[Page.RACKS] = _racks_in_brief(seen, width)
    for page in (Page.INCIDENTS, Page.JOBS, Page.RACKS, Page.FABRIC):
        roomy = parts | {page: fold(parts[page], width)}
        if sum(map(len, roomy.values())) <= room or len(roomy[page]) <= room // len(parts):
            parts = roomy
    shares = {}
    for done, page in enumerate(sorted(parts, key=lambda page: len(parts[page]))):
        shares[page] = min(len(parts[page]), room // (len(parts) - done))
        room -= shares[page]
    return [
        line
        for number, (page, lines) in enumerate(parts.items(), 2)
        for line in _some(lines, shares[page], f"{number} shows all")
    ]


def _some(lines: list[Row], most: int, hint: str) -> list[Row]:
    if len(lines) <= most or most < 2:
        return lines[: max(0, most)]
    return [*lines[: most - 1], row(f"  {len(lines) - most + 1:,} more rows: {hint}")]


def _title(*words: str) -> list[Styled]:
    return [Styled(word, bold=True) for word in words]


def _summary(seen: Data, width: int) -> list[Row]:
    status = seen["status"]
    nodes, mode = status["nodes"], status["mode"]
    mode = "halted" if status["halted"] else "paused" if status["paused"] else mode
    health = [
        Styled(f"  {nodes[kind]:,} {kind}", state(kind).colour)
        for kind in ("healthy", "degraded", "failed", "unknown")
        if nodes[kind]
    ]
    bare = len(status["without_spares"])
    rows = [
        row(
            Styled("nvlctl ", bold=True),
            f"{status['now'][11:19]}Z  ",
            Styled(mode, {"enforce": "green", "halted": "red"}.get(mode, "yellow")),
            f"  {count(status['racks'], 'rack')}",
            *health,
        ),
        row(
            status_views.use(nodes),
            Styled(f"; {count(bare, 'slice')} with no spare" * bool(bare), "yellow"),
        ),
    ]
    if overlaps := status_views.overlaps(nodes):
        rows.append(row(f"Among these: {overlaps}"))
    troubles = (
        [f"This screen is out of date: {seen['outage']}"]
        if "outage" in seen
        else status["problems"]
    )
    red = [row(Styled(text, "red")) for text in troubles]
    return fold(rows, width) + _some(red, 3, "`nvlctl status` shows all")


def _trouble(rack: Data) -> Styled:
    """The worst that its nodes show, else how busy they are."""
    nodes = rack["nodes"]
    if rack["fault"]:
        return Styled("!", "bright_red", bold=True)
    for health, (mark, colour) in rack_map.MARKS.items():
        if any(node["health"] == health for node in nodes):
            return Styled(mark, colour, bold=True)
    if any(node["holds"] for node in nodes):
        return Styled("=")
    if any(node["job"] for node in nodes):
        return Styled("#", "green")
    return Styled("." if all(map(rack_map.is_free, nodes)) else rack_map.UNAVAILABLE)


def _racks_title(meanings: dict[str, str], cells: list[Styled], always: str = "") -> Row:
    """The legend has only the marks that are in use, since all of them would not fit a row."""
    used = {cell.text for cell in cells} | {*always}
    return row(*_title("RACKS"), *(f"  {m} {text}" for m, text in meanings.items() if m in used))


def _racks(seen: Data, width: int) -> list[Row]:
    numbers = {job["name"]: number for number, job in enumerate(seen["jobs"])}
    longest = max((len(rack["name"]) for rack in seen["racks"]), default=0)
    strips = [rack_map.strip(rack["nodes"], numbers) for rack in seen["racks"]]
    rows = [
        row(Styled(f"{rack['name']:<{longest}} ", "red" if rack["fault"] else None), *strip)
        for rack, strip in zip(seen["racks"], strips, strict=True)
    ]
    meanings = {"A": "member", "a": "spare", "+": "lent", ".": "free", "-": "reserved"}
    meanings |= {rack_map.SHARED: "shared"} | _TROUBLES
    title = _racks_title(meanings, [cell for strip in strips for cell in strip], always="Aa")
    return [title, *in_columns(rows, width)]


def _racks_in_brief(seen: Data, width: int) -> list[Row]:
    """A letter for each rack, in groups of eight after the first one's name."""
    racks = seen["racks"]
    names = (rack["name"] for rack in racks[::8])
    groups = aligned([[name if len(name) <= 7 else f"*{name[-6:]}"] for name in names], gap=0)
    marks = [*map(_trouble, racks)]
    for number, group in enumerate(groups):
        group += [Styled(" "), *marks[8 * number : 8 * number + 8]]
    meanings = {"#": "busy", ".": "idle", "!": "NVLink down"} | _TROUBLES | {"X": "failed node"}
    return [_racks_title(meanings, marks), *in_columns(groups, width)]


def _jobs(seen: Data) -> list[Row]:
    def cells(number: int, job: Data) -> tuple[object, ...]:
        spares = sum(len(part["spares"]) for part in job["slices"])
        wanted = job["spares_wanted"] * job["nodes"] // (job["slice_size"] or 1)
        is_short = job["state"] == "running" and spares < wanted
        return (
            rack_map.letter(number)._replace(text=f"{rack_map.letter(number).text} {job['name']}"),
            job["user"],
            state(job["state"]),
            job["nodes"],
            Styled(f"{spares}/{wanted}", "yellow" if is_short else None),
            age(job["started_at"] or job["submitted_at"]) or "-",
            job["reason"],
        )

    jobs = sorted(enumerate(seen["jobs"]), key=lambda each: -each[1]["nodes"])
    title = _title("JOBS", "USER", "STATE", "NODES", "SPARES", "AGE", "REASON")
    return aligned([title, *(cells(*each) for each in jobs)]) if jobs else [_none("JOBS")]


def _incidents(seen: Data) -> list[Row]:
    alerts = seen["alerts"][::-1]
    alerts.sort(key=lambda alert: alert["labels"]["severity"] != "critical")
    rows = [
        (
            Styled(alert["labels"]["alertname"], state(alert["labels"]["severity"]).colour),
            alert["annotations"].get("incident", "-"),
            age(alert["starts_at"]),
            alert["annotations"].get("summary", ""),
        )
        for alert in alerts
    ]
    return (
        aligned([_title("INCIDENTS", "NO", "AGE", "WHAT"), *rows]) if rows else [_none("INCIDENTS")]
    )


def _none(title: str) -> Row:
    return row(*_title(title), "  none")


def _fabric(seen: Data, metric: str, width: int) -> list[Row]:
    """Alerts are told whatever the metric, since a port that is down or idle loses nothing."""
    view, labels = seen["fabric"][metric], [alert["labels"] for alert in seen["alerts"]]
    title = row(*_title("SCALE-OUT"))
    for name, (words, _, colour) in _FABRIC_ALERTS.items():
        if number := sum(each["alertname"] == name for each in labels):
            title.append(Styled(f"  ! {count(number, f'{words} alert')}", colour, bold=True))
    rack_of = {node["name"]: rack["name"] for rack in seen["racks"] for node in rack["nodes"]}
    blamed = {
        each.get("rack") or rack_of.get(each.get("node"))
        for each in labels
        if each["alertname"] in _FABRIC_ALERTS
    }

    def order(name: str) -> tuple[bool, float]:
        highest = max(filter(None, view["racks"][name]), default=0)
        return name not in blamed, -round(highest, 1 if metric == "use" else 5)

    racks = {
        (name or "(no rack)") + " !" * (name in blamed): view["racks"][name]
        for name in sorted(view["racks"], key=order)
    }
    _, *rows = fabric_heatmap.terminal_rows(metric, view["rails"], racks)
    rails = ", ".join(map(str, view["rails"]))
    title += row(f"  {metric} on rails {rails}, worst first" if rows else "  no port is watched")
    return [title, *in_columns(aligned(rows, gap=1), width)]
