"""The scripts that the `recoverable` benchmarks run: one model, in several ways.

    python -m tests.bench.own_loop_trainee recoverable-fsdp|recoverable-ddp|usual|fsdp|torchft

Rank 0 appends `TIME STEP LAUNCH` to `steps` as each step ends.
"""

import itertools
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, WIDTH, CHECKPOINT_EVERY = 31, 40, 50


def note(step, launch):
    with open("steps", "a") as file:
        file.write(f"{time.time()} {step} {launch}\n")


def transformer():
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(WIDTH, 5, 64, batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def take_step(model, optimiser, before_update=lambda: None):
    optimiser.zero_grad()
    tokens = torch.randint(VOCABULARY, (4, 16))
    nn.functional.cross_entropy(model(tokens).mT, tokens).backward()
    before_update()
    optimiser.step()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model[1:-1], model):
        fully_shard(module, mesh=mesh)
    return model


def hang_if_told():
    """As a data loader would that waits for ever."""
    while os.path.exists(f"hang.{os.environ['NVL_NODE']}"):
        time.sleep(3600)


def with_recoverable(parallel, before_step=lambda: None, **options):
    from nvl.trainer import recoverable

    @recoverable(device="cpu", **options)
    def main(run):
        model = parallel(transformer())
        optimiser = torch.optim.AdamW(model.parameters())
        for step in itertools.count(run.restore(model=model, optimiser=optimiser) + 1):
            before_step()
            take_step(model, optimiser)
            if dist.get_rank() == 0:
                note(step, run.generation)
            run.commit(step)

    main()


def with_checkpoints():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    dist.init_process_group("gloo")
    model, done = sharded(transformer()), 0
    optimiser = torch.optim.AdamW(model.parameters())

    def state():
        names = "model_state_dict", "optim_state_dict"
        return dict(zip(names, get_state_dict(model, optimiser), strict=True))

    if saved := [int(path.parent.name) for path in Path().glob("saved/*/.metadata")]:
        dcp.load(loaded := state(), checkpoint_id=f"saved/{(done := max(saved))}")
        set_state_dict(model, optimiser, **loaded)
    for step in itertools.count(done + 1):
        take_step(model, optimiser)
        if dist.get_rank() == 0:
            note(step, os.getpid())
        if step % CHECKPOINT_EVERY == 0:
            dcp.save(state(), checkpoint_id=f"saved/{step}")


def with_torchft():
    """It warms up, and begins when it is given its name."""
    import torchft

    model = transformer()
    optimiser = torch.optim.AdamW(model.parameters())
    take_step(scrap := transformer(), torch.optim.AdamW(scrap.parameters()))
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(flush=True)
    name, lighthouse, nodes = input().split()

    def load(state):
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])

    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load,
        lambda: {"model": model.state_dict(), "optimiser": optimiser.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=name,
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=20),
    )
    guarded, parameters = torchft.Optimizer(manager, optimiser), [*model.parameters()]

    def average():
        """Its own DistributedDataParallel can die of an assertion when a peer is killed."""
        flat = torch.cat([each.grad.flatten() for each in parameters])
        manager.allreduce(flat).wait()
        for each, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            each.grad = part.view_as(each)

    while True:
        before = manager.current_step()
        take_step(model, guarded, average)
        if name == "0" and manager.current_step() > before:
            is_full = manager.num_participants() == int(nodes)
            note(manager.current_step(), f"{'full' if is_full else 'reduced'}-{manager._quorum_id}")


def with_a_large_state(width, every, steps):
    """Each worker notes how long its commits and a bare copy of their bytes take."""
    from nvl.trainer import recoverable

    @recoverable(every=every, device="cpu")
    def main(run):
        model = sharded(nn.Sequential(*(nn.Linear(width, width) for _ in range(10))))
        optimiser = torch.optim.AdamW(model.parameters())
        run.restore(model=model, optimiser=optimiser)
        seen, room = {"commit": [], "copy": [], "step": []}, None
        for step in range(1, steps + 1):
            began = time.perf_counter()
            model(torch.ones(1, width)).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            seen["step"].append(time.perf_counter() - began)
            moments = (
                each[key] for each in optimiser.state.values() for key in ("exp_avg", "exp_avg_sq")
            )
            tensors = [each.detach().to_local() for each in (*model.parameters(), *moments)]
            room = room or [each.clone() for each in tensors]
            dist.barrier()
            began = time.perf_counter()
            if every and step % every == every - 1:
                for copy, tensor in zip(room, tensors, strict=True):
                    copy.copy_(tensor)
                seen["copy"].append(time.perf_counter() - began)
            began = time.perf_counter()
            run.commit(step)
            if every and step % every == 0:
                seen["commit"].append(time.perf_counter() - began)
        seen |= {"interval": run.interval, "bytes": sum(each.nbytes for each in tensors)}
        Path(f"seen.{dist.get_rank()}").write_text(json.dumps(seen))

    torch.set_num_threads(1)
    main()


if __name__ == "__main__":
    torch.set_num_threads(1)
    replicated = nn.parallel.DistributedDataParallel
    {
        "recoverable-fsdp": lambda: with_recoverable(sharded, every=1),
        "recoverable-ddp": lambda: with_recoverable(replicated, every=1),
        "usual": lambda: with_recoverable(replicated, hang_if_told, checkpoints="saved"),
        "fsdp": with_checkpoints,
        "torchft": with_torchft,
    }[sys.argv[1]]()
