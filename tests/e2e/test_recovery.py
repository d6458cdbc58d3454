"""Faults on simulated hardware, under a real controller, real agents and real job processes."""

import json
import time

import standardwebhooks

from tests.support.lab import XID_79, is_running, members
from tests.support.waiting import until


def test_a_spare_takes_the_rank_and_the_webhook_fires_and_resolves(start_lab, receiver):
    lab = start_lab()
    before = lab.run_job("run", 16)
    assert before["slices"][0]["spares"] == ["r001-n17", "r001-n18"]

    began = time.time()
    assert began <= lab.inject("r001-n03", "--kmsg", XID_79)["injected_at"] <= time.time()
    starts = lab.await_starts("run", 2, 16)
    expected = [name if name != "r001-n03" else "r001-n17" for name in members(before)]
    assert [start.node for start in starts] == members(lab.json("job", "show", "run")) == expected
    until(lambda: not any(is_running(start.pid) for start in lab.starts("run", 1)))

    (alert,) = until(lambda: receiver.find("NodeFailed"))
    assert alert["labels"] == {
        "alertname": "NodeFailed",
        "severity": "warning",
        "node": "r001-n03",
        "rack": "r001",
    }
    assert alert["annotations"]["evidence"] == XID_79
    assert "r001-n17" in alert["annotations"]["impact"]
    (listed,) = lab.json("alert", "list")
    assert (listed["labels"], listed["startsAt"]) == (alert["labels"], alert["startsAt"])
    signer = standardwebhooks.Webhook((lab.folder / "webhook.secret").read_text().strip())
    assert signer.verify(receiver.deliveries[0].body, receiver.deliveries[0].headers)

    lab.inject("r001-n03", "--clear")
    until(lambda: receiver.find("NodeFailed", "resolved"))
    assert lab.job("run")["slices"][0]["spares"] == ["r001-n18", "r001-n03"]
    assert lab.job("run")["generation"] == 2


def test_one_slice_moves_alone_and_in_place_survivors_run_on(start_lab):
    lab = start_lab(racks=3)
    before = lab.run_job("run", 32, "--recovery", "in-place")
    lab.inject("r001-n[01-03]", "--kmsg", XID_79)
    until(lambda: lab.job("run")["slices"][0]["rack"] == "r003")
    job = lab.job("run")
    assert job["slices"][1] == before["slices"][1]

    moved = lab.await_starts("run", job["generation"], 16)
    assert [(start.rank, start.node) for start in moved] == [*enumerate(members(job)[:16])]
    survivors = [start for start in lab.starts("run") if start.rank >= 16]
    assert [(start.generation, is_running(start.pid)) for start in survivors] == [(1, True)] * 16

    def told(start):
        return [peer["node"] for peer in json.loads(start.membership.read_text())["members"]]

    until(lambda: all(told(start) == members(job) for start in survivors))
    until(lambda: not any(is_running(s.pid) for s in lab.starts("run") if s.node < "r002"))


def test_16_healthy_nodes_host_a_slice_which_is_requeued_when_one_fails(start_lab, receiver):
    lab = start_lab()
    lab.inject("r001-n[17-18]", "--kmsg", XID_79)
    until(lambda: lab.status()["nodes"]["failed"] == 2)
    job = lab.run_job("run", 16)
    assert (len(members(job)), job["slices"][0]["spares"]) == (16, [])

    lab.inject("r001-n01", "--kmsg", XID_79)
    job = lab.await_job("run", state="pending")
    assert job["reason_codes"][0] == "no_replacement"
    assert all(fact in job["reason"] for fact in ("r001-n01", "16 nodes"))
    until(lambda: receiver.find("NodeFailed", node="r001-n01", severity="critical"))
    until(lambda: not any(is_running(start.pid) for start in lab.starts("run")))

    lab.inject("r001-n18", "--clear")
    assert lab.await_starts("run", 2, 16)[-1].node == "r001-n18"
    assert lab.job("run")["retries_used"] == 0


