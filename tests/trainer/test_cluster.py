"""The library under the real controller and agents, and under torchrun."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.lab import BIN, ROOT, XID_79, Lab, is_running, members
from tests.support.namespaces import ran_isolated
from tests.support.slurm_site import NVLCTL
from tests.support.slurmds import ran_with_slurmds
from tests.support.stand_in_agent import undisturbed
from tests.support.trainee_folder import Journal
from tests.support.waiting import until

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

# One starts ten processes that import torch, which may have yet to be compiled.
pytestmark = pytest.mark.timeout(600)


def trained_isolated(request, steps, isolate=ran_isolated):
    """As `ran_isolated`. The losses are checked outside, where torch is loaded only once."""
    if not isolate(request):
        return False
    from tests.support.trainee import assert_undisturbed

    (events,) = request.getfixturevalue("tmp_path").glob("inside/*0/events")
    assert_undisturbed(Journal(events.parent), steps)
    return True


def submit_two_slices(request, tmp_path, *command):
    """The job is in one rack, with four spares. The other rack is drained."""
    lab = Lab(tmp_path)
    request.addfinalizer(lab.down)
    lab.up(2, None, {"stop_grace_seconds": 200})
    lab.nvlctl("node", "drain", "r001-n[09-18],r002-n[01-18]", "--reason", "leaves four spares")
    submit = "job submit --name lm --nodes 4 --slice 2 --recovery in-place --"
    lab.nvlctl(*submit.split(), *command, env=ENVIRONMENT)
    return lab


def finish_after_a_move(lab, journal, kind):
    """The rack has no node left, so the whole slice moves. Each process notes a `kind` of event."""
    journal.await_catch("16.r001-n08")
    lab.nvlctl("node", "undrain", "r002-n[01-02]")
    lab.inject("r001-n08", "--kmsg", XID_79)
    until(lambda: lab.job("lm")["finished_at"], seconds=120)
    job = lab.job("lm")
    assert (job["state"], job["generation"]) == ("succeeded", 6), job["failure"]
    assert members(job)[2:] == ["r002-n01", "r002-n02"]
    processes = {(event["node"], event["pid"]) for event in journal.events(kind)}
    assert len(processes) == len(dict(processes)) == 10, "no node started a second process"


def test_a_transformer_trains_on_through_four_kinds_of_failure(request, tmp_path):
    # In a network of its own, the job's ports are no other cluster's.
    if trained_isolated(request, 20):
        return
    journal = Journal(tmp_path)
    journal.lay_trap("4.r001-n01")
    journal.lay_trap("8.r001-n02", deaf=True)
    journal.lay_trap("12.r001-n03")
    journal.lay_trap("16.r001-n08")
    script = [sys.executable, "-m", "tests.support.trainee", "--steps", "20"]
    lab = submit_two_slices(request, tmp_path, *script)

    # Rank 0, which hosts the store.
    journal.await_catch("4.r001-n01")
    lab.inject("r001-n01", "--kmsg", XID_79)

    # A member that hangs, and keeps its sockets open until its replacement has trained.
    hung = journal.await_catch("8.r001-n02")["pid"]
    try:
        lab.inject("r001-n02", "--kmsg", XID_79)
        journal.await_catch("12.r001-n03")
        assert is_running(hung)
    finally:
        os.kill(hung, signal.SIGKILL)

    # The node that is handing over its state fails too.
    journal.lay_trap("handover")
    lab.inject("r001-n03", "--kmsg", XID_79)
    source = journal.await_catch("handover")["node"]
    assert source == "r001-n04"
    lab.inject(source, "--kmsg", XID_79)

    finish_after_a_move(lab, journal, "attempt")
    for pid in {event["pid"] for event in journal.events("attempt")}:
        applied, tried = journal.numbers("step", pid), journal.numbers("attempt", pid)
        assert applied == list(range(applied[0], applied[-1] + 1))
        assert {n for n in tried if tried.count(n) > 1} <= {4, 8, 12, 16}
        assert max(map(tried.count, tried)) <= 2


def test_fsdp_trains_on_through_four_kinds_of_failure(request, tmp_path):
    if ran_isolated(request):
        from tests.trainer import own_loops

        (events,) = tmp_path.glob("inside/*0/events")
        wanted = undisturbed(request.getfixturevalue("agent"), "abcd", own_loops.train, steps=20)
        assert {event["digest"] for event in Journal(events.parent).events("end")} == wanted
        return
    journal = Journal(tmp_path)
    for trap in ("4.r001-n01", "8.r001-n02", "12.r001-n03", "16.r001-n08"):
        journal.lay_trap(trap)
    launcher = [sys.executable, "-m", "nvl.trainer", ROOT / "tests/trainer/own_loops.py"]
    lab = submit_two_slices(request, tmp_path, *launcher, '{"steps": 20}')

    # Rank 0, which hosts the store.
    journal.await_catch("4.r001-n01")
    lab.inject("r001-n01", "--kmsg", XID_79)

    # A member that hangs, and keeps its sockets open until its replacement has trained.
    os.kill(hung := journal.await_catch("8.r001-n02")["pid"], signal.SIGSTOP)
    try:
        lab.inject("r001-n02", "--kmsg", XID_79)
        journal.await_catch("12.r001-n03")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(hung, signal.SIGKILL)

    # Another node fails before the recovery has restored anything there.
    journal.lay_trap("entered.4.r001-n04")
    lab.inject("r001-n03", "--kmsg", XID_79)
    journal.await_catch("entered.4.r001-n04")
    lab.inject("r001-n04", "--kmsg", XID_79)

    pid = journal.await_catch("16.r001-n08")["pid"]
    until(lambda: (lab.job("lm")["steps"] or {}).get("p50_seconds"))
    assert lab.job("lm")["steps"]["communication_share"] is None
    assert "p99" in lab.nvlctl("job", "show", "lm").stdout
    (membership,) = tmp_path.glob("nodes/r001-n08/state/runs/*/membership.json")
    places = [
        (each["rack"], each["slice"]) for each in json.loads(membership.read_text())["members"]
    ]
    assert places == [("r001", 0)] * 2 + [("r001", 1)] * 2
    assert len(psutil.Process(pid).environ()["NVL_SECRET"]) == 64

    finish_after_a_move(lab, journal, "restored")
    assert 0 < lab.job("lm")["goodput"]["share"] < 1
    assert {event["number"] for event in journal.events("restored")} == {0, 3, 7, 11, 15}


def test_a_warm_spare_takes_over_from_a_node_without_power(request, tmp_path):
    if trained_isolated(request, 12):
        return
    lab, journal = Lab(tmp_path), Journal(tmp_path)
    request.addfinalizer(lab.down)
    # Silence alone would outlast the test, so only a survivor's word can cause the swap.
    lab.up(1, None, {"replace_after_seconds": 1000, "stall_seconds": 2})
    journal.lay_trap("5.r001-n01")
    journal.lay_trap("9.r001-n03")
    submit = "job submit --name lm --nodes 2 --spares 1 --recovery in-place --warm-spares --"
    script = [sys.executable, "-m", "tests.support.trainee", "--steps", "12"]
    lab.nvlctl(*submit.split(), *script, env=ENVIRONMENT)
    journal.await_catch("5.r001-n01")
    until(lambda: lab.job("lm")["standbys"] == {"r001-n03": "warm"}, seconds=120)
    (spare,) = {event["pid"] for event in journal.events("attempt", node="r001-n03")}
    lab.nvlctl("node", "drain", "r001-n[04-18]", "--reason", "no more standbys")

    # A new agent and a new controller learn from the workers that they have stalled.
    lab.nvlctl("sim", "restart", "agents")
    lab.nvlctl("sim", "restart", "controller")
    until(lambda: (lab.job("lm")["steps"] or {}).get("step") == 4)
    until(lambda: ("JobStalled", "lm") in [alert[:2] for alert in lab.firing()])

    lab.inject("r001-n01", "--power-off")
    assert journal.await_catch("9.r001-n03")["pid"] == spare
    assert "r001-n02" in lab.job("lm")["reason"]
    until(lambda: (lab.job("lm")["steps"] or {}).get("slowest"))
    shown = lab.nvlctl("job", "show", "lm").stdout
    assert all(label in shown for label in ("p99", "Slowest rank", "Communication", "to stalls"))

    lab.nvlctl("node", "undrain", "r001-n04")
    lab.nvlctl("node", "drain", "r001-n02", "--reason", "fan", "--at-checkpoint")
    assert lab.job("lm")["awaits_checkpoint"]
    (membership,) = tmp_path.glob("nodes/r001-n03/state/runs/*/membership.json")
    until(lambda: json.loads(membership.read_text())["checkpoint_request"])
    journal.release("9.r001-n03")

    until(lambda: lab.job("lm")["finished_at"], seconds=120)
    job = lab.job("lm")
    assert (job["state"], members(job)) == ("succeeded", ["r001-n03", "r001-n04"]), job["failure"]
    assert journal.numbers("step", spare) == list(range(5, 13))
    assert 0 < job["goodput"]["share"] < 1


def test_an_evicted_member_stops_no_other_and_a_cancelled_job_saves(request, tmp_path):
    if trained_isolated(request, 8):
        return
    lab, journal = Lab(tmp_path), Journal(tmp_path)
    request.addfinalizer(lab.down)
    lab.up(1, None, {"stop_grace_seconds": 200})
    journal.lay_trap("4.r001-n01")
    journal.lay_trap("9.r001-n03")
    submit = "job submit --name lm --nodes 2 --spares 1 --recovery in-place --"
    launcher = [sys.executable, "-m", "nvl.trainer", ROOT / "tests/support/trainee.py"]
    lab.nvlctl(*submit.split(), *launcher, "--steps=20", env=ENVIRONMENT)

    evicted = journal.await_catch("4.r001-n01")["pid"]
    lab.nvlctl("node", "drain", "r001-n01", "--reason", "fan", "--evict")
    journal.await_catch("9.r001-n03")
    until(lambda: not is_running(evicted))
    (survivor,) = {event["pid"] for event in journal.events("attempt", node="r001-n02")}
    until(lambda: journal.numbers("step", survivor) == list(range(1, 9)))
    assert lab.job("lm")["generation"] == 2

    lab.nvlctl("job", "cancel", "lm")
    until(lambda: not is_running(survivor))
    until(lambda: [*tmp_path.glob("checkpoints/step-000000008.generation-2")])


def test_a_job_at_its_time_limit_saves_its_last_step(request, tmp_path):
    if ran_isolated(request):
        return
    lab, journal = Lab(tmp_path), Journal(tmp_path)
    request.addfinalizer(lab.down)
    lab.up(1, None, {})
    script = [sys.executable, "-m", "tests.support.trainee", "--steps", "1000000"]
    lab.nvlctl("job", "submit", "--name", "lm", "--nodes", "2", "--", *script, env=ENVIRONMENT)
    until(lambda: journal.events("step"), seconds=120)
    lab.nvlctl("job", "update", "lm", "--time", "1s")
    until(lambda: lab.job("lm")["finished_at"], seconds=120)
    assert lab.job("lm")["reason_codes"] == ["time_limit"]
    last = max(event["number"] for event in journal.events("attempt"))
    saved = [path.name for path in tmp_path.glob("checkpoints/step-*")]
    assert saved == [f"step-{last:09}.generation-1"]


def test_a_nodes_other_workers_outlive_its_failed_gpu(request, tmp_path):
    if trained_isolated(request, 20):
        return
    lab, journal = Lab(tmp_path), Journal(tmp_path)
    request.addfinalizer(lab.down)
    lab.up(1, None, {})
    lab.nvlctl("node", "drain", "r001-n[02-18]", "--reason", "leaves no spare")
    journal.lay_trap("6.r001-n01")
    journal.lay_trap("14.r001-n01")
    submit = "job submit --name lm --nodes 1 --recovery in-place --degradable --"
    launcher = [sys.executable, "-m", "nvl.trainer", ROOT / "tests/support/trainee.py"]
    lab.nvlctl(*submit.split(), *launcher, "--steps=20", "--tensor-parallel=2", env=ENVIRONMENT)

    gpu = int(journal.await_catch("6.r001-n01")["gpu"])
    until(lambda: lab.job("lm")["steps"])
    lab.inject("r001-n01", "--gpu", str(gpu), "--gpu-lost")
    journal.await_catch("14.r001-n01")
    (reduced,) = lab.job("lm")["shard_map"]["reduced"]
    assert (reduced["index"], reduced["missing"]) == (gpu // 2, [gpu % 2])
    journal.release("14.r001-n01")

    until(lambda: lab.job("lm")["finished_at"], seconds=120)
    assert lab.job("lm")["state"] == "succeeded", lab.job("lm")["failure"]
    assert len({event["pid"] for event in journal.events("attempt")}) == 4
    last = journal.events("attempt", number=20)
    assert sorted(event["hidden"] for event in last) == [18, 19, 37]


def test_outside_nvlctl_it_is_plain_torch_distributed(request, tmp_path):
    # torchrun listens on every interface.
    if trained_isolated(request, 5):
        return
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--master-port=29500", "-m", "tests.support.trainee", "--steps=5"],
        cwd=tmp_path,
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    journal = Journal(tmp_path)
    assert sorted(event["rows"] for event in journal.events("attempt", number=5)) == [6, 7]


def test_under_slurm_it_survives_two_swaps_in_place_and_then_a_requeue(request, start_site):
    if trained_isolated(request, 14, ran_with_slurmds):
        return
    site = start_site()
    slurm, journal = site.slurm, Journal(site.slurm.folder)
    for trap in ("4.r001-n01", "8.r001-n02", "12.r001-n04"):
        journal.lay_trap(trap)
    script = f"{sys.executable} -m tests.support.trainee --steps=14 --checkpoint-every=5"
    run = f"{NVLCTL} run --nodes=3 --recovery=in-place --warm-spares -- {script}"
    job = slurm.sbatch(run, "--nodes=5", "--exclusive", "--no-kill", env=ENVIRONMENT)

    journal.await_catch("4.r001-n01")
    assert slurm.field(job, "BatchHost") == "r001-n01"
    until(lambda: [*site.job(job)["standbys"].values()] == ["warm", "warm"], seconds=120)
    site.fail("r001-n01")
    journal.await_catch("8.r001-n02")
    site.fail("r001-n02")
    journal.await_catch("12.r001-n04")
    assert members(site.job(job)) == ["r001-n04", "r001-n05", "r001-n03"]
    processes = {(event["node"], event["pid"]) for event in journal.events("attempt")}
    assert len(processes) == len(dict(processes)) == 5, "no node started a second process"
    assert journal.numbers("step", dict(processes)["r001-n03"]) == [*range(1, 12)]
    assert slurm.field(job, "State: ,RestartCnt") == "RUNNING 0"

    site.fail("r001-n04")
    until(lambda: site.job(job)["finished_at"], seconds=180)
    assert slurm.field(job, "State: ,RestartCnt") == "COMPLETED 1", slurm.output(job)
    assert min(event["number"] for event in journal.events("attempt", generation=4)) > 10
    assert slurm.reservations() == []
