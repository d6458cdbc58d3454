"""The history, as people use it, through a lost store and a restore."""

import csv
import gzip
import io

from tests.support.lab import USER, XID_79
from tests.support.waiting import until


def past(lab):
    until(lambda: len(lab.nodes()) == 18)
    job = lab.json("job", "show", "train")
    del job["traffic"]
    incident = lab.json("incident", "show", "r001-n01")
    about = lab.json("events", "--since", "1h", "--job", job["id"])
    return job, incident, about, lab.json("usage", "--since", "1h")


def test_the_history_outlives_the_window_and_comes_back_from_a_backup(start_lab):
    lab = start_lab(probation_seconds=0)
    lab.submit("train", 2, "--spares", "1", env={"TOKEN": "hunter2"})
    lab.await_starts("train", 1, 2)
    (running,) = lab.json("usage", "--since", "1h")
    assert (running["user"], running["jobs"], running["goodput"]) == (USER, 1, None)
    lab.inject("r001-n01", "--kmsg", XID_79)
    lab.await_starts("train", 2, 2)
    lab.nvlctl("incident", "note", "1", "--ticket", "=cmd|x")
    lab.nvlctl("node", "clear", "r001-n01")
    until(lambda: lab.json("incident", "show", "1")["closed_at"])
    lab.nvlctl("job", "cancel", "train")
    until(lambda: not any(node["busy"] for node in lab.nodes()))
    before = past(lab)
    assert before[3][0]["gpu_hours"] > running["gpu_hours"] > running["spare_gpu_hours"] > 0

    sheet = lab.nvlctl("incident", "report", "--since", "1h", "-o", "csv")
    (row,) = csv.DictReader(io.StringIO(sheet.stdout))
    assert (row["node"], row["cause"], row["tickets"]) == ("r001-n01", "xid_79", "'=cmd|x")
    assert row["serial"] == before[1]["parts"][0]["serial"]
    assert "is complete only since" in sheet.stderr
    assert "xid_79" in lab.nvlctl("incident", "report", "--since", "1h").stdout
    assert USER in lab.nvlctl("usage", "--since", "1h").stdout
    for flags in (["--node", "r001-n01"], ["--rack", "r001", "--limit", "3"], ["--actor", USER]):
        assert lab.json("events", "--since", "1h", *flags) == lab.json("events", *flags) != []
    kinds = "--kind", "node_failed,job_cancelled"
    failed, cancelled = lab.json("events", "--since", "1h", *kinds)
    assert lab.json("events", "--until", cancelled["at"], *kinds) == [failed]
    assert "--until" in lab.nvlctl("usage", "--since", "1h", "--until", "2h", expect=2).stderr

    lab.nvlctl("backup", "saved")
    assert b"hunter2" not in gzip.decompress((lab.folder / "saved").read_bytes())
    lab.replace_store()
    assert lab.json("job", "list") == []
    assert past(lab) == before

    # A backup of a store that has none of it, and a state folder that is lost whole.
    lab.nvlctl("backup", "later")
    lab.cluster.controller.kill()
    for path in lab.folder.rglob("history.sqlite*"):
        path.unlink()
    lab.replace_store()
    lab.nvlctl("job", "show", "train", expect=1)
    until(lambda: len(lab.nodes()) == 18)
    lab.inject("r001-n09", "--kmsg", XID_79)
    until(lambda: lab.json("incident", "list"))
    for name in ("later", "saved"):
        assert not lab.json("restore", name)["history_problem"]
        until(lambda: not lab.status()["problems"])
        assert past(lab) == before
        listed = lab.json("incident", "list", "--since", "1h")
        assert [each["labels"]["node"] for each in listed] == ["r001-n01", "r001-n09"]
    assert lab.json("incident", "show", "1", "--until", cancelled["at"]) == before[1]
    assert not lab.status()["problems"]
