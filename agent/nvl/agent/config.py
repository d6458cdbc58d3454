"""The agent's config file. docs/configuration.md is made from it."""

import os
import re
import shlex
import shutil
import socket
from pathlib import Path
from typing import Annotated, Self

from nvl.agent.port_config import PortsConfig
from nvl.common.config import Addresses, ConfigPath, Number, Seconds, as_list
from nvl.common.identity import NAME, NAME_RULE
from nvl.common.logs import LogLevel
from nvl.common.sections import AfterValidator, BeforeValidator, Field, Section, model_validator
from nvl.common.tls import TlsConfig

COMMAND_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
WRAPPER_FIELD = re.compile(r"(?<!\$)\{([a-z_]+)\}")


def short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _node_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(f"{name[:80]!r} cannot be a node's name; use {NAME_RULE}")
    return name


def _interface(name: str) -> str:
    present = [present for _, present in socket.if_nameindex()]
    if name not in present:
        raise ValueError(f"there is no interface {name[:80]!r}; use one of {', '.join(present)}")
    return name


class GpusConfig(Section):
    #: How many GPUs the node must have to take work. 0 allows a host without GPUs. By default, as
    #: many as it had before, and at least one.
    expected: Annotated[int, Field(ge=0, le=64)] | None = None
    #: An NVML reading that takes longer than this makes the node `unknown`.
    nvml_timeout_seconds: Annotated[Seconds, Field(gt=0)] = 30
    #: The kernel log, in which the agent looks for Xids and other faults.
    kernel_log: ConfigPath = Path("/dev/kmsg")
    #: How many NVLinks each GPU must have up; 0 ignores them. By default it is [worked
    #: out](health.md#from-nvml).
    links: Annotated[int, Field(ge=0, le=64)] | None = None
    #: How long the GPUs and their NVLinks may take to come up, from the agent's start.
    training_seconds: Seconds = 900
    #: How long NVML calls may keep timing out before the node fails.
    hung_seconds: Seconds = 120
    #: How long a job's processes may stay on the GPUs after the job has ended.
    release_seconds: Seconds = 60
    #: An NVLink with this many recoveries in a day [is
    #: degrading](health.md#a-link-that-is-wearing-out).
    link_recoveries_per_day: Annotated[int, Field(gt=0)] = 5
    #: An NVLink with this many errors in a day is degrading, if its GPU's other links have far
    #: fewer.
    link_errors_per_day: Annotated[int, Field(gt=0)] = 100
    #: An NVLink whose bit error rate is above this is degrading, while its errors continue.
    link_bit_error_rate: Annotated[Number, Field(gt=0, le=1)] = 1e-12


def _words(command: object) -> object:
    """No shell reads a command, but it may be written as one would be for a shell."""
    return shlex.split(command) if isinstance(command, str) else command


def _runnable(command: tuple[str, ...]) -> tuple[str, ...]:
    if any("\0" in word for word in command):
        raise ValueError("it holds a NUL character")
    # A relative path would be checked in one folder and run in another.
    is_relative = command and command[0].find("/") > 0
    if is_relative or (command and not shutil.which(command[0], path=COMMAND_PATH)):
        raise ValueError(f"{command[0][:80]!r} was not found on this node; give its whole path")
    return command


def _names_an_image(command: tuple[str, ...]) -> tuple[str, ...]:
    fields = {field for word in command for field in WRAPPER_FIELD.findall(word)}
    if command and "image" not in fields:
        raise ValueError("it must say where the image goes, with {image}")
    known = ("image", "directory", "run_dir", "job", "user")
    if unknown := fields.difference(known):
        raise ValueError(f"{{{min(unknown)}}} is unknown; the fields are {', '.join(known)}")
    return command


Command = Annotated[tuple[str, ...], BeforeValidator(_words), AfterValidator(_runnable)]
ActionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]
Host = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:%-]{1,253}$")]


