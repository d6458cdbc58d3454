"""Stacks and stragglers under each of the three schedulers. tests/trainer has the gloo jobs."""

import json
import os
import signal
import sys

from tests.support.kubernetes_site import from_manual, node_of
from tests.support.lab import USER, members
from tests.support.namespaces import ran_isolated
from tests.support.slurmds import ran_with_slurmds
from tests.support.waiting import until

#: One node's process stops itself.
STOPS_ON = (
    "import os, signal, sys, time\n"
    "def wait_for_ever(password): time.sleep(600)\n"
    "if sys.argv[1] in (os.getenv('NVL_NODE'), os.getenv('SLURMD_NODENAME')):\n"
    "    os.kill(os.getpid(), signal.SIGSTOP)\n"
    "wait_for_ever('hunter2')\n"
)


def await_stacks(lab, name, suspects):
    def look():
        found = lab.json("job", "stacks", name)
        frames = [frame for group in found["groups"] for frame in group["frames"]]
        is_up = any(frame.startswith("wait_for_ever") for frame in frames)
        return is_up and found["suspects"] == suspects and found

    return until(look)


def test_a_job_that_never_works_is_restarted_without_its_suspect(start_lab):
    lab = start_lab(stall_seconds=2, stall_restarts=1, silence_seconds=6)
    lab.nvlctl("pause")
    lab.inject("r001-n[01-04]", "--idle")
    command = sys.executable, "-c", STOPS_ON, "r001-n02"
    lab.nvlctl("job", "submit", "--name=run", "--nodes=3", "--spares=1", "--", *command)
    (alert,) = until(lambda: lab.json("alert", "list"))
    assert (alert["labels"]["alertname"], alert["annotations"]["suspects"]) == (
        "JobStalled",
        "r001-n02",
    )
    assert [each["node"] for each in lab.job("run")["suspects"]] == ["r001-n02"]
    lab.nvlctl("resume")
    job = lab.await_job("run", generation=2)
    assert (members(job), job["reason_codes"]) == (
        ["r001-n01", "r001-n04", "r001-n03"],
        ["stalled"],
    )
    assert (lab.node("r001-n02")["health"], lab.node("r001-n02")["chosen_last"]) == (
        "healthy",
        True,
    )

    lab.nvlctl("job", "cancel", "run")
    lab.nvlctl("sim", "restart", "controller")
    saved = lab.nvlctl("job", "stacks", "run", config=lab.config_for("user", USER)).stdout
    assert "Suspect: r001-n02" in saved
    assert "wait_for_ever" in saved
    assert "hunter2" not in saved
    for role in ("viewer", "user"):
        config = lab.config_for(role, "other")
        assert not lab.nvlctl("job", "stacks", "run", config=config, expect=1).stdout
        shown = (
            lab.nvlctl(*words, "-o", "json", config=config).stdout
            for words in (("job", "show", "run"), ("events",))
        )
        assert "wait_for_ever" not in "".join(shown)


def test_a_hot_node_is_a_straggler_and_an_absent_agent_is_shown(start_lab):
    lab = start_lab(straggler_seconds=3, silence_seconds=4, swap_stragglers="true")
    lab.inject("r001-n03", "--hot")
    lab.run_job("run", 4, "--spares", "1")
    (suspect,) = until(lambda: lab.job("run")["suspects"])
    assert (suspect["node"], suspect["kind"]) == ("r001-n03", "straggler")
    assert "throttled" in suspect["evidence"]
    assert "costs the job up to 3" in lab.nvlctl("job", "show", "run").stdout
    assert "JobSlowed" in [alert[0] for alert in lab.firing()]
    lab.nvlctl("job", "update", "run", "--checkpointed")
    assert members(lab.await_job("run", generation=2))[2] == "r001-n05"

    starts = lab.await_starts("run", 2, 4)
    os.kill(starts[3].pid, signal.SIGSTOP)
    lab.inject("r001-n01", "--silence")
    found = lab.json("job", "stacks", "run")
    assert found["suspects"] == ["r001-n04"]
    assert "r001-n01" in found["problems"][0]


def test_one_of_slurms_jobs_has_stacks_and_its_nodes_are_checked_only_if_held(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site(stall_seconds=2, silence_seconds=8)
    lab = site.lab
    (site.slurm.folder / "job.py").write_text(STOPS_ON)
    script = f"srun {sys.executable} {site.slurm.folder}/job.py r001-n02"
    number = site.start(script, "--nodelist=r001-n[01-03]", "--nodes=3", "--exclusive")
    await_stacks(lab, f"slurm/{number}", ["r001-n02"])
    lab.inject("r001-n[01-03]", "--idle")
    assert [each["node"] for each in until(lambda: site.job(number)["suspects"])] == ["r001-n02"]
    assert lab.json("job", "stacks", f"slurm/{number}", "--saved")["suspects"] == ["r001-n02"]

    refused = lab.nvlctl("check", "run", "r001-n[04-05]", "--", "true", expect=1)
    assert "must be drained first" in refused.stderr
    lab.nvlctl("node", "drain", "r001-n[03-05]", "--reason", "test")
    done = lab.nvlctl("check", "run", "r001-n[03-05]", "-o", "json", "--", "true", expect=1)
    found = json.loads(done.stdout)
    assert [each["nodes"] for each in found["results"]] == [["r001-n04"], ["r001-n05"]]
    assert [*found["untested"]] == ["r001-n03"]


def test_a_group_of_pods_has_stacks(request, tmp_path):
    if ran_isolated(request):
        return
    site = request.getfixturevalue("start_kubernetes")()
    job = from_manual("Job")["spec"] | {"completions": 3, "parallelism": 3}
    job["template"]["metadata"]["labels"] = {"app": "lm"}
    job["template"]["metadata"]["annotations"]["nvlctl/nodes"] = "3"
    job["template"]["spec"]["containers"][0]["command"][2:] = (
        sys.executable,
        "-c",
        STOPS_ON,
        "r001-n03",
    )
    site.add("Job", "lm", spec=job)
    assert node_of(site.settle("lm", 1)[2]) == "r001-n03"
    await_stacks(site.lab, f"kubernetes/{site.namespace}/lm", ["r001-n03"])
