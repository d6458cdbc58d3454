"""Jobs as a researcher meets them."""

import json
import os
import subprocess

from tests.support.lab import BIN, USER, run
from tests.support.waiting import until


def test_a_job_has_its_submitters_directory_environment_and_its_place(lab, tmp_path):
    flags = ["--wait", "--chdir", tmp_path, "--env", "EXTRA=a=b $(c)"]
    script = 'env -0 > env.$NODE_RANK; cp "$NVL_MEMBERSHIP" membership; id -un > user'
    lab.submit("env", 2, *flags, script=script, env={"MINE": "1", "CUDA_VISIBLE_DEVICES": "7"})
    env = dict(entry.split("=", 1) for entry in (tmp_path / "env.1").read_text()[:-1].split("\0"))
    place = {"NODE_RANK": "1", "NNODES": "2", "MASTER_ADDR": "127.0.0.1"}
    expected = {"MINE": "1", "EXTRA": "a=b $(c)", "NVL_JOB": "env", "NVL_GENERATION": "1", **place}
    assert env.items() >= (expected | {f"PET_{key}": value for key, value in place.items()}).items()
    assert "CUDA_VISIBLE_DEVICES" not in env
    membership = json.loads((tmp_path / "membership").read_text())
    own = {"rank": 1, "node": env["NVL_NODE"], "gpus": [0, 1, 2, 3], "rack": "r001", "slice": 0}
    assert membership["members"][1] == own
    assert env["MASTER_PORT"] == env["PET_MASTER_PORT"] == str(membership["master_port"])
    assert (tmp_path / "user").read_text() == f"{USER}\n"


def test_a_failed_job_leads_with_the_rank_that_failed_first(lab):
    # The others wait for its supervisor, which is gone only once the agent knows how it ended.
    script = """
        first=first.$NVL_GENERATION
        if [ $NODE_RANK = 2 ]; then echo $PPID > $first; echo 'loss is nan'; exit 3; fi
        until [ -s $first ]; do sleep 0.1; done
        while kill -0 $(cat $first); do sleep 0.1; done; sleep 0.1; exit 1"""
    lab.submit("crash", 3, "--wait", "--retries", "1", script=script, expect=1)
    job = lab.job("crash")
    assert (job["state"], job["generation"], job["retries_used"]) == ("failed", 2, 1)
    assert lab.nvlctl("job", "show", "crash").stdout.splitlines()[:2] == [
        f"Rank 2 on {job['slices'][0]['nodes'][2]} failed first: exit status 3",
        "  | loss is nan",
    ]
    (alert,) = lab.json("alert", "list")
    assert alert["labels"] == {
        "alertname": "JobFailed",
        "severity": "warning",
        "job": "crash",
        "rack": "r001",
    }
    assert lab.status()["nodes"]["healthy"] == 18


def test_logs_by_rank_generation_and_tail(lab):
    script = "seq -f g$NVL_GENERATION-r$NODE_RANK-%g 3; [ $NVL_GENERATION = 2 ]"
    lab.submit("logs", 2, "--wait", "--retries", "1", script=script)

    def logs(*flags):
        return lab.nvlctl("job", "logs", "logs", *flags).stdout.split("\n")[:-1]

    assert logs("--tail", "1") == ["[0] g2-r0-3", "[1] g2-r1-3"]
    assert logs("--rank", "1") == ["g2-r1-1", "g2-r1-2", "g2-r1-3"]
    assert lab.json("job", "logs", "logs", "--rank", "1")[0]["line"] == "g2-r1-1"
    lab.nvlctl("job", "logs", "logs", "--rank", "2", expect=2)
    lab.nvlctl("job", "logs", "logs", "--generation", "3", expect=1)
    assert {text[4:6] for text in logs("--generation", "1")} == {"g1"}


