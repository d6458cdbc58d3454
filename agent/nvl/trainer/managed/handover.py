"""Giving each worker of a new generation its state, from a replica, a commit or a checkpoint."""

from fractions import Fraction
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from nvl.trainer.commits.folder import Folder, find
from nvl.trainer.commits.snapshots import Snapshot
from nvl.trainer.errors import TrainerError
from nvl.trainer.managed.shard_files import load
from nvl.trainer.managed.state import Common, Shard, State
from nvl.trainer.meeting.layout import Span, Transfer, transfers
from nvl.trainer.meeting.mesh import Mesh

Source = Literal["replica", "commit", "checkpoint", "start"]

_UNCONFIRMED_BYTES = 256 << 20


def hand_over(
    mesh: Mesh, state: State, commit: Snapshot | None, folder: Folder | None, origin: Path | None
) -> Source:
    """Every worker sees the same table, and so makes the same choice."""
    ends = [number for end in state.span for number in end.as_integer_ratio()]
    table = mesh.control.gather([-1 if state.step is None else state.step, *ends])
    by_step: dict[int, dict[int, Span]] = {}
    for worker, (step, a, b, c, d) in enumerate(table):
        if step >= 0:
            by_step.setdefault(step, {})[worker] = Span(Fraction(a, b), Fraction(c, d))

    wanted = mesh.layout.spans()
    # There are two steps only where a failure cut short a return to a checkpoint.
    for _, held in sorted(by_step.items(), reverse=True):
        if plan := transfers(held, wanted):
            _from_replicas(mesh, state, plan, held)
            return "replica"

    if commit:
        common, shard = commit.value(lambda _, data: data.clone())
        state.check_fit(common["outline"], "the last commit")
        state.load(common, [shard], wanted[mesh.me])
        return "commit"

    name = mesh.control.broadcast(mesh.me == 0 and folder and folder.latest(), 0)
    if name and folder:
        load(folder.path / name, state, wanted[mesh.me])
        return "checkpoint"
    if origin:
        path = Path(mesh.control.broadcast(mesh.me == 0 and str(find(origin)), 0))
        # This is a new run, so the script's seed counts.
        seed = mesh.control.broadcast(state.seed, 0)
        load(path, state, wanted[mesh.me], seed=seed)
        return "checkpoint"
    if by_step:
        raise TrainerError(
            "no live worker holds the lost part of the model, and no checkpoint does"
        )
    _from_the_start(mesh, state, wanted[mesh.me])
    return "start"


def _from_replicas(mesh: Mesh, state: State, plan: list[Transfer], held: dict[int, Span]) -> None:
    wanted, world = mesh.layout.spans(), mesh.world

    def exchange() -> tuple[Common | None, list[Shard]]:
        """All go through the plan in one order, so no two can wait for each other."""
        common, shards = None, []
        for source, target, span in plan:
            lacks_common = target not in held and span.start == wanted[target].start
            if source == target == mesh.me:
                shards.append(state.shard(span))
            elif source == mesh.me:
                world.send((state.common() if lacks_common else None, state.shard(span)), target)
            elif target == mesh.me:
                received, shard = world.receive(source)
                common = common or received
                shards.append(shard)
        return common, shards

    common, shards = mesh.in_thread(exchange)
    if common:
        state.check_fit(common["outline"], "the other workers' state")
    # Nobody gives up an old part while another may still need it, or trusts a new one too soon.
    mesh.control.barrier()
    if held.get(mesh.me) != wanted[mesh.me]:
        state.load(common or state.common(), shards, wanted[mesh.me])


@torch.no_grad()
def _from_the_start(mesh: Mesh, state: State, span: Span) -> None:
    outline, state.seed = mesh.control.broadcast((state.outline, state.seed), 0)
    state.check_fit(outline, "the first worker's state")
    tensors = [*state.model.parameters(), *state.model.buffers()]
    unconfirmed: list[tuple[Tensor, Tensor]] = []
    size_bytes = 0
    for tensor in tensors:
        unconfirmed.append((tensor, mesh.world.broadcast(tensor, 0)))
        size_bytes += tensor.nbytes
        if size_bytes >= _UNCONFIRMED_BYTES or tensor is tensors[-1]:
            # If the first worker fails now, this one's weights may become everybody's.
            mesh.control.barrier()
            for own, received in unconfirmed:
                own.copy_(received)
            unconfirmed, size_bytes = [], 0
    state.load(state.common(), [state.shard(span)], span)
