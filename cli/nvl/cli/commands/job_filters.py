"""Choosing jobs by their user, state and name, for `job list` and `job cancel`."""

import fnmatch
from collections.abc import Iterable
from typing import Annotated

import typer

from nvl.cli.render.output import Data
from nvl.client import Client
from nvl.common.config import as_list
from nvl.common.errors import BadInput

_STATES = ("pending", "running", "succeeded", "failed", "cancelled", "ended")

Users = Annotated[
    list[str] | None, typer.Option("--user", metavar="USERS", help="Only these users' jobs.")
]
States = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="STATES", help="Only jobs in these states, such as pending."),
]
Patterns = Annotated[
    list[str] | None,
    typer.Option(
        "--name", metavar="PATTERNS", help="Only jobs whose names match, such as 'sweep-*'."
    ),
]


def words(flag: str, lists: Iterable[str] | None) -> list[str]:
    """An empty one is refused, since an unset variable must not come to mean every job."""
    each = [[str(word).strip() for word in as_list(text)] for text in lists or ()]
    if not all(each):
        raise BadInput(f"{flag} is empty")
    return [*dict.fromkeys(word for some in each for word in some)]


def chosen(jobs: Iterable[Data], users: Users, states: States, patterns: Patterns) -> list[Data]:
    users, patterns = words("--user", users), words("--name", patterns)
    states = [state.lower() for state in words("--state", states)]
    if unknown := next((state for state in states if state not in _STATES), None):
        raise BadInput(f"no job has the state {unknown[:80]!r}; use {', '.join(_STATES)}")
    return [
        job
        for job in jobs
        if (not users or job["user"] in users)
        and (not states or job["state"] in states)
        and (not patterns or any(fnmatch.fnmatchcase(job["name"], each) for each in patterns))
    ]


def own_name(client: Client) -> str:
    # Only this needs cryptography, which is slow to import.
    from nvl.pki.certificates import identity_of, leaf_of

    identity = identity_of(leaf_of(client.config.tls.read().cert))
    assert identity, "the controller answers only a certificate that names its holder"
    return identity.name
