"""What the library adds to a healthy step, and what unequal groups add. See docs/performance.md."""

import contextlib
import functools
import json
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

from tests.bench.comparison import Pair, compare

WARM_UP_STEPS = 20
SIZES = {"features": 240, "heads": 6, "hidden": 960, "depth": 2}


def worker(folder, node, gpu, task, answers):
    os.environ |= {"NVL_NODE": node, "NVL_MEMBERSHIP": f"{folder}/membership.json"}
    os.environ |= {"NVL_REPORT": f"{folder}/report", "NVL_GPU": str(gpu)}
    import torch

    torch.set_num_threads(1)
    answers.put(task(folder))


def run(task, members):
    """Returns what each worker returns, in no order."""
    context = multiprocessing.get_context("spawn")
    answers = context.Queue()
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket() as holder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as agent,
    ):
        agent.bind(f"{folder}/report")
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        listed = [{"rank": r, "node": n, "gpus": g} for r, (n, g) in enumerate(members.items())]
        address = {"master_addr": "127.0.0.1", "master_port": holder.getsockname()[1]}
        content = {"version": 1, "generation": 1, "members": listed, "gpus_per_node": 3, **address}
        Path(folder, "membership.json").write_text(json.dumps(content))
        processes = [
            context.Process(target=worker, args=(folder, node, gpu, task, answers))
            for node, gpus in members.items()
            for gpu in gpus
        ]
        for process in processes:
            process.start()
        agent.settimeout(1)
        try:
            while all(process.exitcode in (None, 0) for process in processes) and any(
                process.is_alive() for process in processes
            ):
                with contextlib.suppress(TimeoutError):
                    agent.recv(16384)
        finally:
            for process in processes:
                process.kill()
        return [answers.get(timeout=1) for _ in processes]


def beside_ddp(folder, steps, rows=32):
    """Two copies of a model take turns in the same processes, so that both see the same noise."""
    import torch

    from examples.transformer import Transformer, sequences
    from nvl.trainer import Trainer

    rank, store = int(os.environ["NVL_NODE"]), torch.distributed.FileStore(f"{folder}/store", 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    ours, theirs = Transformer(**SIZES), Transformer(**SIZES)
    parallel = torch.nn.parallel.DistributedDataParallel(theirs)
    optimiser = torch.optim.AdamW(theirs.parameters())
    trainer = Trainer(ours, torch.optim.AdamW(ours.parameters()), batch_size=2 * rows, device="cpu")
    running = trainer.run(lambda batch: ours(sequences(batch.step, 2 * rows)[batch.rows]), steps)

    def plain(step):
        optimiser.zero_grad()
        parallel(sequences(step, 2 * rows)[rank * rows : (rank + 1) * rows]).backward()
        optimiser.step()

    pairs = []
    for step in range(steps):
        times = {}
        turns = [("ours", lambda _: next(running)), ("plain", plain)]
        for name, take in turns[:: 1 if step % 2 else -1]:
            torch.distributed.barrier()
            began = time.perf_counter()
            take(step)
            times[name] = time.perf_counter() - began
        pairs.append((times["ours"], times["plain"]))
    list(running)
    torch.distributed.destroy_process_group()
    return pairs[WARM_UP_STEPS:]


def with_groups(_, steps, rows=30):
    """The CPU seconds of a step. With more workers than cores, wall time says little."""
    import torch

    from examples.transformer import Transformer, sequences
    from nvl.trainer import Trainer

    model = Transformer(**SIZES)
    trainer = Trainer(
        model,
        torch.optim.AdamW(model.parameters()),
        batch_size=rows,
        tensor_parallel=3,
        device="cpu",
    )
    marks = [
        time.process_time()
        for _ in trainer.run(lambda batch: model(sequences(batch.step, rows)[batch.rows]), steps)
    ]
    return (marks[-1] - marks[WARM_UP_STEPS - 1]) / (steps - WARM_UP_STEPS)


def whole_run(size):
    turns = functools.partial(beside_ddp, steps=WARM_UP_STEPS + size.scaled(150))
    ours, plain = zip(*run(turns, {"0": [0], "1": [0]})[0], strict=True)
    # The machine's speed wanders by more than is measured here, but little between two turns.
    ratio = statistics.median(a / b for a, b in zip(ours, plain, strict=True))
    usual = statistics.median(plain)
    grouped = functools.partial(with_groups, steps=WARM_UP_STEPS + size.scaled(40))
    large, unequal, small = (
        sum(run(grouped, {"0": [*range(first)], "1": [*range(second)]}))
        for first, second in ((3, 3), (3, 2), (2, 2))
    )
    return {
        "A healthy step, against `DistributedDataParallel`": Pair(ratio * usual, usual),
        "Groups of 3 and 2, against equal groups": Pair(unequal, (large + small) / 2),
    }


def added(ratios):
    middle, low, high = (pick(ratios) - 1 for pick in (statistics.median, min, max))
    return f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"


def report(size):
    compare("The cost of a step", ("The library", "Baseline", "Added"), whole_run, size, added)
