"""Planned drains and rollouts, on a simulated cluster."""

from tests.support.lab import is_running, members
from tests.support.waiting import until


def test_a_rolling_reboot_of_two_racks_restarts_no_survivor_and_never_requeues(start_lab):
    lab = start_lab(2)
    before = lab.run_job("pretrain", 32, "--recovery=in-place")
    boots = {
        node["name"]: lab.json("node", "show", node["name"])["boot_id"] for node in lab.nodes()[:2]
    }
    start = "maintenance", "start", "reboot", "--rack=r[001-002]", "--reason=new driver"
    assert "is running the action" in lab.nvlctl(*start, "--dry-run").stdout
    (group,) = lab.json(*start, "--wait")["groups"]
    assert (group["stage"], len(group["nodes"])) == ("done", 36)

    events = lab.json("events", "--limit=0")
    kinds = [event["kind"] for event in events]
    assert (kinds.count("node_rebooted"), kinds.count("member_swapped")) == (36, 32)
    assert not {"job_requeued", "job_restarted", "slice_moved", "alert_fired"} & {*kinds}
    assert all(lab.json("node", "show", name)["boot_id"] != boot for name, boot in boots.items())
    # Each rank has had two processes: its first, and the one that took over from it.
    until(lambda: len(lab.starts("pretrain")) >= 64)
    starts, after = lab.starts("pretrain"), lab.job("pretrain")
    assert sorted(start.rank for start in starts) == sorted([*range(32)] * 2)
    assert [is_running(start.pid) for start in starts] == [False] * 32 + [True] * 32
    assert (after["state"], after["id"], len(members(after))) == ("running", before["id"], 32)
    assert [len(part["spares"]) for part in after["slices"]] == [2, 2]


def test_a_failure_stops_a_rollout_and_drains_and_silences_can_be_planned(start_lab):
    lab = start_lab(2)
    tune = {
        "command": ["sh", "-c", 'echo no $NVL_ACTION; [ "$NVL_NODE" != r001-n02 ]'],
        "reboots": False,
    }
    lab.configure_agents(maintenance={"tune": tune})
    start = "maintenance", "start", "tune", "r001-n[01-03]", "--reason=clocks", "--at-once=1"
    lab.nvlctl(*start, "--wait", expect=1)
    stages = {each["stage"]: each["nodes"] for each in lab.json("maintenance", "show")["groups"]}
    assert stages == {"done": ["r001-n01"], "failed": ["r001-n02"], "waiting": ["r001-n03"]}
    assert "no tune" in lab.json("events", "--kind=repair_ended")[0]["evidence"]
    assert (lab.node("r001-n02")["schedulable"], lab.firing()) == (False, [("RolloutStopped",)])

    lab.nvlctl("node", "drain", "--rack=r002", "--at=2h", "--reason=power")
    assert lab.node("r002-n01")["planned_holds"][0]["reason"] == "power"
    lab.submit("long", 18, "--time=3h")
    lab.submit("short", 18, "--time=1h")
    assert lab.job("long")["reason_codes"] == ["maintenance"]
    assert lab.job("short")["slices"][0]["rack"] == "r002"
    assert (
        "has passed"
        in lab.nvlctl("node", "drain", "r001-n05", "--at=2020-01-01", "--reason=x", expect=2).stderr
    )
    lab.nvlctl("node", "drain", "r001-n05", "--at=1s", "--reason=now", "--wait")
    assert not lab.node("r001-n05")["schedulable"]

    lab.nvlctl("alert", "silence", "--rack=r001", "--at=2h", "--for=1h", "--reason=power")
    lab.inject("r001-n06", "--gpu-lost")
    until(lambda: ("NodeFailed", "r001-n06") in lab.firing())
    assert not any("silenced" in alert["annotations"] for alert in lab.json("alert", "list"))


def test_an_action_runs_once_and_to_its_end_through_restarts_and_a_restore(lab, tmp_path):
    log, go, copy = tmp_path / "log", tmp_path / "go", tmp_path / "backup"
    script = f"echo began >> {log}; until [ -e {go} ]; do sleep 0.1; done; echo ended >> {log}"
    lab.configure_agents(maintenance={"flash": {"command": ["sh", "-c", script], "reboots": False}})
    lab.nvlctl("maintenance", "start", "flash", "r001-n01", "--reason=firmware")
    until(log.exists)
    lab.nvlctl("backup", copy)
    lab.nvlctl("restore", copy)
    lab.nvlctl("sim", "restart", "agents")
    go.touch()
    lab.nvlctl("maintenance", "show", "--wait")
    assert log.read_text().split() == ["began", "ended"]
