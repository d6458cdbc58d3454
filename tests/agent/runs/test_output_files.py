"""The files to which a run's output is copied."""

import os
import signal

import psutil
import pytest

from nvl.common.output_files import settle
from tests.agent.runs.test_runner import JOB_ID, as_root, node  # noqa: F401
from tests.agent.runs.test_standby import stand_by, starts
from tests.support.waiting import eventually

# ruff: noqa: F811


def default_file(node, launch=1):
    return node.folder / f"nvl-job-{JOB_ID}" / f"1.{launch}.log"


async def test_the_default_file_has_all_that_the_node_drops(node):
    await node.start_agent(output_limit_mib=1)
    node.assign("seq 500000", umask=0o027)
    await node.end()
    assert default_file(node).read_text() == "".join(f"{n}\n" for n in range(1, 500001))
    assert default_file(node).stat().st_mode & 0o777 == 0o640


async def test_output_is_copied_to_its_last_word_and_within_a_limit(node):
    await node.start_agent(output_file_limit_mib=1)
    script = "trap 'echo last; exit' TERM; (echo first; exec sleep 600) & wait"
    node.assign(script, grace_seconds=600, output_pattern="logs/%x-%N-%2t%%")
    await node.lines()
    node.assign("head -c 3000000 /dev/zero", launch=2, grace_seconds=600, output_pattern="%g")
    await eventually(lambda: node.output(2).launch == 2)
    assert (await node.end()).status == 0
    assert (node.folder / "logs/job-n1-01%").read_text() == "first\nlast\n"
    zeros, remark = (node.folder / "2.1").read_text().splitlines()
    assert 0 <= len(zeros) - (1 << 20) < 65536
    assert "output_file_limit_mib" in remark
    assert node.output(2).copy.whole_bytes == len(zeros)


@as_root
@pytest.mark.parametrize("pattern", ["", "roots.%t"])
async def test_a_file_that_the_user_may_not_write_stops_no_job(node, pattern):
    node.assign("echo ran", user="nobody", output_pattern=pattern)
    assert (await node.end()).status == 0
    assert (node.output().data, node.output().copy.problem) == (b"ran\n", "Permission denied")
    assert [path.name for path in node.folder.glob("[nr]*")] == ["runs"]


async def test_a_file_that_hangs_stops_no_job(node):
    os.mkfifo(node.folder / "stuck.1")
    never_read = os.open(node.folder / "stuck.1", os.O_RDONLY | os.O_NONBLOCK)
    try:
        node.assign("head -c 20000000 /dev/zero; echo; echo done", output_pattern="stuck.%t")
        assert (await node.end()).status == 0
    finally:
        os.close(never_read)
    assert node.output(tail_lines=1).data == b"done\n"
    assert "did not answer" in node.output().copy.problem


async def test_a_job_outlives_the_process_that_writes_its_file(node):
    node.assign("echo one; until [ -e go ]; do sleep 0.05; done; echo two")
    path = default_file(node)
    await eventually(lambda: path.exists() and path.read_text())
    (writer,) = [
        process
        for process in psutil.process_iter(["cmdline"])
        if process.info["cmdline"] and process.info["cmdline"][0] == "nvl-output"
        if holds(process, path)
    ]
    writer.send_signal(signal.SIGKILL)
    (node.folder / "go").touch()
    assert (await node.end()).status == 0
    assert await node.lines(2) == ["one", "two"]


def holds(process, path):
    try:
        return str(path) in [file.path for file in process.open_files()]
    except psutil.Error:
        return False


async def test_the_file_is_opened_after_the_prolog_and_whole_before_the_epilog(node):
    late = node.folder / "mounted"
    await node.start_agent(
        prolog_command=["sh", "-c", f"echo before; mkdir {late}"],
        epilog_command=["cp", f"{late}/1", f"{late}/kept"],
    )
    node.assign("echo during", directory=str(late), output_pattern="%t")
    await node.end()
    assert (late / "kept").read_text() == "before\nduring\n"


async def test_a_warm_spare_writes_to_the_file_of_the_rank_that_it_takes(node):
    script = "echo warm; echo . >> starts; until [ -e go ]; do sleep 0.05; done; echo member"
    (node.folder / "rank-1").write_text("earlier\n")
    stand_by(node, script, output_pattern="rank-%t")
    await starts(node, 1)
    await node.start_agent()
    node.assign(script, launch=2, output_pattern="rank-%t")
    (node.folder / "go").touch()
    await node.end()
    assert {p.name: p.read_text() for p in node.folder.glob("rank-*")} == {
        "rank-1": "earlier\nwarm\nmember\n"
    }
    assert node.output(2).copy.start == len("earlier\n")


async def test_a_job_with_the_id_of_another_users_gets_nothing_of_its_run(node):
    node.assign("echo secret; exit 3")
    await node.end()
    assert not node.output(user="no-such-user").launch
    node.assign("true", user="no-such-user")
    await eventually(lambda: [run.user for run in node.runner.report()] == ["no-such-user"])
    assert "secret" not in (await node.end()).last_lines


@pytest.mark.parametrize(
    ("pattern", "nodes", "used"),
    [
        ("train.log", 2, "train.%t.log"),
        ("train.log", 1, "train.log"),
        ("%x.%g", 2, "%x.%t.%g"),
        ("a.b/100%%t", 2, "a.b/100%%t.%t"),
        ("%t/../all", 2, "%t/../all.%t"),
        ("%3t.log", 2, "%3t.log"),
        ("%N.log", 2, "%N.log"),
        ("logs/", 2, "logs/nvl-%x-%j/%t.%g.log"),
        ("/dev/null", 2, "/dev/null"),
    ],
)
def test_ranks_never_share_a_file(pattern, nodes, used):
    assert settle(pattern, "/work", nodes) == settle(used, "/work", nodes) == used


async def test_what_the_node_could_not_store_shows_as_a_gap_and_is_in_the_file(node):
    node.assign(
        'echo $$; for n in 1 2; do until [ -e go$n ]; do sleep 0.05; done; echo "line $n"; done'
    )
    (pid,) = await node.lines()
    supervisor, first = psutil.Process(int(pid)).parent(), len(pid) + 1
    limits = supervisor.rlimit(psutil.RLIMIT_FSIZE)
    supervisor.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    (node.folder / "go1").touch()
    await eventually(lambda: node.output(offset=first).offset == first + 7)
    supervisor.rlimit(psutil.RLIMIT_FSIZE, limits)
    (node.folder / "go2").touch()
    assert (await node.end()).status == 0
    assert (node.output().data, node.output(offset=first).data) == (
        b"%b\n" % pid.encode(),
        b"line 2\n",
    )
    assert default_file(node).read_text() == f"{pid}\nline 1\nline 2\n"
