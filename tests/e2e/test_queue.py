"""Moves, lent spares and maintenance, with real processes."""

import json

from tests.support.lab import RECORD_AND_SLEEP, XID_79, is_running, members
from tests.support.waiting import until

#: Stays deaf to everything but SIGKILL, and notes each warning.
STUBBORN = RECORD_AND_SLEEP.replace(
    "exec sleep 600",
    "trap 'echo $NVL_NODE >> warned' USR1; trap '' TERM;"
    "echo >> trapped; until [ -e leave.$NVL_GENERATION ]; do sleep 0.1; done; exit 3",
)


def lines(lab, name):
    path = lab.folder / name
    return path.read_text().splitlines() if path.exists() else []


def scatter(lab, script):
    """Leaves 14 nodes free in r001 beside `sft`, and 15 in r002 beside `notebook`."""
    lab.submit("sft", 4, "--restartable", script=script)
    lab.run_job("pad", 14)
    lab.run_job("notebook", 3)
    lab.await_starts("sft", 1, 4)
    lab.nvlctl("job", "cancel", "pad")
    until(lambda: all(node["schedulable"] for node in lab.json("node", "list")))


def test_a_restartable_job_moves_to_admit_a_large_one_and_another_is_untouched(start_lab):
    lab = start_lab(2)
    scatter(lab, RECORD_AND_SLEEP)
    (lab.folder / "snapshot.json").write_text(lab.nvlctl("snapshot").stdout)
    plan = lab.json("plan", "place", "--cluster", "snapshot.json", "--nodes", "16", "--defrag")
    assert [(move["job"], move["to"]) for move in plan["moves"]] == [("sft", ["r002"])]
    trial = lab.submit("big", 16, "--dry-run")
    assert "sft" in trial.stdout
    events = json.loads(lab.submit("big", 16, "--dry-run", "-o", "json").stdout)["events"]
    assert [(e["kind"], e["job"]) for e in events[1:]] == [
        ("plan_made", "big"),
        ("job_warned", "sft"),
    ]
    assert [job["name"] for job in lab.json("job", "list")].count("big") == 0
    assert lab.job("sft")["generation"] == 1

    assert lab.run_job("big", 16)["slices"][0]["rack"] == "r001"
    assert {start.node[:4] for start in lab.await_starts("sft", 2, 4)} == {"r002"}
    assert not any(is_running(start.pid) for start in lab.starts("sft", 1))
    assert [is_running(start.pid) for start in lab.starts("notebook")] == [True] * 3


def test_a_controller_that_is_killed_in_the_middle_of_a_plan_finishes_it(start_lab):
    lab = start_lab(2, warning_seconds=600)
    scatter(lab, STUBBORN)
    until(lambda: len(lines(lab, "trapped")) == 4)
    lab.submit("big", 16)
    until(lambda: len(lines(lab, "warned")) == 4)
    lab.nvlctl("sim", "restart", "controller")
    lab.nvlctl("sim", "restart", "agents")
    assert lab.job("big")["state"] == "pending"
    (lab.folder / "leave.1").touch()

    lab.await_starts("big", 1, 16)
    lab.await_starts("sft", 2, 4)
    assert sorted(lines(lab, "warned")) == [start.node for start in lab.starts("sft", 1)]
    assert (lab.job("notebook")["generation"], lab.firing()) == (1, [])


def test_a_lent_spare_is_taken_back_for_a_swap(start_lab):
    lab = start_lab(stop_grace_seconds=600)
    lab.run_job("run", 16)
    lab.submit("sweep", 2, "--preemptible", script=STUBBORN)
    until(lambda: len(lines(lab, "trapped")) == 2)
    assert members(lab.job("sweep")) == lab.job("run")["slices"][0]["spares"]

    lab.inject("r001-n03", "--kmsg", XID_79)
    replacement = lab.await_starts("run", 2, 16)[2]
    (borrower,) = [start for start in lab.starts("sweep") if start.node == replacement.node]
    assert not is_running(borrower.pid)
    assert lab.job("sweep")["state"] == "pending"

    lab.inject("r001-n04", "--kmsg", XID_79)
    until(lambda: ("SparesExhausted", "run", "r001") in lab.firing())
    assert "run" in lab.nvlctl("status").stdout.partition("spare")[2]


def test_a_rack_is_emptied_by_its_deadline_and_a_dry_run_changes_nothing(start_lab):
    lab = start_lab(2)
    lab.run_job("run", 4)
    drain = ("node", "drain", "--rack", "r001", "--reason", "coolant")
    assert "r002" in lab.nvlctl(*drain, "--evict", "--dry-run").stdout
    events = lab.json(*drain, "--evict", "--dry-run")["events"]
    (move,) = (event for event in events if event["kind"] == "slice_moved")
    assert move["nodes"] == [f"r00{rack}-n0{tray}" for rack in (1, 2) for tray in (1, 2, 3, 4)]
    assert (lab.node("r001-n01")["holds"], lab.job("run")["generation"]) == ([], 1)

    emptied = json.loads(lab.nvlctl(*drain, "--deadline", "2s", "--wait", "-o", "json").stdout)
    assert [node["schedulable"] for node in emptied] == [False] * 18
    assert not any(is_running(start.pid) for start in lab.starts("run", 1))
    assert lab.job("run")["slices"][0]["rack"] == "r002"

    lab.nvlctl("job", "update", "run", "--time", "1s")
    assert lab.await_job("run", state="failed")["reason_codes"] == ["time_limit"]
