"""Printing services for people."""

import shlex

from nvl.cli.render import job_views
from nvl.cli.render.output import Data, Styled, count, fields, line, moment, state, table
from nvl.common.hostlist import compress


def _state(service: Data) -> Styled:
    word = service["state"].replace("_", " ")
    return Styled(word, "red") if service["state"] == "update_stopped" else state(word)


def _ready(service: Data) -> str:
    return f"{service['ready']} of {service['wanted']}"


def sentence(service: Data) -> str:
    return f"{service['name']} has {_ready(service)} replicas ready. {service['reason']}".rstrip()


def listing(services: list[Data]) -> None:
    table(
        ["NAME", "USER", "STATE", "READY", "NODES EACH", "REVISION", "REASON"],
        [
            (s["name"], s["user"], _state(s), _ready(s), s["nodes"], s["revision"], s["reason"])
            for s in services
        ],
    )


def in_full(service: Data) -> None:
    if service["events"]:
        job_views.dry_run_events(service["events"])
        line()
    path = service["ready_path"]
    fields(
        ("Service", service["name"]),
        ("State", _state(service)),
        ("Reason", service["reason"]),
        ("User", service["user"]),
        ("Ready", f"{_ready(service)}, each of {count(service['nodes'], 'node')}"),
        ("Revision", service["revision"]),
        ("Command", shlex.join(service["command"])),
        ("Probe", f"GET {path}" if path else "its port is open"),
        ("Submitted", moment(service["submitted_at"])),
    )
    rows = [
        _row(replica, "ready" if replica["ready"] else replica["state"])
        for replica in service["replicas"]
    ]
    rows += [_row(replica, "leaving") for replica in service["leaving"]]
    if rows:
        line()
        table(["JOB", "STATE", "REVISION", "ENDPOINT", "RACK", "NODES", "REASON"], rows)


def _row(replica: Data, word: str) -> tuple[object, ...]:
    shown = Styled(
        "not ready" if word == "running" else word, "green" if word == "ready" else "yellow"
    )
    where = replica["endpoint"], replica["rack"], compress(replica["nodes"])
    return replica["job"], shown, replica["revision"], *where, replica["reason"]


def endpoints(listed: list[str]) -> None:
    for endpoint in listed:
        line(endpoint)
