"""The types of what the agent tells a supervisor to run.

They are plain dicts, which travel by `marshal`. The supervisor imports this module only for type
checking, because importing `typing` would slow every start.
"""

from typing import NotRequired, TypedDict


class CommandSpec(TypedDict):
    """One command: a job's, a prolog, an epilog or a repair command."""

    command: list[str]
    #: Empty to keep the supervisor's own user, limits and keyring.
    user: str
    allow_root: bool
    directory: str
    environment: dict[str, str]
    #: The time between SIGTERM and SIGKILL, when no order to stop gives one.
    grace_seconds: float
    #: The command is stopped after this long.
    limit_seconds: NotRequired[float]
    umask: NotRequired[int]
    #: How readily the kernel kills it when memory runs out. By default, 0.
    oom_score_adj: NotRequired[int]
    #: Files whose owner becomes `user` before the command starts.
    chown_paths: NotRequired[list[str]]
    #: Why this node cannot run the job's image. If it is set, the command is not started.
    image_problem: NotRequired[str]


class CopySpec(TypedDict):
    """How a run's output is copied to its job's output file."""

    #: Empty for a standby, which is told its path once it has a rank.
    path: str
    user: str
    allow_root: bool
    #: The job's directory, which must exist.
    directory: str
    umask: int
    limit_bytes: int
    #: Begins the last line of a file to which no more can be written.
    cut_short: bytes


class SupervisorSpec(TypedDict):
    #: The run's folder, which supervisor.py describes.
    folder: str
    #: The most output that is retained in that folder.
    output_limit_bytes: int
    main: CommandSpec
    prolog: NotRequired[CommandSpec]
    epilog: NotRequired[CommandSpec]
    output_copy: NotRequired[CopySpec]
    #: By controller, each limit on `main` in words. The run's folder names the control group.
    limits: NotRequired[dict[str, str]]
    #: A line for the top of the output.
    notice: NotRequired[str]
