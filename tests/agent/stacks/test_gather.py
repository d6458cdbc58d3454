"""Reading real processes: which are the job's, what they do, and the bounds on the answer."""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from nvl.agent.stacks import py_spy
from nvl.agent.stacks.gather import MOST_BYTES, Target, gather
from nvl.agent.stacks.reader import MOST_PROCESSES
from nvl.agent.stacks.threads import for_each
from nvl.proto.v1.stacks_pb2 import ProcessStack
from tests.support.waiting import eventually


class Job:
    def __init__(self):
        self.variables, self.processes = {"TEST_JOB": secrets.token_hex()}, []
        self.target = Target(environment=self.variables)

    def start(self, script, *arguments, **environment):
        """Returns once the script has printed a line."""
        command = [sys.executable, "-uc", f"import os, socket, threading, time\n{script}"]
        process = subprocess.Popen(
            [*command, *arguments],
            env=self.variables | environment,
            stdout=subprocess.PIPE,
            process_group=0,
        )
        self.processes.append(process)
        assert process.stdout.readline()
        return process.pid


@pytest.fixture
def job():
    yield (job := Job())
    for process in job.processes:
        with process:
            os.killpg(process.pid, signal.SIGKILL)


async def test_it_tells_what_each_process_does_and_none_of_its_data(job):
    script = "def rest(key):\n print()\n time.sleep(600)\nrest('private-' + 'local')"
    sleeper = job.start(script, "private-argument", KEY="private-variable", RANK="7")
    locked = job.start("lock = threading.Lock(); lock.acquire(); print(); lock.acquire()")
    listener = job.start("pair = socket.socketpair(); print(); pair[0].recv(1)", RANK="x")
    poller = job.start("print()\nwhile True: time.sleep(0.05)")
    spinner = job.start("print()\nwhile True: pass")
    os.kill(stopped := job.start("print(); time.sleep(600)"), signal.SIGSTOP)
    answer = await gather(job.target)
    seen = {process.pid: process for process in answer.processes}
    assert b"private" not in answer.SerializeToString()
    assert seen[sleeper].frames == ["rest (<string>:4)", "<module> (<string>:5)"]
    assert (seen[sleeper].rank, seen[listener].HasField("rank")) == (7, False)
    waits = [seen[pid].wait for pid in (sleeper, locked, listener)]
    assert waits == [ProcessStack.SLEEP, ProcessStack.FUTEX, ProcessStack.SOCKET]
    assert seen[poller].wakeups > 2 >= seen[sleeper].wakeups
    assert (seen[spinner].state, seen[stopped].state) == (
        ProcessStack.RUNNING,
        ProcessStack.STOPPED,
    )
    assert seen[stopped].frames


async def test_only_the_targets_processes_and_their_descendants_are_read(job):
    mark = 1 << 61 | secrets.randbits(48)
    marked = job.start(
        f"from nvl.agent.runs.processes import set_mark; set_mark({mark})\n"
        "print(); time.sleep(600)",
        TEST_JOB="another",
    )
    parent = job.start(
        "import subprocess; child = subprocess.Popen(['/bin/sleep', '600'], env={})\n"
        "print(); child.wait()"
    )
    by_mark, by_variables, *others = await asyncio.gather(
        gather(Target(mark=mark)),
        gather(Target(environment=job.variables, uid=os.getuid())),
        gather(Target(environment=job.variables, uid=os.getuid() + 1)),
        gather(Target(pod_uid=secrets.token_hex())),
        gather(Target()),
    )
    assert [process.pid for process in by_mark.processes] == [marked]
    (child,) = (process for process in by_variables.processes if process.pid != parent)
    assert (child.parent, child.program, child.is_python) == (parent, "sleep", False)
    assert not by_variables.problems
    for answer in others:
        assert (answer.processes, answer.problems) == ([], ["found no process of the job"])


async def test_many_deep_stacks_are_cut_and_the_stopped_process_is_kept(job):
    name = "deep" * 100
    body = f"def {name}(n): return {name}(n - 1) if n else time.sleep(600)"
    job.start(
        f"exec(compile({body!r}, 'long' * 100, 'exec'))\n"
        f"for _ in range({MOST_PROCESSES + 5}): os.fork() or {name}(200)\n"
        "print(); time.sleep(600)"
    )
    os.kill(stopped := job.start("print(); time.sleep(600)"), signal.SIGSTOP)
    answer = await gather(job.target, seconds=30)
    assert answer.ByteSize() <= MOST_BYTES
    assert answer.processes[0].pid == stopped
    assert "left out 7 processes" in answer.problems
    frames = [frame for process in answer.processes for frame in process.frames]
    assert max(map(len, frames)) <= 200
    assert max(len(process.frames) for process in answer.processes) <= py_spy.MOST_FRAMES


async def test_a_python_whose_stack_cannot_be_read_is_still_shown(job, tmp_path):
    (impostor := tmp_path / "python").write_bytes(Path("/bin/sleep").read_bytes())
    impostor.chmod(0o700)
    job.start(f"print(); os.execv({str(impostor)!r}, ['sleep', '600'])")
    await eventually(lambda: os.readlink(f"/proc/{job.processes[0].pid}/exe") == str(impostor))
    answer = await gather(job.target)
    assert [(process.wait, process.frames) for process in answer.processes] == [
        (ProcessStack.SLEEP, [])
    ]
    assert answer.problems == ["no stack for 1 process: py-spy could not read its memory"]


async def test_uninterruptible_sleep_is_seen(job, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    # Until the child has opened it, the parent is in vfork.
    actions = [(os.POSIX_SPAWN_OPEN, 9, str(fifo), os.O_RDONLY, 0)]
    pid = job.start(f"print(); os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={actions})")
    await eventually(lambda: "State:\tD" in Path(f"/proc/{pid}/status").read_text())
    first = (await gather(job.target)).processes[0]
    assert (first.pid, first.state) == (pid, ProcessStack.STUCK)


async def test_it_returns_at_its_deadline_and_says_so(job):
    job.start("print(); time.sleep(600)")
    answer = await gather(job.target, seconds=0.01)
    assert answer.problems == ["the processes could not be read within 0.01 s"]


def test_calls_that_never_return_hold_up_neither_the_others_nor_the_caller():
    released = threading.Event()
    results = for_each(lambda n: n >= 5 or released.wait(), range(7), time.monotonic() + 3)
    released.set()
    assert results == {5: True, 6: True}
