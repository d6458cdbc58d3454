"""Gathering the stacks of one job's processes on this node, within a deadline."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from nvl.proto.v1 import stacks_pb2 as pb

#: `gather` returns within this time, whatever state the processes are in.
DEADLINE_SECONDS = 10
MOST_BYTES = 128 << 10
#: The reader is told to finish this much earlier.
_MARGIN_SECONDS = 1
_MOST_LINE_BYTES = 8 << 20
_MOST_PROBLEMS, _MOST_PROBLEM_LENGTH = 8, 200


@dataclass(frozen=True)
class Target:
    """A process is the job's if any one of these ways picks it out, or picks out an ancestor."""

    #: See `runs.processes.set_mark`.
    mark: int | None = None
    #: It has all these variables, and this user if one is given.
    environment: Mapping[str, str] = field(default_factory=dict)
    uid: int | None = None
    #: Its control group is that of the pod with this UID.
    pod_uid: str = ""


async def gather(target: Target, seconds: float = DEADLINE_SECONDS) -> pb.NodeStacks:
    """It takes about 3 s. Whatever goes wrong is among the answer's problems."""
    request = {
        "target": vars(target) | {"environment": dict(target.environment)},
        "deadline": time.monotonic() + seconds - _MARGIN_SECONDS,
    }
    try:
        async with asyncio.timeout(seconds - _MARGIN_SECONDS / 4):
            line = await _ask_reader(json.dumps(request).encode())
        return _bounded(pb.NodeStacks(**json.loads(line)))
    except TimeoutError:
        problem = f"the processes could not be read within {seconds:g} s"
    except OSError as error:
        problem = f"the reader of stacks could not be run ({error.strerror})"
    except (ValueError, TypeError):
        problem = "the reader of stacks crashed"
    return pb.NodeStacks(problems=[problem])


async def _ask_reader(request: bytes) -> bytes:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "nvl.agent.stacks.reader"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        limit=_MOST_LINE_BYTES,
    )
    assert child.stdin
    assert child.stdout
    try:
        child.stdin.write(request)
        child.stdin.close()
        # With a thread stuck in the kernel, it neither ends nor closes its output.
        line = await child.stdout.readline()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.wait(), _MARGIN_SECONDS / 10)
        return line
    finally:
        # Any py-spy that is left is in its group, and keeps the group's id from being reused.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def _bounded(answer: pb.NodeStacks) -> pb.NodeStacks:
    """The reader has put the most telling processes first."""
    answer.problems[:] = [each[:_MOST_PROBLEM_LENGTH] for each in answer.problems[:_MOST_PROBLEMS]]
    if answer.ByteSize() > MOST_BYTES:
        answer.problems.append(f"left out processes, to keep within {MOST_BYTES >> 10} KiB")
    while answer.processes and answer.ByteSize() > MOST_BYTES:
        del answer.processes[-1]
    return answer
