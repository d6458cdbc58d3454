"""Groups of pods under a real API server, controller manager and scheduler."""

import os
import subprocess

from tests.support.control_plane import path_of
from tests.support.kubernetes_site import node_of, template, uid_of
from tests.support.lab import BIN
from tests.support.waiting import until

JOB_SET, LWS = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/"


def replaced(before, after):
    pairs = enumerate(zip(before, after, strict=True))
    return [rank for rank, (old, new) in pairs if uid_of(old) != uid_of(new)]


def racks_of(pods):
    return [node_of(pod)[:4] for pod in pods]


def spares_of(job):
    return sorted(name for part in job["slices"] for name in part["spares"])


def survives_faults(site, name):
    """Returns its last pods."""
    first = site.settle(name, 1)
    job = site.job(name)
    assert (job["scheduler"], racks_of(first)) == ("kubernetes", ["r001"] * 16 + ["r002"] * 16)
    assert spares_of(job) == ["r001-n17", "r001-n18", "r002-n17", "r002-n18"]
    until(lambda: site.tainted("nvlctl/spare") == spares_of(job))

    site.lab.nvlctl("node", "drain", "r001-n18", "--reason", "leaves one spare")
    begun = len(site.plane.writes())
    site.fail("r001-n04")
    second = site.settle(name, 2)
    assert (replaced(first, second), node_of(second[3])) == ([3], "r001-n17")
    written = {pod for _, resource, pod, _ in site.plane.writes()[begun:] if "pods" in resource}
    assert written == {pod["metadata"]["name"] for pod in (first[3], second[3])}
    until(lambda: site.taints("r001-n04") == {"nvlctl/failed"} and not site.taints("r001-n17"))

    site.fail("r001-n09")
    third = site.settle(name, 3)
    assert replaced(second, third) == [*range(16)]
    assert racks_of(third) == ["r003"] * 16 + ["r002"] * 16
    writes = site.plane.writes()[begun:]
    assert [write[1] for write in writes].count("pods/eviction") == 15
    assert not [write for write in writes if write[-1] == 403]
    until(lambda: site.tainted("nvlctl/spare") == ["r002-n17", "r002-n18", "r003-n17", "r003-n18"])
    return third


def test_a_stateful_set_lands_as_slices_and_survives_faults(start_kubernetes):
    site = start_kubernetes(3)
    site.stateful_set("lm", 32, recovery="in-place")
    pods = survives_faults(site, "lm")
    assert [pod["metadata"]["name"] for pod in pods] == [f"lm-{rank}" for rank in range(32)]

    name = f"kubernetes/{site.namespace}/lm"
    assert name in site.lab.nvlctl("job", "list").stdout
    assert "r003" in site.lab.nvlctl("job", "show", name).stdout
    site.lab.nvlctl("job", "cancel", name, expect=1)
    assert "kubectl exec" in site.lab.nvlctl("job", "exec", name, "--", "true", expect=1).stderr
    site.plane.delete("statefulsets", site.namespace, "lm")
    site.await_job("lm", state="cancelled")
    until(lambda: not site.tainted("nvlctl/spare") and site.lab.status()["nodes"]["free"] == 51)


def test_an_indexed_job_does_so_without_spending_its_back_off_limit(start_kubernetes):
    site = start_kubernetes(3)
    site.indexed_job("lm", 32, recovery="in-place")
    pods = survives_faults(site, "lm")
    status = site.plane.get("jobs", site.namespace, "lm")["status"]
    assert not (status.get("failed"))
    assert not (status.get("failedIndexes"))
    assert not (site.events("NoFailurePolicy"))

    for pod in pods:
        name = f"{pod['metadata']['name']}/status"
        site.plane.patch("pods", site.namespace, name, {"status": {"phase": "Succeeded"}})
    site.await_job("lm", state="succeeded")


def test_restart_replaces_every_pod_and_keeps_their_nodes_meanwhile(start_kubernetes):
    site = start_kubernetes()
    site.lab.nvlctl("node", "drain", "r001-n[06-18]", "--reason", "leaves one spare")
    until(lambda: len(site.tainted("nvlctl/held")) == 13)
    site.stateful_set("lm", 4, spares=1)
    before = site.settle("lm", 1)
    until(lambda: site.taints("r001-n05"))
    site.add("Pod", "rival", spec=template({})["spec"] | {"schedulingGates": []})

    site.fail("r001-n02")
    after = site.settle("lm", 2, but=before)
    assert [*map(node_of, after)] == ["r001-n01", "r001-n05", "r001-n03", "r001-n04"]
    assert not node_of(site.plane.get("pods", site.namespace, "rival"))

    # A pod that somebody else removes comes back, and no other is touched.
    site.plane.delete("pods", site.namespace, "rival")
    site.plane.delete("pods", site.namespace, "lm-2")
    assert replaced(after, site.settle("lm", 2, but=after[2:3])) == [2]

    # With nothing to take over, it waits whole.
    site.fail("r001-n03")
    site.await_waiting("lm", 4, "r001-n03")
    site.repair("r001-n02")
    assert "r001-n02" in map(node_of, site.settle("lm", 3))


