"""Finding where this process may make control groups, and making one with its limits.

Under systemd that is a delegated scope. The agent's own unit would not do: once a unit's group
hands controllers down to jobs that still run, systemd cannot start the unit again.
"""

import contextlib
import os
import re
import secrets
import select
import subprocess
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nvl.agent.runs.control_groups import INNER, MEMORY, PIDS, Group, is_v1, read, write
from nvl.agent.runs.limit_watch import LimitWatch

_SCOPE = "nvl-runs-"
_SYSTEMD_SECONDS = 15
_SYSTEMD_VARIABLES = "PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"
_SCOPE_PROPERTIES = (
    "Delegate=memory pids",
    "TasksMax=infinity",
    # At shutdown, runs must outlast the agent, or it would report their end as their own crash.
    "DefaultDependencies=no",
)
_WHAT = {MEMORY: "memory", PIDS: "processes"}
#: Under v1, systemd tells a process's unit by these hierarchies. Before release 246, a reload moves
#: each process that they show in the agent's unit back there in every other hierarchy too.
_SYSTEMDS = "name=systemd", "unified"


class Limits(NamedTuple):
    memory_bytes: int
    #: Whether what it has in swap is left out of `memory_bytes`.
    may_swap: bool
    processes: int


@dataclass
class Home:
    #: By controller, the folder in which groups are made, if there is one.
    folders: dict[str, str] = field(default_factory=dict)
    #: By controller, why there is none.
    causes: dict[str, str] = field(default_factory=dict)
    #: It keeps systemd's scope from being empty, and so removed, until its input is closed.
    keeper: subprocess.Popen[bytes] | None = None
    #: Whether it is worth asking systemd again.
    may_mend: bool = False

    @property
    def is_lost(self) -> bool:
        return self.keeper is not None and self.keeper.poll() is not None

    @property
    def lease(self) -> int | None:
        """The home lasts while any process has this descriptor open."""
        return self.keeper.stdin.fileno() if self.keeper and self.keeper.stdin else None

    @property
    def problem(self) -> str:
        if len(self.causes) == 1:
            ((controller, cause),) = self.causes.items()
            return f"{_WHAT[controller]} cannot be limited: {cause}"
        return self.causes.get(MEMORY, "")

    def name_group(self, name: str) -> Group:
        """It is not yet made. Several agents may share a home, so the name is made unique."""
        name = f"nvl-{name}-{secrets.token_hex(4)}"
        return Group(
            {
                controller: f"{folder}/{name}/{INNER}" if is_v1(folder) else f"{folder}/{name}"
                for controller, folder in self.folders.items()
            }
        )


def make(group: Group, limits: Limits) -> None:
    for path in {*group.paths.values()}:
        os.makedirs(path)
    if PIDS in group.paths:
        write(f"{group.paths[PIDS]}/pids.max", limits.processes)
    if path := group.paths.get(MEMORY, ""):
        if is_v1(path):
            write(f"{path}/memory.limit_in_bytes", limits.memory_bytes)
            no_swap = {"memory.memsw.limit_in_bytes": limits.memory_bytes, "memory.swappiness": 0}
        else:
            write(f"{path}/memory.max", limits.memory_bytes)
            no_swap = {"memory.swap.max": 0}
        for name, value in () if limits.may_swap else no_swap.items():
            # A kernel that does not count swap has no such file.
            with contextlib.suppress(FileNotFoundError):
                write(f"{path}/{name}", value)


def find() -> Home:
    """It may wait for systemd. Each controller is proved with a real group and a real process."""
    home = Home()
    try:
        if os.path.isdir("/run/systemd/system"):
            home.keeper = _start_scope()
            # For a v1 controller that is not delegated, the keeper is in a group of systemd's.
            folders = {
                controller: folder
                for controller, folder in _groups_of(home.keeper.pid).items()
                if os.path.basename(folder).startswith(_SCOPE)
            }
            _hand_down({*folders.values()}, home.keeper.pid)
        else:
            folders = _groups_of(os.getpid())
    except OSError as error:
        home.causes = dict.fromkeys(_WHAT, _describe(error))
        home.may_mend = os.geteuid() == 0
    else:
        for controller in _WHAT:
            try:
                _try_out(controller, folders.get(controller))
                home.folders[controller] = folders[controller]
            except OSError as error:
                home.causes[controller] = _describe(error)
    if home.keeper and not home.folders:
        home.keeper.communicate()
        home.keeper = None
    elif home.keeper:
        home.folders = {name: folders[name] for name in _SYSTEMDS if name in folders} | home.folders
    return home


