"""A little of each benchmark, so that neither they nor what they show can rot."""

from tests.bench import fabric_accuracy, fabric_cost, fabric_import
from tests.support.scale_out_detector import racks


def test_blame_on_the_real_cabling(corpus):
    result = fabric_accuracy.measure(fabric_accuracy.real_cabling(corpus), range(3))
    assert (result.faults, result.mistakes, result.wronged_nodes) == (6, [], 0)
    assert result.per_port_alerts > result.alerts


def test_hard_but_healthy_traffic_raises_nothing():
    assert fabric_accuracy.healthy(racks(2), seconds=600)[0] == []


def test_the_timed_fleet_has_its_faults_found_and_memory_is_linear():
    assert fabric_cost.measure([3], has_faults=True, rounds=1)[0].causes == 3
    assert fabric_cost.memory_bytes(20) <= 12 * fabric_cost.memory_bytes(2)


async def test_the_timed_import_finds_every_port(tmp_path):
    assert (await fabric_import.measure(tmp_path, 2))[2] == 144