def test_pods_of_job_sets_and_leader_worker_sets_are_grouped(start_kubernetes):
    site = start_kubernetes(2)
    for index, size in ((1, 4), (0, 2)):
        labels = {"app": "set", f"{JOB_SET}jobset-name": "set", f"{JOB_SET}jobset-uid": "u-1"}
        site.indexed_job(
            f"set-{index}", size, labels | {f"{JOB_SET}job-global-index": str(index)}, nodes=6
        )
        if index:
            site.await_waiting("set", 4, "6", "4")
    owners = [pod["metadata"]["name"].rpartition("-")[0] for pod in site.settle("set", 1)]
    assert owners == ["set-0-0", "set-0-1", "set-1-0", "set-1-1", "set-1-2", "set-1-3"]

    def add_member(group, index):
        labels = {"app": f"serve-{group}", f"{LWS}name": "serve", f"{LWS}group-key": f"k{group}"}
        labels |= {f"{LWS}group-index": str(group), f"{LWS}worker-index": str(index)}
        pod = template({"nodes": 3, "spares": 1, "recovery": "in-place"}, labels)
        site.add("Pod", f"serve-{group}" + f"-{index}" * bool(index), **pod)

    # The workers are made only once their leader is placed.
    for group in (0, 1):
        add_member(group, 0)
        until(lambda group=group: node_of(site.pods(f"serve-{group}")[0]))
        add_member(group, 2)
        add_member(group, 1)
    groups = [site.settle(f"serve-{group}", 1) for group in (0, 1)]
    assert [pod["metadata"]["name"] for pod in groups[1]] == ["serve-1", "serve-1-1", "serve-1-2"]
    assert [len({*racks_of(pods)}) for pods in groups] == [1, 1]

    site.fail(node_of(groups[1][2]))
    until(lambda: not site.plane.get("pods", site.namespace, "serve-1-2"))
    add_member(1, 2)
    assert replaced(groups[1], site.settle("serve-1", 2)) == [2]
    assert site.job("serve-0")["generation"] == 1


def test_a_bad_annotation_gates_its_own_group_until_it_is_corrected(start_kubernetes):
    site = start_kubernetes(**{"kubernetes.namespaces.*.priority": 5})
    faults = {
        "word": ({"nodes": "two\x85\x1b[2J"}, "nvlctl/nodes", "two"),
        "typo": ({"spare": 1}, "nvlctl/spare ", "nvlctl/spares"),
        "uneven": ({"slice": 3}, "slice of 3"),
        "pushy": ({"priority": 6}, "up to 5"),
        "short": ({"nodes": 3}, "is 3", "has 2"),
    }
    for name, (options, *_) in faults.items():
        site.stateful_set(name, 2, **options)
    site.add("Pod", "stray", **template({"nodes": 1}, {"app": "stray"}))
    site.stateful_set(
        "good", 2, nodes=" 2\r\n", priority=5, Recovery="IN_PLACE", restartable="True"
    )
    site.settle("good", 1)
    # The API server gives this list as null.
    pods = template({"nodes": 1}, {"app": "lax"}, restartPolicy="Never")
    lax = {"completionMode": "Indexed", "completions": 1, "podFailurePolicy": {}, "template": pods}
    site.add("Job", "lax", spec=lax)
    until(lambda: site.events("NoFailurePolicy"))
    site.stateful_set("misspelt", 1, {"schedulingGates": [{"name": "nvlctl/placment"}]})
    until(lambda: site.events("NoGate"))
    greedy = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 8}}}
    site.stateful_set("greedy", 1, {"containers": [greedy]})
    site.await_job("greedy", state="pending", reason_codes=["too_large"])
    site.plane.delete("statefulsets", site.namespace, "greedy")
    site.await_job("greedy", state="cancelled")
    site.await_waiting("stray", 1, "index")
    for name, (_, *words) in faults.items():
        site.await_waiting(name, 2, *words)
        assert not site.job(name)
    until(lambda: len(site.events("BadAnnotation")) == 11)
    assert all(event["message"].isprintable() for event in site.events("BadAnnotation"))

    site.stateful_set("uneven", 2, slice=1)
    site.await_job("uneven", state="running", slice_size=1)
    for pod in ("pushy-0", "pushy-1"):
        change = {"metadata": {"annotations": {"nvlctl/priority": "1"}}}
        site.plane.patch("pods", site.namespace, pod, change)
    site.settle("pushy", 1)

    site.stateful_set("kept", 2)
    kept = site.settle("kept")
    site.stateful_set("large", 16)
    site.await_waiting("large", 16, "16 nodes", "r001")
    assert not any(map(node_of, site.pods("large")))
    until(lambda: len(site.events("Waiting")) >= 16)

    # Pods pass from one owner to the next: those that run are not stopped.
    for name, size in (("large", 16), ("kept", 2)):
        site.plane.delete("statefulsets", site.namespace, name, propagationPolicy="Orphan")
        until(lambda name=name: not site.plane.get("statefulsets", site.namespace, name))
        site.await_job(name, state="cancelled")
        site.stateful_set(name, size)
    site.await_job("large", state="pending")
    assert replaced(kept, site.settle("kept", 2)) == []
    assert not site.lab.status()["problems"]


