"""What nvlctl writes on nodes, and how it bears with other writers and with outages."""

import contextlib
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2

from tests.support.control_plane import render_chart
from tests.support.kubernetes_site import node_of, template, uid_of
from tests.support.lab import XID_79
from tests.support.waiting import until

FAULTS = "NvlctlNodeFailed", "NvlctlNodeDegraded", "NvlctlRackFault", "NvlctlScaleOutFault"


def faults_of(site, name):
    return [
        kind
        for kind, status in site.conditions(name).items()
        if status == "True" and kind in FAULTS
    ]


def other_pod(site, name, node, **more):
    spec = template({})["spec"] | {"schedulingGates": [], "nodeName": node}
    return site.add("Pod", name, spec=spec, **more)


def is_cordoned(site, name):
    return site.node(name)["spec"].get("unschedulable", False)


def test_marks_follow_verdicts_and_holds(start_kubernetes):
    site = start_kubernetes(2, fabric_settle_seconds=1)
    lab = site.lab
    assert site.node("r002-n01")["metadata"]["labels"]["nvlctl/rack"] == "r002"
    assert site.conditions("r001-n01") == {"Ready": "True"} | dict.fromkeys(FAULTS, "False")

    site.fail("r001-n01")
    lab.inject("r001-n02", "--link-degrading", "3")
    lab.inject("r001-n03", "--nic-loss", "0.01", "--nic", "mlx5_2")
    lab.inject("r002-n01", "--switch-chip", "5")
    lab.nvlctl("node", "drain", "r001-n04", "--reason", "firmware")
    until(lambda: faults_of(site, "r001-n01") == ["NvlctlNodeFailed"])
    until(lambda: faults_of(site, "r001-n02") == ["NvlctlNodeDegraded"])
    until(lambda: "NvlctlScaleOutFault" in faults_of(site, "r001-n03"))
    until(lambda: faults_of(site, "r002-n18") == ["NvlctlRackFault"])
    until(lambda: len(site.tainted("nvlctl/failed")) == 19)
    effects = [site.node(f"r001-n0{n}")["spec"]["taints"] for n in (1, 2, 4)]
    assert [(taint["key"], taint["effect"]) for (taint,) in effects] == [
        ("nvlctl/failed", "NoSchedule"),
        ("nvlctl/degraded", "PreferNoSchedule"),
        ("nvlctl/held", "NoSchedule"),
    ]
    (event,) = until(lambda: site.events("NodeFailed", "default"))
    assert (event["involvedObject"]["name"], event["type"]) == ("r001-n01", "Warning")
    assert "79" in event["message"]
    until(lambda: len(site.events("RackFabricFault", "default")) == 18)

    site.plane.patch("nodes", "", "r001-n01", {"spec": {"taints": []}})
    until(lambda: site.taints("r001-n01"))
    site.repair("r001-n01")
    lab.nvlctl("node", "undrain", "r001-n04")
    until(
        lambda: (
            not (site.taints("r001-n01") or site.taints("r001-n04") or faults_of(site, "r001-n01"))
        )
    )
    until(lambda: site.events("NodeFailedResolved", "default"))
    kinds = {event["kind"] for event in lab.json("events")}
    assert kinds >= {"kubernetes_tainted", "kubernetes_untainted"}
    assert not any(is_cordoned(site, f"r002-n{n:02}") for n in (1, 18))


def test_brakes_withhold_taints_and_recovery_but_not_placement(start_kubernetes):
    site = start_kubernetes(mode="observe", silence_seconds=2)
    site.stateful_set("lm", 2, spares=1)
    pods = site.settle("lm", 1)
    site.fail("r001-n01")
    until(lambda: faults_of(site, "r001-n01"))
    until(lambda: len(site.lab.status()["withheld"]) == 2)
    assert (site.tainted("nvlctl/failed"), site.tainted("nvlctl/spare")) == ([], ["r001-n03"])
    assert site.pods("lm") == pods

    site.lab.inject("r001-n09", "--silence")
    until(lambda: site.conditions("r001-n09")["NvlctlNodeFailed"] == "Unknown")
    site.reconfigure(mode="enforce")
    site.settle("lm", 2, but=pods)
    until(lambda: site.tainted("nvlctl/failed") == ["r001-n01"])


def test_cordons_are_lifted_only_by_whoever_set_them(start_kubernetes):
    site = start_kubernetes(suffix=".example", **{"kubernetes.cordon": "true"})
    lab, cordon = site.lab, {"spec": {"unschedulable": True}}
    site.plane.patch("nodes", "", "r001-n01.example", cordon, fieldManager="kubectl-cordon")
    (hold,) = until(lambda: lab.node("r001-n01")["holds"])
    assert hold["owner"] == "kubernetes:kubectl-cordon"

    lab.nvlctl("node", "drain", "r001-n[01-03]", "--reason", "firmware")
    until(lambda: is_cordoned(site, "r001-n02.example") and is_cordoned(site, "r001-n03.example"))
    assert len(lab.node("r001-n02")["holds"]) == 1
    taken_over = {"metadata": {"annotations": {"nvlctl/cordoned": None}}}
    site.plane.patch("nodes", "", "r001-n03.example", taken_over)
    lab.nvlctl("node", "undrain", "r001-n[01-03]")
    until(lambda: not site.tainted("nvlctl/held"))
    assert [is_cordoned(site, f"r001-n0{n}.example") for n in (1, 2, 3)] == [True, False, True]

    site.plane.patch("nodes", "", "r001-n01.example", {"spec": {"unschedulable": False}})
    until(lambda: lab.node("r001-n01")["schedulable"])


