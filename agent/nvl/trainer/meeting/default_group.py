"""Torch's default process group, which a generation lends to the script."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.distributed_c10d import _world

from nvl.trainer import sockets
from nvl.trainer.errors import GenerationBroken
from nvl.trainer.meeting.group import communicating
from nvl.trainer.meeting.mesh import Mesh

#: Gloo's errors have no class of their own.
_GLOO_WORDS = ("gloo/transport/", "Gloo connectFullMesh failed", "timeout caused pair closure")


def open_for(mesh: Mesh) -> None:
    transport, hook = mesh.transport, sys.excepthook
    transport.has_default_group = True
    for name, number in {"RANK": mesh.me, "LOCAL_RANK": 0, "WORLD_SIZE": mesh.size}.items():
        os.environ.setdefault(name, str(number))
    if mesh.membership:
        os.environ.update(mesh.membership.variables_of(*mesh.layout.workers[mesh.me]))
    # Gloo would listen at the address of the node's name, which on many systems is loopback.
    if not os.environ.get("GLOO_SOCKET_IFNAME") and (found := sockets.interface_with(mesh.host)):
        os.environ["GLOO_SOCKET_IFNAME"] = found
    try:
        with communicating():
            dist.init_process_group(
                transport.backend_name,
                store=PrefixStore("default", mesh.store),
                rank=mesh.me,
                world_size=mesh.size,
                timeout=transport.timeout,
            )
    finally:
        # Torch wraps the hook once more each time.
        sys.excepthook = hook
    check_members(mesh)


def check_members(mesh: Mesh, start: int = 0) -> None:
    """Of the groups from `start` on, in the order in which they were made. NCCL checks its own."""
    with communicating():
        for backend in mesh.transport.script_backends(torch.device("cpu"))[start:]:
            if isinstance(backend, dist.ProcessGroupGloo):
                mesh.transport.check_members(backend)


def close(mesh: Mesh, *, is_broken: bool) -> None:
    """Afterwards torch is as if no group had been made. The transport has the last references."""
    transport = mesh.transport
    if not transport.has_default_group:
        return
    transport.script_backends(transport.device)
    if is_broken:
        transport.abort()
        transport.await_abort()
    transport.has_default_group = False
    if dist.is_initialized():
        dist.destroy_process_group()
    # Names are counted, and a group that could not be made has used one up.
    _world.group_count = 0
    _forget_meshes()


def has_broken(error: BaseException) -> bool:
    """Whether it comes of a collective's failure."""
    return any(
        isinstance(each, GenerationBroken | dist.DistError)
        or (_is_torchs(each) and any(words in str(each) for words in _GLOO_WORDS))
        for each in causes_of(error)
    )


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _is_torchs(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) or type(error).__name__ == "CheckpointException"


def _forget_meshes() -> None:
    """Caches of DTensor's hold device meshes, which are equal to the next generation's and have
    this one's groups.
    """
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, _random, _redistribute

    cache: Any = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding
    cache.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _random._rng_tracker = None
