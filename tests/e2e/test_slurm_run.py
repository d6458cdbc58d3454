"""`nvlctl run`, under a real slurmctld and real slurmds."""

import signal
import sys

import psutil

from tests.support.lab import Start, is_running, members
from tests.support.slurm_site import NVLCTL
from tests.support.slurmds import Slurmds, ran_with_slurmds
from tests.support.waiting import until

#: Notes its start, and runs until there is a file `end`.
MEMBER = (
    'echo "$NVL_JOB $NVL_GENERATION $NODE_RANK $NVL_NODE $$ $NVL_MEMBERSHIP" >> starts;'
    "until test -e end; do sleep 0.2; done"
)

#: The step, on two of three nodes, as when one has died.
STEP = """
from nvl.cli.slurm.step import Step
has = "$CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE $SLURM_CPUS_PER_TASK"
has += " ${OMPI_MCA_btl_openib_if_include:+nic}"
Step(["n1", "n2"], [], ["sh", "-c", f"echo {has} >&2"], bool).close(None)
"""


def script(flags, member=MEMBER):
    return f"{NVLCTL} run {flags} -- sh -c '{member}'; echo status $?"


def await_starts(site, generation, count):
    path = site.slurm.folder / "starts"

    def starts():
        found = map(Start, path.read_text().splitlines() if path.exists() else [])
        return sorted((s for s in found if s.generation == generation), key=lambda s: s.rank)

    until(lambda: len(starts()) >= count)
    return starts()


def await_status(slurm, job):
    return int(until(lambda: slurm.output(job).partition("\nstatus ")[2] or None))


def test_bad_input_is_refused_with_the_flags_that_would_do(lab):
    outside = lab.nvlctl("run", "--nodes", "16", "--", "true", expect=2, env={"SLURM_JOB_ID": ""})
    assert "sbatch --nodes=18 --exclusive --no-kill" in outside.stderr
    few = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "18"}
    refused = lab.nvlctl("run", "--nodes=32", "--slice=16", "--", "true", expect=2, env=few)
    assert "--nodes=36 --segment=18" in refused.stderr
    assert "[slurm]" in lab.nvlctl("run", "--nodes=2", "--", "true", expect=1, env=few).stderr


def test_a_task_has_its_whole_node_however_the_job_asked_for_it(request, tmp_path):
    if ran_with_slurmds(request):
        return
    slurm = Slurmds(tmp_path)
    (tmp_path / "step.py").write_text(STEP)
    given = {
        "": "",
        "--gpus=12": "",
        "--ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=1": " 1",
        "--gres=gpu:4,nic:1": " nic",
    }
    with slurm.running("n[1-3]", "", "SchedulerParameters=batch_sched_delay=0\n", has_gpus=True):
        for flags, more in given.items():
            run = f"SLURM_STDERRMODE=elsewhere {sys.executable} step.py"
            job = slurm.sbatch(run, "--nodes=3", "--exclusive", *flags.split())
            slurm.await_state(job, "COMPLETED")
            assert slurm.output(job) == f"0,1,2,3 4{more}\n" * 2, flags


