"""The NVML child process: answers each byte on its input with one length-prefixed reading."""

import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Callable

from nvl.agent.gpus.nvml import NvmlReader
from nvl.agent.gpus.readings import NvmlReading

_PR_SET_PDEATHSIG = 1


def serve(read: Callable[[], NvmlReading]) -> None:
    # If the agent is killed while a call hangs, nothing else would end this process.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    # Whatever the driver prints must not land among the answers.
    os.dup2(2, 1)
    while sys.stdin.buffer.read(1):
        data = pickle.dumps(read())
        answers.write(len(data).to_bytes(4) + data)
        answers.flush()


if __name__ == "__main__":
    serve(NvmlReader().read)
