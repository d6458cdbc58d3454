"""The `[slurm]` table of the controller's config. docs/configuration.md is made from it."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from nvl.common.config import ConfigPath, Seconds, Section
from nvl.controller.config.switches import hosts


class SlurmConfig(Section):
    #: A hostlist of the racks in which nvlctl places jobs.
    nvlctl_racks: Annotated[tuple[str, ...], BeforeValidator(hosts)] = ()
    #: Whether to requeue Slurm's jobs off failed nodes.
    requeue: bool = False
    # These two need not exist yet: they may be on a file system that is mounted later.
    #: Where `scontrol` and `squeue` are. By default, on `PATH`.
    bin_dir: ConfigPath | None = None
    #: Their `slurm.conf`, if it is not in the usual place.
    conf: ConfigPath | None = None
    #: Between looks at Slurm's nodes.
    poll_seconds: Annotated[Seconds, Field(ge=0.1)] = 10
    #: For one command.
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = 30
