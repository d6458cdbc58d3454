import tarfile
from datetime import datetime

from nvl.proto.v1 import operator_pb2 as pb
from tests.support.in_process_controller import NASTY
from tests.support.lab import XID_79, members
from tests.support.services import write_config
from tests.support.waiting import until


def details(lab, node):
    return lab.call("GetNode", pb.GetNodeRequest(name=node))


def events(lab, kind):
    return lab.call("ListEvents", pb.ListEventsRequest(kinds=[kind]))["events"]


def test_a_member_that_is_off_is_replaced_and_one_that_is_cut_off_is_not(start_lab):
    waits = {"replace_after_seconds": 3600, "silence_seconds": 3600}
    lab = start_lab(1, "--bmc", **waits)
    cut_off, mixed_up, off, _ = members(lab.run_job("train", 4, "--spares", "3"))
    lab.inject(cut_off, "--silence")
    lab.inject(mixed_up, "--silence", "--bmc-trouble", "wrong-tray")
    until(lambda: "serial number" in details(lab, mixed_up)["bmc"]["problem"])
    until(lambda: details(lab, cut_off)["bmc"]["power"] == "on")
    lab.inject(off, "--power-off")
    assert {cut_off, mixed_up, off} & {*members(lab.await_job("train", generation=2))} == {
        cut_off,
        mixed_up,
    }
    assert lab.node(off)["reason_codes"] == ["powered_off"]
    assert lab.firing() == [("NodeSilent", off)]
    assert mixed_up in lab.nvlctl("status").stdout

    lab.inject("r001-n18", "--leak")
    until(lambda: ("FacilityAlarm", "r001", "tray_leak") in lab.firing())
    assert "a leak at ColdPlate" in lab.nvlctl("node", "show", "r001-n18").stdout
    lab.nvlctl("sim", "restart", "controller")
    lab.inject("r001-n18", "--clear")
    until(lambda: events(lab, "facility_cleared"))

    lab.nvlctl("support-bundle", "bundle.tar.gz", "--controller-config", "controller.toml")
    password = (lab.folder / "bmcs/login").read_bytes().strip().partition(b":")[2]
    with tarfile.open(lab.folder / "bundle.tar.gz") as bundle:
        texts = [bundle.extractfile(entry).read() for entry in bundle]
    assert not any(password in text for text in (*texts, lab.cluster.controller.log.read_bytes()))


def test_a_site_can_have_nodes_switched_off_and_power_cycled(start_lab):
    settings = {"bmc.switch_off": "true", "bmc.power_cycle": "true", "probation_seconds": 0}
    times = {"bmc.power_cycle_after_seconds": 1, "silence_seconds": 4, "replace_after_seconds": 5}
    lab = start_lab(1, "--bmc", **settings, **times)
    (node,) = members(lab.run_job("train", 1))
    lab.inject("r001-n18", "--kmsg", XID_79)
    until(lambda: lab.node("r001-n18")["health"] == "failed")
    lab.inject(f"{node},r001-n18", "--silence")
    lab.await_starts("train", 2, 1)
    (down,), (swapped,) = events(lab, "node_down"), events(lab, "member_swapped")
    assert (down["nodes"], down["sequence"] < swapped["sequence"]) == ([node], True)
    until(lambda: lab.node("r001-n18")["schedulable"])
    assert details(lab, node)["bmc"]["power"] == "off"


def test_a_spare_with_a_dead_mount_is_passed_over_and_a_dead_server_is_one_alert(start_lab):
    lab = start_lab(**{"verdicts.mount_missing": "fatal"})
    host = {"mounts": ["/shared"], "poll_seconds": 0.5, "timeout_seconds": 3}
    lab.configure_agents(host=host)
    part = lab.run_job("train", 16)["slices"][0]
    dead, sound = part["spares"]
    lab.inject(dead, "--host", "mount-dead")
    until(lambda: not lab.node(dead)["schedulable"])
    lab.inject(part["nodes"][0], "--kmsg", XID_79)
    assert members(lab.await_job("train", generation=2))[0] == sound
    until(lambda: ("NodeDraining", dead) in lab.firing())
    lab.inject(f"{dead},{part['nodes'][0]}", "--clear")
    until(lambda: not lab.firing())

    lab.inject("r001-n[01-18]", "--host", "mount-missing")
    until(lambda: lab.firing() == [("SharedHostFault", "/shared", "r001")])
    assert {(node["health"], node["schedulable"]) for node in lab.nodes()} == {("degraded", True)}
    lab.inject("r001-n[01-18]", "--clear")
    until(lambda: not lab.firing())
    assert (len(events(lab, "node_failed")), lab.job("train")["generation"]) == (1, 2)


