import os
import signal

import pytest

from nvl.agent.host.site_check import SiteCheck
from tests.support.lab import is_running
from tests.support.waiting import eventually


async def found(script, seconds=60):
    return await SiteCheck(("sh", "-c", script), seconds, "n1").check()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('echo one; echo "$NVL_NODE lacks /home" >&2; exit 1', "status 1: n1 lacks /home"),
        ("kill -9 $$", "signal 9"),
        (r"head -c 9000000 /dev/zero | tr '\0' '\377'; exit 3", "status 3"),
    ],
)
async def test_a_failure_drains_and_says_what_the_check_said(script, said):
    (finding,) = await found(script)
    assert said in finding.summary
    assert finding.drains
    assert len(finding.evidence) <= 1000


async def test_a_check_that_hangs_is_killed_with_all_that_it_started(tmp_path):
    (finding,) = await found(f"sleep 600 & echo $! > {tmp_path}/pid; wait", 2)
    assert "2 s" in finding.summary
    await eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


async def test_a_check_that_leaves_a_process_behind_has_still_passed(tmp_path):
    assert await found(f"sleep 600 & echo $! > {tmp_path}/pid") == []
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


async def test_a_check_that_has_gone_has_failed(tmp_path):
    (finding,) = await SiteCheck((str(tmp_path / "nhc"),), 5, "n1").check()
    assert "cannot be run" in finding.summary
