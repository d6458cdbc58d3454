"""The `[history]` table of the controller's config. docs/configuration.md is made from it."""

from typing import Annotated

from nvl.common.sections import Field, Section


class HistoryConfig(Section):
    #: For how many days a finished job, an event or a closed incident is kept.
    days: Annotated[int, Field(ge=1, le=36500)] = 366
    #: The most MiB that the history takes in `state_dir`. Past that, the oldest events are
    #: dropped first, and then the oldest jobs and incidents.
    max_mib: Annotated[int, Field(ge=1, le=8192)] = 1024
    #: With `[etcd]`, the most MiB of compressed history that etcd holds for the other controllers.
    #: Keep it under a tenth of etcd's quota, which is 2 GiB by default.
    etcd_mib: Annotated[int, Field(ge=1, le=1024)] = 128
