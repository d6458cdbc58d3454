"""The two ways in which a check does not pass."""

FAILED, BROKEN = 1, 125


class NodeFailed(Exception):
    """Only for evidence against the hardware, since it takes a node out of service."""


class CheckBroken(Exception):
    """The check could not judge, and blames no node."""


def first_of(causes: list[str]) -> str:
    return f"{causes[0][:250]} (and {len(causes) - 1} more)" if causes[1:] else causes[0]
