"""Blame, brakes and the way back, under a real controller and real agents."""

import re

from nvl.core.state.alert import AlertName
from nvl.sim.gpu_faults import xid_line
from nvl.sim.hardware import Fault
from tests.support.lab import ROOT, XID_79, is_running, members
from tests.support.waiting import until

XID_145 = xid_line(1, 145, "RLW_SRC_TRACK Nonfatal XC1 i0 Link 12 (0x040988e2 0x00000008)")
XID_45 = xid_line(1, 45, "pid=60110, name=python, Ch 00000001 caused by previous Xid 145")


def test_one_bad_link_in_a_loud_rack_is_one_incident_fit_for_a_ticket(start_lab, receiver):
    lab = start_lab(1, fabric_settle_seconds=4)
    lab.run_job("run", 16)
    lab.inject("r001-n[01-18]", "--kmsg", XID_145, "--kmsg", XID_45)
    lab.inject("r001-n03", "--gpu", "2", "--link-down", "4")
    assert lab.await_starts("run", 2, 16)[2].node == "r001-n17"
    (alert,) = until(lambda: receiver.find("NodeFailed"))
    assert (len(receiver.deliveries), lab.status()["nodes"]["healthy"]) == (1, 17)
    assert alert["annotations"]["runbook_url"].endswith("runbook.md#nodefailed")

    ticket = lab.nvlctl("incident", "show", alert["annotations"]["incident"]).stdout
    swap = "r001-n17 took rank 2: r001-n03 had an NVLink fault"
    assert swap in alert["annotations"]["impact"]
    for fact in ("NVLink 4 went down", "17 other nodes", swap, "Reset the GPU"):
        assert fact in ticket
    assert re.search(r"r001-n03 +1820000000001 +12 +2 +1560000010200\+1560000010201 +580", ticket)
    assert "GPU 2: NVIDIA GB200 at PCI 0018:01:00, on board 1560000010201" in ticket

    lab.inject("r001-n03", "--gpu", "2", "--gpu-reset")
    until(lambda: receiver.find("NodeFailed", "resolved"))
    assert "back in service: it was reset" in lab.nvlctl("incident", "show", "r001-n03").stdout
    assert [entry["closed_at"] is None for entry in lab.json("incident", "list")] == [False]


def test_a_dead_chip_is_one_alert_and_moves_the_slice(start_lab, receiver):
    lab = start_lab(2, "--switches", **{"switches.poll_seconds": 1})
    lab.run_job("run", 16)
    lab.inject("r001-n01", "--switch-chip", "5")
    assert {start.node[:4] for start in lab.await_starts("run", 2, 16)} == {"r002"}
    until(lambda: "r001-sw3 has lost the ports of chip 5" in lab.nvlctl("incident", "show").stdout)
    until(lambda: "72 down" in lab.nvlctl("rack", "show", "r001").stdout)
    picture = lab.nvlctl("rack", "show", "r001").stdout
    assert len(re.findall(r"^r001-n\d\d/\d +\.{5}X\.{12} ", picture, re.MULTILINE)) == 72
    assert re.search("r001-sw3 +4,5 +faulty", picture)

    lab.nvlctl("sim", "restart", "controller")
    assert lab.firing() == [("RackFabricFault", "r001")]
    lab.inject("r001-n[01-18]", "--clear")
    until(lambda: lab.status()["nodes"]["schedulable"] == 36 and not lab.firing())
    assert len(receiver.find("RackFabricFault", severity="critical")) == 1
    assert not receiver.find("NodeFailed")
    assert (
        lab.job("run")["generation"],
        lab.json("node", "show", "r001-n01")["recent_failures"],
    ) == (2, 0)


def test_a_switch_that_cannot_be_read_is_unknown_and_changes_nothing(start_lab, receiver):
    lab = start_lab(
        1, "--switches", **{"switches.poll_seconds": 0.5, "switches.timeout_seconds": 2}
    )

    def readings(tray):
        trays = lab.json("rack", "show", "r001")["switches"]
        return (
            {r["name"]: f"{r['state']}: {r['detail']}" for r in trays[tray]["readings"]}
            if trays
            else {}
        )

    lab.inject("r001-n01", "--switch-trouble", "fan")
    until(lambda: receiver.find("RackFabricFault", severity="warning"))
    for trouble, cause in (
        ("garbage", "cannot be parsed"),
        ("timeout", "no answer in 2 s"),
        ("login", "refused"),
    ):
        lab.inject("r001-n01", "--switch-trouble", trouble)
        until(lambda cause=cause: re.match(f"unknown: .*{cause}", readings(0)["health"]))
    until(
        lambda: (
            readings(0)["telemetry"].startswith("ok")
            and readings(1)["ports"] == "ok: 144 of 144 up"
        )
    )
    until(
        lambda: "cannot read the switch r001-sw1: it refused the login" in lab.status()["problems"]
    )
    assert (len(receiver.deliveries), lab.status()["nodes"]["schedulable"]) == (1, 18)


def test_faults_on_every_node_halt_automation_until_it_is_resumed(start_lab, receiver):
    lab = start_lab(3)
    lab.run_job("run", 2, "--spares", "1")
    lab.inject("r00[2-3]-n[01-18],r001-n[04-18]", "--kmsg", XID_79)
    until(lambda: receiver.find("AutomationHalted"))
    lab.inject("r001-n01", "--kmsg", XID_79)
    until(lambda: lab.status()["nodes"]["failed"] == 52)

    lab.nvlctl("sim", "restart", "controller")
    status = lab.nvlctl("status").stdout
    assert "halted" in status
    assert lab.job("run")["reason_codes"] == ["recovery_withheld"]
    assert lab.job("run")["reason"] in status
    assert lab.job("run")["generation"] == 1

    assert not lab.json("resume")["halted"]
    assert [start.node for start in lab.await_starts("run", 2, 2)] == ["r001-n03", "r001-n02"]
    until(lambda: receiver.find("AutomationHalted", "resolved"))
    assert len({alert["startsAt"] for alert in receiver.find("AutomationHalted")}) == 1
    assert lab.json("pause", "--reason", "repairs")["paused"].endswith(": repairs")


