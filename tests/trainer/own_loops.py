"""Scripts that run their own loops. Each notes what it sees in the journal.

As a program, it is the sharded one.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nvl.trainer import TrainerError, recoverable
from nvl.trainer.transport import Gloo
from tests.support import trainee
from tests.support.trainee import note


def node():
    return os.environ.get("NVL_NODE")


def await_copies():
    """The last commit travels beside this step, which here takes no time."""
    for thread in threading.enumerate():
        if thread.name == "nvl-blocking":
            thread.join()


def pass_trap(name):
    if Path(f"trap.{name}").exists():
        await_copies()
        trainee.pass_trap(name)


def network(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Tanh(), nn.Linear(width, 3))


def digest(model):
    whole = (getattr(each, "full_tensor", each.detach)() for each in model.state_dict().values())
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in whole)).hexdigest()


def get_stuck():
    """In the way that the file `stuck.NODE` says, once."""
    with contextlib.suppress(FileNotFoundError):
        how = Path(f"stuck.{node()}").rename("was-stuck").read_text()
        await_copies()
        note("stuck")
        if how == "asleep":
            time.sleep(600)
        if how == "with the lock":
            ctypes.PyDLL(None).sleep(600)
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(600)


def train(steps=8, layout="sharded", width=8, pause=0, **options):
    """`STEP.NODE` is a trap after the forward pass, and `entered.GENERATION.NODE` at the top.

    Its data and its dropout come from the global generators, which it seeds only once.
    """

    @recoverable(**{"every": 1, "device": "cpu"} | options)
    def main(run):
        rank, world = dist.get_rank(), dist.get_world_size()
        assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), str(world))
        pass_trap(f"entered.{run.generation}.{node()}")
        model = network(width)
        if layout == "replicated":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            shape = (world,) if layout == "sharded" else (2, world // 2)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
            for part in (model[0], model):
                fully_shard(part, mesh=mesh)
        optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
        torch.manual_seed(rank)
        done = run.restore(model=model, optimiser=optimiser)
        note("restored", number=done, generation=run.generation, rank=rank)
        note("gloo", interface=os.environ["GLOO_SOCKET_IFNAME"])
        for step in range(done + 1, steps + 1):
            rows = torch.randn(5, 4)
            loss = (model(rows) - rows[:, 1:].sin()).square().mean()
            note("attempt", number=step, generation=run.generation)
            pass_trap(f"{step}.{node()}")
            if step == 4:
                get_stuck()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            time.sleep(pause)
            run.commit(step)
            note("step", number=step, interval=run.interval)
        note("end", digest=digest(model))

    torch.set_num_threads(1)
    main()


def with_every_kind_of_state():
    from torchdata.stateful_dataloader import StatefulDataLoader

    # These outlast a generation.
    model, rank = network(), "ab".find(node()) % 2
    optimisers = {"first": torch.optim.AdamW(model[0].parameters())}
    optimisers["last"] = torch.optim.SGD(model[3].parameters(), 0.1, 0.9)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(rank)
    rows = torch.randn(11, 4)

    @recoverable(every=1, device="cpu")
    def main(run):
        loader = StatefulDataLoader(rows, batch_size=3, shuffle=True)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimisers["last"], [3, 8])
        own = [torch.Generator().manual_seed(1), random.Random(2), numpy.random.default_rng(3)]
        state = {"loader": loader, "scaler": scaler, "schedule": schedule, "own": own}
        state["place"] = place = {"epoch": 0}
        step = run.restore(model=model, optimisers=optimisers, nothing=None, **state)
        while place["epoch"] < 3:
            for batch in loader:
                noise = random.random() + numpy.random.rand() + own[1].random() + own[2].random()
                target = noise + torch.rand((), generator=own[0])
                model.zero_grad()
                scaler.scale((model(batch) - target).square().mean()).backward()
                for optimiser in optimisers.values():
                    scaler.step(optimiser)
                scaler.update()
                schedule.step()
                pass_trap(f"{(step := step + 1)}.{node()}")
                dist.barrier()
                run.commit(step)
            place["epoch"] += 1
        note("end", digest=f"{step} {rank} {digest(model)} {scaler.get_scale()}")

    main()


class Leftovers:
    """Its tensors come and go, and it uses a collective to give its state."""

    def __init__(self):
        self.tensors = []

    def state_dict(self):
        dist.all_reduce(torch.zeros(3))
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


def with_an_outside_model(steps=8, **options):
    """`STEP.NODE` is a trap after the backward pass."""
    model = network()

    @recoverable(**{"every": 1, "device": "cpu"} | options)
    def main(run):
        optimiser, leftovers = torch.optim.SGD(model.parameters(), 0.1), Leftovers()
        done = run.restore(model=model, optimiser=optimiser, leftovers=leftovers)
        for step in range(done + 1, steps + 1):
            model(torch.randn(5, 4)).square().mean().backward()
            leftovers.tensors = [torch.ones(2)] * (4 - step % 4)
            pass_trap(f"{step}.{node()}")
            dist.all_reduce(torch.zeros(1000))
            optimiser.step()
            optimiser.zero_grad()
            run.commit(step, save=step == 5 and "checkpoints" in options)
            note("step", number=step)
        note("end", digest=digest(model))

    main()


class Unsound(Gloo):
    """The file `unsound` stands for a collective that NCCL has given up."""

    def settle(self):
        if Path("unsound").exists():
            raise TrainerError("its collectives have ended with rubbish")
        super().settle()


def with_early_stopping():
    """Its evaluations never improve, so it stops at the fourth, after step 8."""
    import transformers

    from nvl.trainer import huggingface

    place = {}

    class Model(nn.Linear):
        def forward(self, rows, labels):
            note("loss", value=(loss := super().forward(rows).square().mean()).item(), **place)
            return {"loss": loss}

    class Trap(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            place.clear()
            pass_trap(f"{state.global_step}.{node()}")

        def on_step_begin(self, arguments, state, control, **_):
            place.update(step=state.global_step + 1, rank=dist.get_rank())

    @recoverable(every=1, device="cpu", transport=Unsound)
    def main(run):
        rows = [{"rows": torch.full([4], float(n)), "labels": 0} for n in range(40)]
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            "out",
            max_steps=100,
            learning_rate=0,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            logging_steps=8,
            metric_for_best_model="loss",
            use_cpu=True,
        )
        callbacks = [Trap(), transformers.EarlyStoppingCallback(3)]
        trainer = transformers.Trainer(
            Model(4, 1), arguments, None, rows, rows, callbacks=callbacks
        )
        huggingface.train(run, trainer)
        (loss,) = (each["loss"] for each in trainer.state.log_history if "loss" in each)
        note("end", digest=trainer.state.global_step, loss=loss)

    main()


def late():
    """`a` is two commits ahead of `b`, which holds Python's lock and then dawdles."""

    @recoverable(every=1, device="cpu")
    def main(run):
        run.restore(model=network())
        for step in range(1, 5):
            dist.all_reduce(torch.ones(1), async_op=True)
            if (step, node()) == (2, "b"):
                ctypes.PyDLL(None).sleep(11)
                time.sleep(1)
            run.commit(step)

    main()


