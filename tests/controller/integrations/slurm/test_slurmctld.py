"""Against a real slurmctld."""

import shlex

import pytest
import yaml

from nvl.cli.commands import topology as export
from nvl.common.errors import BadInput
from nvl.common.hostlist import expand
from nvl.core.state import inputs
from tests.support.fleet import topology_of
from tests.support.in_process_controller import NASTY
from tests.support.lab import XID_79
from tests.support.slurm import Slurm, ran_with_slurm
from tests.support.waiting import eventually, until

#: Its user cancels the job at the last moment.
SCONTROL = """#!/bin/bash
[[ $1 == requeue ]] || exec {real}/scontrol "$@"
{real}/scancel "${{@: -1}}" && {real}/scontrol "$@" && touch {folder}/asked
"""
#: Slurm 23.11's has no such flag.
SQUEUE = '#!/bin/bash\n[[ $1 != --helpFormat ]] && exec {real}/squeue "$@"\n'


async def topology_conf(rig):
    found = export.blocks(await rig.look(topology_of), None, None)
    return "\n".join(export.lines(export.Target.CONF, found))


def test_a_fault_drains_a_repair_resumes_and_a_persons_drain_stays(request, start_lab, tmp_path):
    if ran_with_slurm(request):
        return
    slurm = Slurm(tmp_path)
    settings = {f"slurm.{key}": value for key, value in slurm.settings.items()}
    lab = start_lab(**settings, **{"slurm.poll_seconds": 1, "probation_seconds": 0})
    lab.submit("ours", 1)
    assert "18 Slurm's" in lab.job("ours")["reason"]
    # Slurm is not there yet, and learns of this when it is.
    lab.inject("r001-n01", "--kmsg", XID_79)
    until(lambda: any("link with Slurm is failing" in text for text in lab.status()["problems"]))

    with slurm.running("r001-n[01-18]", lab.nvlctl("topology", "export").stdout):
        assert slurm.run("scontrol", "--version").startswith("slurm-wlm 24.11")
        assert "Nodes=r001-n[01-18] BlockSize=18" in slurm.run("scontrol", "show", "topology")
        assert until(lambda: slurm.drain_of("r001-n01")).startswith("Xid 79")
        slurm.set("r001-n02", "DRAIN", "bad fan")
        lab.inject("r001-n[02-04]", "--kmsg", XID_79)
        until(lambda: slurm.drain_of("r001-n03") and slurm.drain_of("r001-n04"))
        slurm.set("r001-n03", "DRAIN", "mine now")
        lab.nvlctl("sim", "restart", "controller")
        lab.inject("r001-n[01-04]", "--clear")
        until(lambda: lab.status()["nodes"]["healthy"] == 18)
        until(lambda: not (slurm.drain_of("r001-n01") or slurm.drain_of("r001-n04")))

        for node, reason in (("r001-n02", "bad fan"), ("r001-n03", "mine now")):
            (hold,) = until(lambda node=node: lab.node(node)["holds"])
            assert (hold["owner"], hold["reason"]) == ("slurm:root", reason)
            assert slurm.drain_of(node) == reason
        slurm.set("r001-n[02-03]", "RESUME")
        until(lambda: lab.status()["nodes"]["held"] == 0)
        assert (lab.status()["problems"], lab.job("ours")["state"]) == ([], "pending")


