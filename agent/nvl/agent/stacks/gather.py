"""Gathering the stacks of one job's processes on this node, within a deadline."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nvl.proto.v1 import stacks_pb2 as pb

#: `gather` returns within this time, whatever state the processes are in.
DEADLINE_SECONDS = 10


@dataclass(frozen=True)
class Target:
    """A process is the job's if any one of these ways picks it out, or picks out an ancestor."""

    #: See `runs.processes.set_mark`.
    mark: int | None = None
    #: It has all these variables, and this user if one is given.
    environment: Mapping[str, str] = field(default_factory=dict)
    uid: int | None = None
    #: Its control group is that of the pod with this UID.
    pod_uid: str = ""


async def gather(target: Target) -> pb.NodeStacks:
    return pb.NodeStacks()
