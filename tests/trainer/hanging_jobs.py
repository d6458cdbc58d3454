"""Plain gloo jobs that hang, or only seem to. Nothing in them knows of nvlctl.

As a program it imports torch once, and forks a job's ranks for each line of its input.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from nvl.agent.runs.processes import set_mark

FOR_EVER = 3600
#: At which things go wrong.
STEP = 3


def is_odd(step):
    return step == STEP and os.environ["RANK"] == os.environ["ODD_RANK"]


def train(before_step, steps=10**9):
    for step in range(steps):
        before_step(step)
        dist.all_reduce(torch.ones(4))


class Rows(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return read_row(index)


def read_row(index):
    if is_odd(index):
        time.sleep(FOR_EVER)
    return torch.ones(4)


def sleeps_in_loader(workers=0):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for batch in DataLoader(Rows(), num_workers=workers):
        model(batch).sum().backward()


def sleeps_in_loaders_child():
    sleeps_in_loader(workers=1)


def take_twice(lock):
    with lock, lock:
        pass


def deadlocks():
    """Its peers also wait on a futex, in a frame of the job's own."""
    for step in range(10):
        if is_odd(step):
            take_twice(threading.Lock())
        dist.all_reduce(torch.ones(4), async_op=True).wait()


def spin(step):
    if is_odd(step):
        os.nice(10)
        while True:
            pass


def spins():
    train(spin)


def is_stopped():
    train(lambda step: is_odd(step) and os.kill(os.getpid(), signal.SIGSTOP))


def skips_a_collective():
    for step in range(10):
        if not is_odd(step):
            dist.all_reduce(torch.ones(4))
    dist.barrier()


class SlowToPickle:
    def __reduce__(self):
        time.sleep(FOR_EVER)


def saves():
    train(lambda step: is_odd(step) and torch.save(SlowToPickle(), os.devnull))


def first_layers():
    dist.send(torch.ones(4), 1)
    dist.recv(torch.ones(4), 1)


def middle_layers(rank):
    dist.recv(torch.ones(4), rank - 1)
    dist.send(torch.ones(4), rank + 1)
    dist.recv(torch.ones(4), rank + 1)


def last_layers(rank):
    dist.recv(torch.ones(4), rank - 1)
    time.sleep(FOR_EVER)


def is_a_pipeline():
    rank = dist.get_rank()
    if rank == 0:
        first_layers()
    elif rank < dist.get_world_size() - 1:
        middle_layers(rank)
    else:
        last_layers(rank)


def ask_server(step):
    if step == STEP:
        socket.create_connection(("127.0.0.1", int(os.environ["SERVER_PORT"]))).recv(1)


def waits_on_a_server():
    train(ask_server)


def is_healthy():
    train(lambda _: time.sleep(0.3 if is_odd(STEP) else 0))


def run_rank(job, rank, size, folder, mark, environment):
    set_mark(mark + rank)
    os.environ.update(environment, RANK=str(rank))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    Path(folder, f"began-{rank}").touch()
    globals()[job]()


def main():
    torch.set_num_threads(1)
    # DDP imports this on first use, which would take each rank seconds.
    __import__("torch._dynamo")
    for line in sys.stdin:
        request = json.loads(line)
        for rank in range(request["size"]):
            if not os.fork():
                try:
                    run_rank(rank=rank, **request)
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
