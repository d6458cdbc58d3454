"""`plan capacity` and `plan network`, against the published figures."""

from xml.etree import ElementTree

import pytest

from nvl.cli.render.chart import Axis, line_chart


def test_the_published_usable_nodes(planner):
    rows = planner.json("capacity --racks 128 --unavailable 0.02 --slice 8,9,16,18")
    assert {r["slice"]: r["usable_nodes"] for r in rows} == {8: 2043, 9: 1953, 16: 2037, 18: 1602}
    hours = rows[0]["hours_between_interruptions"]
    assert (round(hours["rack"] / 24), round(hours["cluster"])) == (27, 5)


def test_slice_16_is_recommended_until_about_3_3_percent_are_down(planner):
    rows = planner.json("capacity --racks 128 --unavailable 0,2%,3.2%,3.4%")
    assert [row["slice"] for row in rows if row["recommended"]] == [18, 16, 16, 8]


def test_slices_of_one_use_every_healthy_node_of_any_rack(planner):
    rows = planner.json("capacity --racks 10 --rack-nodes 1000 --slice 1 --unavailable 0,.3,1")
    assert [row["usable_nodes"] for row in rows] == [10_000, 7000, 0]


def test_the_chart_draws_a_falling_line_for_each_slice(planner, tmp_path):
    shown = planner.run(f"capacity --racks 128 --svg {tmp_path}/chart.svg").stdout
    assert "2,037 (90.2%)" in shown
    lines = ElementTree.parse(tmp_path / "chart.svg").findall(".//{*}polyline")
    depths = [[float(p.split(",")[1]) for p in line.get("points").split()] for line in lines]
    assert len(depths) == 4
    assert all(line == sorted(line) and line[0] < line[-1] for line in depths)


def test_a_charts_labels_stay_text():
    axis = Axis("<b>&\0", str)
    chart = ElementTree.fromstring(line_chart("</svg>", axis, axis, {"<script/>": [(0, 0)]}))
    assert {"</svg>", "<b>&\\x00", "<script/>"} <= {*chart.itertext()}


def test_the_published_dense_step(planner):
    view = planner.json("network")
    dense = view["dense"]
    assert {step: round(s * 1e3, 2) for step, s in dense["step_seconds"].items()} == {
        "tensor_parallel": 8.2,
        "pipeline_hop": 2.17,
        "expert_all_to_all": 0,
        "reduce_scatter_in_rack": 16.57,
        "reduce_scatter_across_racks": 98.27,
        "between_sites": 60,
        "all_gather_across_racks": 49.13,
        "all_gather_in_rack": 8.28,
    }
    assert (round(dense["compute_seconds"], 3), round(dense["exposed_share"], 4)) == (0.39, 0.0505)
    assert not any("dense" in warning for warning in view["warnings"])


def test_a_slow_scale_up_network_is_warned_of(planner):
    shown = planner.run("network --scale-up-gbps 800").stdout
    assert "the dense model waits on the network for 43% of a step, which is above 25%" in shown


def test_the_published_switch_counts(planner):
    fabrics = planner.json("network")["fabrics"]
    counts = {(f["rails"], f["planes"]): (f["tiers"], f["chips"], f["cables"]) for f in fabrics}
    assert counts[1, 1] == (4, 87_500, 2_400_000)
    assert counts[1, 4] == (3, 62_500, 1_600_000)
    assert counts[72, 4] == (2, 37_500, 800_000)


def test_savings_on_a_layer_small_enough_to_work_out_by_hand(planner):
    """12 MB of gradients and as much of weights, in 2 racks of 2, at 1 GB/s and 0.1 GB/s."""
    layer = "--hidden 1000 --tensor 1 --replicas 2 --racks 2 --weight-bits 8 --site-ms 0"
    view = planner.json(f"network {layer} --scale-up-gbps 8 --scale-out-gbps 0.8")
    found = {k: [round(s * 1e3) for s in v.values()] for k, v in view["dense"]["savings"].items()}
    assert found == {
        "hierarchical_reduction": [180, 72],
        "gradient_accumulation": [72, 18],
        "gradient_compression": [72, 54],
    }


def test_experts_are_slower_to_reach_in_other_racks_and_one_expert_is_dense(planner):
    def seconds(spread):
        view = planner.json(f"network --expert-parallel {spread}")
        return view["moe"]["step_seconds"]["expert_all_to_all"]

    # To two experts and back, a pipeline hop each time, for the half that leaves the rack.
    assert seconds(8) == pytest.approx(2 * 2 * 2.17e-3 / 2, rel=1e-3)
    assert seconds(1) == 0 < seconds(4) < seconds(8) / 10
    view = planner.json("network --experts 1 --active-experts 1")
    assert view["moe"] == view["dense"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("capacity --racks 0", "--racks"),
        ("capacity --racks 1 --unavailable 2", "such as 0.02 or 2%"),
        ("capacity --racks 1 --unavailable nan", "from 0 to 1"),
        ("capacity --racks 1 --slice 19", "a rack's 18 nodes"),
        ("capacity --racks 1 --slice ,", "takes 1 to 32 values"),
        ("capacity --racks 1 --node-days 0", "--node-days"),
        ("capacity --racks 1 --svg /dev/null/chart.svg", "cannot write"),
        ("network --scale-up-gbps nan", "--scale-up-gbps"),
        ("network --ports 2", "--ports"),
        ("network --active-experts 9", "more than --experts 8"),
        ("network --expert-parallel 3", "must divide --experts 8"),
        ("network --experts 6 --expert-parallel 6", "must divide a rack's 4 replicas"),
    ],
)
def test_bad_input_names_the_cause(planner, line, cause):
    assert cause in planner.refusal(line)