def test_a_node_that_will_not_take_a_pod_is_passed_over(start_kubernetes):
    site = start_kubernetes(**{"kubernetes.unschedulable_seconds": 2})
    plane, taint = site.plane, {"key": "theirs", "effect": "NoSchedule"}
    plane.patch("nodes", "", "r001-n01", {"spec": {"taints": [taint]}})
    plane.patch("nodes", "", "r001-n02", {"metadata": {"labels": {"nvidia.com/gpu.present": None}}})
    plane.patch("nodes", "", "r001-n03/status", {"status": {"allocatable": {"pods": "0"}}})
    site.set_condition("r001-n04", "Ready", "False")
    until(lambda: not site.lab.node("r001-n04")["schedulable"])
    selector = {"nodeSelector": {"nvidia.com/gpu.present": "true"}}
    site.stateful_set("lm", 3, selector, recovery="in-place")
    pods = site.settle("lm", 2)
    assert [*map(node_of, pods)] == ["r001-n07", "r001-n05", "r001-n06"]

    site.kubelet.dead.add("r001-n05")
    plane.delete("nodes", "", "r001-n05")
    assert replaced(pods, pods := site.settle("lm", 3)) == [1]
    until(lambda: "r001-n05" in "".join(site.lab.status()["problems"]))

    # As `kubectl drain` does.
    plane.patch("nodes", "", "r001-n06", {"spec": {"unschedulable": True}})
    plane.call(
        "POST",
        f"{path_of('pods', site.namespace, 'lm-2')}/eviction",
        {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "lm-2"}},
    )
    assert replaced(pods, pods := site.settle("lm", 4)) == [2]

    # A node that is only not Ready keeps its pod, until Kubernetes gives up on that.
    site.kubelet.dead.add("r001-n07")
    site.set_condition("r001-n07", "Ready", "Unknown")
    until(lambda: not site.lab.node("r001-n07")["schedulable"])
    assert site.job("lm")["generation"] == 4
    plane.delete("pods", site.namespace, "lm-0")
    assert replaced(pods, site.settle("lm", 5)) == [0]


def test_drains_and_defragmentation_honour_disruption_budgets(start_kubernetes, request):
    site = start_kubernetes(2)
    for rack, name in (("r002", "guarded"), ("r001", "movable")):
        site.lab.nvlctl("node", "drain", "--rack", rack, "--reason", "steers the next")
        site.stateful_set(name, 4, restartable=name == "guarded", recovery="in-place")
        site.settle(name, 1)
        site.lab.nvlctl("node", "undrain", "--rack", rack)
        until(lambda: not site.tainted("nvlctl/held"))
    guarded, movable = site.settle("guarded"), site.settle("movable")
    site.budget("guarded", maxUnavailable=0)
    site.budget("movable", maxUnavailable=1)

    site.stateful_set("large", 16)
    until(lambda: "plan_dropped" in [event["kind"] for event in site.lab.json("events")])
    for pod in movable:
        change = {"metadata": {"annotations": {"nvlctl/restartable": "true"}}}
        site.plane.patch("pods", site.namespace, pod["metadata"]["name"], change)
    site.settle("large", 1)
    assert racks_of(site.settle("movable", 2, but=movable)) == ["r001"] * 4
    assert replaced(guarded, site.settle("guarded", 1)) == []

    node = node_of(guarded[1])
    command = [BIN / "nvlctl", "node", "drain", node, "--reason", "firmware", "--evict"]
    variables = os.environ | {"NVLCTL_CONFIG": str(site.lab.config)}
    drain = subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)
    request.addfinalizer(drain.kill)
    assert any("budget guarded" in line for line in drain.stderr)
    assert "eviction_refused" in site.job("guarded")["reason_codes"]
    assert "guarded" in "".join(site.lab.status()["withheld"])
    assert replaced(guarded, site.settle("guarded", 1)) == []
    site.plane.delete("poddisruptionbudgets", site.namespace, "guarded")
    assert replaced(guarded, site.settle("guarded", 2)) == [1]
    drain.communicate(timeout=60)
    assert drain.returncode == 0
    assert "delete" not in [
        write[0] for write in site.plane.writes() if "guarded" in (write[2] or "")
    ]


def test_a_drain_does_not_fail_a_job_that_counts_evictions(start_kubernetes):
    site = start_kubernetes()
    pods = template({"nodes": 2}, {"app": "lax"}, restartPolicy="Never")
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": pods}
    site.add("Job", "lax", spec=job | {"backoffLimit": 1})
    before = site.settle("lax", 1)
    site.lab.nvlctl("node", "drain", node_of(before[0]), "--reason=work", "--deadline=1s")
    until(lambda: "podFailurePolicy" in site.job("lax")["reason"])
    assert site.pods("lax") == before

    site.add("Job", "lax", spec=job | {"backoffLimit": 2})
    site.await_job("lax", generation=2)
