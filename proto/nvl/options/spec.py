"""A job's options, and the checks on them that need no look at the cluster.

The fields of `JobSpec` are a stored format: add only fields that have defaults, and rename none.
"""

import re
from dataclasses import dataclass, field
from enum import StrEnum

MAX_NODES = 65536
MAX_SECONDS = 366 * 86400
MAX_RETRIES = 1000
MAX_LAUNCH_BYTES = 256 * 1024
MAX_AFTER = 1000
MIN_MEMORY_BYTES, MAX_MEMORY_BYTES = 16 << 20, 1 << 50
#: The signals that a job can catch, and that mean nothing else to it.
WARNING_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGURG")

JOB_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
# A leading dash would make it one of the launch wrapper's options.
_IMAGE = re.compile(r"(?!-)[^\x00-\x20\x7f]{1,1024}")
_OUTPUT_PATTERN = re.compile(r"(?:[^%\x00]|%[0-9]?[%xjuNtng]){1,1024}")
JOB_ID = re.compile(r"[0-9a-f]{32}")


class Recovery(StrEnum):
    RESTART = "restart"
    IN_PLACE = "in-place"


@dataclass(frozen=True, slots=True)
class JobSpec:
    """What a job asks for. `SubmitJobRequest` in operator.proto has the same fields."""

    name: str
    user: str
    nodes: int
    command: tuple[str, ...]
    #: How many nodes must share a rack. With None, the controller chooses on submission.
    slice_size: int | None = None
    #: For each slice. With None, the controller chooses on submission.
    spares: int | None = None
    priority: int = 0
    #: The job may be stopped and moved to make room for another.
    restartable: bool = False
    recovery: Recovery = Recovery.RESTART
    #: How many restarts are allowed after application errors.
    retries: int = 0
    directory: str = "/"
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    #: The job may borrow idle nodes, and may be preempted. Such a job is also `restartable`.
    preemptible: bool = False
    #: The limit on its running time, over all its generations.
    time_limit_seconds: float | None = None
    #: The signal that warns it of a stop, such as "SIGUSR1". Empty for the site's default.
    warning_signal: str = ""
    #: With no node to swap in, the job goes on without the GPUs that have failed.
    degradable: bool = False
    #: The GPUs in a replica, or None for one node's. A size that nvl.trainer reports overrides it.
    tensor_parallel: int | None = None
    #: Its spares start the command too, and wait for a rank.
    warm_spares: bool = False
    image: str = ""
    output_pattern: str = ""
    #: None for the agent's default.
    umask: int | None = None
    #: By name: the only racks and nodes that it may have, if any are given, and nodes it may not.
    racks: tuple[str, ...] = ()
    nodelist: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    #: By name or id, the jobs that must succeed first.
    after: tuple[str, ...] = ()
    #: On each node. None for the agent's limit.
    memory_bytes: int | None = None
    #: It holds nodes for its user's shells, and ends without them.
    interactive: bool = False


class BadOption(ValueError):
    pass


def check_spec(spec: JobSpec) -> None:
    """Raises `BadOption` for options that no cluster would accept."""
    if not JOB_NAME.fullmatch(spec.name):
        raise BadOption(
            f"bad job name {spec.name[:80]!r}: use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    for what, value, low, high in (
        ("nodes", spec.nodes, 1, MAX_NODES),
        ("slice", spec.slice_size, 1, MAX_NODES),
        ("spares", spec.spares, 0, MAX_NODES),
        ("retries", spec.retries, 0, MAX_RETRIES),
        ("priority", spec.priority, -1_000_000, 1_000_000),
        ("tensor-parallel", spec.tensor_parallel, 1, MAX_NODES),
        ("umask", spec.umask, 0, 0o777),
    ):
        if value is not None and not low <= value <= high:
            raise BadOption(f"{what} must be from {low:,} to {high:,}, not {value}")
    if spec.time_limit_seconds is not None and not 1 <= spec.time_limit_seconds <= MAX_SECONDS:
        raise BadOption(f"a time limit must be from 1 to {MAX_SECONDS:,} s")
    if spec.warning_signal:
        warning_signal(spec.warning_signal)
    if spec.slice_size and spec.nodes % spec.slice_size:
        raise BadOption(f"a slice of {spec.slice_size} does not divide {spec.nodes} nodes")
    if spec.tensor_parallel and not spec.degradable:
        raise BadOption("--tensor-parallel needs --degradable")
    if spec.warm_spares and spec.recovery is not Recovery.IN_PLACE:
        raise BadOption("--warm-spares needs --recovery in-place")
    if (
        spec.memory_bytes is not None
        and not MIN_MEMORY_BYTES <= spec.memory_bytes <= MAX_MEMORY_BYTES
    ):
        raise BadOption("a limit on memory must be from 16M to 1,024T")
    if len(spec.after) > MAX_AFTER:
        raise BadOption(f"a job can wait for at most {MAX_AFTER:,} others")
    if spec.name in spec.after:
        raise BadOption(
            f"{spec.name} cannot come after itself; for an earlier job of that name, give its id"
        )
    _check_launch(spec)


def warning_signal(name: str) -> str:
    """The signal's full name. `name` may be in any case, with or without its SIG."""
    full = "SIG" + name.strip().upper().removeprefix("SIG")
    if full not in WARNING_SIGNALS:
        raise BadOption(f"{name[:80]!r} cannot warn a job; use {', '.join(WARNING_SIGNALS)}")
    return full


def _check_launch(spec: JobSpec) -> None:
    if not spec.command or not spec.command[0]:
        raise BadOption("the job has no command; give it after --")
    if not spec.directory.startswith("/"):
        raise BadOption(f"the directory {spec.directory[:80]!r} is not an absolute path")
    if any(not name or "=" in name for name in spec.environment):
        raise BadOption("an environment variable's name is empty or contains '='")
    if spec.image and not _IMAGE.fullmatch(spec.image):
        raise BadOption(
            f"the image {spec.image[:80]!r} has a space or a leading dash, or is too long"
        )
    if spec.output_pattern and not _OUTPUT_PATTERN.fullmatch(spec.output_pattern):
        raise BadOption(
            f"bad output pattern {spec.output_pattern[:80]!r}: use up to 1,024 characters, with "
            "%x, %j, %u, %N, %t, %g and %%"
        )
    launch = "".join([*spec.command, spec.directory, *spec.environment, *spec.environment.values()])
    if "\0" in launch:
        raise BadOption("the command, directory or environment contains a NUL character")
    if len(launch.encode(errors="replace")) > MAX_LAUNCH_BYTES:
        raise BadOption(f"the command and environment are over {MAX_LAUNCH_BYTES // 1024} KiB")