def test_output_signals_and_status_are_as_with_srun(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site()
    slurm = site.slurm
    talks = 'echo out $NODE_RANK $SLURM_PROCID $NNODES $SLURM_STEP_ID "$ODD"; printf err >&2'
    lines = [
        f"{NVLCTL} run --nodes=2 -- sh -c '{talks}' > out 2> err; echo; echo status $?",
        f"{NVLCTL} run --nodes=2 -- no-such-program 2>&-; echo missing $?",
        f"{NVLCTL} run --nodes=2 --retries=1 -- sh -c 'exit $((NODE_RANK * 7))'",
    ]
    crashing = slurm.sbatch("\n".join(lines), "--nodes=3", "--exclusive", env={"ODD": "$(a) é"})
    traps = 'trap "echo got USR1" USR1; trap "sleep 3; echo saved; exit 0" TERM;'
    signalled = site.start(script("--nodes=2", traps + MEMBER), "--nodes=3", "--exclusive")
    first, _ = await_starts(site, 1, 2)

    # A second run has no nodes to use, and nor has anyone else.
    inside = {"SLURM_JOB_ID": signalled}
    second = site.lab.nvlctl("run", "--nodes=1", "--", "true", expect=1, env=inside)
    assert "already" in second.stderr
    mallory = site.lab.config_for("user", "mallory")
    theirs = site.lab.nvlctl("run", "--nodes=1", "--", "true", expect=1, env=inside, config=mallory)
    assert "belongs to root" in theirs.stderr

    slurm.run("scancel", "--signal=USR1", signalled)
    until(lambda: slurm.output(signalled).count("got USR1") >= 2)
    # With proctrack/cgroup, Slurm would signal only the step's tasks.
    psutil.Process(first.pid).parent().parent().send_signal(signal.SIGUSR1)
    until(lambda: slurm.output(signalled).count("got USR1") >= 3)
    slurm.run("scancel", "--signal=TERM", signalled)
    assert await_status(slurm, signalled) == 0
    assert [slurm.output(signalled).count(text) for text in ("got USR1", "saved")] == [3, 2]
    assert site.job(signalled)["generation"] == 1

    slurm.await_state(crashing, "FAILED")
    assert sorted((slurm.folder / "out").read_text().splitlines()) == [
        "out 0 0 2 0 $(a) é",
        "out 1 1 2 0 $(a) é",
    ]
    assert (slurm.folder / "err").read_text() == "errerr"
    assert "missing 127" in slurm.output(crashing)
    assert slurm.field(crashing, "admin_comment").startswith("nvlctl: application: rank 1")
    job = site.await_job(crashing, state="failed")
    assert (job["failure"]["status"], job["retries_used"]) == (7, 1)
    assert job["verdict"]["blame"] == "application"


def test_it_outlives_the_controller_the_agents_and_slurmctld(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site()
    lab, slurm = site.lab, site.slurm
    lab.cluster.controller.kill()
    job = slurm.sbatch(script("--nodes=3 --recovery=in-place"), "--nodes=5", "--no-kill")
    until(lambda: "waiting to start" in slurm.output(job))
    lab.nvlctl("sim", "restart", "controller")
    first = await_starts(site, 1, 3)
    assert len(site.job(job)["slices"][0]["spares"]) == 2

    lab.nvlctl("sim", "restart", "agents")
    lab.cluster.controller.kill()
    site.fail(first[1].node)
    slurm.daemons["slurmctld"].send_signal(signal.SIGSTOP)
    lab.nvlctl("sim", "restart", "controller")
    (spare,) = await_starts(site, 2, 1)
    slurm.daemons["slurmctld"].send_signal(signal.SIGCONT)
    assert spare.rank == 1
    until(lambda: not is_running(first[1].pid))

    # Slurm itself takes a member's node away.
    slurm.set(first[2].node, "DOWN", "by hand")
    assert await_starts(site, 3, 1)[0].rank == 2
    assert is_running(first[0].pid)

    # With no spare left it is requeued, and carries on under the same id.
    before = site.job(job)
    site.kill_controller_after("^requeue")
    site.fail(spare.node)
    site.revive_controller()
    again = await_starts(site, 4, 3)
    after = site.await_job(job, requeues=1, id=before["id"])
    assert members(after) == [start.node for start in again]
    assert after["verdict"]["blame"] == "hardware"
    until(lambda: not slurm.reservations())
    assert slurm.drain_of(first[2].node) == "by hand"
    assert "belongs to" not in slurm.output(job)

    lab.cluster.controller.kill()
    (slurm.folder / "end").touch()
    assert await_status(slurm, job) == 0
    slurm.await_state(job, "COMPLETED", 1)
    lab.nvlctl("sim", "restart", "controller")
    site.await_job(job, state="succeeded")
    until(lambda: lab.status()["nodes"]["members"] == 0)


def test_a_run_is_requeued_and_carries_on_wherever_the_controller_dies(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site()
    slurm = site.slurm
    job = slurm.sbatch(script("--nodes=2 --recovery=in-place"), "--nodes=3", "--no-kill")
    generation, members = 1, [start.node for start in await_starts(site, 1, 2)]
    run_id = site.job(job)["id"]
    stages = [
        ("State=DRAIN", "^create"),
        ("AdminComment=", "AdminComment="),
        ("State=DRAIN", "StartTime=now Res"),
        ("AdminComment=", "ReservationName=$"),
    ]
    for attempt, (in_swap, in_requeue) in enumerate(stages, 1):
        site.kill_controller_after(in_swap)
        site.fail(members[0])
        site.revive_controller()
        (spare,) = await_starts(site, generation + 1, 1)
        until(lambda first=members[0]: first in slurm.field(job, "admin_comment"))

        site.kill_controller_after(in_requeue)
        site.fail(spare.node)
        site.revive_controller()
        generation += 2
        members = [start.node for start in await_starts(site, generation, 2)]
        site.await_job(job, requeues=attempt, id=run_id, state="running")
        until(lambda: not slurm.reservations())

    (slurm.folder / "end").touch()
    slurm.await_state(job, "COMPLETED", len(stages))


def test_output_that_is_read_slowly_is_all_there(request, start_site):
    if ran_with_slurmds(request):
        return
    slurm = start_site().slurm
    run = f"{NVLCTL} run --nodes=2 -- sh -c 'seq 30000; touch done$NODE_RANK'"
    reader = "until test -e done0 -a -e done1; do sleep 0.2; done; sleep 9; wc -l"
    job = slurm.sbatch(f"{NVLCTL} run --nodes=1 -- false 2> err; {run} | ({reader})", "--nodes=2")
    slurm.await_state(job, "COMPLETED")
    assert slurm.output(job) == "60000\n"
    assert "nvlctl" not in slurm.field(job, "admin_comment"), "the first run's verdict is withdrawn"


def test_the_ladder_within_two_racks_and_a_cancelled_job(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site(2, has_blocks=False)
    lab, slurm = site.lab, site.slurm
    flags, uses_certificate = "--nodes=4 --slice=2 --degradable", {"NVLCTL_CONFIG": str(lab.config)}
    nodes = "--nodelist=r001-n[01-03],r002-n[01-02]", "--nodes=5"
    job = slurm.sbatch(script("--nodes=4") + "\n" + script(flags), *nodes, env=uses_certificate)
    first = await_starts(site, 1, 4)
    assert "3 in r001, 2 in r002; submit it with `sbatch --nodes=6 " in slurm.output(job)
    assert slurm.output(job).count("status 2") == 1

    lab.nvlctl("node", "drain", "r001-n01", "--reason=fan", "--deadline=0")
    second = await_starts(site, 2, 4)
    assert [start.node for start in second] == ["r001-n03", *(start.node for start in first[1:])]
    site.fail("r002-n02")
    await_starts(site, 3, 4)
    assert site.job(job)["reason_codes"] == ["reduced"]

    slurm.run("scancel", job)
    ended = site.await_job(job, state="cancelled")
    assert ended["generation"] == 3
    until(lambda: lab.status()["nodes"]["members"] == 0)
    assert slurm.field(job, "State: ,RestartCnt") == "CANCELLED 0"
