"""Silence stops no job, and gives none a second copy."""

from tests.support.lab import is_running, members
from tests.support.waiting import until

QUICK = {"silence_seconds": 3, "replace_after_seconds": 4, "stop_grace_seconds": 1}


def is_withheld(lab, name):
    return lab.job(name)["reason_codes"] == ["recovery_withheld"]


def test_a_small_site_that_is_cut_off_halts_and_touches_no_process(start_lab):
    lab = start_lab(**QUICK)
    lab.run_job("run", 4)
    lab.inject("r001-n[01-18]", "--silence")
    until(lambda: lab.status()["halted"] and is_withheld(lab, "run"))
    assert ("NodeSilent", "r001") in lab.firing()
    lab.inject("r001-n[01-18]", "--clear")
    until(lambda: all(node["connected"] for node in lab.nodes()) and not is_withheld(lab, "run"))
    lab.nvlctl("resume")
    assert lab.job("run")["generation"] == 1
    assert [is_running(start.pid) for start in lab.starts("run")] == [True] * 4


def test_a_job_that_is_cut_off_waits_for_a_persons_word(start_lab):
    lab = start_lab(**QUICK)
    (node,) = members(lab.run_job("solo", 1))
    assert node in lab.nvlctl("node", "down", node, "--reason", "x", expect=1).stderr
    lab.inject(node, "--power-off")
    until(lambda: is_withheld(lab, "solo"))
    assert lab.job("solo")["generation"] == 1
    lab.nvlctl("node", "down", node, "--reason", "its BMC says so")
    (second,) = lab.await_starts("solo", 2, 1)

    lab.inject(second.node, "--silence")
    until(lambda: is_withheld(lab, "solo"))
    told = lab.nvlctl("job", "cancel", "solo")
    assert second.node in told.stdout + told.stderr
    assert is_running(second.pid)
    lab.inject(second.node, "--clear")
    until(lambda: not is_running(second.pid))
