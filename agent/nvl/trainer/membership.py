"""Reading the membership file, which the agent replaces whenever the job changes."""

import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nvl.trainer.errors import TrainerError

VERSION = 1
#: The launcher sets it, to 0 unless the job uses only the first few GPUs of each node.
WORKERS_VARIABLE = "NVL_WORKERS_PER_NODE"


class Member(NamedTuple):
    node: str
    gpus: tuple[int, ...]
    rack: str = ""
    slice: int = 0


class AssignedReplica(NamedTuple):
    """One replica of a shard map."""

    #: Each is a member's rank and a GPU's index.
    gpus: tuple[tuple[int, int], ...]
    share: float


@dataclass(frozen=True)
class Membership:
    generation: int
    master_addr: str
    master_port: int
    #: In rank order.
    members: tuple[Member, ...]
    #: Of a whole node.
    gpus_per_node: int
    replicas: tuple[AssignedReplica, ...] = ()
    #: The GPUs in a whole replica, as `replicas` has it.
    tensor_parallel: int = 0
    checkpoint_request: int = 0
    job_id: str = ""

    def gpus_of(self, node: str) -> tuple[int, ...] | None:
        return next((member.gpus for member in self.members if member.node == node), None)

    def variables_of(self, node: str, gpu: int | None) -> dict[str, str]:
        """A member's worker's, as torchrun sets them. `gpu` is None for a node's only process."""
        index = [member.node for member in self.members].index(node)
        counts = [1 if gpu is None else len(member.gpus) for member in self.members]
        local = 0 if gpu is None else sorted(self.members[index].gpus).index(gpu)
        numbers = {"RANK": sum(counts[:index]) + local, "WORLD_SIZE": sum(counts)}
        numbers |= {"LOCAL_WORLD_SIZE": counts[index], "GROUP_RANK": index, "NODE_RANK": index}
        numbers |= {"NNODES": len(counts), "MASTER_PORT": self.master_port}
        return {name: str(n) for name, n in numbers.items()} | {"MASTER_ADDR": self.master_addr}

    def with_first_gpus(self, count: int) -> "Membership":
        members = tuple(
            each._replace(gpus=tuple(sorted(each.gpus)[:count])) for each in self.members
        )
        return replace(self, members=members, gpus_per_node=count)


class MembershipFile:
    """For one thread."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._content = b""
        self._membership: Membership | None = None

    def read(self) -> Membership:
        """Cheap enough to poll. Inodes are reused and times are coarse, so it compares content."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                content = file.read()
        except OSError as error:
            raise TrainerError(
                f"cannot read the membership file {self._path}: {error.strerror}. Under nvlctl a "
                "container must mount its folder; elsewhere, unset NVL_MEMBERSHIP"
            ) from None
        if self._membership is None or content != self._content:
            self._membership, self._content = parse(content, Path(self._path)), content
        return self._membership


def own_node() -> str:
    if not (node := os.environ.get("NVL_NODE")):
        raise TrainerError("NVL_MEMBERSHIP is set but NVL_NODE is not; pass both to a container")
    return node


def parse(content: bytes, path: Path) -> Membership:
    try:
        fields = json.loads(content)
        if (version := _number(fields, "version")) > VERSION:
            raise TrainerError(
                f"the membership file {path} has version {version}, and this nvl.trainer reads "
                f"only {VERSION}; upgrade nvlctl in the job's environment"
            )
        return _membership(fields)
    except (ValueError, RecursionError) as error:
        raise TrainerError(f"the membership file {path} is damaged: {error}") from None


def _membership(fields: Any) -> Membership:
    listed = _field(fields, "members", list)
    if not listed or [_number(each, "rank") for each in listed] != list(range(len(listed))):
        raise ValueError("its members are not ranks 0, 1, 2 and so on")
    members = tuple(_member({"rack": "", "slice": 0, **each}) for each in listed)
    if len({member.node for member in members}) < len(members):
        raise ValueError("it lists a node twice")
    if any(len(set(member.gpus)) < len(member.gpus) for member in members):
        raise ValueError("it lists a GPU twice")
    if not 0 < (port := _number(fields, "master_port")) < 65536:
        raise ValueError(f"{port} is not a port")
    numbers = dict.fromkeys(("gpus_per_node", "tensor_parallel", "checkpoint_request"), 0)
    fields = {"replicas": [], "job_id": "", **numbers, **fields}
    if not re.fullmatch("[0-9a-z]{0,64}", _field(fields, "job_id", str)):
        raise ValueError(f"job_id cannot be {fields['job_id']!r:.80}")
    highest = max(max(member.gpus, default=0) for member in members)
    return Membership(
        generation=_number(fields, "generation"),
        master_addr=_field(fields, "master_addr", str),
        master_port=port,
        members=members,
        gpus_per_node=max(_number(fields, "gpus_per_node"), highest + 1),
        replicas=_replicas(_field(fields, "replicas", list), members),
        tensor_parallel=_number(fields, "tensor_parallel"),
        checkpoint_request=_number(fields, "checkpoint_request"),
        job_id=fields["job_id"],
    )


def _member(fields: Any) -> Member:
    node, gpus = _field(fields, "node", str), _indices(_field(fields, "gpus", list))
    return Member(node, gpus, _field(fields, "rack", str), _number(fields, "slice"))


def _replicas(listed: list[Any], members: tuple[Member, ...]) -> tuple[AssignedReplica, ...]:
    replicas = []
    for each in listed:
        pairs = map(_indices, _field(each, "gpus", list))
        gpus = tuple((rank, gpu) for rank, gpu in pairs)
        share = _field(each, "share", int | float)
        if not (gpus and 0 < share < math.inf):
            raise ValueError("each replica needs a GPU and a share above 0")
        replicas.append(AssignedReplica(gpus, share))
    every = [(rank, gpu) for rank, member in enumerate(members) for gpu in member.gpus]
    if replicas and sorted(gpu for each in replicas for gpu in each.gpus) != sorted(every):
        raise ValueError("its replicas do not hold each of its members' GPUs once")
    return tuple(replicas)


def _field(fields: Any, name: str, kind: Any) -> Any:
    if not isinstance(fields, dict) or name not in fields:
        raise ValueError(f"{name} is missing")
    if not isinstance(fields[name], kind):
        raise ValueError(f"{name} cannot be {fields[name]!r:.80}")
    return fields[name]


def _number(fields: Any, name: str) -> int:
    if (number := int(_field(fields, name, int))) < 0:
        raise ValueError(f"{name} cannot be {number}")
    return number


def _indices(values: Any) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(v) is int and v >= 0 for v in values):
        raise ValueError(f"{values!r:.80} is not a list of indices")
    return tuple(values)