def test_a_powered_off_node_is_replaced_and_one_silent_for_20_s_is_not(start_lab, receiver):
    lab = start_lab()
    dead = members(lab.run_job("loses", 4, "--spares", "1"))[1]
    quiet = members(lab.run_job("keeps", 4, "--spares", "1"))[1]
    lab.inject(dead, "--power-off")
    assert not is_running(lab.starts("loses")[1].pid)

    silent_from = lab.inject(quiet, "--silence")["injected_at"]
    until(lambda: receiver.find("NodeSilent", node=quiet) and time.time() > silent_from + 20)
    assert (lab.node(quiet)["health"], lab.node(quiet)["schedulable"]) == ("unknown", False)
    lab.inject(quiet, "--clear")
    until(lambda: receiver.find("NodeSilent", "resolved", node=quiet))

    assert lab.await_starts("loses", 2, 4)[1].node == "r001-n05"
    assert "60 s" in lab.job("loses")["reason"]
    assert [(s.generation, is_running(s.pid)) for s in lab.starts("keeps")] == [(1, True)] * 4
    assert not receiver.find("NodeFailed")


def test_a_returning_node_stops_its_old_generation(start_lab):
    lab = start_lab(silence_seconds=6, replace_after_seconds=8)
    lab.run_job("run", 2, "--spares", "1")
    lab.inject("r001-n02", "--silence")
    lab.await_starts("run", 2, 2)
    old = lab.starts("run", 1)[1].pid
    assert is_running(old)
    lab.inject("r001-n02", "--clear")
    until(lambda: lab.node("r001-n02")["schedulable"])
    assert not is_running(old)


def test_a_reboot_replaces_the_member_and_fails_no_node(start_lab, receiver):
    lab = start_lab()
    lab.run_job("run", 2, "--spares", "1")
    lab.inject("r001-n01", "--reboot")
    lab.await_starts("run", 2, 2)
    assert "r001-n01 rebooted" in lab.job("run")["reason"]
    until(lambda: lab.status()["nodes"]["healthy"] == 18)
    assert receiver.deliveries == []


def test_a_degraded_node_stays_schedulable_and_clearing_it_costs_no_job(start_lab):
    lab = start_lab()
    lab.run_job("run", 1)
    lab.inject("r001-n[01-02]", "--kmsg", "NVRM: Xid (PCI:0008:01:00): 999, never seen before")
    until(lambda: lab.status()["nodes"]["degraded"] == 2)
    assert lab.status()["nodes"]["schedulable"] == 18
    lab.inject("r001-n[01-02]", "--clear")
    until(lambda: lab.node("r001-n02")["health"] == "healthy")
    assert [is_running(start.pid) for start in lab.starts("run")] == [True]


def test_drain_holds_and_evict_swaps(start_lab):
    lab = start_lab()
    lab.run_job("run", 16)
    (node,) = lab.json("node", "drain", "r001-n01", "--reason", "firmware")
    assert (node["job"], node["schedulable"]) == ("run", False)
    lab.nvlctl("node", "drain", "r001-n[02-03]", "--reason", "cables", "--evict")
    assert [s.node[-2:] for s in lab.await_starts("run", 2, 16)[:4]] == ["01", "17", "18", "04"]

    refused = lab.nvlctl("node", "drain", "r001-n04", "--reason", "x", "--evict", expect=1)
    assert "Nothing was drained" in refused.stderr
    assert lab.node("r001-n04")["holds"] == []
    lab.nvlctl("node", "undrain", "r001-n[01-03]", "--all")
    assert lab.status()["nodes"]["held"] == 0
    story = [(event["kind"], event["actor"]) for event in lab.json("events", "--node", "r001-n02")]
    assert {kind for kind, actor in story if actor == lab.job("run")["user"]} == {
        "node_drained",
        "member_swapped",
        "node_undrained",
    }


def test_observe_mode_alerts_and_recovers_nothing(start_lab, receiver):
    lab = start_lab(mode="observe")
    lab.run_job("run", 2, "--spares", "1")
    lab.inject("r001-n01", "--kmsg", XID_79)
    until(lambda: receiver.find("NodeFailed", severity="critical"))
    assert lab.job("run")["reason_codes"] == ["recovery_withheld"]
    assert lab.job("run")["reason"] in lab.nvlctl("status").stdout
    assert lab.job("run")["generation"] == 1
