"""Printing the cluster's status for people."""

from nvl.cli.render.output import Data, Styled, count, fields


def tally(counts: Data, *kinds: str) -> str:
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds if counts.get(kind))


def use(nodes: Data) -> str:
    """Each node counts once, so these add up to the total."""
    counts = {kind: nodes[kind] for kind in ("members", "spares", "free")}
    counts |= {
        f"{kind} in another scheduler": nodes.get(f"outside_{kind}", 0) for kind in ("busy", "idle")
    }
    counts["unavailable"] = max(0, nodes["total"] - sum(counts.values()))
    names = {"members": "member", "spares": "spare"}
    parts = (
        count(n, names[kind]) if kind in names else f"{n:,} {kind}"
        for kind, n in counts.items()
        if n
    )
    return ", ".join(parts) or "no nodes"


def overlaps(nodes: Data) -> str:
    """What cuts across `use`: a drained node, for one, may still be a member."""
    return tally(
        nodes | {"drained": nodes["held"], "reserved": nodes["kept"]}, "drained", "lent", "reserved"
    )


def draw_status(view: Data) -> None:
    nodes, shed = view["nodes"], view["telemetry_shed"]
    health = tally(nodes, "healthy", "degraded", "failed", "unknown") or "none"
    states = "running", "pending", "unrecorded", "succeeded", "failed", "cancelled"
    observing = Styled("observe: nothing is recovered automatically", "yellow")
    waiting = f"; {view['undelivered']:,} undelivered" if view["undelivered"] else ""
    fields(
        ("Controller", view["version"]),
        ("Mode", observing if view["mode"] == "observe" else view["mode"]),
        ("Automation", _automation(view)),
        ("Nodes", f"{nodes['total']:,} in {count(view['racks'], 'rack')}: {health}"),
        ("Use", use(nodes)),
        ("Among these", overlaps(nodes)),
        (
            "No spare",
            ", ".join(
                f"{s['job']} slice {s['slice']} in {s['rack']}" for s in view["without_spares"]
            ),
        ),
        ("Jobs", tally(view["jobs"], *states) or "none"),
        ("Idle GPUs", _idle(view["idle_gpus"])),
        ("Alerts", f"{view['alerts_firing']:,} firing{waiting}"),
        ("Workers", ", ".join(view["telemetry_workers"])),
        (
            "Overload",
            f"an agent was told to hold back its counters {count(shed, 'time')}" if shed else None,
        ),
        *(("Withheld", Styled(text, "yellow")) for text in view["withheld"]),
        *(("Problem", Styled(text, "red")) for text in view["problems"]),
    )


def _idle(by_job: dict[str, int]) -> str:
    worst = sorted(by_job, key=lambda job: -by_job[job])
    more = [f"more in {count(len(worst) - 3, 'other job')}"] * (len(worst) > 3)
    return ", ".join([*(f"{by_job[job]:,} in {job}" for job in worst[:3]), *more])


def _automation(view: Data) -> object:
    if view["halted"]:
        return Styled(
            "halted: too many nodes failed or went silent; run `nvlctl resume` to continue", "red"
        )
    if view["paused"]:
        return Styled(f"paused {view['paused']}", "yellow")
    used = f"it has used {view['budget_spent']:,} of its budget of {count(view['budget'], 'node')}"
    return f"running; {used}" if view["mode"] == "enforce" else None
