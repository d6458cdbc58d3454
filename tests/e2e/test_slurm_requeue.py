"""Plain sbatch jobs that lose a node, under a real slurmctld and real slurmds."""

import pytest

from tests.support.lab import BIN
from tests.support.slurmds import Slurmds, ran_with_slurmds
from tests.support.waiting import until

SCRIPT = "echo attempt ${SLURM_RESTART_COUNT:-0}; srun sleep 600"
WHOLE = "--exclusive"


def await_attempt(site, job, attempt):
    """Returns its nodes, once no reservation of nvlctl's is left."""
    slurm = site.slurm
    until(lambda: f"attempt {attempt}" in slurm.output(job))
    until(lambda: not any(name.startswith(f"nvlctl-{job}-") for name in slurm.reservations()))
    assert slurm.field(job, "State: ,RestartCnt: ,Reservation") == f"RUNNING {attempt} (null)"
    return slurm.nodes_of(job)


def test_a_job_keeps_its_rack_from_a_rival_wherever_the_controller_dies(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site()
    lab, slurm = site.lab, site.slurm
    job = site.start(SCRIPT, "--nodes=16", "--time=600", WHOLE)
    rival = slurm.sbatch("sleep 600", "--nodes=8", WHOLE)
    slurm.run("scontrol", "update", f"JobId={job}", "AdminComment=the site's own")
    # A person's: a drain, and a reservation for later that has a name like nvlctl's.
    (unused, *_) = sorted({node["name"] for node in lab.nodes()} - {*slurm.nodes_of(job)})
    slurm.set(unused, "DRAIN", "bad fan")
    theirs = "ReservationName=nvlctl-999-0", "StartTime=now+2days", "Duration=60", "Users=root"
    slurm.run("scontrol", "create", "reservation", *theirs, "Nodes=ALL")
    untouched = slurm.run("scontrol", "show", "reservation", "nvlctl-999-0")

    stages = [None, "State=DRAIN", "^create", "AdminComment=", "^requeue", "StartTime=now Res"]
    for attempt, stage in enumerate([*stages, "ReservationName=$"], 1):
        victim = slurm.nodes_of(job)[attempt - 1]
        if stage:
            site.kill_controller_after(stage)
        site.fail(victim)
        if stage:
            site.revive_controller()
        nodes = await_attempt(site, job, attempt)
        assert len(nodes) == 16
        assert not {victim, unused} & {*nodes}
        assert slurm.field(rival, "State") == "PENDING"
        comment = slurm.field(job, "admin_comment")
        assert comment.startswith(f"the site's own{'; more' * (attempt - 1)}; nvlctl: hardware: it")
        slurm.run("scontrol", "update", f"JobId={job}", f"AdminComment={comment}; more")
        assert f"{victim} failed: Xid 79" in comment
        assert f"slurm/{job}" in [hurt["name"] for hurt in lab.json("incident", "show")["jobs"]]
        site.repair(victim)

    assert slurm.drain_of(unused) == "bad fan"
    assert slurm.reservations() == ["nvlctl-999-0"]
    assert slurm.run("scontrol", "show", "reservation", "nvlctl-999-0") == untouched
    assert site.job(job)["requeues"] == 7
    assert lab.status()["problems"] == []


def test_its_own_rack_comes_first_and_one_with_too_few_nodes_is_given_up(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site(2, more="PrologFlags=Alloc\n")
    job = site.start(SCRIPT, "--nodes=17", WHOLE)
    first = site.slurm.nodes_of(job)
    rack = first[0].partition("-")[0]

    site.fail(first[0])
    second = await_attempt(site, job, 1)
    assert {node.partition("-")[0] for node in second} == {rack}
    assert "no_free_node" in site.await_job(job, requeues=1, state="running")["reason_codes"]

    site.fail(second[5])
    assert rack not in {node.partition("-")[0] for node in await_attempt(site, job, 2)}
    assert len(site.lab.json("events", "--kind", "slurm_reserved")) == 1


def test_verdicts_brakes_arrays_and_jobs_that_crash_before_they_are_requeued(request, start_site):
    if ran_with_slurmds(request):
        return
    site = start_site(more="SelectTypeParameters=CR_Core\nSchedulerParameters=bf_interval=1\n")
    lab, slurm = site.lab, site.slurm
    title = "x\n1|RUNNING \x1b[2J$(touch pwned)"
    dies = "echo attempt ${SLURM_RESTART_COUNT:-0}; until rm die 2>&-; do sleep 0.05; done; exit 9"
    crashing = slurm.sbatch(dies, "--nodes=1", "--exclude=r001-n[03-18]", WHOLE)
    buggy = slurm.sbatch("exit 3", "--nodelist=r001-n03", f"--job-name={title}")
    opted_out = slurm.sbatch(SCRIPT, "--nodelist=r001-n04", "--no-requeue")
    array = slurm.sbatch(SCRIPT, "--array=1-2", "--nodes=1", "--exclude=r001-n[01-03,07-18]")
    parts = (
        "--nodes=1",
        "--exclude=r001-n[01-09]",
        WHOLE,
        ":",
        "--nodes=1",
        "--exclude=r001-n[01-09]",
    )
    uneven = slurm.sbatch(SCRIPT, *parts)
    names = [crashing, opted_out, f"{array}_1", f"{array}_2", f"{uneven}+0", f"{uneven}+1"]
    for name in names:
        site.await_job(name, state="running", scheduler="slurm")

    failed = site.await_job(buggy, state="failed")
    assert (failed["verdict"]["blame"], failed["title"]) == ("application", title)
    assert "\x1b" not in lab.nvlctl("job", "show", f"slurm/{buggy}").stdout
    assert {job["name"] for job in lab.json("job", "list")} == {
        f"slurm/{name}" for name in [*names, buggy]
    }
    sharers = lab.node("r001-n04")["jobs"]
    assert len(sharers) == 3
    for command in (["topology"], ["top", "--once"]):
        shown = lab.nvlctl(*command).stdout
        assert all(name in shown for name in sharers)
    assert "output file" in lab.nvlctl("job", "logs", sharers[0], expect=1).stderr
    assert "Slurm" in lab.nvlctl("job", "cancel", sharers[0], expect=1).stderr
    assert "srun" in lab.nvlctl("job", "exec", sharers[0], "--", "true", expect=1).stderr

    lab.nvlctl("pause")
    site.fail(f"r001-n04,{slurm.nodes_of(crashing)[0]},{slurm.nodes_of(f'{uneven}+0')[0]}")
    (slurm.folder / "die").touch()
    assert site.await_job(crashing, state="failed")["verdict"]["blame"] == "hardware"
    hurt = lab.json("incident", "show", "r001-n04")["jobs"]
    assert {job["name"] for job in hurt} == {*sharers}
    assert sum("slurm/" in text for text in lab.status()["withheld"]) == 3
    assert (slurm.reservations(), slurm.field(opted_out, "admin_comment")) == ([], "(null)")

    lab.nvlctl("resume")
    for name in {*names} - {opted_out}:
        site.await_job(name, state="running", requeues=1)
    until(lambda: "nvlctl: hardware" in slurm.field(opted_out, "admin_comment"))
    until(lambda: not slurm.reservations())
    assert slurm.field(opted_out, "State: ,RestartCnt") == "RUNNING 0"
    assert slurm.field(buggy, "State") == "FAILED"
    assert lab.status()["problems"] == []

    # squeue's list has no row of its own for a task that waits with the rest of its array.
    throttled = slurm.sbatch(SCRIPT, "--array=1-6%2", "--exclude=r001-n[01-14]", WHOLE)
    for task in (1, 2):
        site.await_job(f"{throttled}_{task}", state="running")
    site.fail(slurm.nodes_of(f"{throttled}_1")[0])
    site.await_job(f"{throttled}_3", state="running")
    until(lambda: not slurm.reservations())
    slurm.run("scancel", f"{throttled}_2")
    site.await_job(f"{throttled}_2", state="cancelled")
    site.await_job(f"{throttled}_1", state="pending", requeues=1)


def test_slurm_loads_the_exported_topology_yaml(request, start_lab, tmp_path):
    if ran_with_slurmds(request):
        return
    slurm = Slurmds(tmp_path)
    if slurm.version < "25.05":
        pytest.skip("topology.yaml needs Slurm 25.05; see NVL_SLURM in docs/development.md")
    exported = start_lab(2).nvlctl("topology", "export", "--format=yaml").stdout
    with slurm.running("r[001-002]-n[01-18]", exported, topology_file="topology.yaml"):
        shown = slurm.run("scontrol", "show", "topology")
        assert all(f"Nodes={rack}-n[01-18] BlockSize=18" in shown for rack in ("r001", "r002"))
        slurm.await_state(job := slurm.sbatch("sleep 600", "--nodes=32", "--segment=16"), "RUNNING")
        assert sum(node.startswith("r001") for node in slurm.nodes_of(job)) == 16


def test_the_prolog_and_epilog_fail_only_on_an_unfit_node(request, start_site):
    if ran_with_slurmds(request):
        return
    hooks = f"Prolog={BIN}/nvl-prolog\nEpilog={BIN}/nvl-epilog\n"
    site = start_site(more=hooks, **{"slurm.requeue": "false"})
    lab, slurm = site.lab, site.slurm
    warnings = [
        r for r in lab.json("doctor") if (r["check"], r["state"]) == ("slurm.conf", "warning")
    ]
    assert "nohold_on_prolog_fail" in warnings[0]["fix"]

    job = site.start("sleep 600", "--nodelist=r001-n[01-02]")
    site.fail("r001-n02")
    until(lambda: slurm.drain_of("r001-n02"))
    slurm.run("scancel", job)
    slurm.await_state(job, "CANCELLED")
    logs = [(slurm.folder / f"logs/r001-n0{n}.log").read_text() for n in (1, 2)]
    assert ["epilog failed" in log for log in logs] == [False, True]
    # The drain that Slurm made for that is nvlctl's to undo.
    until(lambda: "FAIL" not in slurm.run("scontrol", "show", "node", "r001-n02"))
    assert slurm.drain_of("r001-n02").endswith("(nvlctl)")
    site.repair("r001-n02")

    lab.cluster.agents.kill()
    slurm.await_state(slurm.sbatch("true", "--nodelist=r001-n[01-02]"), "COMPLETED")
    assert not any(map(slurm.drain_of, ["r001-n01", "r001-n02"]))