def small(mistake, **options):
    """Two workers, of which `b` or its replacement makes the mistake."""

    @recoverable(**{"every": 1, "device": "cpu"} | options)
    def main(run):
        model = network(9 if (mistake, node()) == ("shape", "new") else 8)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        more = {"extra": network()} if (mistake, node()) == ("key", "new") else {}
        for step in range(run.restore(model=model, optimiser=optimiser, **more) + 1, 9):
            dist.barrier()
            optimiser.step()
            pass_trap(f"{step}.{node()}")
            is_wrong = node() == "b" and step >= 3
            if is_wrong and mistake == "raises":
                raise RuntimeError("Connection closed by peer, says my data loader")
            skips = {"skips one": step == 3, "stops": True, "skips the last": step == 8}
            if mistake != "never" and not (is_wrong and skips.get(mistake)):
                run.commit(step)

    main()


class _SilentGroup(dist.ProcessGroup):
    """Its sums complete with rubbish, and no error, once any peer has aborted."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._mark = dist.ProcessGroupGloo(store, rank, size, timeout), LikeNccl.mark
        LikeNccl.groups.append(self._gloo)

    def getBackendName(self):
        return LikeNccl.backend_name

    def allreduce(self, tensors, options):
        work = self._gloo.allreduce([total := tensors[0].clone()])
        while not self._mark.exists():
            with contextlib.suppress(RuntimeError):
                if work.is_completed() and work.wait():
                    tensors[0].copy_(total)
                    break
            time.sleep(0.002)
        else:
            tensors[0].fill_(1)
            note("rubbish")
        (future := torch.futures.Future()).set_result(tensors)
        return _create_work_from_future(future)


class LikeNccl(Gloo):
    """An abort is silent for its peers. The file `spoilt.NODE` stands for a CUDA context's end."""

    backend_name, mark, groups = "like-nccl", None, []

    def __init__(self, device, timeout_seconds):
        super().__init__(device, timeout_seconds)
        generation = json.loads(Path(os.environ["NVL_MEMBERSHIP"]).read_text())["generation"]
        self._mark = LikeNccl.mark = Path(f"aborted.{generation}")

    def abort_backends(self, backends):
        self._mark.touch()

    def check_device(self):
        with contextlib.suppress(FileNotFoundError):
            Path(f"spoilt.{node()}").unlink()
            raise RuntimeError("CUDA error: uncorrectable NVLink error")


def like_nccl():
    dist.Backend.register_backend(LikeNccl.backend_name, _SilentGroup, devices=["cpu"])

    @recoverable(every=1, device="cpu", transport=LikeNccl)
    def main(run):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        done = run.restore(model=model)
        note("restored", number=done, generation=run.generation)
        for step in range(done + 1, 7):
            pass_trap(f"{step}.{node()}")
            dist.all_reduce(total := torch.tensor(float(step)))
            model.weight.data += total
            run.commit(step)
        note("end", digest=model.weight.item())

    main()


if __name__ == "__main__":
    scripts = {"like-nccl": like_nccl, "outside": with_an_outside_model}
    scripts.get(sys.argv[1], lambda: train(**json.loads(sys.argv[1])))()
