"""A restore stops no job, and starts none twice."""

import gzip

import pytest

from tests.support.lab import USER, XID_79, is_running, members
from tests.support.waiting import until

UNTIL_TOLD = "echo $NVL_JOB 1 0 $NVL_NODE $$ - >> starts; until [ -e go ]; do sleep 0.1; done"


def carry_on_after_a_backup(lab, back_up):
    """Returns what `back_up` gave, and the processes that are left running."""
    lab.run_job("swapped", 4, "--spares", "1", "--recovery", "in-place")
    lab.run_job("cancelled", 4)
    lab.submit("ends", 9, script=UNTIL_TOLD)
    lab.submit("begins", 6)
    lab.submit("waits", 18, "--priority", "-1")
    lab.nvlctl("node", "drain", "r001-n18", "--reason", "firmware")
    lab.await_starts("ends", 1, 9)
    backup = back_up()

    lab.inject("r001-n02", "--kmsg", XID_79)
    lab.await_starts("swapped", 2, 1)
    lab.nvlctl("job", "cancel", "cancelled")
    (lab.folder / "go").touch()
    lab.await_starts("begins", 1, 6)
    lab.await_job("ends", state="succeeded")
    lab.submit("since", 1, "--preemptible")
    lab.await_starts("since", 1, 1)
    return backup, [*lab.starts("begins"), *lab.starts("swapped", 2), *lab.starts("since")]


def check_found(lab, before, starts, alive):
    for name, job in before.items():
        found = lab.await_job(name, state="running", unrecorded=False)
        assert (found["generation"], members(found)) == (job["generation"], members(job))
    lab.await_job("ends", state="succeeded")
    until(lambda: "nodes_out_of_service" in lab.job("waits")["reason_codes"])
    assert lab.node("r001-n02")["health"] == "failed"
    assert lab.node("r001-n18")["holds"][0]["reason"] == "firmware"
    assert (lab.folder / "starts").read_text() == starts
    assert all(is_running(start.pid) for start in alive)


def snapshot(lab):
    before = {name: lab.job(name) for name in ("swapped", "begins")}
    return before, (lab.folder / "starts").read_text()


def test_a_restore_keeps_all_that_the_live_store_knows_to_be_newer(start_lab):
    lab = start_lab()
    made, alive = carry_on_after_a_backup(lab, lambda: lab.json("backup", "saved"))
    assert made["records"] > 20
    assert (lab.folder / "saved").stat().st_mode & 0o777 == 0o600
    lab.nvlctl("node", "drain", "r001-n17", "--reason", "newer")
    ana = lab.config_for("user", "ana")
    lab.nvlctl("status", config=ana)
    lab.nvlctl("pki", "revoke", "user", "ana")
    before, starts = snapshot(lab)

    assert "--force" in lab.nvlctl("restore", "saved", expect=1).stderr
    assert lab.json("restore", "saved", "--force")["was_current"]
    check_found(lab, before, starts, alive)
    assert (lab.job("cancelled")["state"], lab.job("since")["state"]) == ("cancelled", "running")
    assert lab.node("r001-n17")["holds"][0]["reason"] == "newer"
    assert "revoked" in lab.nvlctl("status", config=ana, expect=1).stderr


@pytest.mark.parametrize("how", ["restored", "put back"])
def test_with_the_store_lost_jobs_are_found_as_they_are_now(start_lab, how):
    lab = start_lab()
    back_up = lab.copy_store if how == "put back" else lambda: lab.json("backup", "saved") and None
    copy, alive = carry_on_after_a_backup(lab, back_up)
    before, starts = snapshot(lab)

    lab.replace_store(copy)
    if how == "restored":
        assert not lab.json("restore", "saved")["was_current"]
    check_found(lab, before, starts, alive)
    assert "job release" in lab.await_job("cancelled", held=True)["reason"]
    stranger = lab.await_job("since", state="running", unrecorded=True, user=USER)
    node = lab.node(*members(stranger))
    assert (node["job"], node["schedulable"]) == ("since", False)

    for name in ("since", "begins", "waits"):
        lab.nvlctl("job", "cancel", name)
    until(lambda: not any(is_running(s.pid) for s in lab.starts("since") + lab.starts("begins")))
    assert not lab.starts("cancelled", 2)
    lab.nvlctl("job", "release", "cancelled")
    lab.await_starts("cancelled", 2, 4)


def test_a_damaged_backup_is_refused_and_changes_nothing(lab):
    lab.nvlctl("backup", "good")
    good, events = (lab.folder / "good").read_bytes(), lab.json("events")
    text = gzip.decompress(good)
    for data, cause in (
        (good[:-9], "cut off"),
        (good[:500] + bytes([good[500] ^ 1]) + good[501:], "damaged"),
        (text[: text.rindex(b"\n", 0, -1)], "records"),
        (text.replace(b'"format": 1', b'"format": 2'), "newer release"),
        (text.replace(b'"rack_id"', b'"holds":7,"x"').replace(b',"holds":{}', b""), "node/r001"),
        (b"", "not an nvlctl backup"),
    ):
        (lab.folder / "bad").write_bytes(data)
        assert cause in lab.nvlctl("restore", "bad", expect=2).stderr
    assert lab.json("events") == events
