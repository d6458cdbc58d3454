"""The `[ports]` table of the agent's config. docs/configuration.md is made from it."""

from pathlib import Path
from typing import Annotated

from nvl.common.config import ConfigPath, Seconds
from nvl.common.sections import Field, Section


class PortsConfig(Section):
    #: The sysfs mount in which RDMA ports are read.
    sysfs: ConfigPath = Path("/sys")
    #: Patterns for the RDMA devices to watch, such as `"mlx5_[0-3]"`. If set, only these are.
    include: tuple[str, ...] = ()
    #: Patterns for the RDMA devices to leave out.
    exclude: tuple[str, ...] = ()
    #: A pattern for each rail, from 0, which matches a device's name or PCI address. By default
    #: rails are detected.
    rails: tuple[str, ...] = ()
    #: A pattern for each plane, as for `rails`.
    planes: tuple[str, ...] = ()
    #: A device that takes longer than this to read is skipped until that read returns.
    read_timeout_seconds: Annotated[Seconds, Field(gt=0)] = 2
    #: The bytes that a port could send in one tick of `port_xmit_wait`. 8 holds for Quantum
    #: switches, and is unconfirmed for ConnectX cards; `perfquery -c` prints it, less one, as
    #: `Tick`.
    wait_tick_bytes: Annotated[int, Field(gt=0)] = 8
