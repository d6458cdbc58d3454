"""Drains, as an operator makes and lifts them."""

from tests.support.lab import members
from tests.support.waiting import until

SAVES = "trap 'echo $NVL_NODE >> $NVL_JOB.saved; exit 0' USR1; touch $NVL_JOB.up; sleep 600 & wait"


def reasons(lab, node):
    return [hold["reason"] for hold in lab.node(node)["holds"]]


def test_a_racks_undrain_leaves_a_node_that_is_out_for_repair(lab):
    lab.nvlctl("node", "drain", "r001-n05", "--reason", "bad fan")
    lab.nvlctl("node", "drain", "--rack", "r001", "--reason", "upgrade")
    assert "bad fan" in lab.nvlctl("node", "undrain", "r001-n05", expect=1).stderr
    assert "(bad fan): r001-n05" in lab.nvlctl("node", "undrain", "--rack", "r001").stderr
    assert (reasons(lab, "r001-n04"), reasons(lab, "r001-n05")) == ([], ["bad fan"])
    lab.nvlctl("node", "undrain", "--rack", "r001", "--reason", "bad fan")
    assert reasons(lab, "r001-n05") == []


def test_an_eviction_and_a_time_limit_let_a_job_save(lab):
    lab.submit("evicted", 1, script=SAVES)
    until((lab.folder / "evicted.up").exists)
    (node,) = members(lab.job("evicted"))
    lab.nvlctl("node", "drain", node, "--reason", "fan", "--evict")
    assert (lab.folder / "evicted.saved").read_text() == f"{node}\n"
    job = lab.job("evicted")
    assert (job["state"], job["generation"], job["retries_used"]) == ("running", 2, 0)
    lab.nvlctl("job", "cancel", "evicted")
    lab.nvlctl("node", "undrain", node, "--all")

    lab.submit("timed", 1, script=SAVES)
    until((lab.folder / "timed.up").exists)
    lab.nvlctl("job", "update", "timed", "--time", "1s")
    assert lab.await_job("timed", state="failed")["reason_codes"] == ["time_limit"]
    assert (lab.folder / "timed.saved").exists()
