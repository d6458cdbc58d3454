"""Reading the stack of a Python process's main thread with py-spy, which does not pause it."""

import contextlib
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import threading
from typing import Any

MOST_FRAMES = 64
#: Of a deeper stack these outermost frames are kept, since they say what the job is doing.
_OUTER_FRAMES = 16
_MOST_FUNCTION, _MOST_FILE = 80, 100
_MOST_OUTPUT_BYTES = 4 << 20
#: It follows pointers in memory that the job's user controls.
_MOST_MEMORY_BYTES = 1 << 30
_PACKAGED = re.compile(r".*/(?:site|dist)-packages/(.+)|.*/(python3\.\d+t?/.+|nvl/trainer/.+)")


def read(pid: int, inner_pid: int, seconds: float) -> tuple[str, ...]:
    """The innermost frame first. Raises OSError with a phrase for people."""
    output = _dump(pid, seconds)
    try:
        threads = json.loads(output)
        main = [t for t in threads if t["os_thread_id"] in (pid, inner_pid)]
        # In another PID namespace py-spy may know no ids. It lists the oldest thread last.
        main = main or [t for t in threads if t["thread_name"] == "MainThread"] or threads
        frames = [_described(frame) for frame in main[-1]["frames"]]
    except (ValueError, LookupError, TypeError):
        frames = []
    if not frames:
        raise OSError("py-spy found no stack")
    if len(frames) > MOST_FRAMES:
        frames[MOST_FRAMES - _OUTER_FRAMES - 1 : -_OUTER_FRAMES] = ["..."]
    return tuple(frames)


def _dump(pid: int, seconds: float) -> bytes:
    program = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")
    if not program:
        raise OSError("py-spy is not installed")
    with subprocess.Popen(
        [program, "dump", "--json", "--nonblocking", "--pid", str(pid)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={},
    ) as spy:
        assert spy.stdout
        with contextlib.suppress(OSError):
            resource.prlimit(spy.pid, resource.RLIMIT_DATA, (_MOST_MEMORY_BYTES,) * 2)
        timer = threading.Timer(seconds, spy.kill)
        timer.start()
        output = spy.stdout.read(_MOST_OUTPUT_BYTES)
        if len(output) == _MOST_OUTPUT_BYTES:
            spy.kill()
        status = spy.wait()
        timer.cancel()
    if len(output) == _MOST_OUTPUT_BYTES:
        raise OSError("py-spy's output is too large")
    if status:
        raise OSError("py-spy did not finish" if status < 0 else "py-spy could not read its memory")
    return output


def _described(frame: dict[str, Any]) -> str:
    found = _PACKAGED.match(frame["filename"][-1000:])
    file = (found[1] or found[2]) if found else frame["short_filename"] or frame["filename"]
    text = f"{frame['name'][-_MOST_FUNCTION:]} ({file[-_MOST_FILE:]}:{int(frame['line'])})"
    return text.encode(errors="replace").decode()