def test_other_pods_occupy_their_nodes_and_are_never_removed(start_kubernetes):
    site = start_kubernetes()
    lab, mended = site.lab, site.lab.folder / "mended"
    lab.configure_agents(repair={"remediation_command": ["touch", str(mended)]})
    pods = template(
        {}, {"app": "monitor"}, schedulingGates=[], containers=[{"name": "m", "image": "m"}]
    )
    site.add(
        "DaemonSet",
        "monitor",
        spec={"selector": {"matchLabels": {"app": "monitor"}}, "template": pods},
    )
    other_pod(site, "notebook", "r001-n01")
    until(
        lambda: (
            lab.node("r001-n01")["busy"]
            and sum(map(bool, map(node_of, site.pods("monitor")))) == 18
        )
    )
    until(lambda: sum(node["schedulable"] for node in lab.nodes()) == 17)
    site.stateful_set("lm", 16)
    assert "r001-n01" not in map(node_of, site.settle("lm", 1))
    assert site.job("lm")["slices"][0]["spares"] == ["r001-n18"]

    lab.inject("r001-n01", "--kmsg", XID_79)
    until(
        lambda: (
            site.taints("r001-n01") and "awaiting_repair" in lab.node("r001-n01")["reason_codes"]
        )
    )
    name = f"kubernetes/{site.namespace}/notebook"
    assert [job["name"] for job in lab.json("incident", "show", "r001-n01")["jobs"]] == [name]
    assert lab.job(name)["verdict"]["blame"] == "hardware"
    assert not mended.exists()
    assert "notebook" not in [name for _, kind, name, _ in site.plane.writes() if "pods" in kind]
    site.plane.delete("pods", site.namespace, "notebook")
    until(mended.exists)


class OtherWriter:
    """It keeps changing its own taint, label and condition, and checks that its last are there."""

    def __init__(self, site, names):
        self._site, self._names, self.is_stopped = site, names, threading.Event()
        #: By node, what it may have: a write that had no answer may or may not have been made.
        self._written = {name: [{None}, {None}] for name in names}

    def run(self):
        rng = random.Random(0)
        for turn in itertools.takewhile(
            lambda _: not self.is_stopped.wait(0.01), itertools.count()
        ):
            with contextlib.suppress(httpx2.TransportError):
                self._change(rng.choice(self._names), str(turn))
        for name in self._names:
            self._check(self._site.node(name))
        return turn

    def _check(self, node):
        taints, conditions = self._written[node["metadata"]["name"]]
        taint = next(
            (t["value"] for t in node["spec"].get("taints", ()) if t["key"] == "theirs"), None
        )
        told = {each["type"]: each.get("reason") for each in node["status"]["conditions"]}
        assert taint in taints
        assert told.get("Theirs") in conditions
        assert "Ready" in told
        assert node["metadata"]["labels"].get("theirs") == taint

    def _change(self, name, value):
        plane, unready = self._site.plane, [403, 409, 429, 500, 503]
        if node := plane.call("GET", f"/api/v1/nodes/{name}", allowed=unready):
            self._check(node)
            taints = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != "theirs"]
            taints.append({"key": "theirs", "value": value, "effect": "PreferNoSchedule"})
            meta = {
                "resourceVersion": node["metadata"]["resourceVersion"],
                "labels": {"theirs": value},
            }
            status = {"conditions": [{"type": "Theirs", "status": "True", "reason": value}]}
            changes = (
                (name, {"metadata": meta, "spec": {"taints": taints}}),
                (f"{name}/status", {"status": status}),
            )
            for part, (path, change) in enumerate(changes):
                self._written[name][part].add(value)
                if plane.patch(
                    "nodes",
                    "",
                    path,
                    change,
                    "application/strategic-merge-patch+json",
                    allowed=unready,
                ):
                    self._written[name][part] = {value}


