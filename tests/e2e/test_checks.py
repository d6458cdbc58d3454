"""Checks and chosen nodes, on a real controller and real agents."""

import json
import signal
import subprocess

import pytest

from nvl.proto.v1 import operator_pb2 as pb
from tests.support.lab import BIN, RECORD_AND_SLEEP, USER, XID_79, is_running, members
from tests.support.waiting import until

RACK = "r001-n[01-18]"


def results_of(lab, node):
    checks = lab.call("GetNode", pb.GetNodeRequest(name=node))["checks"]
    return {each["check"]: (each["outcome"], each["value"]) for each in checks}


def test_pairs_name_a_slow_and_a_hot_node_of_a_drained_rack(lab):
    lab.nvlctl("node", "drain", RACK, "--reason", "new")
    lab.inject("r001-n04", "--slow", "0.3")
    lab.inject("r001-n11", "--hot")
    command = ("--scope", "pair", "-o", "json", "--", "./speed-check")
    found = json.loads(lab.nvlctl("check", "run", RACK, *command, expect=1).stdout)
    assert found["suspects"] == ["r001-n04", "r001-n11"]
    failed = [result for result in found["results"] if not result["passed"]]
    assert [result["value"] for result in failed] == [70] * 4
    assert {result["round"] for result in found["results"]} == {1, 2}
    assert (lab.node("r001-n04")["health"], lab.node("r001-n04")["chosen_last"]) == (
        "healthy",
        True,
    )
    assert "command  failed  70" in lab.nvlctl("node", "show", "r001-n04").stdout

    flags = ["--nodelist=r001-n[15-17]", "--nodelist=r001-n18"]
    lab.submit(
        "burn", 2, *flags, "--exclude=r001-n15", "--exclude=r001-n16", "--wait", script="true"
    )
    assert members(lab.job("burn")) == ["r001-n17", "r001-n18"]
    unset = lab.nvlctl("job", "submit", "--name=x", "--nodes=1", "--rack=", "--", "true", expect=2)
    assert "names no host" in unset.stderr
    lab.inject(RACK, "--clear")
    assert "Every node has passed" in lab.nvlctl("check", "run", RACK, "--", "./speed-check").stdout
    assert not lab.node("r001-n04")["chosen_last"]
    lab.nvlctl("node", "undrain", RACK)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "false"], "it passed nowhere: it exited with status 1"),
        (["--", "no-such-program"], "could not run"),
        (["--", "echo", "nan"], "printed no usable number"),
        (["--time", "1s", "--", "sleep", "600"], "had not ended after 1 s"),
        (["--check", "DCGM"], "could not run"),
    ],
)
def test_a_broken_check_says_so_and_names_no_node(lab, arguments, cause):
    done = lab.nvlctl("check", "run", "r001-n[01-04]", "-o", "json", *arguments, expect=1)
    found = json.loads(done.stdout)
    assert (found["suspects"], found["broken"]) == ([], True)
    assert "the check is broken" in found["problems"][0]
    assert cause in found["problems"][0]
    assert not any(node["chosen_last"] or node["health"] != "healthy" for node in lab.nodes())


def test_a_user_runs_only_their_own_command_and_only_on_nodes_in_service(lab):
    as_user = {"config": lab.config_for("user", USER)}
    lab.nvlctl("node", "drain", "r001-n01", "--reason", "fan")
    refused = lab.nvlctl("check", "run", "r001-n01", "--", "true", expect=1, **as_user)
    assert "r001-n01 is drained" in refused.stderr
    refused = lab.nvlctl("check", "run", "r001-n02", "--check", "torch", expect=1, **as_user)
    assert "only an operator" in refused.stderr
    lab.nvlctl("node", "undrain", "r001-n01")
    script = 'test "$NVL_NODE" != r001-n03 && test "$MARK" = mine'
    arguments = ("r001-n[01-04]", "--", "sh", "-c", script)
    done = lab.nvlctl("check", "run", *arguments, expect=1, env={"MARK": "mine"}, **as_user)
    assert "Suspects\nr001-n03  it exited with status 1" in done.stdout
    assert not lab.node("r001-n03")["chosen_last"]


def test_a_run_outlives_both_services_and_ends_with_its_command(lab):
    command = [BIN / "nvlctl", "check", "run", "r001-n[01-02]", "--", "sh", "-c", RECORD_AND_SLEEP]
    with subprocess.Popen(command, env={"NVLCTL_CONFIG": lab.config}, cwd=lab.folder) as process:
        starts = lab.await_starts("check-command", 1, 2)
        lab.nvlctl("sim", "restart", "controller")
        lab.nvlctl("sim", "restart", "agents")
        until(lambda: all(node["connected"] for node in lab.nodes()))
        assert lab.node("r001-n01")["checking"] == "command"
        assert all(is_running(start.pid) for start in starts)
        process.send_signal(signal.SIGTERM)
    until(lambda: not any(is_running(start.pid) for start in starts))
    assert len(lab.starts("check-command")) == 2
    assert "check-command" not in lab.nvlctl("job", "list").stdout


def test_the_sites_check_fails_a_slow_spare_and_gives_way_to_a_swap(start_lab, tmp_path):
    folder = tmp_path / "lab"
    script = f"cd {folder}; if [ -e slowly ]; then {RECORD_AND_SLEEP}; fi; {folder}/speed-check"
    lab = start_lab(
        **{"checks.speed.command": json.dumps(["sh", "-c", script])},
        **{"checks.speed.every_seconds": 3, "checks.speed.unit": "%"},
        probation_seconds=1,
    )
    lab.configure_agents(
        jobs={"allow_root": True, "address": "127.0.0.1", "epilog_command": "echo 0"}
    )
    job = lab.run_job("run", 10, "--spares", "2")
    slow, spare = job["slices"][0]["spares"]
    lab.inject(slow, "--slow", "0.3")
    until(lambda: lab.node(slow)["health"] == "failed")
    assert results_of(lab, slow) == {"speed": ("failed", 70)}
    assert (lab.status()["budget_spent"], lab.firing()) == (1, [("NodeFailed", slow)])
    lab.inject(slow, "--clear")
    until(lambda: lab.node(slow)["schedulable"])
    assert results_of(lab, slow) == {"speed": ("passed", 100)}

    (folder / "slowly").touch()
    test = until(lambda: next((s for s in lab.starts("check-speed") if s.node == spare), None))
    lab.inject(members(job)[0], "--kmsg", XID_79)
    assert lab.await_starts("run", 2, 10)[0].node == spare
    assert not is_running(test.pid)


def test_the_burn_in_is_a_check_whose_command_is_the_agents(start_lab):
    lab = start_lab()
    burn_in = ["sh", "-c", 'test "$NVL_NODE" != r001-n02']
    lab.configure_agents(repair={"burn_in_command": burn_in})
    until(lambda: all(node["schedulable"] for node in lab.nodes()))
    found = lab.json("check", "run", "r001-n[01-04]", "--check", "burn-in", expect=1)
    assert (found["suspects"], lab.node("r001-n02")["health"]) == (["r001-n02"], "failed")
    lab.nvlctl("node", "clear", "r001-n05")
    until(lambda: results_of(lab, "r001-n05") == {"burn-in": ("passed", None)})
