"""Made-up processes. The gloo shapes follow real jobs; those with a GPU are inferred."""

from nvl.hangs.diagnosis import Member
from nvl.proto.v1.stacks_pb2 import NodeStacks
from nvl.proto.v1.stacks_pb2 import ProcessStack as P

MAIN = ("train (train.py:40)", "<module> (train.py:90)")
BACKWARD = (
    "_engine_run_backward (torch/autograd/graph.py:979)",
    "backward (torch/autograd/__init__.py:395)",
    "Tensor.backward (torch/_tensor.py:623)",
)
NEXT_BATCH = ("_BaseDataLoaderIter.__next__ (torch/utils/data/dataloader.py:725)",)
FETCH = ("Rows.__getitem__ (data.py:8)", "_Fetcher.fetch (torch/utils/data/_utils/fetch.py:54)")
QUEUE = (
    "_PollLikeSelector.select (python3.11/selectors.py:415)",
    "Queue.get (python3.11/multiprocessing/queues.py:113)",
)
LOADER_LOOP = ("_worker_loop (torch/utils/data/_utils/worker.py:315)",)
TORCH_SAVE = ("_save (torch/serialization.py:1268)", "save (torch/serialization.py:1003)")
TORCHRUN = (
    "SimpleElasticAgent._invoke_run (torch/distributed/elastic/agent/server/api.py:923)",
    "main (torch/distributed/run.py:990)",
)


def own(function, line=5):
    return (f"{function} (train.py:{line})",)


def c10d(function):
    return (
        f"{function} (torch/distributed/distributed_c10d.py:3068)",
        "_exception_logger.<locals>.wrapper (torch/distributed/c10d_logger.py:83)",
    )


def worker(frames=(), wait=P.SLEEP, under=MAIN, **fields):
    usual = {"state": P.BLOCKED, "has_collective_threads": True, "is_gloo_busy": False}
    return P(program="python", is_python=True, frames=frames + under, wait=wait, **usual | fields)


def waiter(collective="all_reduce", inside=(), **fields):
    return worker(c10d(collective) + inside, P.FUTEX, **{"is_gloo_busy": True} | fields)


def running(frames=(), **fields):
    return worker(frames, None, **{"state": P.RUNNING, "cpu_percent": 99} | fields)


def helper(frames, wait=P.POLL, program="pt_data_worker", **fields):
    fields = {"state": P.BLOCKED, "wakeups": 1} | fields
    return P(program=program, is_python=True, frames=frames, wait=wait, **fields)


def launcher(**fields):
    return helper(TORCHRUN, P.SLEEP, "pt_elastic", **{"pid": 1, "wakeups": 30} | fields)


def job(*nodes):
    """Each node is a process, a list of them, or the keywords of a Member that has no answer."""
    members = []
    for index, node in enumerate(nodes):
        if isinstance(node, dict):
            members.append(Member(f"n{index}", f"10.0.0.{index}", **node))
            continue
        answer = NodeStacks(processes=node if isinstance(node, list) else [node])
        for pid, process in enumerate(answer.processes, 100):
            process.pid = process.inner_pid = process.pid or pid
            process.parent = process.parent or int(process.pid != 1)
        members.append(Member(f"n{index}", f"10.0.0.{index}", answer))
    return members
