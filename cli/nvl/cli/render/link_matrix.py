"""The picture that `nvlctl rack show` draws: a row for each GPU, a column for each switch chip."""

from collections.abc import Callable

from nvl.cli.render.output import Data, Styled, fields, heading, line, state, table

_UNKNOWN = Styled("?", "yellow")
_GAP = "   "


def draw(rack: Data) -> None:
    links = [link for gpu in rack["gpus"] for link in gpu["links"]]
    up, down = (sum(link["up"] is value for link in links) for value in (True, False))
    serving = sum(node["schedulable"] for node in rack["nodes"])
    fields(
        ("Rack", rack["name"]),
        ("Domain", rack["id"]),
        (
            "NVLink fabric",
            Styled(f"out of service: {rack['fault']}", "red") if rack["fault"] else "in service",
        ),
        ("Nodes", f"{len(rack['nodes'])}, {serving} schedulable"),
        (
            "NVLinks",
            f"{up:,} up, {down:,} down, {len(links) - up - down:,} unknown" if links else "none",
        ),
    )
    if links:
        line()
        _matrix(rack["gpus"], max(link["tx_bytes_per_second"] or 0 for link in links))
    if rack["switches"]:
        heading("Switch trays")
        _switches(rack["switches"])


def _matrix(gpus: list[Data], busiest: float) -> None:
    def traffic(link: Data) -> Styled:
        rate = link["tx_bytes_per_second"]
        return _UNKNOWN if rate is None else Styled(str(round(9 * rate / busiest)) if rate else ".")

    panels: dict[str, Callable[[Data], Styled]] = {
        "STATE": _state,
        "ERRORS": _errors,
        "TRAFFIC": traffic,
    }
    chips = range(max(len(gpu["links"]) for gpu in gpus))
    width, margin = max(len(chips), len("TRAFFIC")), max(len(gpu["node"]) for gpu in gpus) + 4
    tens = "".join(str(chip // 10) if chip >= 10 else " " for chip in chips)
    ones = "".join(str(chip % 10) for chip in chips)
    for label, cells in (("", list(panels)), ("", [tens] * 3), ("CHIP", [ones] * 3)):
        line(
            Styled(
                label.ljust(margin) + "".join(_GAP + c.ljust(width) for c in cells).rstrip(),
                bold=True,
            )
        )
    for gpu in gpus:
        row: list[object] = [f"{gpu['node']}/{gpu['index']}".ljust(margin)]
        for cell in panels.values():
            row += [_GAP, *map(cell, gpu["links"]), " " * (width - len(gpu["links"]))]
        line(*row)
    line()
    line("STATE    . up   X down   ? unknown")
    line("ERRORS   in the last day: . none   1 fewer than 10   2 fewer than 100, and so on")
    line(f"TRAFFIC  sent, from 0 to 9, where 9 is the busiest link's {busiest / 1e9:.1f} GB/s")


def _state(link: Data) -> Styled:
    return (
        _UNKNOWN if link["up"] is None else Styled(".") if link["up"] else Styled("X", "red", True)
    )


def _errors(link: Data) -> Styled:
    if link["errors"] is None:
        return _UNKNOWN
    return (
        Styled(str(min(9, len(str(link["errors"])))), "yellow") if link["errors"] else Styled(".")
    )


def _switches(trays: list[Data]) -> None:
    names = [reading["name"] for reading in trays[0]["readings"]]
    rows = []
    for tray in trays:
        readings = {reading["name"]: reading for reading in tray["readings"]}
        notes = dict.fromkeys(r["detail"] for r in tray["readings"] if r["state"] != "ok")
        states = [state(readings[name]["state"]) if name in readings else None for name in names]
        rows.append((tray["name"], ",".join(map(str, tray["chips"])), *states, "; ".join(notes)))
    table(["TRAY", "CHIPS", *map(str.upper, names), "WHY"], rows)
