"""The agent's judgement and the core together, on simulated trays."""

import random
from dataclasses import replace

import pytest

from nvl.core.nodes import failure_history
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Remedy, Scope, Verdict
from nvl.core.state.hardware import Gpu
from nvl.core.state.node import TaskKind
from nvl.options.spec import JobSpec
from tests.bench import incidents
from tests.support import depth
from tests.support.fleet import Fleet
from tests.support.trays import Trays


def test_seeded_incidents_are_named_and_the_baseline_shows_that_they_are_hard():
    seeds = depth.scaled(18)
    ours, baseline = incidents.measure(range(seeds))
    assert (ours["named"], ours["healthy_failed"]) == (ours["causes"], 0)
    assert baseline["healthy_failed"] > 50 * seeds / 18


def test_a_reboot_of_every_node_fails_none(tmp_path):
    racks = depth.scaled(16)
    fleet = Trays(tmp_path, racks)
    for number, tray in enumerate(fleet.nodes.values()):
        fleet.power_cycle(tray, off_seconds=10, training_seconds=30 + number % 7 * 60)
    fleet.at(60, lambda: held.extend(n for n in fleet.cluster.nodes.values() if n.not_ready))
    held = []
    fleet.play()
    assert len(held) > 12.5 * racks
    assert (fleet.notices, len(fleet.cluster.capacity)) == ([], 18 * racks)


def test_a_chip_that_is_dead_at_boot_is_still_one_incident(tmp_path):
    fleet = Trays(tmp_path, 1)
    for number, tray in enumerate(fleet.rack(1)):
        tray.machine.dead_chips = {11}
        fleet.power_cycle(tray, off_seconds=5 + number * 3, training_seconds=30)
        fleet.at(5 + number * 3 + 900, fleet.sample, tray)
    fleet.play()
    assert list(fleet.blamed()) == [("RackFabricFault", "r1")]


def test_a_link_warns_before_it_fails(tmp_path):
    fleet = Trays(tmp_path, 1)
    tray = fleet.rack(1)[4]
    fleet.strike(tray, gpu=2, link_degrading=9)
    fleet.at(100, fleet.strike, tray, gpu=2, link_down=9)
    fleet.play()
    told = [(alert.name, alert.subject["node"], bool(alert.ends_at)) for alert in fleet.notices]
    assert told == [
        ("NVLinkDegrading", tray.name, False),
        ("NodeFailed", tray.name, False),
        ("NVLinkDegrading", tray.name, True),
    ]


def test_closed_incidents_are_bounded(tmp_path):
    fleet = Trays(tmp_path, 1, failure_limit=10_000, budget_nodes=10_000)
    all_but_one = [*fleet.nodes][1:]
    for _ in range(60):
        fleet.cut_off(all_but_one)
        fleet.tick(15)
        fleet.reconnect(all_but_one)
    assert list(fleet.cluster.incidents.all) == list(range(21, 1021))
    fleet.check()


def blamed(fleet):
    return {(alert.name, *alert.subject.values()) for alert in fleet.notices}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("links", [range(18), [4, 4, 4, 9], [0, 1, 2]], ids=["any", "two", "three"])
def test_a_fabric_that_fails_on_assorted_links_blames_no_node(links, seed):
    rng, fleet = random.Random(seed), Fleet([18])
    chosen = [rng.choice(links) for _ in range(12)]
    # Alone on its link, a node is rightly told apart from one dead chip.
    chosen += chosen[:6] if len(links) == 18 else [*links, *links][-6:]
    for name, link in zip(fleet.nodes, chosen, strict=True):
        fleet.lose_links([name], link)
        fleet.tick(rng.random() / 4)
    fleet.tick(30)
    assert blamed(fleet) == {("RackFabricFault", "r1")}


def test_a_dead_chip_explains_why_a_gpus_neighbours_ask_for_a_reset():
    fleet = Fleet([18])
    for name in fleet.nodes:
        fleet.log([name], summary="Xid 149", pci="0008:01:00", scope=Scope.FABRIC, links=(3,))
        fleet.log([name], summary="Xid 154", pci="0009:01:00", scope=Scope.RECOVERY)
    fleet.tick(30)
    assert blamed(fleet) == {("RackFabricFault", "r1")}


def test_spares_are_not_blamed_for_a_fabric_that_restarts_under_a_job():
    fleet = Fleet([18])
    fleet.submit(JobSpec("run", "ana", 16, ("x",)))
    for name in fleet.cluster.job("run").ranks:
        fleet.nodes[name].not_ready = "GPU 0 has not joined the NVLink fabric"
    fleet.report(fleet.nodes)
    joining = Finding("fabric_not_joined", Verdict.FATAL, "not joined", scope=Scope.FABRIC)
    fleet.show(["r1-n17", "r1-n18"], joining)
    fleet.tick(1200)
    assert blamed(fleet) == {("SparesExhausted", "run", "r1")}
    assert fleet.cluster.job("run").generation == 1


def test_a_repair_that_ended_while_the_controller_was_down_counts():
    fleet = Fleet([2])
    node = fleet.nodes["r1-n01"]
    node.tasks = frozenset([TaskKind.REMEDIATION])
    fleet.log([node.name], remedy=Remedy.RESET)
    node.task_end = inputs.TaskEnd(fleet.cluster.nodes[node.name].task.id)
    fleet.restart(down_seconds=5000)
    fleet.report(fleet.nodes)
    assert fleet.cluster.nodes[node.name].failure.was_reset


@pytest.mark.parametrize(("serial", "is_other"), [("board-77", True), ("", False)])
def test_a_new_tray_that_is_faulty_has_its_own_history(serial, is_other):
    fleet = Fleet([2])
    node = fleet.nodes["r1-n01"]
    fleet.log([node.name])
    node.hardware = replace(node.hardware, gpus=(Gpu(0, "GPU-7", serial=serial),))
    node.boots += 1
    fleet.show([node.name], Finding("remap_failed", Verdict.FATAL, "failed to remap"))
    failures = failure_history.recent_failures(fleet.cluster, fleet.cluster.nodes[node.name])
    assert failures == (1 if is_other else 2)