def _whole_path(text: str) -> str:
    """It is never looked at here, since a dead mount would hang the agent's start."""
    path = text.strip()
    if not path.startswith("/") or not path.isprintable() or len(path) > 128:
        raise ValueError(f"{text[:80]!r} is not a whole path of up to 128 characters, like /home")
    if ",/" in path.replace(" ", ""):
        raise ValueError(f'{path!r} is several paths; list them like ["/home", "/scratch"]')
    return os.path.normpath("/" + path.lstrip("/"))


Paths = Annotated[
    tuple[Annotated[str, AfterValidator(_whole_path)], ...],
    BeforeValidator(as_list),
    Field(max_length=32),
]


def _one_command(command: tuple[str, ...]) -> tuple[str, ...]:
    """`true && false` would pass for ever."""
    if joint := next((word for word in command if word in ("&&", "||", "|")), None):
        raise ValueError(f"no shell runs it, so {joint} would do nothing; use sh -c '...'")
    return command


class HostConfig(Section):
    #: Folders on local disks. Each disk must have room, and must not turn read-only.
    disks: Paths = ("/", "/tmp", "/var")
    #: Mount points that jobs need. Each must be mounted, answer, be writable and have room.
    mounts: Paths = ()
    #: Mount points that need only be mounted and answer.
    read_only_mounts: Paths = ()
    #: How often disks, mounts, memory and the NICs' PCIe links are checked.
    poll_seconds: Annotated[Seconds, Field(ge=0.1, le=3600)] = 15
    #: A mount that takes longer than this to answer is dead.
    timeout_seconds: Annotated[Seconds, Field(gt=0, le=300)] = 5
    #: The host's memory is degraded with this many corrected errors in a day.
    corrected_errors_per_day: Annotated[int, Field(gt=0)] = 1000
    #: The site's [own health check](host.md#a-command-on-each-node), such as `nhc`. While it fails,
    #: the node takes no new work.
    check_command: Annotated[Command, AfterValidator(_one_command)] = ()
    #: The time between two runs of that command.
    check_seconds: Annotated[Seconds, Field(ge=0.1, le=86400)] = 60
    #: A run that takes longer than this is killed, and has failed.
    check_timeout_seconds: Annotated[Seconds, Field(gt=0, le=3600)] = 30


class RepairConfig(Section):
    #: The command that resets a failed node's GPUs, or reboots the node.
    remediation_command: Command = ()
    #: The command that tests a node before it returns to service.
    burn_in_command: Command = ()


class ActionConfig(Section):
    #: The command, which runs as root on an empty node. It must exit with status 0.
    command: Annotated[Command, Field(min_length=1), AfterValidator(_one_command)]
    #: Whether the command ends by rebooting the node. If so, the node stays out until it has.
    reboots: bool = True


class ImexConfig(Section):
    #: If true, the node takes work only while the daemon is up and a channel exists.
    expected: bool = False
    #: A command that prints `READY` while the daemon is up. If empty, the daemon is not checked.
    status_command: Command = ("nvidia-imex-ctl", "-q")
    #: The folder of IMEX's channel devices.
    channels: ConfigPath = Path("/dev/nvidia-caps-imex-channels")
    #: The time between checks.
    check_seconds: Annotated[Seconds, Field(ge=0.1)] = 10
    #: If set, the agent writes IMEX's list of nodes to this file.
    nodes_file: ConfigPath | None = None
    #: The nodes to list. By default, those in the file already and the rest of the rack.
    nodes: tuple[Host, ...] = ()
    #: Restarts the daemon after the list has changed, once no GPU of the rack is in use.
    restart_command: Command = ("systemctl", "restart", "nvidia-imex")

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.nodes and not self.nodes_file:
            raise ValueError("nodes is set, but there is no nodes_file to write them to")
        if self.expected and not self.status_command:
            raise ValueError("status_command is empty, so the daemon could never be seen to be up")
        return self


