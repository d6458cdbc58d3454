"""Real runs in real control groups, where this machine lets the tests make them."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from nvl.agent.config import JobsConfig
from nvl.agent.runs import control_groups, group_home
from nvl.agent.runs.containment import limits_for, usual_memory_bytes
from nvl.agent.runs.control_groups import GROUP_FILE, MEMORY, PIDS, Group
from nvl.agent.runs.group_home import Home, Limits, folders_in
from nvl.agent.runs.limit_watch import LimitWatch
from nvl.proto.v1 import control_pb2 as pb
from nvl.sim.processes import kill_runs
from tests.agent.runs.test_runner import as_root, node  # noqa: F401
from tests.support.lab import is_running
from tests.support.runaways import FORKER, HOG, LEAKY_WORKER
from tests.support.waiting import eventually

# ruff: noqa: F811
MIB = 1 << 20
WAIT = "echo $$; until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def contained(node):
    if node.runner.uncontained:
        pytest.skip(node.runner.uncontained)
    return node


def group_of(node):
    return Group.of_run(str(node.runner.current.folder))


def is_gone(group):
    assert group.paths
    paths = (*group.paths.values(), *group.shells().paths.values())
    return not any(os.path.exists(path.removesuffix("/limited")) for path in paths)


@contextlib.contextmanager
def shell_in(node, script):
    """A process in the group of the run's shells that is no descendant of its supervisor."""
    program = (
        "import os, sys; from nvl.agent.runs.control_groups import Group;"
        "Group.of_run(sys.argv[1]).join_as_shell();"
        "print(flush=True); os.execvp('sh', ['sh', '-c', sys.argv[2]])"
    )
    command = [sys.executable, "-c", program, node.runner.current.folder, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as shell:
        try:
            assert shell.stdout.readline()
            yield shell
        finally:
            shell.kill()


@pytest.mark.parametrize("script", [LEAKY_WORKER, f"{HOG}; exit 0"])
async def test_one_worker_over_the_limit_fails_the_whole_run(contained, script):
    contained.assign(script, memory_bytes=32 * MIB, grace_seconds=600)
    group = group_of(contained)
    end = await contained.end()
    assert (end.status, end.exceeded) == (-signal.SIGKILL, pb.LIMIT_MEMORY)
    assert "32M of memory (--memory)" in end.last_lines.splitlines()[-1]
    assert is_gone(group)


async def test_an_excess_is_reported_before_the_run_has_ended(contained):
    go = contained.folder / "go"
    await contained.start_agent(
        epilog_command=["sh", "-c", f"until [ -e {go} ]; do sleep 0.05; done"]
    )
    contained.assign(LEAKY_WORKER, memory_bytes=32 * MIB)
    await eventually(lambda: contained.runner.report()[0].is_over_limit)
    go.touch()
    assert (await contained.end()).exceeded == pb.LIMIT_MEMORY
    assert not contained.runner.report()[0].is_over_limit


async def test_a_run_that_keeps_forking_is_ended_whole(contained):
    await contained.start_agent(process_limit=25)
    contained.assign(FORKER, grace_seconds=600)
    group = group_of(contained)
    end = await contained.end()
    assert (end.status, end.exceeded) == (-signal.SIGKILL, pb.LIMIT_PROCESSES)
    assert "25 processes" in end.last_lines.splitlines()[-1]
    assert is_gone(group)


async def test_a_limit_holds_while_the_agent_is_away(contained):
    contained.assign(f"{WAIT}; {LEAKY_WORKER}", memory_bytes=32 * MIB)
    supervisor = psutil.Process(int((await contained.lines())[0])).ppid()
    group = group_of(contained)
    await contained.stop_agent()
    (contained.folder / "go").touch()
    await eventually(lambda: not is_running(supervisor))
    assert is_gone(group)
    await contained.start_agent()
    assert (await contained.end()).exceeded == pb.LIMIT_MEMORY


async def test_a_job_cannot_ask_for_more_than_the_node_allows(contained):
    await contained.start_agent(memory_limit_mib=32)
    contained.assign(LEAKY_WORKER, memory_bytes=1 << 40)
    assert (await contained.end()).exceeded == pb.LIMIT_MEMORY
    first, *_, last = await contained.lines()
    assert "lowered to 32M" in first
    assert "32M of memory (the node's jobs.memory_limit_mib)" in last


async def test_page_cache_at_the_limit_and_another_killer_are_not_the_limit(contained):
    script = "truncate -s 100M holes; cat holes > /dev/null; kill -9 $$"
    contained.assign(script, memory_bytes=16 * MIB)
    end = await contained.end()
    assert (end.status, end.exceeded, end.last_lines) == (-signal.SIGKILL, 0, "")


async def test_only_the_command_is_in_the_group_and_a_users_check_has_one(contained):
    where = "grep -c /nvl-{} /proc/self/cgroup".format("a" * 32)
    hook = ["sh", "-c", f"{where}; true"]
    await contained.start_agent(prolog_command=hook, epilog_command=hook)
    contained.assign(f"{where}; {where.replace('self', '$PPID')}; true")
    await contained.end()
    assert [line != "0" for line in await contained.lines(4)] == [False, True, False, False]

    await contained.start_agent(process_limit=25)
    check = pb.JobPlan(id="c" * 32, user=contained.runner.report()[0].user, directory="/")
    check.command.extend(["sh", "-c", FORKER])
    check.members.add(node="n1")
    check.check.limit_seconds = 100
    contained.runner.assign(pb.Assignment(member=pb.Member(job=check, launch=1)))
    await eventually(lambda: (run := contained.runner.report_check()) and run.HasField("end"))
    assert contained.runner.report_check().end.exceeded == pb.LIMIT_PROCESSES


async def test_a_shell_that_joined_is_dead_by_the_runs_end_and_no_other_can_join(contained):
    contained.assign(WAIT)
    await contained.lines()
    with shell_in(contained, "trap '' TERM; exec sleep 120") as shell:
        (contained.folder / "go").touch()
        assert (await contained.end()).status == 0
        assert shell.wait(30) == -signal.SIGKILL
    group = group_of(contained)
    assert is_gone(group)
    try:
        with pytest.raises(AssertionError), shell_in(contained, "true"):
            pass
    finally:
        group.remove()


async def test_a_shell_that_exceeds_the_limit_costs_only_itself(contained):
    contained.assign(WAIT, memory_bytes=32 * MIB)
    await contained.lines()
    with shell_in(contained, HOG) as shell:
        assert await asyncio.to_thread(shell.wait, 60) in (128 + signal.SIGKILL, -signal.SIGKILL)
    (contained.folder / "go").touch()
    end = await contained.end()
    assert (end.status, end.exceeded) == (0, 0)


@as_root
@pytest.mark.parametrize(("megabytes", "left"), [(64, []), (1, ["own", "reserved"])])
async def test_only_an_excess_removes_files_in_memory_and_only_the_runs(contained, megabytes, left):
    if not os.path.exists("/proc/kpagecgroup"):
        pytest.skip("this kernel does not say which group paid for a page")
    reserve = "import os; os.posix_fallocate(os.open('reserved', os.O_RDWR | os.O_CREAT), 0, 9000)"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        (Path(name) / "anothers").write_text("kept")
        script = f'cd {name}; cat anothers; {sys.executable} -Sc "{reserve}"; '
        contained.assign(f"{script}head -c {megabytes}M /dev/zero > own", memory_bytes=32 * MIB)
        await contained.end()
        assert sorted(os.listdir(name)) == ["anothers", *left]


def test_a_run_enters_its_group_in_the_hierarchies_by_which_systemd_knows_it():
    own = folders_in(*(Path("/proc/self", name).read_text() for name in ("cgroup", "mountinfo")))
    is_v1 = "name=systemd" in Path("/proc/self/cgroup").read_text()
    if not (is_v1 and own and all(os.access(path, os.W_OK) for path in own.values())):
        pytest.skip("it takes cgroup v1, and the right to make groups")
    group = Home(own).name_group("run")
    program = (
        "import ast, os, sys; from nvl.agent.runs.control_groups import Group;"
        "group = Group(ast.literal_eval(sys.argv[1]));"
        "os.wait() if group.fork(2) else os.execlp('cat', 'cat', '/proc/self/cgroup')"
    )
    try:
        group_home.make(group, Limits(1024 * MIB, may_swap=False, processes=100))
        listing = subprocess.check_output([sys.executable, "-c", program, repr(group.paths)])
    finally:
        group.remove()
    assert "name=systemd" in group.paths
    assert folders_in(listing.decode(), Path("/proc/self/mountinfo").read_text()) == group.paths
    assert is_gone(group)


@pytest.mark.parametrize("how", ["supervisor", "both", "power", "before_start"])
async def test_no_kill_leaves_a_group_behind(contained, how):
    contained.assign(WAIT)
    supervisor = psutil.Process(int((await contained.lines())[0])).parent()
    group, folder = group_of(contained), contained.runner.current.folder
    with shell_in(contained, "exec sleep 120") as shell:
        if how != "supervisor":
            await contained.stop_agent()
        if how == "power":
            kill_runs([contained.folder])
        else:
            supervisor.kill()
            await eventually(lambda: not is_running(supervisor.pid))
        if how == "before_start":
            (folder / "exit").unlink()
        if how in ("both", "before_start"):
            await contained.start_agent()
        await eventually(lambda: is_gone(group))
        assert await asyncio.to_thread(shell.wait, 30) == -signal.SIGKILL


async def test_a_failed_prolog_leaves_no_group(contained):
    await contained.start_agent(prolog_command=["false"])
    contained.assign("true")
    await contained.end()
    assert is_gone(group_of(contained))


async def test_a_run_from_before_limits_is_adopted_and_said_to_have_none(contained):
    contained.assign(WAIT)
    await contained.lines()
    folder = contained.runner.current.folder
    (folder / GROUP_FILE).unlink()
    await contained.start_agent()
    assert "without limits" in contained.runner.uncontained
    before = Path("/proc/self/cgroup").read_text()
    Group.of_run(str(folder)).join_as_shell()
    assert Path("/proc/self/cgroup").read_text() == before
    (contained.folder / "go").touch()
    assert ((await contained.end()).status, contained.runner.uncontained) == (0, "")


@pytest.mark.parametrize(("controller", "script"), [(MEMORY, HOG), (PIDS, FORKER)])
async def test_the_limit_of_a_group_above_is_not_the_runs(contained, controller, script):
    contained.assign(WAIT)
    folder = os.path.dirname(group_of(contained).paths[controller].removesuffix("/limited"))
    above = Home({controller: folder}).name_group("above")
    try:
        group_home.make(above, Limits(32 * MIB, may_swap=False, processes=20))
        if not control_groups.is_v1(path := above.paths[controller]):
            control_groups.write(f"{path}/cgroup.subtree_control", f"+{controller}")
        group = Home(above.paths).name_group("run")
        group_home.make(group, Limits(1024 * MIB, may_swap=False, processes=1000))
        with (
            contextlib.closing(LimitWatch(above)) as its,
            contextlib.closing(LimitWatch(group)) as own,
        ):
            enter = ["sh", "-c", f'echo 0 > "$0"; {script}', *group.doors()]
            with subprocess.Popen(enter, stderr=subprocess.PIPE) as runaway:
                try:
                    if controller == MEMORY:
                        await eventually(its.look)
                    else:
                        assert b"fork" in runaway.stderr.readline()
                    assert own.alarms
                    assert own.look() == ""
                finally:
                    group.remove()
    finally:
        above.remove()


def test_the_default_leaves_a_job_nearly_all_of_the_memory_and_its_swap():
    total, limits = psutil.virtual_memory().total, limits_for(0, JobsConfig())
    assert 0.9 * total < limits.memory_bytes < total
    assert limits.may_swap
    assert limits.processes < int(Path("/proc/sys/kernel/pid_max").read_text())
    assert limits_for(64 * MIB, JobsConfig()) == (64 * MIB, False, limits.processes)


@pytest.mark.parametrize(("available_gib", "limit_gib"), [(1580, 1578), (300, 1548)])
def test_the_default_allows_for_the_nodes_services_but_not_for_leftovers(available_gib, limit_gib):
    meminfo = (
        f"MemTotal: {1600 << 20} kB\nMemAvailable: {available_gib << 20} kB\nHugePages_Free: 0"
    )
    assert usual_memory_bytes(meminfo) == limit_gib << 30


V2 = "30 23 0:26 {} /sys/fs/cgroup{} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "40 36 0:36 {} /my\\040groups rw - cgroup cgroup rw,cpu,memory\n"


@pytest.mark.parametrize(
    ("listing", "mounts", "memory", "pids"),
    [
        ("0::/a.slice/b:c\n", V2.format("/", ""), *["/sys/fs/cgroup/a.slice/b:c"] * 2),
        (
            "4:cpu,memory:/docker/1/x\n0::/\n",
            V1.format("/docker/1") + V2.format("/", "/unified"),
            "/my groups/x",
            "/sys/fs/cgroup/unified",
        ),
        ("4:cpu,memory:/docker/10\n", V1.format("/docker/1"), None, None),
        ("0::/../elsewhere\n", V2.format("/", ""), None, None),
        ("0::/\n", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n", None, None),
    ],
)
def test_a_processs_own_group_is_found_only_where_it_is_mounted(listing, mounts, memory, pids):
    found = folders_in(listing, mounts)
    assert (found.get(MEMORY), found.get(PIDS)) == (memory, pids)
