"""The flight recorders of a real gloo job, in which rank 1 never reaches a collective."""

import contextlib
import os
import subprocess
import sys

from nvl.agent.stacks import flight_recorder

JOB = """
import os, sys, threading
import torch, torch.distributed as dist
from torch.distributed.elastic.control_plane import worker_main

def answer_pipe(pipe):
    # Only NCCL's backend has this thread. The pickle is torch's own.
    while os.read(pipe, 128):
        with open(f"dump{rank}", "wb") as file:
            file.write(torch._C._distributed_c10d._dump_fr_trace())

rank = int(sys.argv[1])
os.mkfifo(f"ask{rank}.pipe")
pipe = os.open(f"ask{rank}.pipe", os.O_RDWR)
threading.Thread(target=answer_pipe, args=[pipe], daemon=True).start()
with worker_main():
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    dist.new_group([0])
    both = dist.new_group([0, 1])
    tensor = torch.zeros(1)
    dist.all_reduce(tensor, group=both)
    for _ in range(300):
        dist.all_reduce(tensor)
    (dist.send if rank else dist.recv)(tensor, 1 - rank)
    work = None if rank else dist.all_reduce(tensor, async_op=True)
    print(flush=True)
    sys.stdin.read()
    dist.all_reduce(tensor) if rank else work.wait()
    dist.destroy_process_group()
"""
PIPE = {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "ask", "TORCH_FR_DUMP_TEMP_FILE": "dump"}


def test_the_rank_that_never_arrived_is_behind_and_the_job_goes_on(tmp_path):
    servers = [{"TORCH_WORKER_SERVER_SOCKET": f"worker{rank}"} for rank in range(2)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, server in enumerate(servers):
            process = subprocess.Popen(
                [sys.executable, "-c", JOB, str(rank)],
                cwd=tmp_path,
                env=os.environ | server | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert all(process.stdout.readline() for process in ranks)

        for process, server, enqueued in zip(ranks, servers, [301, 300], strict=True):
            expected = [
                {"group": "gloo:0", "enqueued": enqueued},
                {"group": "gloo:2", "enqueued": 1},
            ]
            assert flight_recorder.read(process.pid, server, 30) == expected
            assert flight_recorder.read(process.pid, PIPE, 30) == expected

        for process in ranks:
            process.stdin.close()
        assert [process.wait() for process in ranks] == [0, 0]
