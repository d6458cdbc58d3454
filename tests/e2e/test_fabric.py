"""The scale-out fabric of a whole simulated cluster, through `nvlctl`.

Starting a cluster and waiting for alerts are what cost time, so there is one cluster, and the
checks that need no alert run during the wait.
"""

import gzip
import json
from xml.etree import ElementTree

import pytest

from nvl.client import Client
from nvl.common.errors import BadInput
from nvl.formats.cabling_stream import pieces
from nvl.proto.v1.fabric_pb2_grpc import FabricStub
from nvl.sim import site
from tests.support.lab import USER
from tests.support.waiting import until

LOSS, CONGESTION = "ScaleOutPacketLoss", "ScaleOutCongestion"
THREE = [(CONGESTION, "2"), (LOSS, "mlx5_1", "r001-n03"), (LOSS, "r002-leaf0")]


def told(receiver):
    """Every notification so far, without its severity or its rack."""
    alerts = [a for delivery in receiver.deliveries for a in json.loads(delivery.body)["alerts"]]
    return sorted(
        (a["status"], *(v for k, v in sorted(a["labels"].items()) if k not in ("severity", "rack")))
        for a in alerts
    )


def leaf_of(lab, node, nic):
    return lab.json("fabric", "port", node, nic)[0]["leaf"]


def test_three_faults_at_once_give_exactly_three_alerts(start_lab, receiver, tmp_path):
    # All that makes an alert fire is as shipped. Resolving sooner could only add alerts.
    lab = start_lab(2, **{"scale_out.resolve_after_seconds": 2})
    lab.run_job("run", 4, "--slice", "2")
    lab.inject("r001-n03", "--nic-loss", "0.0003", "--nic", "mlx5_1")
    lab.inject("r002-n[01-18]", "--nic-loss", "0.001", "--nic", "mlx5_0")
    lab.inject("r[001-002]-n[01-18]", "--nic-stall", "0.4", "--nic", "mlx5_2")
    lab.inject("r001-n02", "--kmsg", "NVRM: Xid (PCI:0008:01:00): 13, Graphics Exception")
    check_heat_map_and_mistakes(lab, tmp_path)
    check_both_kinds_of_traffic(lab)
    until(lambda: len(told(receiver)) >= 3)
    assert told(receiver) == [("firing", *alert) for alert in THREE]
    check_what_is_said_of_the_faults(lab, receiver)

    lab.inject("r[001-002]-n[01-18]", "--clear")
    until(lambda: not lab.firing() and not lab.status()["undelivered"])
    assert told(receiver) == sorted((s, *alert) for s in ("firing", "resolved") for alert in THREE)
    assert (lab.job("run")["generation"], lab.status()["nodes"]["healthy"]) == (1, 36)
    assert lab.json("fabric", "status")["unclean_racks"] == []
    lab.nvlctl("job", "cancel", "run")
    assert lab.json("job", "show", "run")["traffic"]["slices"] == []
    lab.inject("r002-n18", "--power-off")
    until(lambda: lab.json("fabric", "status")["reporting"] == 140)
    check_cabling_is_replaced_whole_and_outlasts_a_restart(lab, tmp_path)


def check_what_is_said_of_the_faults(lab, receiver):
    notes = receiver.find(LOSS, node="r001-n03")[0]["annotations"]
    assert (notes["jobs"], notes["impact"]) == ("run", "It hurts run (1 of 4 nodes).")
    assert "cabled to r001-leaf1 port 3" in notes["evidence"]
    incident = lab.json("incident", "show", "r002-leaf0")
    assert [part["name"] for part in incident["parts"]] == ["leaf r002-leaf0"]
    assert (incident["labels"]["rack"], incident["nodes"][17]) == ("r002", "r002-n18")
    unwell = {n["name"]: n["health"] for n in lab.json("node", "list") if n["health"] != "healthy"}
    assert unwell == {"r001-n03": "degraded"}
    losses = lab.json("fabric", "heatmap", "--metric", "loss")["rows"]
    assert [[bool(value) for value in row["values"]] for row in losses] == [
        [False, True, False, False],
        [True, False, False, False],
    ]
    assert "leaf r002-leaf0 is losing" in lab.nvlctl("fabric", "port", "r002-n07").stdout
    shown = lab.nvlctl("job", "show", "run").stdout
    assert ("mlx5_1 on r001-n03 is losing" in shown, "r002-leaf0" in shown) == (True, False)
    status = lab.json("fabric", "status")
    assert (len(status["alerts"]), status["unclean_racks"]) == (3, ["r001", "r002"])


def check_both_kinds_of_traffic(lab):
    def measured():
        slices = lab.json("job", "show", "run")["traffic"]["slices"]
        kinds = [part[kind] for part in slices for kind in ("nvlink", "scale_out")]
        return kinds if all(kind["measured_nodes"] == 2 for kind in kinds) else None

    rates = [kind["tx_bytes_per_second"] for kind in until(measured)]
    assert rates == pytest.approx([2 * 72 * 21e9, 2 * 4 * 27.5e9] * 2, rel=0.5)
    assert "NVLINK IN  SCALE-OUT OUT" in lab.nvlctl("job", "show", "run").stdout


def check_heat_map_and_mistakes(lab, tmp_path):
    lab.nvlctl("fabric", "heatmap", "--rack", "r001", "--svg", tmp_path / "use.svg")
    assert "r001-n18" in {
        element.text for element in ElementTree.parse(tmp_path / "use.svg").iter()
    }
    for words, code, cause in (
        (["heatmap", "--rack", "r9"], 1, "no rack is named 'r9'"),
        (["heatmap", "--svg", tmp_path], 2, "Is a directory"),
        (["port", "r001-n99"], 1, "no node is named"),
        (["port", "r001-n01", "eth0"], 1, "it has mlx5_0, mlx5_1"),
    ):
        assert cause in lab.nvlctl("fabric", *words, expect=code).stderr


def check_cabling_is_replaced_whole_and_outlasts_a_restart(lab, tmp_path):
    path = tmp_path / "cables.csv.gz"
    assert leaf_of(lab, "r001-n05", "mlx5_3") == "r001-leaf3"
    # More than one message or one commit can hold.
    rows = [f"elsewhere-{n},mlx5_0,far-{n // 32}" for n in range(40_000)]
    rows = ["node,nic,leaf", *rows, "r001-n05,mlx5_3,<b>new</b>", ""]
    path.write_bytes(gzip.compress("\n".join(rows).encode()))
    answer = lab.json("fabric", "import", path)
    assert (answer["cabling"]["cables"], answer["cabled"], answer["ports"]) == (40_001, 1, 144)

    path.write_bytes(path.read_bytes()[:-2000])
    assert "cut off" in lab.nvlctl("fabric", "import", path, expect=2).stderr
    with (
        Client(lab.cluster.client_config) as client,
        pytest.raises(BadInput, match="of its"),
    ):
        FabricStub(client.channel).ImportCabling(iter(pieces(site.cabling(64), "half")[:-1]))

    lab.nvlctl("sim", "restart", "controller")
    assert lab.json("fabric", "status")["cabling"] == answer["cabling"]
    until(lambda: lab.json("fabric", "status")["cabled"] == 1)
    assert (leaf_of(lab, "r001-n05", "mlx5_3"), leaf_of(lab, "r001-n05", "mlx5_2")) == (
        "<b>new</b>",
        None,
    )
    last = [event for event in lab.json("events") if event["kind"] == "cabling_imported"][-1]
    assert (last["actor"], last["evidence"]) == (USER, "cables.csv.gz")