def test_a_sites_tools_report_by_a_command_or_from_their_own_node(start_lab):
    lab = start_lab(probation_seconds=0)
    script = f'! grep "$NVL_NODE" {lab.folder}/bad'
    (lab.folder / "bad").write_text("ERROR: r001-n09 has the wrong time\n")
    lab.configure_agents(host={"check_command": ["sh", "-c", script], "check_seconds": 2})
    until(lambda: "wrong time" in lab.node("r001-n09")["reason"])
    (lab.folder / "bad").write_text("")
    until(lambda: lab.node("r001-n09")["schedulable"])

    (node,) = members(lab.run_job("train", 1, "--spares", "1"))
    address = lab.cluster.client_config.controller[0]
    as_agent = {"config": write_config(lab.folder / "nodes" / node, "tls", controller=address)}
    fault = ["--code", "psu", "--verdict", "fatal", "--evidence", NASTY]
    lab.nvlctl("node", "report", "r001-n18", *fault, expect=1, **as_agent)
    lab.nvlctl("node", "report", node, *fault, "--clear", expect=2, **as_agent)
    assert lab.json("node", "report", node, *fault, **as_agent)[0]["health"] == "failed"
    lab.await_job("train", generation=2)
    lab.nvlctl("sim", "restart", "controller")
    assert "\x1b" not in lab.nvlctl("node", "show", node).stdout
    assert lab.node(node)["health"] == "failed"
    lab.nvlctl("node", "report", node, "--code", "psu", "--clear", **as_agent)
    until(lambda: lab.node(node)["schedulable"])


def test_history_idle_gpus_inventory_and_tickets(start_lab):
    lab = start_lab(1, "--bmc", "--switches", idle_gpu_seconds=1, silence_seconds=3600)
    busy, idle = members(lab.run_job("train", 2))
    lab.inject(f"{idle},r001-n18", "--idle")
    until(lambda: lab.job("train")["idle_gpus"] == [{"node": idle, "gpus": [0, 1, 2, 3]}])
    assert lab.status()["idle_gpus"] == {"train": 4}
    assert f"GPU 0, 1, 2, 3 of {idle}" in lab.nvlctl("job", "show", "train").stdout
    assert {s["utilization_percent"] for s in lab.json("node", "show", busy)["history"]} == {97}

    lab.inject("r001-n17", "--hot")
    until(lambda: details(lab, "r001-n17")["gpu_readings"][0]["values"]["clock_mhz"] < 1500)
    lab.inject("r001-n17", "--power-off")
    until(lambda: lab.firing())
    assert "no history" in lab.nvlctl("node", "show", "r001-n17").stdout
    lab.inject("r001-n17", "--clear")
    incident = until(lambda: (found := lab.json("incident", "show"))["history"] and found)
    assert max(sample["temperature_celsius"] for sample in incident["history"]) >= 88
    latest = max(datetime.fromisoformat(sample["at"]) for sample in incident["history"])
    assert latest <= datetime.fromisoformat(incident["opened_at"])

    lab.nvlctl("incident", "note", "r001-n17", NASTY, "--ticket", "OPS-7")
    lab.nvlctl("incident", "note", "9", "x", expect=1)
    lab.nvlctl("incident", "note", "1", "x" * 501, expect=2)
    assert [each["ticket"] for each in lab.json("incident", "list")] == ["OPS-7"]
    shown = lab.nvlctl("incident", "show", "1").stdout
    assert ("touch pwned" in shown, "Throttled" in shown, "\x1b" in shown) == (True, True, False)

    lab.inject("r001-n07", "--host", "old-driver")
    lab.inject("r001-n09", "--power-off")
    until(lambda: not lab.node("r001-n09")["connected"])
    lab.nvlctl("node", "remove", "r001-n09")
    (odd,) = until(lambda: lab.json("inventory", "--odd"))
    assert (odd["node"], odd["missing_trays"]) == ("r001-n07", [8])
    assert odd["odd"] == [{"of": "driver", "version": odd["driver"], "usual": "580.173.02"}]
    wanted = ("kernel", "vbios", "nic_firmware", "firmware", "switch_firmware", "board_serials")
    until(lambda: all(row[key] for row in lab.json("inventory") for key in wanted))
    assert len({tray["serial"] for tray in lab.json("inventory", "--switches")}) == 9
    assert "r001 lacks tray 9" in lab.nvlctl("inventory").stdout
    (rack,) = lab.json("rack", "list")
    assert (rack["nodes"], rack["jobs"], rack["missing_trays"]) == (17, ["train"], [8])
    assert "lacks tray 9" in lab.nvlctl("rack", "list").stdout
    assert len(lab.json("node", "list", "--rack", "r001")) == 17
    for command in (["inventory"], ["node", "list"]):
        assert "'r9'" in lab.nvlctl(*command, "--rack", "r9", expect=1).stderr