async def test_requeues_brakes_odd_text_and_uneven_racks(request, rig):
    if ran_with_slurm(request):
        return
    slurm = Slurm(rig.folder)
    await rig.start([6, 6, 2])
    topology = await rig.look(topology_of)
    with pytest.raises(BadInput, match="r3 has 2 nodes"):
        export.blocks(topology, None, 6)
    found = export.blocks(topology, None, None)
    conf, text, labels = ("\n".join(export.lines(target, found)) for target in export.Target)
    (document,) = yaml.safe_load(text)
    assert [*document] == ["topology", "cluster_default", "block"]
    assert document["block"]["blocks"][2] == {"block": "r3", "nodes": "r3-n[01-02]"}
    assert shlex.split(labels)[-3:] == ["r3-n01", "r3-n02", "nvidia.com/gpu.clique=u3.7"]

    with slurm.running("r1-n[01-06],r2-n[01-06],r3-n[01-02]", conf):
        shown = slurm.run("scontrol", "show", "topology")
        assert all(f"Nodes={block['nodes']} " in shown for block in found["blocks"])
        assert "Nodes=r1-n[01-06],r2-n[01-06] BlockSize=4" in shown
        hit, opted_out = slurm.submit("r1-n[01-02]"), slurm.submit("r1-n03", "--no-requeue")
        forger = slurm.submit("r1-n04", f"--job-name=x\n{opted_out} 1 1\nNodeList=r1-n01")
        array = slurm.submit("r2-n[01-02]", "--array=1-2", "--nodes=1")
        await eventually(lambda: all(nodes for nodes, _ in slurm.jobs().values()))
        # The last task has the array's own number.
        last, _ = slurm.jobs()[f"{array}_2"]

        # It polls once, so all that follows is prompted by events.
        table = {"requeue": True, "nvlctl_racks": "r3", "poll_seconds": 3600, **slurm.settings}
        await rig.start(slurm=table)
        (problem,) = await eventually(lambda: rig.integrations.problems)
        assert problem.startswith("Slurm can place jobs on r3-n[01-02], and so can nvlctl")
        await rig.put(inputs.Pause("", "sam"))
        slurm.set("r1-n05", "DOWN", f"unseen (nvlctl)\n{NASTY}")
        await rig.fail("r1-n01", "r1-n03", "r1-n05", last, "r3-n01", summary=NASTY)
        assert await rig.look(rig.integrations.withheld) == [
            f"draining r1-n[01,03,05],{last} in Slurm is withheld while automation is paused"
        ]
        assert slurm.drain_of("r1-n01") is None
        await rig.put(inputs.Resume("sam"))
        await eventually(lambda: len(rig.told("slurm_requeued")) == 2)

        requeued = {job: count for job, (_, count) in slurm.jobs().items()}
        assert requeued == {hit: 1, opted_out: 0, forger: 0, f"{array}_1": 0, f"{array}_2": 1}
        drains = {
            node: why for node in expand("r1-n[01-06],r3-n01") if (why := slurm.drain_of(node))
        }
        ours = NASTY.encode("unicode_escape").decode() + " (nvlctl)"
        assert drains == {"r1-n01": ours, "r1-n03": ours, "r1-n05": "unseen (nvlctl)"}
        holds = await rig.look(lambda cluster: cluster.nodes["r1-n05"].holds)
        assert holds["slurm:root"].reason == f"unseen (nvlctl)\n{NASTY}"
        assert len(rig.told("slurm_drained")) == 1


async def test_a_node_that_slurm_also_drains_while_it_is_out_is_not_resumed(request, rig):
    if ran_with_slurm(request):
        return
    slurm, names = Slurm(rig.folder), ["r1-n01", "r1-n02"]
    await rig.start([2])
    conf = await topology_conf(rig)
    more = [f"{key}=/bin/true" for key in ("Epilog", "SuspendProgram", "ResumeProgram")]
    with slurm.running("r1-n[01-02]", conf, more="\n".join([*more, "SuspendTime=3600\n"])):
        slurm.submit("r1-n[01-02]")
        await eventually(lambda: all(nodes for nodes, _ in slurm.jobs().values()))
        await rig.start(slurm={"poll_seconds": 0.2, **slurm.settings})
        await rig.fail(*names)
        await eventually(lambda: all(map(slurm.drain_of, names)))
        # With no slurmd no epilog runs. Inside slurmctld, this drains a node in the same way.
        slurm.set("r1-n02", "POWER_DOWN_ASAP")
        await rig.repair(*names)
        await eventually(lambda: rig.told("slurm_resumed") and rig.told("node_drained"))
        await eventually(lambda: "(nvlctl)" not in (slurm.drain_of("r1-n02") or ""))
        assert slurm.drain_of("r1-n01") is None
        assert slurm.drain_of("r1-n02").startswith("Epilog error")

        # This Slurm keeps the reason of a node that was resumed, and gives it for its own drain.
        slurm.set("r1-n01", "POWER_DOWN_ASAP")
        await eventually(lambda: len(rig.told("node_drained")) == 2)
        assert slurm.drain_of("r1-n01")
        assert len(rig.told("slurm_resumed")) == 1


async def test_a_job_that_is_cancelled_as_it_is_requeued_stays_cancelled(request, rig):
    if ran_with_slurm(request):
        return
    slurm = Slurm(rig.folder)
    for name, script in (("scontrol", SCONTROL), ("squeue", SQUEUE)):
        (rig.folder / name).write_text(script.format(real=slurm.home / "bin", folder=rig.folder))
        (rig.folder / name).chmod(0o755)
    await rig.start([2])
    with slurm.running("r1-n[01-02]", await topology_conf(rig)):
        job = slurm.submit("r1-n01")
        await eventually(lambda: slurm.jobs()[job][0])
        await rig.start(slurm=slurm.settings | {"bin_dir": ".", "requeue": True})
        await rig.fail("r1-n01")
        await eventually((rig.folder / "asked").exists)
        assert slurm.jobs()[job] == ("r1-n01", 0)
