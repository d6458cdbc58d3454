"""Limits on a simulated cluster, on a machine that allows them and on one that does not."""

import subprocess

import pytest

from nvl.agent.runs.control_groups import Group
from tests.agent.runs.test_containment import is_gone
from tests.support.namespaces import ran_isolated
from tests.support.programs import need
from tests.support.runaways import HOG, LEAKY_WORKER

NODE = "r001-n01"


def test_a_runaway_fails_for_its_reason_and_sim_down_leaves_no_group(start_lab):
    lab = start_lab(crash_settle_seconds=0.1)
    if cause := lab.json("node", "show", NODE)["uncontained"]:
        pytest.skip(cause)
    lab.submit("leak", 2, "--memory", "32M", script=LEAKY_WORKER)
    assert lab.await_job("leak", state="failed")["reason_codes"] == ["out_of_memory"]
    assert {node["health"] for node in lab.nodes()} == {"healthy"}

    script = f"until [ -e {lab.folder}/go ]; do sleep 0.05; done; {LEAKY_WORKER}"
    lab.submit("late", 1, "--memory", "32M", script=script)
    lab.await_job("late", state="running")
    in_shell = "job", "exec", "late", "--", "sh", "-c"
    told = lab.nvlctl(*in_shell, f"cat /proc/self/oom_score_adj; {HOG}", expect=137)
    assert told.stdout == "1000\n"
    told = lab.nvlctl(*in_shell, f"touch {lab.folder}/go; sleep 120", expect=1)
    assert "exceeded a limit" in told.stderr
    assert lab.await_job("late", state="failed")["reason_codes"] == ["out_of_memory"]

    lab.run_job("steady", 2)
    groups = [Group.of_run(str(start.membership.parent)) for start in lab.starts("steady")]
    assert groups[0].paths != groups[1].paths
    assert not any(map(is_gone, groups))
    lab.down()
    assert all(map(is_gone, groups))


def test_a_machine_without_control_groups_runs_the_job_and_says_so(request, start_lab):
    if ran_isolated(request):
        return
    subprocess.run([need("mount"), "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup"], check=True)
    lab = start_lab()
    cause = lab.json("node", "show", NODE)["uncontained"]
    assert cause
    assert "not enforced" in lab.nvlctl("node", "show", NODE).stdout
    config = lab.folder / "nodes" / NODE / "agent.toml"
    found = lab.json("doctor", "--agent-config", config, expect=1)
    said = [each for each in found if "limits" in each["check"]]
    assert [(each["state"], cause in each["detail"]) for each in said] == [("warning", True)] * 2

    lab.submit("asks", 1, "--memory", "32M", "--wait", script="echo ran")
    notice, output = lab.nvlctl("job", "logs", "asks").stdout.splitlines()
    assert ("32M is not enforced" in notice, cause in notice, output) == (True, True, "ran")
    lab.submit("plain", 1, "--wait", script="echo ran")
    assert lab.nvlctl("job", "logs", "plain").stdout == "ran\n"
    assert lab.cluster.agents.log.read_text().count("runs_uncontained") == len(lab.nodes())