class JobsConfig(Section):
    #: Whether root's jobs may run.
    allow_root: bool = False
    #: The network interface whose address is this node's `MASTER_ADDR`. By default, the one that
    #: reaches the controller.
    interface: Annotated[str, AfterValidator(_interface)] | None = None
    #: This node's `MASTER_ADDR`. Set either this or `interface`.
    address: Host | None = None
    #: The default for `PET_NPROC_PER_NODE`, in place of the number of GPUs.
    processes_per_node: Annotated[int, Field(gt=0)] | None = None
    #: The most [memory](containment.md#memory) that a run may use, swap included. A job's
    #: `--memory` can only lower it. By default, what is available as the run starts, less 2 GiB.
    memory_limit_mib: Annotated[int, Field(ge=16, le=1 << 30)] | None = None
    #: The most [processes and threads](containment.md#processes) that a run may have at once. By
    #: default 131,072, or half of what the kernel allows if that is less.
    process_limit: Annotated[int, Field(gt=0, le=1 << 22)] | None = None
    #: How much of each run's output this node retains. Past it, the older half is dropped.
    output_limit_mib: Annotated[int, Field(gt=0)] = 32
    #: How many runs this node retains, with their output.
    keep_runs: Annotated[int, Field(gt=0, le=10_000)] = 50
    #: How long a job's traffic is watched before its collapse can count as a stall.
    usual_traffic_seconds: Annotated[Seconds, Field(ge=1)] = 120
    #: A job's [output file](jobs.md#output) grows no further than this.
    output_file_limit_mib: Annotated[int, Field(gt=0)] = 10240
    #: The words that go before the command of a job that has an [`--image`](jobs.md#containers).
    launch_wrapper: Annotated[Command, AfterValidator(_names_an_image)] = ()
    #: A command that runs as root [before each run](jobs.md#prolog-and-epilog).
    prolog_command: Command = ()
    #: A command that runs as root after each run.
    epilog_command: Command = ()
    #: The time limit for the prolog, and for the epilog.
    hook_seconds: Annotated[Seconds, Field(ge=1)] = 300

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if self.interface and self.address:
            raise ValueError("interface and address are both set; remove one")
        return self


class AgentConfig(Section):
    #: The controller's `HOST` or `HOST:PORT`, or a list of them. Each host must be named in its
    #: controller's certificate.
    controller: Addresses
    #: The name in the agent's certificate. By default, the short host name.
    node: Annotated[str, AfterValidator(_node_name)] = Field(default_factory=short_host_name)
    #: The folder for runs and their output, the position in the kernel log, and the GPUs'
    #: history. Jobs need search permission on it.
    state_dir: ConfigPath = Path("/var/lib/nvl-agent")
    #: `debug`, `info`, `warning` or `error`.
    log_level: LogLevel = "info"
    #: How often GPUs and ports are read.
    sample_seconds: Annotated[Seconds, Field(ge=0.1)] = 1
    #: How often counters are sent. They are sent at once when an error counter rises.
    send_seconds: Annotated[Seconds, Field(ge=0.1, le=30)] = 5
    #: The agent's certificate, with the same keys as the controller's `[tls]`.
    tls: TlsConfig
    #: How GPUs and NVLinks are [judged](health.md).
    gpus: GpusConfig = Field(default_factory=GpusConfig)
    #: Which scale-out ports are [read](fabric.md#what-is-read), and how.
    ports: PortsConfig = Field(default_factory=PortsConfig)
    #: Which [disks and mounts](host.md) are checked, and the site's own check.
    host: HostConfig = Field(default_factory=HostConfig)
    #: How jobs run on this node.
    jobs: JobsConfig = Field(default_factory=JobsConfig)
    #: How the agent checks and configures [IMEX](health.md#imex).
    imex: ImexConfig = Field(default_factory=ImexConfig)
    #: [Commands](health.md#repair-commands) for a failed, empty node.
    repair: RepairConfig = Field(default_factory=RepairConfig)
    #: By name, the actions that an operator can [roll over
    #: racks](maintenance.md#roll-an-action-over-racks).
    maintenance: Annotated[dict[ActionName, ActionConfig], Field(max_length=32)] = {}  # noqa: RUF012 (each gets a copy)
