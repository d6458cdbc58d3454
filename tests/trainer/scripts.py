"""Small training scripts, which the stand-in agent runs. Each notes what it sees in the journal."""

import contextlib
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from examples import transformer
from nvl.trainer import ColumnParallelLinear, RowParallelLinear, Trainer
from nvl.trainer.transport import Gloo
from tests.support.trainee import Pupil, note, pass_trap
from tests.support.trainee_folder import Journal
from tests.support.waiting import until

ROWS = 6


def node():
    return os.environ.get("NVL_NODE")


def rows_of(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(ROWS, 4, dtype=torch.float64, generator=generator)


def numbers(model):
    return {name: each.flatten().tolist() for name, each in model.state_dict().items()}


def train(model, loss, steps, **options):
    """`STEP.NODE` is a trap after the forward pass."""

    def trapped(batch):
        result = loss(batch)
        pass_trap(f"{batch.step}.{node()}")
        return result

    torch.set_num_threads(1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    trainer = Trainer(model, optimiser, batch_size=ROWS, device="cpu", **options)
    for step in trainer.run(trapped, steps):
        note("step", number=step.number, loss=step.loss, is_skipped=step.is_skipped)
    note("end", state=numbers(model))


def with_dropout(hidden, recomputes=False):
    torch.manual_seed(0)
    column, row = ColumnParallelLinear(4, hidden), RowParallelLinear(hidden, 4)
    model = nn.ModuleList([nn.Linear(4, 4), column, row]).double()

    def drop(name, tensor):
        dropped = nn.functional.dropout(tensor, 0.5)
        note("mask", name=name, kept=(dropped != 0).flatten().tolist())
        return dropped

    def block(stream):
        shard = drop("shard again", drop("shard", column(stream)).cos())
        aside = drop("between", stream)
        return drop("after", row(shard)) + aside

    def loss(batch):
        stream = model[0](rows_of(batch.step))
        output = checkpoint(block, stream, use_reentrant=False) if recomputes else block(stream)
        note("loss", value=(mean := output.square().mean()).item())
        return mean

    train(model, loss, 2, tensor_parallel=2)


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()


def with_batch_norm(steps):
    model = normalised()
    train(model, lambda batch: model(rows_of(batch.step)[batch.rows]).square().mean(), steps)


def with_batch_norm_under_ddp(steps):
    rank, model = "ab".index(node()), normalised()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2
    )
    parallel = nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        parallel(rows_of(step).chunk(2)[rank]).square().mean().backward()
        optimiser.step()
    note("ddp", state=numbers(model))
    # Neither closes a socket that the other needs, or waits for torch to clear up.
    until(lambda: len(Journal(Path.cwd()).events("ddp")) == 2)
    os._exit(0)


def linear():
    """Only the first generation has the job's seed."""
    torch.manual_seed(4 if node() in (None, "a", "b") else 5)
    return nn.Linear(4, 1).double()


def shuffled():
    """An epoch is two whole batches and a short one."""
    rows = torch.cat([rows_of(1), rows_of(2), rows_of(3)[:1]])
    return DataLoader(TensorDataset(rows), batch_size=ROWS, shuffle=True)


def with_every_generator(steps):
    model = linear()

    def loss(batch):
        noise = random.random() + numpy.random.rand() + torch.rand(())
        return (model(batch.data[0]) - noise).square().mean()

    train(model, loss, steps, loader=shuffled())


def with_its_own_iterator():
    model, batches = linear(), map(rows_of, range(100))
    train(model, lambda batch: model(next(batches)[batch.rows]).square().mean(), 3)


def with_a_loader_for_each_worker():
    model = linear()
    train(model, lambda batch: model(batch.data).mean(), 3, loader=[rows_of(ord(node()))])


#: Which of each row's four tokens count. The last row has none.
COUNTED = torch.arange(4) < torch.tensor([[4], [1], [3], [1], [2], [0]])


def token_loss(model, step, rows):
    counted = COUNTED[rows]
    tokens = rows_of(step)[rows]
    return (model(tokens) - tokens)[counted].square().mean(), counted.sum()


def with_tokens(**options):
    model = linear()
    train(model, lambda batch: token_loss(model, batch.step, batch.rows), 3, **options)


def with_one_bad_worker():
    model = normalised()

    def loss(batch):
        rows = rows_of(batch.step)[batch.rows]
        return model(rows * torch.nan if (batch.step, node()) == (2, "b") else rows).square().mean()

    train(model, loss, 3)


def pupil_that(leaves_at=None, saves_at=None, savers="ab", handles_sigterm=False, **options):
    """`body.STEP.NODE` is a trap in the loop's body."""
    torch.set_num_threads(1)
    pupil = Pupil()
    trainer = pupil.trainer(checkpoints="checkpoints", **options)
    if handles_sigterm:
        signal.signal(signal.SIGTERM, lambda *_: note("sigterm") or trainer.save())

    def loss(batch):
        mean = pupil.loss(batch.rows)
        pass_trap(f"{batch.step}.{node()}")
        return mean

    for step in trainer.run(loss, 6):
        note("step", number=step.number, loss=step.loss)
        pass_trap(f"body.{step.number}.{node()}")
        if step.number == saves_at and node() in savers:
            trainer.save()
        if step.number == leaves_at:
            break


def pupil_that_evaluates():
    torch.set_num_threads(1)
    pupil = Pupil()
    trainer = pupil.trainer(checkpoints="checkpoints")
    for step in trainer.run(lambda batch: pupil.loss(batch.rows), 6):
        note("step", number=step.number, loss=step.loss)
        with trainer.evaluating():
            pass_trap(f"evaluating.{step.number}.{node()}")
            assert (trainer.rank, trainer.world_size) == (torch.distributed.get_rank(), 3)
            torch.distributed.all_reduce(total := torch.tensor(trainer.rank))
            note("evaluated", number=step.number, total=total.item())
    assert not torch.distributed.is_initialized()


def with_a_schedule(steps, **options):
    """Returns its losses."""
    torch.manual_seed(0)
    model = nn.Sequential(ColumnParallelLinear(4, 3), nn.Tanh(), RowParallelLinear(3, 1)).double()
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    trainer = Trainer(
        model, optimiser, batch_size=ROWS, scheduler=schedule, device="cpu", **options
    )

    def loss(batch):
        return model(nn.functional.dropout(rows_of(batch.step))).square().mean()

    return [step.loss for step in trainer.run(loss, steps)]


def the_example():
    sys.argv = ["transformer.py", "--steps=2", "--device=cpu"]
    transformer.main()


class _Spoilable:
    """Its collectives complete with rubbish, and no error, once any peer has aborted."""

    def __init__(self, backend, mark):
        self._backend, self._mark = backend, mark
        self.send, self.recv = backend.send, backend.recv

    def allreduce(self, tensors):
        return _Work(self._backend.allreduce(tensors), tensors[0], self._mark)

    def broadcast(self, tensor, root):
        return _Work(self._backend.broadcast(tensor, root), tensor, self._mark)


class _Work:
    def __init__(self, work, tensor, mark):
        self.work, self.tensor, self.mark = work, tensor, mark


class LikeNccl(Gloo):
    """An abort is silent for its peers, and waits for a communicator that is still connecting.

    The file `aborted.GENERATION` stands for the flag that an aborted kernel leaves in its peers.
    """

    made = 0

    def __init__(self, device, timeout_seconds):
        super().__init__(device, timeout_seconds)
        self._mark = Path(f"aborted.{LikeNccl.made + int(os.environ['NVL_GENERATION'])}")
        self._connecting = threading.Lock()
        LikeNccl.made += 1

    def open_backend(self, store, rank, size):
        with self._connecting:
            backend = super().open_backend(store, rank, size)
            pass_trap(f"connecting.{node()}")
        return _Spoilable(backend, self._mark)

    def abort_backends(self, backends):
        with self._connecting:
            self._mark.touch()

    def wait(self, work):
        while not work.mark.exists():
            # NCCL does not travel on gloo's sockets, so their closing must not give the abort away.
            with contextlib.suppress(RuntimeError):
                if work.work.is_completed():
                    work.work.wait()
                    return
            time.sleep(0.002)
        work.tensor.fill_(1)
        note("rubbish")
