"""Printing jobs for people."""

import shlex

from nvl.cli import sizes
from nvl.cli.durations import spell
from nvl.cli.render import training_views
from nvl.cli.render.output import (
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
from nvl.common import output_files
from nvl.common.hostlist import compress

_UNRECORDED = "The store has no record of it. It can be cancelled, but not recovered."


def sentence(job: Data) -> str:
    return f"{job['name']} {job['state']}: {_reason(job)}"


def _reason(job: Data) -> str:
    reason: str = job["reason"]
    if not (position := job["queue_position"]):
        return reason
    place = "first" if position == 1 else f"number {position:,}"
    start = (
        f", and should start by {moment(job['expected_start'])}" if job["expected_start"] else ""
    )
    return f"{reason.rstrip('.')}. It is {place} in the queue{start}."


def each_in_brief(jobs: list[Data]) -> None:
    for job in jobs:
        in_brief(job)


def in_brief(job: Data) -> None:
    line(job["name"], " ", _state(job), ": ", _reason(job))
    if job["unreached"]:
        line(_unreached(job))


def _state(job: Data) -> Styled:
    marks = [mark for mark in ("held", "unrecorded", "unreached") if job[mark]]
    return Styled(",".join([job["state"], *marks]), "yellow") if marks else state(job["state"])


def _unreached(job: Data) -> str:
    nodes = compress(job["unreached"])
    return f"Could not reach {nodes}. The job may still be running there until the node returns."


def list_order(job: Data) -> tuple[int, int]:
    """For a stable sort of jobs that come oldest first."""
    if job["finished_at"]:
        return 0, 0
    if job["state"] == "running":
        return 1, 0
    return (2, job["queue_position"]) if job["queue_position"] else (3, -job["priority"])


def listing(jobs: list[Data]) -> None:
    table(
        ["NAME", "USER", "STATE", "NODES", "GENERATION", "TIME", "PRIORITY", "ID", "REASON"],
        [
            (
                job["name"],
                job["user"],
                _state(job),
                job["nodes"],
                job["generation"],
                age(job["started_at"] or job["submitted_at"], job["finished_at"]),
                job["priority"],
                job["id"],
                _reason_in_list(job),
            )
            for job in jobs
        ],
    )


def _reason_in_list(job: Data) -> str:
    remarks = [_unreached(job)] if job["unreached"] else []
    if job["verdict"] and job["verdict"]["blame"] != "none":
        remarks.append(f"Verdict: {job['verdict']['blame']}")
    return ". ".join([_reason(job), *remarks])


def _idle(nodes: list[Data]) -> str:
    by_gpus: dict[str, list[str]] = {}
    for each in nodes:
        by_gpus.setdefault(", ".join(map(str, each["gpus"])), []).append(each["node"])
    return "; ".join(f"GPU {gpus} of {compress(names)}" for gpus, names in by_gpus.items())


def _memory(job: Data) -> str:
    limit = f"{sizes.spell(job['memory_bytes'])} on each node" if job["memory_bytes"] else ""
    if limit and job["uncontained"]:
        nodes = compress(job["uncontained"])
        return f"{limit}, but not enforced on {nodes}; `nvlctl node show` says why"
    return limit


def in_full(job: Data) -> None:
    if job["state"] == "failed" and job["failure"]:
        _failure(job["failure"])
    limit, is_own = job["time_limit_seconds"], job["scheduler"] in ("", "nvlctl")
    is_placed_by_nvlctl = is_own or job["recovery"] != "unspecified"
    shape = f"{job['nodes']} in slices of {job['slice_size']}"
    recovery = job["recovery"] + ", degradable" * job["degradable"]
    shape += f", each wanting {count(job['spares_wanted'], 'spare')}"
    fields(
        ("Job", job["name"]),
        ("Title", job["title"]),
        ("Id", job["id"]),
        ("State", state(job["state"])),
        ("Reason", _reason(job)),
        ("Service", job["service"]),
        ("After", ", ".join(job["after"])),
        ("Verdict", job["verdict"] and "{blame}: {summary}".format_map(job["verdict"])),
        ("Held", f"until `nvlctl job release {job['name']}`" if job["held"] else None),
        ("Unrecorded", _UNRECORDED if job["unrecorded"] else None),
        ("Unreached", _unreached(job) if job["unreached"] else None),
        ("Generation", job["generation"]),
        ("User", job["user"]),
        ("Requeues", job["requeues"] or None),
        ("Nodes", shape if is_placed_by_nvlctl else job["nodes"]),
        ("Only racks", compress(job["racks"])),
        ("Only nodes", compress(job["nodelist"])),
        ("Not nodes", compress(job["exclude"])),
        ("Priority", job["priority"] if is_own else None),
        ("GPUs", job["gpus"] or None),
        ("Idle GPUs", _idle(job["idle_gpus"])),
        ("Recovery", recovery if is_placed_by_nvlctl else None),
        (
            "Gives way",
            "preemptible" if job["preemptible"] else "restartable" if job["restartable"] else None,
        ),
        ("Time", f"{spell(job['ran_seconds'])} of {spell(limit)}" if limit else None),
        ("Memory", _memory(job)),
        ("Retries", f"{job['retries_used']} of {job['retries']} used" if job["retries"] else None),
        ("Command", "an interactive prompt" if job["interactive"] else shlex.join(job["command"])),
        ("Image", job["image"]),
        ("Directory", job["directory"]),
        ("Output", _output(job) if is_own else None),
        ("Submitted", moment(job["submitted_at"])),
        ("Started", moment(job["started_at"])),
        ("Finished", moment(job["finished_at"])),
    )
    if job["slices"]:
        line()
        slices(job)
    if job["suspects"]:
        heading("Suspects")
        table([], [(moment(s["at"]), s["kind"], s["node"], s["evidence"]) for s in job["suspects"]])
    training_views.draw(job)
    if evidence := job["verdict"] and job["verdict"]["evidence"]:
        heading("Seen on its nodes")
        table([], [(moment(each["at"]), each["kind"], each["summary"]) for each in evidence])
    if len(job["history"]) > 1:
        heading("Generations")
        table([], [(g["generation"], moment(g["at"]), g["reason"]) for g in job["history"]])


def _output(job: Data) -> str | None:
    if not job["directory"]:
        return None
    pattern = output_files.settle(job["output_pattern"], job["directory"], job["nodes"])
    if job["output_pattern"]:
        return pattern
    return pattern.replace("%x", job["name"]).replace("%j", job["id"])


def slices(job: Data, indent: str = "") -> None:
    def spares(part: Data) -> str:
        return compress(part["spares"]) + (
            f" (lent: {compress(part['lent'])})" if part["lent"] else ""
        )

    rows = [(part["rack"], compress(part["nodes"]), spares(part)) for part in job["slices"]]
    table(["RACK", "MEMBERS IN RANK ORDER", "SPARES"], rows, indent)


def preview(job: Data) -> None:
    dry_run_events(job["events"])
    line()
    line(job["name"], " would be ", state(job["state"]), ": ", _reason(job))
    if job["slices"]:
        slices(job)


def dry_run_events(events: list[Data]) -> None:
    line("Nothing was changed. This would happen:")
    for event in events:
        line("  ", event["message"])


def _failure(failure: Data) -> None:
    status = failure["status"]
    how = f"exit status {status}" if status > 0 else f"signal {-status}"
    line(Styled(f"Rank {failure['rank']} on {failure['node']} failed first: {how}", "red", True))
    for text in failure["last_lines"].splitlines():
        line("  | ", text)
    line()
