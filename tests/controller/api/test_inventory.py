import pytest

from nvl.controller.api.inventory import odd_ones
from nvl.core.nodes.racks import missing_trays
from nvl.core.state.hardware import Hardware
from nvl.core.state.node import Node


@pytest.mark.parametrize(
    ("trays", "odd"),
    [
        (["a", "a", "b", ""], [[], [], [("b", "a")], []]),
        (["a", "b"], [[("a", "")], [("b", "")]]),
        (["aaaa", "aaba", "aaaa"], [[], [("b", "a")], []]),
        (["ab", "ab"], [[], []]),
        (["", ""], [[], []]),
    ],
)
def test_a_version_is_odd_if_its_rack_mostly_has_another(trays, odd):
    found = odd_ones([{"vbios": [*versions] or [""]} for versions in trays])
    assert [[(each.version, each.usual) for each in tray] for tray in found] == odd


@pytest.mark.parametrize(
    ("present", "missing"),
    [(range(18), []), (range(9), []), (range(1, 17), [0, 17]), ([0, 2, 3, 4, 5, 6, 7], [1, 8])],
)
def test_a_rack_has_nine_or_eighteen_trays(present, missing):
    nodes = [Node("n", hardware=Hardware(chassis_serial="1", tray=tray)) for tray in present]
    assert missing_trays(nodes) == missing
    assert missing_trays([Node("alone")]) == []
