"""Which of a job's processes its warning reaches, and what the agent remembers of it."""

import signal
import sys

import pytest

from nvl.proto.v1 import control_pb2 as pb
from tests.agent.runs.test_runner import JOB_ID, node  # noqa: F401
from tests.support.lab import USER, is_running

# ruff: noqa: F811
SAVER = """
import os, signal, subprocess, sys, time
helper = subprocess.Popen(["sleep", "600"])
if not (worker := os.fork()):
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(1))
    with open("/proc/self/comm", "w") as name:
        name.write("pt_data_worker")
    print(os.getpid(), flush=True)
    time.sleep(600)
warned = []
if sys.argv[1] == "handles":
    signal.signal(signal.SIGUSR1, lambda *_: warned.append(1))
else:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(helper.pid, flush=True)
while not (warned or signal.sigpending()):
    time.sleep(0.01)
time.sleep(0.3)
is_whole = helper.poll() is None and os.waitpid(worker, os.WNOHANG) == (0, 0)
print("saved" if is_whole else "lost a helper", flush=True)
"""


@pytest.mark.parametrize(
    "script",
    [
        'exec "$PYTHON" save.py handles',
        'exec "$PYTHON" save.py blocks',
        '"$PYTHON" save.py handles | cat & while [ ! -e go ]; do sleep 0.05; done',
        'trap exit USR1; "$PYTHON" save.py handles & wait',
    ],
)
async def test_a_job_that_handles_its_warning_keeps_its_helpers_until_it_has_saved(node, script):
    (node.folder / "save.py").write_text(SAVER)
    plan = {"environment": {"PYTHON": sys.executable, "PYTHONUNBUFFERED": ""}}
    node.assign(script, **plan)
    helpers = [int(text) for text in await node.lines(2)]
    node.assign(script, warning="SIGUSR1", **plan)
    assert (await node.lines(3))[2] == "saved"
    (node.folder / "go").touch()
    assert (await node.end()).status >= 0
    assert not any(map(is_running, helpers))


async def test_a_job_with_no_handler_is_ended_whole(node):
    script = "sleep 600 & echo $!; exec sleep 600"
    node.assign(script)
    (helper,) = await node.lines()
    node.assign(script, warning="SIGUSR1")
    assert (await node.end()).status == -signal.SIGUSR1
    assert not is_running(int(helper))


COUNTER = "trap 'echo warned' USR1; trap 'exit 0' TERM; echo $$; while :; do sleep 0.05; done"


async def stop(node):
    node.runner.assign(pb.Assignment(known_jobs=[JOB_ID], stop_grace_seconds=600))
    await node.end()


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_warning_is_sent_again_only_after_it_was_withdrawn(node, restarts):
    node.assign(COUNTER)
    await node.lines()
    for count, warning in ((2, "SIGUSR1"), (2, "SIGUSR1"), (2, ""), (3, "SIGUSR1"), (3, "SIGUSR1")):
        if restarts:
            await node.start_agent()
        node.assign(COUNTER, warning=warning)
        await node.lines(count)
    await stop(node)
    assert (await node.lines()).count("warned") == 2


async def test_a_withdrawn_warning_leaves_no_helper_to_outlive_the_job(node):
    script = f"({COUNTER}) & until [ -e go ]; do sleep 0.05; done"
    node.assign(script)
    await node.lines()
    node.assign(script, warning="SIGUSR1")
    await node.lines(2)
    node.assign(script)
    (node.folder / "go").touch()
    assert (await node.end()).status == 0


async def test_a_job_that_the_controller_does_not_know_gets_no_other_jobs_warning(node):
    node.assign(COUNTER)
    await node.lines()
    other = pb.JobPlan(id="b" * 32, user=USER, command=["true"], members=[pb.Peer(node="n1")])
    member = pb.Member(job=other, launch=1, warning="SIGUSR1")
    node.runner.assign(pb.Assignment(stamp=pb.Stamp(epoch=2), member=member))
    await stop(node)
    assert "warned" not in await node.lines()


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("is_warned", [False, True])
async def test_a_later_agent_tells_why_a_status_of_0_may_mean_nothing(node, is_warned, is_stopped):
    script = (
        "trap 'echo warned' USR1; trap 'exit 0' TERM; echo; until [ -e go ]; do sleep 0.05; done"
    )
    node.assign(script)
    await node.lines()
    if is_warned:
        node.assign(script, warning="SIGUSR1")
        await node.lines(2)
    if is_stopped:
        node.assign(None, grace_seconds=600)
    else:
        (node.folder / "go").touch()
    assert (await node.end()).status == 0
    for _ in range(2):
        node.runner.assign(pb.Assignment(stamp=pb.Stamp(epoch=1), wants_census=True))
        (reported,), (seen,) = node.runner.report(), node.runner.run_history().runs
        for run in (reported, seen.run):
            assert (run.was_warned, run.was_stopped) == (is_warned, is_stopped)
        await node.start_agent()
