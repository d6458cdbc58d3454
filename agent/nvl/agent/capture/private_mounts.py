"""Keeping only the mounts that the checked paths lie on, without their servers and exports."""

import re
from collections.abc import Collection, Iterable

from nvl.agent.capture.aliases import Aliases
from nvl.agent.capture.model import SystemCalls
from nvl.agent.capture.private_text import without_hosts
from nvl.agent.config import HostConfig
from nvl.agent.host.volumes import mount_of

#: As SMB names its server, and as NFS and Lustre do.
_SERVERS = re.compile(r"//([^/]+)/|([^/]+):/")
_SOURCES = re.compile(r" - \S+ (\S+)")
_NEEDS_ESCAPE = re.compile(r"[ \t\n\\]")


def clean_mounts(
    calls: SystemCalls, mounts: list[str], hosts: set[str], aliases: Aliases
) -> list[str]:
    """Changes `calls`, adds the file servers to `hosts`, and returns the mounts' new paths."""
    table = calls.mount_table.get("")
    real_paths = [answer.value for answer in calls.real_path.values() if answer.value]
    needed = _needed_lines(table.value or "", real_paths) if table else []
    # Of every mount, since where a dead one lies is not known.
    for source in _SOURCES.findall((table and table.value) or ""):
        if found := _SERVERS.match(source):
            for name in re.findall(r"[\w.-]{3,}", found[1] or found[2]):
                hosts |= {name, name if name[0].isdigit() else name.partition(".")[0]}

    # What was typed stays. Where a link leads may be a user's folder or an export.
    typed = {name for path in mounts for name in path.split("/")}
    usual = {name for path in HostConfig().disks for name in path.split("/")}

    def clean_name(name: str) -> str:
        if name in usual:
            return name
        return without_hosts(name, hosts, aliases) if name in typed else aliases.of(name)

    def clean(path: str) -> str:
        return "/".join(map(clean_name, path.split("/")))

    calls.space = {clean(path): answer for path, answer in calls.space.items()}
    calls.real_path = {clean(path): answer for path, answer in calls.real_path.items()}
    for answer in calls.real_path.values():
        answer.value = answer.value and clean(answer.value)
    if table and table.value:
        table.value = "".join(
            _line(clean(point), own, shared, aliases) for point, own, shared in needed
        )
    return [clean(path) for path in mounts]


def _needed_lines(table: str, paths: Collection[str]) -> list[tuple[str, list[str], list[str]]]:
    """Each line's mount point, and its fields before and after the dash."""
    points = {mount.point for path in paths if (mount := mount_of(path, table))}
    needed = []
    for line in table.split("\n"):
        own, _, shared = (part.split(" ") for part in line.partition(" - "))
        needed += [
            (point, own, shared)
            for point in points
            if own[4:5] == [_escaped(point)] and mount_of(point, line)
        ]
    return needed


def _line(point: str, own: list[str], shared: list[str], aliases: Aliases) -> str:
    kind, source, options = shared[:3]
    before = [*own[:3], aliases.of(own[3]), _escaped(point), _flags(own[5].split(","))]
    after = [kind, source if source == kind else aliases.of(source), _flags(options.split(","))]
    return " ".join([*before, "-", *after]) + "\n"


def _flags(options: Iterable[str]) -> str:
    """Options with values name addresses, users and folders."""
    return ",".join(option for option in options if re.fullmatch(r"\w+", option))


def _escaped(point: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"\\{ord(found[0]):03o}", point)