def test_nothing_is_lost_beside_another_writer_while_servers_are_killed(start_kubernetes):
    site = start_kubernetes(2, failure_limit=100)
    lab, plane, rng = site.lab, site.plane, random.Random(1)
    writer = OtherWriter(site, [node["name"] for node in lab.nodes()])
    site.stateful_set("steady", 4, recovery="in-place", spares=1)
    steady = site.settle("steady", 1)
    site.stateful_set("lm", 8, slice=4, spares=1)
    with ThreadPoolExecutor(1) as pool:
        turns = pool.submit(writer.run)
        try:
            for turn, victim in enumerate(("controller", "api", "controller", "both")):
                node = node_of(rng.choice(pods := site.settle("lm")))
                site.stateful_set(f"new{turn}", 2)
                if victim == "both":
                    plane.api_server.kill()
                    until(lambda: "Kubernetes" in "".join(lab.status()["problems"]))
                site.fail(node)
                # The kill falls at another stage of the recovery each time.
                time.sleep(0.03 * turn)
                if victim == "api":
                    plane.api_server.kill()
                else:
                    lab.cluster.controller.kill()
                    lab.nvlctl("sim", "restart", "controller")
                if victim != "controller":
                    plane.start_api_server()
                assert node not in map(node_of, site.settle("lm", but=pods, seconds=120))
                site.settle(f"new{turn}", 1)
                until(lambda node=node: site.tainted("nvlctl/failed") == [node])
                site.repair(node)
        finally:
            writer.is_stopped.set()
        assert turns.result() > 100
    assert [*map(uid_of, site.settle("steady", 1))] == [*map(uid_of, steady)]
    until(lambda: not (site.tainted("nvlctl/failed") or lab.status()["problems"]))


def test_a_lost_or_outdated_store_stops_no_pod(start_kubernetes):
    site = start_kubernetes()
    site.stateful_set("lm", 4, spares=1, recovery="in-place")
    site.settle("lm", 1)
    copy = site.lab.copy_store()
    site.fail("r001-n02")
    pods = site.settle("lm", 2)
    for generation, store in ((3, copy), (4, None)):
        site.lab.replace_store(store)
        assert [*map(uid_of, site.settle("lm", generation))] == [*map(uid_of, pods)]
        until(lambda: site.job("lm")["slices"][0]["spares"] == site.tainted("nvlctl/spare") != [])
    site.fail("r001-n01")
    site.settle("lm", 5, but=pods[:1])


def test_doctor_names_a_missing_right(start_kubernetes):
    site = start_kubernetes()

    def check(**options):
        results = site.lab.json("doctor", **options)
        return next(result for result in results if result["check"] == "Kubernetes")

    assert check()["state"] == "ok"
    role = next(part for part in render_chart() if part["kind"] == "ClusterRole")
    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != ["nodes/status"]]
    site.plane.apply(role)
    site.fail("r001-n01")
    until(lambda: "nodes/status" in "".join(site.lab.status()["problems"]))
    until(lambda: "nodes/status" in check(expect=1)["detail"])
    assert site.taints("r001-n01") == {"nvlctl/failed"}
    site.plane.controller_config()
    until(lambda: faults_of(site, "r001-n01") and not site.lab.status()["problems"])


def test_a_calm_cluster_causes_no_writes_and_cleaning_leaves_nothing(start_kubernetes):
    site = start_kubernetes(**{"kubernetes.cordon": "true"})
    lab, plane = site.lab, site.plane
    theirs = {"unschedulable": True, "taints": [{"key": "theirs", "effect": "NoExecute"}]}
    plane.patch("nodes", "", "r001-n18", {"spec": theirs})
    site.fail("r001-n17")
    until(lambda: is_cordoned(site, "r001-n17") and site.events("NodeFailed", "default"))
    site.stateful_set("lm", 4, spares=1)
    pods = site.settle("lm", 1)
    site.stateful_set("large", 16)
    site.await_waiting("large", 16)
    until(
        lambda: len(site.events("Waiting")) == 16 and site.tainted("nvlctl/spare") == ["r001-n05"]
    )

    # Each node and group is looked at again every two seconds.
    written = plane.writes()
    time.sleep(5)
    assert plane.writes() == written

    clean = "kubernetes", "clean", "--kubeconfig", str(plane.admin_config)
    assert "controller" in lab.nvlctl(*clean, expect=1).stderr
    lab.cluster.controller.kill()
    counts = lab.json(*clean, "--dry-run")
    assert (counts["nodes"], counts["pods"], counts["gated_pods"]) == (18, 20, 16)
    assert lab.json(*clean) == counts
    for node in (nodes := plane.list("nodes")):
        del node["metadata"]["managedFields"]
    assert "nvlctl" not in json.dumps(nodes).lower()
    assert [node["spec"] for node in nodes if node["spec"]] == [theirs]
    assert all(len(node["status"]["conditions"]) == 1 for node in nodes)
    assert not plane.list("events", fieldSelector="source=nvlctl")
    assert [*map(uid_of, site.pods("lm"))] == [*map(uid_of, pods)]
    assert {*site.pods("lm")[0]["metadata"]["annotations"]} == {"nvlctl/nodes", "nvlctl/spares"}

    lab.nvlctl(*clean, "--ungate")
    until(lambda: sum(map(bool, map(node_of, site.pods("large")))) == 13)
    assert not any(lab.json(*clean).values())
