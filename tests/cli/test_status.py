"""What `status` and `topology` say of the nodes, and the topology's exports."""

import re

import pytest

from nvl.cli.commands import overview, topology
from nvl.cli.render import rack_map
from nvl.cli.render.output import plain
from nvl.controller.api import views
from nvl.core.state.inputs import Drain
from nvl.options.spec import JobSpec
from nvl.proto.v1 import operator_pb2 as pb
from tests.support.fleet import Fleet, topology_of


def status_of(fleet, capsys):
    overview.draw_status(plain(views.status(fleet.cluster)))
    return dict(re.findall(r"(?m)^(.+?)  +(.*)", capsys.readouterr().out))


def test_in_a_drain_the_uses_add_up_to_the_total(capsys):
    fleet = Fleet([18] * 4)
    fleet.submit(JobSpec("run", "ana", 16, ("x",)))
    fleet.put(Drain((), "firmware", "olga", racks=("r1", "r2")))
    shown = status_of(fleet, capsys)
    assert shown["Use"].startswith("16 members, ")
    assert sum(map(int, re.findall(r"\d+", shown["Use"]))) == 72
    assert shown["Among these"] == "36 drained"


def test_only_a_node_that_can_take_work_is_free(capsys):
    fleet = Fleet([6, 6])
    fleet.lose_links(["r1-n01", "r1-n02", "r1-n03"], 7)
    fleet.tick(2)
    fleet.cut_off(["r2-n06"])
    assert status_of(fleet, capsys)["Use"] == "5 free, 7 unavailable"
    rack_map.draw(plain(topology_of(fleet.cluster)))
    _, first, second, _, legend, *_ = capsys.readouterr().out.splitlines()
    assert "".join(first.split()[1:7]) == "XXX___"
    assert "".join(second.split()[1:7]) == "....._"
    assert legend.endswith("_ unavailable")


def racks(**domains):
    """Each letter is a node's domain, and a space one that is not known."""
    found = pb.Topology()
    for name, letters in domains.items():
        rack = found.racks.add(name=name, id=f"chassis-{name}")
        for tray, letter in enumerate(letters, 1):
            rack.nodes.add(name=f"{name}n{tray}", domain=letter.strip() and f"uuid.{letter}")
    return found


@pytest.mark.parametrize(
    ("domains", "blocks"),
    [
        (
            {"a": "1122", "b": "33"},
            [
                ("a-1", "an[1-2]", "uuid.1"),
                ("a-2", "an[3-4]", "uuid.2"),
                ("b", "bn[1-2]", "uuid.3"),
            ],
        ),
        ({"a": "11", "b": "11"}, [("a", "an[1-2],bn[1-2]", "uuid.1")]),
        ({"a": "1 "}, [("a", "an[1-2]", "uuid.1")]),
        ({"a": " ", "b": " "}, [("a", "an1", None), ("b", "bn1", None)]),
        (
            {"a": "12", "a-1": "3"},
            [("a-2", "an1", "uuid.1"), ("a-3", "an2", "uuid.2"), ("a-1", "a-1n1", "uuid.3")],
        ),
    ],
    ids=["partitioned", "across racks", "one unread", "standalone", "name taken"],
)
def test_each_domain_is_one_block(domains, blocks):
    found = topology.blocks(racks(**domains), None, None)
    assert [tuple(block.values()) for block in found["blocks"]] == blocks


def test_a_partitioned_rack_is_labelled_sized_and_drawn_by_domain(capsys):
    found = topology.blocks(live := racks(a="11 222"), ["a"], None)
    assert "within a is not known: an3" in capsys.readouterr().err
    assert found["block_sizes"] == [2, 4]
    assert [*topology.lines(topology.Target.KUBERNETES, found)] == [
        "kubectl label --overwrite node an1 an2 nvidia.com/gpu.clique=uuid.1",
        "kubectl label --overwrite node an4 an5 an6 nvidia.com/gpu.clique=uuid.2",
    ]
    rack_map.draw(plain(live))
    assert "a has 2 NVLink domains: an[1-2]; an[4-6]" in capsys.readouterr().out