def _describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)


def _start_scope() -> subprocess.Popen[bytes]:
    command = ["systemd-run", "--scope", "--quiet", "--collect", "--no-ask-password"]
    command += [f"--unit={_SCOPE}{secrets.token_hex(4)}", "--description=nvlctl runs"]
    command += [f"--property={each}" for each in _SCOPE_PROPERTIES]
    keeper = subprocess.Popen(
        [*command, *(["--user"] if os.geteuid() else []), "cat"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={name: os.environ[name] for name in _SYSTEMD_VARIABLES if name in os.environ},
        start_new_session=True,
        cwd="/",
    )
    assert keeper.stdin
    assert keeper.stdout
    # systemd-run becomes `cat` only once it is in the scope, so the echo is the sign of that.
    with contextlib.suppress(BrokenPipeError):
        keeper.stdin.write(b"\0")
    said = b""
    while select.select([keeper.stdout], [], [], _SYSTEMD_SECONDS)[0]:
        if (more := keeper.stdout.read(4096)).endswith(b"\0"):
            return keeper
        if not more:
            break
        said += more
    with keeper:
        keeper.kill()
    cause = said.decode(errors="replace").strip().partition("\n")[0] or "it did not answer"
    raise OSError(0, f"systemd gave the agent no scope: {cause}")


def _hand_down(scope_folders: set[str], keeper: int) -> None:
    """Under v2, a group may have either processes or children with controllers."""
    for folder in scope_folders:
        if not is_v1(folder):
            os.mkdir(f"{folder}/keeper")
            write(f"{folder}/keeper/cgroup.procs", keeper)
            for controller in _WHAT.keys() & read(f"{folder}/cgroup.controllers").split():
                write(f"{folder}/cgroup.subtree_control", f"+{controller}")


def _groups_of(pid: int) -> dict[str, str]:
    listing, mounts = Path(f"/proc/{pid}/cgroup"), Path("/proc/self/mountinfo")
    return folders_in(os.fsdecode(listing.read_bytes()), os.fsdecode(mounts.read_bytes()))


def folders_in(listing: str, mounts: str) -> dict[str, str]:
    """A process's folder for each controller, from its `cgroup` file and from `mountinfo`."""
    rows = (line.split(":", 2) for line in listing.splitlines())
    # The line for v2 names no controller. It has those that v1 does not.
    own = {name: PurePosixPath(path) for _, names, path in rows for name in names.split(",")}
    folders = {}
    for line in mounts.splitlines():
        place, _, source = line.partition(" - ")
        root, mount_point = map(_unescape, place.split(" ")[3:5])
        kind, _, options = source.split(" ")[:3]
        for controller in (*_WHAT, *_SYSTEMDS):
            if controller in own:
                path, is_its = (
                    own[controller],
                    kind == "cgroup" and controller in options.split(","),
                )
            else:
                path, is_its = own.get("", PurePosixPath()), kind == "cgroup2"
            if is_its and path.is_relative_to(root) and ".." not in path.parts:
                folders[controller] = str(mount_point / path.relative_to(root))
    return folders


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text)


def _try_out(controller: str, folder: str | None) -> None:
    if folder is None:
        raise OSError(0, f"the agent has no control group with the {controller} controller")
    if not is_v1(folder) and controller not in read(f"{folder}/cgroup.subtree_control").split():
        raise OSError(0, f"{folder} does not delegate the {controller} controller")
    group = Home({controller: folder}).name_group("trial")
    try:
        try:
            make(group, Limits(1 << 30, may_swap=False, processes=100))
        except OSError as error:
            raise OSError(
                0, f"the agent cannot make a group in {folder}: {error.strerror}"
            ) from None
        with contextlib.closing(LimitWatch(group)) as watch:
            if not watch.alarms:
                raise OSError(0, "this kernel does not say when a group exceeds its limit")
        enter = ["/bin/sh", "-c", 'echo 0 > "$0"', *group.doors()]
        if subprocess.run(enter, capture_output=True, check=False).returncode:
            raise OSError(0, f"the agent may not move its processes to {folder}")
    finally:
        group.remove()