def test_follow_goes_through_a_swap_and_ends_with_the_job(lab):
    script = "echo in $NVL_GENERATION; until [ -e enough ]; do sleep 0.1; done; printf end"
    lab.submit("followed", 1, script=script)
    node = lab.job("followed")["slices"][0]["nodes"][0]
    command = [BIN / "nvlctl", "job", "logs", "followed", "--follow"]
    env = os.environ | {"NVLCTL_CONFIG": str(lab.config)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert follower.stdout.readline() == "in 1\n"
            lab.nvlctl("node", "drain", node, "--reason", "test", "--evict")
            assert follower.stdout.readline() == "in 2\n"
        finally:
            (lab.folder / "enough").touch()
        assert follower.stdout.read() == "end\n"
    assert follower.returncode == 0
    lab.nvlctl("node", "undrain", node)


def test_a_job_larger_than_the_cluster_waits_and_says_so(lab):
    lab.submit("huge", 64)
    job = lab.json("job", "show", "huge")
    assert (job["state"], job["slices"]) == ("pending", [])
    assert job["reason_codes"] == ["too_large"]
    assert "huge is pending" in lab.submit("huge", 1, expect=1).stderr
    assert lab.json("job", "cancel", "huge")["state"] == "cancelled"


def test_users_text_stays_text(lab):
    nasty = "\x1b]0;title\x07\x1b[2J[red]$(touch pwned)\nsecond line"
    lab.nvlctl("node", "drain", "r001-n18", "--reason", nasty)
    lab.submit("nasty", 1, "--wait", "--env", f"TEXT={nasty}", script=f'echo "$TEXT" # {nasty[:9]}')
    assert lab.json("node", "show", "r001-n18")["holds"][0]["reason"] == nasty
    for command in ("node list", "node show r001-n18", "events", "job logs nasty"):
        assert r"\x1b[2J[red]$(touch pwned)" in lab.nvlctl(*command.split()).stdout
    assert "\x1b" not in lab.nvlctl("job", "show", "nasty").stdout
    assert lab.nvlctl("job", "logs", "nasty", "--raw").stdout == nasty + "\n"
    assert not (lab.folder / "pwned").exists()
    lab.nvlctl("node", "undrain", "r001-n18")


def test_the_topology_is_learnt_from_the_agents(lab):
    (rack,) = lab.json("topology")["racks"]
    assert (rack["name"], rack["gpus"], rack["links"], rack["nics"]) == ("r001", 72, 1296, 72)
    assert [node["name"] for node in rack["nodes"]] == [f"r001-n{n:02}" for n in range(1, 19)]
    until(lambda: "220 Gb/s" in lab.nvlctl("node", "show", "r001-n01").stdout)
    assert lab.nvlctl("node", "show", "r001-n01").stdout.count("18 of 18 up") == 4


def test_a_job_has_its_submitters_umask(lab):
    submit = ["job", "submit", "--name=private", "--nodes=1", "--wait", "touch", "private"]
    env = {"NVLCTL_CONFIG": str(lab.config)}
    run("nvlctl", *submit, env=env, cwd=lab.folder, umask=0o077)
    made = [lab.folder / "private", *lab.folder.glob("nvl-private-*/*")]
    assert [path.stat().st_mode & 0o777 for path in made] == [0o600, 0o600]


def test_the_list_shows_the_queue_in_its_order(lab):
    priorities = {"low": "-1", "first": "5", "second": "5", "usual": "0"}
    for name, priority in priorities.items():
        lab.submit(name, 32, f"--priority={priority}")
    waiting = [job for job in lab.json("job", "list") if job["state"] == "pending"]
    assert [job["name"] for job in waiting] == ["first", "second", "usual", "low"]
    rows = [text.split() for text in lab.nvlctl("job", "list").stdout.splitlines()[-4:]]
    assert [row[6:8] for row in rows] == [[priorities[j["name"]], j["id"]] for j in waiting]
    assert lab.json("job", "release", "low")["state"] == "pending"
    for name in priorities:
        lab.nvlctl("job", "cancel", name)
    assert "already cancelled" in lab.nvlctl("job", "release", "low", expect=1).stderr


def test_a_submitters_mishaps_are_named(lab, tmp_path):
    done = lab.submit("x", 1, "--env=LATIN", env={"LATIN": "caf\udce9"}, expect=2)
    assert "--env LATIN: its value is not valid UTF-8" in done.stderr

    (script := tmp_path / "dos.sh").write_text("#!/bin/sh\ntrue\n", newline="\r\n")
    script.chmod(0o755)
    submit = ["job", "submit", "--name=x", "--nodes=1", "--dry-run"]
    for command in ([script], ["sh", script]):
        assert "CRLF" in lab.nvlctl(*submit, *command).stderr

    for words, status in (([*submit, "true"], 2), (["backup", "saved"], 1)):
        (gone := tmp_path / "gone").mkdir()
        command = ["sh", "-c", 'rmdir "$PWD"; "$@"', "sh", BIN / "nvlctl", *words]
        env = os.environ | {"NVLCTL_CONFIG": str(lab.config), "PWD": str(gone)}
        done = subprocess.run(command, cwd=gone, env=env, capture_output=True, text=True)
        assert (done.returncode, "directory has been deleted" in done.stderr) == (status, True)