def test_the_third_failure_stays_out_and_a_hold_is_nobody_elses_to_lift(start_lab):
    lab = start_lab(probation_seconds=0)
    lab.nvlctl("node", "drain", "r001-n02", "--reason", "mine")
    for _ in range(3):
        until(lambda: lab.status()["nodes"]["healthy"] == 18)
        lab.inject("r001-n[01-02]", "--gpu-lost")
        until(lambda: lab.status()["nodes"]["failed"] == 2)
        lab.inject("r001-n[01-02]", "--clear")
    until(lambda: lab.node("r001-n01")["connected"])
    assert "nvlctl node clear r001-n01" in lab.node("r001-n01")["reason"]

    lab.nvlctl("node", "clear", "r001-n[01-02]")
    until(
        lambda: lab.node("r001-n01")["schedulable"] and lab.node("r001-n02")["health"] == "healthy"
    )
    assert [hold["reason"] for hold in lab.node("r001-n02")["holds"]] == ["mine"]

    lab.inject("r001-n03", "--gpu-lost")
    until(lambda: lab.node("r001-n03")["health"] == "failed")
    assert "r001-n03" in lab.nvlctl("node", "clear", "r001-n03", expect=1).stderr
    assert lab.node("r001-n03")["health"] == "failed"


def test_config_overrules_any_verdict(start_lab):
    lab = start_lab(**{"verdicts.xid_109": "degraded", "verdicts.Xid-43": "FATAL"})
    lab.inject("r001-n01", "--kmsg", xid_line(0, 109, "timeout"))
    lab.inject("r001-n02", "--kmsg", xid_line(0, 43, "stopped"))
    until(
        lambda: [lab.node(n)["health"] for n in ("r001-n01", "r001-n02")] == ["degraded", "failed"]
    )
    lab.inject("r001-n02", "--clear")
    until(lambda: lab.node("r001-n02")["schedulable"])


def test_a_flood_is_counted_and_its_one_fatal_line_is_acted_on(start_lab):
    lab = start_lab()
    lines = [xid_line(number % 4, 13, "Graphics Exception") for number in range(100_000)]
    lines[99_000] = XID_79
    lab.cluster.inject(["r001-n01"], Fault(kmsg=tuple(lines)))
    until(lambda: lab.firing() == [("NodeFailed", "r001-n01")])
    until(lambda: sum(lab.json("node", "show", "r001-n01")["line_counts"].values()) == 99_999)
    assert len(lab.json("events", "--node", "r001-n01")) < 10
    assert "node_failed" in lab.nvlctl("events", "--kind", "nodefailed", expect=2).stderr


def test_repair_commands_run_in_turn_on_an_empty_node_and_within_their_deadline(start_lab):
    lab = start_lab(probation_seconds=0, repairs_at_once=1, remediation_seconds=8)
    note = f'echo "$0 $NVL_NODE $NVL_REMEDY $NVL_PCI $$" >> {lab.folder}/repairs'
    hang = f'{note}; [ "$NVL_NODE" != r001-n09 ] || exec sleep 600'
    commands = {
        "remediation_command": ["sh", "-c", hang, "fix"],
        "burn_in_command": ["sh", "-c", note, "burn"],
    }
    lab.configure_agents(repair=commands)
    member = members(lab.run_job("run", 1, "--spares", "1"))[0]

    lab.inject("r001-n09", "--kmsg", xid_line(1, 48, "memory"))
    until(lambda: (lab.folder / "repairs").exists())
    lab.nvlctl("sim", "restart", "agents")
    lab.inject(member, "--kmsg", xid_line(0, 48, "memory"))
    until(lambda: lab.job("run")["generation"] == 2 and lab.node(member)["schedulable"])
    runs = [line.split() for line in (lab.folder / "repairs").read_text().splitlines()]
    assert [run[:4] for run in runs] == [
        ["fix", "r001-n09", "reset", "0009:01:00"],
        ["fix", member, "reset", "0008:01:00"],
        ["burn", member, "reset", "0008:01:00"],
    ]
    assert not is_running(int(runs[0][4]))
    assert (
        "remediation command ran past its deadline"
        in lab.nvlctl("incident", "show", "r001-n09").stdout
    )


def test_racks_are_renamed_and_what_has_gone_is_removed(start_lab):
    lab = start_lab(2)
    lab.nvlctl("rack", "rename", "r002", "b07")
    assert "is connected" in lab.nvlctl("rack", "remove", "b07", expect=1).stderr
    lab.inject("r001-n18,r002-n[01-18]", "--power-off")
    until(lambda: sum(node["connected"] for node in lab.nodes()) == 17)
    assert lab.json("node", "remove", "r001-n18") == {"nodes": ["r001-n18"]}
    assert len(lab.json("rack", "remove", "b07")["nodes"]) == 18
    lab.nvlctl("sim", "restart", "controller")
    assert (lab.status()["racks"], lab.status()["nodes"]["total"]) == (1, 17)


def test_the_runbook_has_an_entry_for_each_alert():
    headings = re.findall("^## (.*)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert set(AlertName) <= set(headings)
