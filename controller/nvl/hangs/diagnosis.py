"""From the answers of a job's nodes to a diagnosis."""

from collections.abc import Sequence
from dataclasses import dataclass

from nvl.core.state.suspects import Diagnosis
from nvl.proto.v1 import stacks_pb2 as pb


@dataclass(frozen=True)
class Member:
    node: str
    #: As its agent gave it, for NCCL's report.
    address: str = ""
    #: None if it did not answer, or its run has ended.
    answer: pb.NodeStacks | None = None
    #: Why there is no answer, such as "its agent is not connected".
    problem: str = ""
    #: Its run has ended with status 0.
    has_exited: bool = False


def diagnose(members: Sequence[Member], *, is_stalled: bool) -> Diagnosis:
    """`members` are in rank order. `is_stalled` means that the job's steps or traffic have stopped."""
    return Diagnosis()
