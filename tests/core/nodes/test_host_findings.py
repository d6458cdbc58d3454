from tests.support.fleet import Fleet
from tests.support.tray_steps import dead_mount


def test_a_shared_fault_is_on_record_with_the_most_nodes_that_had_it():
    fleet = Fleet([8, 8, 8])
    nodes = [node for name, node in fleet.nodes.items() if name.startswith("r1-")]
    for node in nodes:
        node.host_faults = {"/home": dead_mount("/home")}
    fleet.report(fleet.nodes)
    fleet.tick(36)
    for node in nodes:
        node.host_faults = {}
        fleet.report([node.name])
        fleet.check()
    (incident,) = fleet.cluster.incidents.all.values()
    assert incident.alert.ends_at
    assert "8 nodes" in incident.alert.annotations["summary"]
