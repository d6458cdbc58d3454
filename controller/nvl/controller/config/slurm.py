"""The `[slurm]` table of the controller's config. docs/configuration.md is made from it."""

from typing import Annotated

from nvl.common.config import ConfigPath, Seconds
from nvl.common.sections import BeforeValidator, Field, Section
from nvl.controller.config.switches import hosts


class SlurmConfig(Section):
    #: The racks in which nvlctl places jobs, as a hostlist.
    nvlctl_racks: Annotated[tuple[str, ...], BeforeValidator(hosts)] = ()
    #: Whether to [requeue a batch job](slurm.md#keep-the-rack) that loses a node, keeping its rack.
    requeue: bool = False
    # These two need not exist yet: they may be on a file system that is mounted later.
    #: The folder that has `scontrol` and `squeue`. By default, they are found on `PATH`.
    bin_dir: ConfigPath | None = None
    #: The path of `slurm.conf`, if it is not in the usual place.
    conf: ConfigPath | None = None
    #: How often to read the state of Slurm's nodes and jobs.
    poll_seconds: Annotated[Seconds, Field(ge=0.1)] = 10
    #: How long one Slurm command may take.
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = 30
